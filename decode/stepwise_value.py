"""Sample each token by the critic's value of it, with no look-ahead."""

from __future__ import annotations

from math import log
from sys import float_info
from typing import TYPE_CHECKING

from valuetree.core.settings import NonNegative, Positive, Width
from valuetree.decode.method import Method, Need, Search, Steps, softmax_choice
from valuetree.decode.tree import Node

if TYPE_CHECKING:
    from valuetree.decode.models import Models


class StepwiseValue(Method):
    branching: Width = 20
    """How many of the likeliest next tokens to consider."""
    temperature: Positive = 1.0
    """Divides the values before sampling."""
    policy_weight: NonNegative = 0.0
    """Weight of the policy's log-probability beside the value."""

    def needs(self) -> set[Need]:
        return {"critic"}

    def positions(self, tokens: int) -> int:
        return tokens + self.branching

    def decode(self, models: Models, node: Node, search: Search) -> Steps[Node]:
        while not node.done:
            options = yield from models.options(node, self.branching)
            values = yield from models.values([node.child(token) for token in options.tokens])
            logits = [
                value / self.temperature + self.policy_weight * log(max(probability, float_info.min))
                for value, probability in zip(values, options.probabilities, strict=True)
            ]
            node = node.child(options.tokens[softmax_choice(logits, search.rng)])
        return node
