"""Sample each token by the critic's value of it, with no look-ahead."""

from math import log
from sys import float_info

from valuetree.decode.methods.base import Method, Need, softmax_choice
from valuetree.decode.prefix import Node
from valuetree.decode.queries import Search, Steps
from valuetree.runtime.settings import NonNegative, Positive, Width


class StepwiseValue(Method):
    branching: Width = 20
    """How many of the likeliest next tokens to consider."""
    temperature: Positive = 1.0
    """Divides the values before sampling."""
    policy_weight: NonNegative = 0.0
    """Weight of the policy's log-probability beside the value."""
    anneal: bool = False
    """Lower the temperature linearly towards 0 along the completion."""

    def needs(self) -> set[Need]:
        return {"critic"}

    def decode(self, node: Node, search: Search) -> Steps[Node]:
        while not node.done:
            options = yield from search.options(node, self.branching)
            values = yield from search.values([node.child(token) for token in options.tokens])
            left = 1 - node.prefix.depth / node.prefix.task.max_new_tokens if self.anneal else 1
            logits = [
                value / (self.temperature * left) + self.policy_weight * log(max(probability, float_info.min))
                for value, probability in zip(values, options.probabilities, strict=True)
            ]
            node = node.child(options.tokens[softmax_choice(logits, search.rng)])
            search.decide(node)
        return node
