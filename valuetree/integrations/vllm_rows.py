"""Steering the rows of a server that is not ours, which keeps each request in a numbered slot."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from valuetree.decode.candidates import RowRule
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Node
from valuetree.errors import brief
from valuetree.integrations.small_models import SmallModels

Texts = Mapping[int, tuple[int, Tensor]]
"""By its row of the logits, each request's slot and its tokens so far."""


@dataclass(eq=False)
class _Request:
    rule: RowRule | None
    """None once it cannot be steered."""
    node: Node | None = None
    """Its text as the small models have read it."""
    length: int = 0
    """Of that text, in the large model's tokens."""
    was_cut: bool = False


class SteeredRows:
    """It takes its memory at the start. A text that does not fit is dropped, and read again."""

    def __init__(
        self, models: SmallModels, room: int, end: int, warn: Callable[[str], None]
    ) -> None:
        """The small models keep `room` positions. `end` is the token that ends a request."""
        self._models = models
        self._room = room
        self._window = min(models.window, room)
        self._end = end
        self._warn = warn
        self._requests: dict[int, _Request] = {}  # That which was steered longest ago is first.
        for cache in models.caches:
            cache.reserve(room, room)

    def warm_up(self, rule: RowRule, rows: int, longest: int, device: torch.device) -> None:
        """Run the longest text and the widest batch, so that what they need is taken now."""
        root = Node.root(Task([0] * (min(longest, self._window) - 1 or 1), 2))
        spare = self._room - root.prefix.length
        nodes = [root.child(row % self._models.vocabulary) for row in range(min(rows, spare))]
        prefixes = [node.prefix for node in nodes or [root]]
        scores = torch.zeros(len(prefixes), self._models.vocabulary, device=device)
        self._models.apply(prefixes, scores, [rule] * len(prefixes))

    def release(self, slot: int) -> None:
        """Leave the request in this slot unsteered."""
        self._requests.pop(slot, None)

    def assign(self, slot: int, rule: RowRule | None) -> None:
        """Steer the request in this slot. With no rule, it is ended."""
        self._requests[slot] = _Request(rule)

    def steer(self, logits: Tensor, texts: Texts) -> None:
        """Change some rows in place. It never raises: a request that cannot be steered ends."""
        requests = {row: self._requests.get(slot) for row, (slot, _) in texts.items()}
        own = {row: texts[row] for row, request in requests.items() if request and request.rule}
        for group in self._fitting(own):
            if not self._try(logits, group) and len(group) > 1:
                for row, text in group.items():  # One request's fault must not reach the others.
                    self._try(logits, {row: text})
        for row, request in requests.items():
            if request and not request.rule:
                logits[row] = -inf
                logits[row, self._end] = 0

    def _fitting(self, texts: Texts) -> Iterator[Texts]:
        group: dict[int, tuple[int, Tensor]] = {}
        used = 0
        for row, text in texts.items():
            length = min(len(text[1]), self._window)
            if used + length > self._room:
                yield group
                group = {}
                used = 0
            group[row] = text
            used += length
        if group:
            yield group

    def _try(self, logits: Tensor, texts: Texts) -> bool:
        requests = [self._requests.pop(slot) for slot, _ in texts.values()]
        self._requests.update(zip((slot for slot, _ in texts.values()), requests, strict=True))
        try:
            lasts = torch.stack([tokens[-1] for _, tokens in texts.values()]).tolist()
            rows = zip(requests, texts.values(), lasts, strict=True)
            prefixes = [self._advance(each, text[1], last).prefix for each, text, last in rows]
            self._make_room()
            rules = [request.rule for request in requests if request.rule]
            steered = self._models.apply(prefixes, logits[list(texts)], rules)
            if not steered.amax(1).isfinite().all():
                raise FloatingPointError("a model returned NaN")
            logits[list(texts)] = steered
        except Exception as error:
            for cache in self._models.caches:  # A pass may have stopped half way.
                cache.clear()
            if len(texts) == 1:
                requests[0].rule = requests[0].node = None
                self._warn(f"a request could not be steered, so it was ended ({brief(error)})")
            return False
        return True

    def _make_room(self) -> None:
        """No server says that a request has ended, so those steered longest ago go first."""
        held = 0
        for request in reversed(self._requests.values()):
            held += request.node.prefix.length if request.node else 0
            if held > self._room:
                request.node = None

    def _advance(self, request: _Request, tokens: Tensor, last: int) -> Node:
        """Past their window, the small models start again from the end of the text."""
        vocabulary = self._models.vocabulary
        node = request.node
        grew_by_one = len(tokens) == request.length + 1
        if node and grew_by_one and node.prefix.length < self._window:
            node = node.child(last) if last < vocabulary else node
        else:
            readable = [token for token in tokens.tolist() if token < vocabulary]
            is_cut = len(readable) > self._window
            if is_cut and not request.was_cut:
                request.was_cut = True
                self._warn(f"the small models read only the last {self._window} tokens of a text")
            kept = readable[-(self._window // 2) :] if is_cut else readable
            node = Node.root(Task(kept, self._window + 1))
        request.node = node
        request.length = len(tokens)
        return node
