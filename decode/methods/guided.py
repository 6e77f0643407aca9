"""Sampling tilted by the critic's all-token head, for one critic position a token (as in RAD-Q, arXiv 2407.04615)."""

from math import exp, log
from sys import float_info
from typing import Any

from valuetree.decode.methods.base import Method, Need, softmax_choice
from valuetree.decode.prefix import Node
from valuetree.decode.queries import Options, Search, Steps
from valuetree.runtime.settings import NonNegative, Width


class Guided(Method):
    strength: NonNegative = 8.0
    """How hard the critic steers; 0 is top-k sampling."""
    branching: Width = 30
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
            if search.recording:
                value = yield from search.value(node)
                search.trees.append(_as_data(node, value, options, advantages, logits))
            node = node.child(options.tokens[softmax_choice(logits, search.rng)])
            search.decide(node)
        return node


def _as_data(
    node: Node, value: float, options: Options, advantages: list[float], logits: list[float]
) -> dict[str, Any]:
    """A choice in the form of a search tree, one level deep."""
    weights = [exp(logit - max(logits)) for logit in logits]
    children = [
        {"token": token, "prior": prior, "advantage": gain, "value": value + gain, "chance": weight / sum(weights)}
        for token, prior, gain, weight in zip(options.tokens, options.probabilities, advantages, weights, strict=True)
    ]
    return {"token": node.prefix.token, "value": value, "children": children}
