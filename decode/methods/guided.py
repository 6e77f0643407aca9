"""Sampling tilted by the critic's all-token head, for one critic position a token (as in RAD-Q, arXiv 2407.04615)."""

from math import log
from sys import float_info

from valuetree.decode.methods.base import Method, Need, softmax_choice
from valuetree.decode.queries import Search, Steps
from valuetree.decode.tree import Node
from valuetree.runtime.settings import NonNegative, Width


class Guided(Method):
    strength: NonNegative = 8.0
    """How hard the critic steers; 0 is top-k sampling."""
    branching: Width = 20
    """How many of the likeliest next tokens to consider."""

    def needs(self) -> set[Need]:
        return {"critic", "token head"}

    def decode(self, node: Node, search: Search) -> Steps[Node]:
        while not node.done:
            options = yield from search.options(node, self.branching)
            advantages = yield from search.advantages(node, options.tokens)
            logits = [
                log(max(probability, float_info.min)) + self.strength * advantage
                for probability, advantage in zip(options.probabilities, advantages, strict=True)
            ]
            node = node.child(options.tokens[softmax_choice(logits, search.rng)])
            search.decide(node)
        return node
