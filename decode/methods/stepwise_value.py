"""Sample each token by the critic's value of it, with no look-ahead."""

from typing_extensions import override

from valuetree.decode.context import Search
from valuetree.decode.methods.base import Asks, Method, Need
from valuetree.decode.next_tokens import OptionsQuery
from valuetree.decode.requests import Steps
from valuetree.decode.tree import Node
from valuetree.runtime.settings import NonNegative, Positive, Width


class StepwiseValue(Method):
    """Values each of the likeliest next tokens, and samples with the values as logits."""

    branching: Width = 20
    """How many of the likeliest next tokens to consider."""
    temperature: Positive = 1.0
    """Divides the values before sampling."""
    policy_weight: NonNegative = 0.0
    """Weight of the policy's log-probability beside the value."""
    anneal: bool = False
    """Lower the temperature linearly towards 0 along the completion."""

    @override
    def needs(self) -> set[Need]:
        return {"critic"}

    @override
    def asks(self) -> Asks:
        return Asks(OptionsQuery(self.branching))

    @override
    def decode(self, node: Node, search: Search) -> Steps[Node]:
        while not node.done:
            options = yield from search.options(node, self.branching)
            values = yield from search.values([node.child(token) for token in options.tokens])
            temperature = self.temperature
            if self.anneal:
                temperature *= 1 - node.prefix.depth / node.prefix.task.max_new_tokens
            logits = [
                value / temperature + self.policy_weight * logprob
                for value, logprob in zip(values, options.logprobs, strict=True)
            ]
            node = node.child(options.tokens[search.choose(options, logits)])
            search.decide(node)
        return node
