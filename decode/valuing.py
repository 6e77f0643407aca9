"""The critic on texts that were written elsewhere: finished ones, and those that transformers is generating."""

from collections.abc import Iterator, Sequence
from itertools import dropwhile
from math import inf

import torch
from torch import Tensor
from transformers import LogitsProcessor

from valuetree.decode.backends.base import Backend
from valuetree.decode.prefix import Node, Task
from valuetree.errors import ValuetreeError
from valuetree.runtime.batching import even_slices

_POSITIONS_AT_ONCE = 4096


def token_values(critic: Backend, texts: Sequence[tuple[Sequence[int], Sequence[int]]]) -> Iterator[list[float]]:
    """For each prompt's and completion's ids: the value of the prompt, and then after each token."""
    longest = max((len(prompt) + len(tokens) for prompt, tokens in texts), default=1)
    for part in even_slices(len(texts), max(1, _POSITIONS_AT_ONCE // longest)):
        paths = []
        for prompt, tokens in texts[part]:
            nodes = [Node.root(Task(prompt, len(tokens)))]
            for token in tokens:
                nodes.append(nodes[-1].child(token))
            paths.append([node.prefix for node in nodes])
        values = critic.values([prefix for path in paths for prefix in path]).cpu()
        yield from (each.tolist() for each in values.split(list(map(len, paths))))
    critic.clear()


class GuidedLogitsProcessor(LogitsProcessor):
    """`guided` for transformers' `generate`. It keeps the critic's cache from one token to the next."""

    def __init__(
        self, critic: Backend, strength: float, branching: int, pad: int | None, start: int | None, window: int
    ) -> None:
        """`start` is the token that the tokenizer opens every text with, if any."""
        self._critic, self._strength, self._branching = critic, strength, branching
        self._pad, self._start, self._window = pad, start, window
        self._nodes: dict[tuple[int, ...], Node] = {}

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        rows = list(map(tuple, input_ids.tolist()))
        self._nodes = {row: self._node(row) for row in dict.fromkeys(rows)}
        best, tokens = scores.topk(min(self._branching, scores.shape[1]))
        prefixes = [self._nodes[row].prefix for row in rows]
        advantages = self._critic.advantages(prefixes, tokens.to(self._critic.device)).to(best)
        return torch.full_like(scores, -inf).scatter(1, tokens, best + self._strength * advantages)

    def _node(self, row: tuple[int, ...]) -> Node:
        if row[:-1] in self._nodes:
            node = self._nodes[row[:-1]].child(row[-1])
        else:  # A new prompt. No mask reaches a processor, so padding is known by its token, which may be the start's.
            text = list(dropwhile(lambda token: token == self._pad, row))
            keeps_one = not text or (row[0] == self._pad == self._start)
            node = Node.root(Task([*row[:keeps_one], *text], self._window + 1))
        if node.prefix.length > self._window:
            raise ValuetreeError(f"the text has passed the critic's window of {self._window} tokens")
        return node
