"""A network that is a formula."""

from math import sin
from types import SimpleNamespace

import torch


def fold(tokens):
    state = 7
    for token in tokens:
        state = (31 * state + token + 1) % 9973
    return state


class Toy:
    """By default, the toy model of fixtures/mcts_toy_cases.jsonl."""

    device, position_bytes, pool = torch.device("cpu"), 1, SimpleNamespace(positions=0)
    speculative_rows = 0

    def __init__(self, logits=None):
        self.formula = logits or (lambda tokens: [2 * sin(0.37 * fold(tokens) * (a + 1)) for a in range(12)])
        self.asked = []

    def logits(self, prefixes):
        return torch.tensor([self.formula(tokens) for tokens in self._read(prefixes)])

    def values(self, prefixes):
        return torch.tensor([sin(0.11 * fold(tokens)) for tokens in self._read(prefixes)])

    def _read(self, prefixes):
        texts = [(*prefix.task.ids, *(each.token for each in prefix.generated())) for prefix in prefixes]
        self.asked += texts
        return texts

    def open(self, *sizes):
        """It keeps no cache."""

    run = close = open
