"""`guided` for a decoding loop that is not ours, such as transformers' `generate`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor
from transformers import LogitsProcessor

from valuetree.decode.critics.base import Critic
from valuetree.decode.critics.mixing import outlooks
from valuetree.decode.methods.guided import Guided
from valuetree.decode.policies.proxy import Proxy
from valuetree.decode.prefix import Node, Prefix, Task
from valuetree.decode.queries import Options, Outlook
from valuetree.errors import ValuetreeError


@dataclass(frozen=True)
class Guidance:
    """The settings that steer one text."""

    method: Guided
    mix: Sequence[float] | None = None
    proxy_strength: float = 1.0


@dataclass(frozen=True)
class Steering:
    """A critic, a proxy or both, applied to another program's logits."""

    critic: Critic | None
    proxy: Proxy | None
    vocabulary: int
    """They can read the tokens below this. A larger model may pad its output layer past it."""
    window: int

    def forget(self) -> None:
        """Empty the small models' caches. They read again what they are next asked about."""
        for model in filter(None, [self.critic, *(self.proxy or ())]):
            for cache in model.caches.values():
                cache.clear()

    @torch.inference_mode()
    def apply(
        self, prefixes: Sequence[Prefix], scores: Tensor, guidance: Sequence[Guidance]
    ) -> Tensor:
        """Steered scores [rows, vocabulary], with minus infinity outside the candidates."""
        widest = min(max(each.method.branching for each in guidance), self.vocabulary)
        best, tokens = scores[:, : self.vocabulary].topk(min(widest, scores.shape[1]))
        ids = tokens.tolist()
        contrasts = self.proxy.contrast(prefixes, tokens).tolist() if self.proxy else None
        if self.critic:
            mixes = [each.mix for each in guidance]
            expected = outlooks(self.critic, prefixes, ids, mixes, goal_apart=True)
        else:
            expected = [Outlook([0.0] * len(own)) for own in ids]

        rows = []
        for row, (logits, own) in enumerate(zip(best.tolist(), guidance, strict=True)):
            logits[own.method.branching :] = [-inf] * len(logits[own.method.branching :])
            terms = [own.proxy_strength * each for each in contrasts[row]] if contrasts else []
            if terms:
                logits = [logit + term for logit, term in zip(logits, terms, strict=True)]
            rows.append(own.method.logits(Options(ids[row], [], logits, terms), expected[row]))
        return torch.full_like(scores, -inf).scatter(1, tokens, scores.new_tensor(rows))


class GuidedLogitsProcessor(LogitsProcessor):
    """It keeps the small models' caches from one token to the next."""

    def __init__(
        self, steering: Steering, guidance: Guidance, pads: Collection[int], start: int | None
    ) -> None:
        """`pads` may be used for padding. `start` is what the tokenizer opens every text with."""
        self._steering = steering
        self._guidance = guidance
        self._pads = pads
        self._start = start
        self._nodes: dict[tuple[int, ...], Node] = {}

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Steer the scores of each row's next token."""
        rows = list(map(tuple, input_ids.tolist()))
        self._nodes = {row: self._node(row) for row in dict.fromkeys(rows)}
        prefixes = [self._nodes[row].prefix for row in rows]
        steered = self._steering.apply(prefixes, scores, [self._guidance] * len(rows))
        return steered.clone()  # A later processor may write to it, outside inference mode.

    def _node(self, row: tuple[int, ...]) -> Node:
        window = self._steering.window
        parent = self._nodes.get(row[:-1])
        if parent is not None and row[-1] < self._steering.vocabulary:
            node = parent.child(row[-1])
        else:
            node = Node.root(Task(self._without_padding(row), window + 1))
        if node.prefix.length > window:
            raise ValuetreeError(f"the text has passed the critic's window of {window} tokens")
        return node

    def _without_padding(self, row: tuple[int, ...]) -> list[int]:
        """No mask reaches a processor, so padding is known by its token."""
        first = next((at for at, token in enumerate(row) if token not in self._pads), len(row))
        if first == len(row) or (first and row[first - 1] == self._start):
            first -= 1
        return [token for token in row[first:] if token < self._steering.vocabulary]
