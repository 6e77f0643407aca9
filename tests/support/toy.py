"""A model that is a formula. It serves as a policy's back end, and as a critic."""

from math import sin

import torch

from valuetree.decode.backends.runner import Counters

PIECES = ["a", "b", "ab", "ba", "bab", "\n"]


def spell(before, tokens):
    return "".join(PIECES[token] for token in tokens)


def fold(tokens):
    state = 7
    for token in tokens:
        state = (31 * state + token + 1) % 9973
    return state


def toy_logits(tokens):
    return [2 * sin(0.37 * fold(tokens) * (a + 1)) for a in range(12)]


def toy_value(tokens):
    return sin(0.11 * fold(tokens))


class Toy:
    """By default, the toy model of fixtures/mcts_toy_cases.jsonl."""

    device = torch.device("cpu")
    position_bytes = 1
    bytes_held = bytes_reserved = fork_bytes = 0
    runs_ahead = False
    abilities = frozenset({"token head"})
    weights = (1.0,)
    vocabulary = 12

    def __init__(self, logits=toy_logits, value=toy_value):
        self.formula = logits
        self.value = value
        self.asked = []
        self.counters = Counters()
        self.caches = {"critic": self}

    def logits(self, prefixes):
        return torch.tensor([self.formula(tokens) for tokens in self._read(prefixes)])

    def logits_of(self, prefixes, tokens):
        return self.logits(prefixes).gather(1, tokens)

    def values(self, prefixes):
        return torch.tensor([[float(self.value(tokens))] for tokens in self._read(prefixes)])

    def advantages(self, prefixes, tokens):
        rows = zip(self._read(prefixes), tokens.tolist(), strict=True)
        gains = [[self.value((*text, a)) - self.value(text) for a in own] for text, own in rows]
        return torch.tensor(gains)[..., None]

    def _read(self, prefixes):
        texts = [(*prefix.task.ids, *prefix.tokens()) for prefix in prefixes]
        self.asked += texts
        return texts

    def reserve(self, *sizes):
        """It keeps no cache."""

    run = clear = rest = read_ahead = reserve


def counting_critic():
    """Values a text by how many of its tokens are 0."""
    return Toy(value=lambda tokens: tokens.count(0))
