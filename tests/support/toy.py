"""A back end that is a formula."""

from math import sin

import torch

from valuetree.decode.backends.base import Counters


def fold(tokens):
    state = 7
    for token in tokens:
        state = (31 * state + token + 1) % 9973
    return state


class Toy:
    """By default, the toy model of fixtures/mcts_toy_cases.jsonl."""

    device, position_bytes, bytes_held, fork_bytes = torch.device("cpu"), 1, 0, 0

    def __init__(self, logits=None):
        self.formula = logits or (lambda tokens: [2 * sin(0.37 * fold(tokens) * (a + 1)) for a in range(12)])
        self.asked, self.counters = [], Counters()

    def logits(self, prefixes):
        return torch.tensor([self.formula(tokens) for tokens in self._read(prefixes)])

    def values(self, prefixes):
        return torch.tensor([sin(0.11 * fold(tokens)) for tokens in self._read(prefixes)])

    def advantages(self, prefixes, tokens):
        rows = zip(self._read(prefixes), tokens.tolist(), strict=True)
        return torch.tensor(
            [[sin(0.11 * fold([*text, a])) - sin(0.11 * fold(text)) for a in own] for text, own in rows]
        )

    def _read(self, prefixes):
        texts = [(*prefix.task.ids, *prefix.tokens()) for prefix in prefixes]
        self.asked += texts
        return texts

    def reserve(self, *sizes):
        """It keeps no cache."""

    run = clear = reserve
