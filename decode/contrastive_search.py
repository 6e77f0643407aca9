"""Contrastive search (Su et al. 2022, arXiv 2202.06417): likely tokens that do not resemble earlier ones."""

from __future__ import annotations

from typing import TYPE_CHECKING

from valuetree.core.settings import Fraction, Width
from valuetree.decode.method import Method, Search, Steps
from valuetree.decode.tree import Node

if TYPE_CHECKING:
    from valuetree.decode.models import Models


class ContrastiveSearch(Method):
    branching: Width = 4
    """How many of the likeliest next tokens to consider."""
    penalty_alpha: Fraction = 0.6
    """Weight of a token's likeness to earlier ones, against its probability."""

    def positions(self, tokens: int) -> int:
        return tokens + self.branching

    def decode(self, models: Models, node: Node, search: Search) -> Steps[Node]:
        while not node.done:
            options = yield from models.options(node, self.branching)
            likeness = yield from models.likeness([node.child(token) for token in options.tokens])
            scores = [
                (1 - self.penalty_alpha) * probability - self.penalty_alpha * cosine
                for probability, cosine in zip(options.probabilities, likeness, strict=True)
            ]
            node = node.child(options.tokens[scores.index(max(scores))])
        return node
