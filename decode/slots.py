"""`guided` for a server that is not ours, which keeps each request in a numbered slot."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from valuetree.decode.logits_processor import Guidance, Steering
from valuetree.decode.prefix import Node, Task
from valuetree.errors import brief

_IDLE_STEPS = 16


@dataclass
class _Request:
    guidance: Guidance
    node: Node | None = None
    """Its text as the small models have read it."""
    length: int = 0
    """Of that text, in the large model's tokens."""
    last_step: int = 0


class SteeredSlots:
    """It is never told that a request has ended, so it frees the texts that have stood still."""

    def __init__(self, steering: Steering, warn: Callable[[str], None]) -> None:
        self._steering = steering
        self._warn = warn
        self._requests: dict[int, _Request] = {}
        self._step = 0

    def assign(self, slot: int, guidance: Guidance | None) -> None:
        """Give a slot to a request. Without guidance, it is left unsteered."""
        self._requests.pop(slot, None)
        if guidance:
            self._requests[slot] = _Request(guidance)

    def steer(self, logits: Tensor, texts: Mapping[int, tuple[int, Tensor]]) -> None:
        """Change some rows in place, given each one's slot and tokens. It never raises."""
        self._step += 1
        own = {row: text for row, text in texts.items() if text[0] in self._requests}
        if own and not self._try(logits, own) and len(own) > 1:
            for row, text in own.items():  # One request's fault must not reach the others.
                self._try(logits, {row: text})
        for request in self._requests.values():
            if self._step - request.last_step > _IDLE_STEPS:
                request.node = None

    def _try(self, logits: Tensor, texts: Mapping[int, tuple[int, Tensor]]) -> bool:
        requests = [self._requests[slot] for slot, _ in texts.values()]
        try:
            lasts = torch.stack([tokens[-1] for _, tokens in texts.values()]).tolist()
            rows = zip(requests, texts.values(), lasts, strict=True)
            nodes = [self._advance(request, tokens, last) for request, (_, tokens), last in rows]
            guidance = [request.guidance for request in requests]
            prefixes = [node.prefix for node in nodes]
            logits[list(texts)] = self._steering.apply(prefixes, logits[list(texts)], guidance)
        except Exception as error:
            self._steering.forget()  # A pass may have stopped half way.
            if len(texts) == 1:
                self._warn(f"a request's token was left unsteered ({brief(error)})")
            return False
        return True

    def _advance(self, request: _Request, tokens: Tensor, last: int) -> Node:
        """Past their window, the small models start again from the end of the text."""
        steering = self._steering
        node = request.node
        grew_by_one = len(tokens) == request.length + 1
        if node and grew_by_one and node.prefix.length < steering.window:
            node = node.child(last) if last < steering.vocabulary else node
        else:
            readable = [token for token in tokens.tolist() if token < steering.vocabulary]
            if len(readable) > steering.window:
                readable = readable[-(steering.window // 2) :]
            node = Node.root(Task(readable, steering.window + 1))
        request.node = node
        request.length = len(tokens)
        request.last_step = self._step
        return node
