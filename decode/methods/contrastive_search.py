"""Contrastive search (Su et al. 2022, arXiv 2202.06417)."""

from typing_extensions import override

from valuetree.decode.context import Search
from valuetree.decode.methods.base import Method, Need
from valuetree.decode.requests import Steps
from valuetree.decode.tree import Node
from valuetree.runtime.settings import Fraction, Width


class ContrastiveSearch(Method):
    """Takes a likely token whose hidden state is unlike those before it."""

    branching: Width = 4
    """How many of the likeliest next tokens to consider."""
    penalty_alpha: Fraction = 0.6
    """Weight of a token's likeness to earlier ones, against its probability."""

    @override
    def needs(self) -> set[Need]:
        return {"logits"}

    @override
    def decode(self, node: Node, search: Search) -> Steps[Node]:
        while not node.done:
            options = yield from search.options(node, self.branching)
            likeness = yield from search.likeness([node.child(token) for token in options.tokens])
            scores = [
                (1 - self.penalty_alpha) * probability - self.penalty_alpha * cosine
                for probability, cosine in zip(options.probabilities, likeness, strict=True)
            ]
            node = node.child(options.tokens[scores.index(max(scores))])
            search.decide(node)
        return node
