"""Sampling tilted by the critic's all-token head (as in RAD-Q, arXiv 2407.04615).

The formula is in `steering.py`.
"""

from typing import Annotated

from pydantic import Field
from typing_extensions import override

from valuetree.decode.context import Search
from valuetree.decode.draw_rule import CONFIDENCE, Mass, Rule
from valuetree.decode.methods.base import Asks, Method, Need
from valuetree.decode.next_tokens import OptionsQuery
from valuetree.decode.requests import Steps
from valuetree.decode.tree import Node
from valuetree.runtime.settings import Fraction, Positive, Weight, Width


class Guided(Method):
    """Samples, tilted towards the critic's favourites. A run's stored defaults replace these."""

    strength: Weight = 8.0
    """How hard the critic steers. With a goal critic, --mix alone weighs its other parts."""
    branching: Width = 30
    """How many of the likeliest next tokens to consider."""
    confidence: Annotated[float | None, Field(gt=0, lt=1)] = None
    """With a goal critic, steering eases off once the chance of the goal passes this."""
    temperature: Positive = 1.0
    """Divides the steered logits before sampling."""
    top_p: Mass = 1.0
    """Sample among the likeliest tokens that together hold this probability."""
    min_p: Fraction = 0.0
    """Sample among the tokens that are at least this share as likely as the likeliest."""

    @override
    def needs(self) -> set[Need]:
        return {"critic", "token head"}

    @override
    def asks(self) -> Asks:
        return Asks(OptionsQuery(self.branching))

    @override
    def decode(self, node: Node, search: Search) -> Steps[Node]:
        return search.extend(node, self.rule())

    def rule(self) -> Rule:
        """How each token is drawn."""
        return Rule(
            temperature=self.temperature,
            top_p=self.top_p,
            min_p=self.min_p,
            branching=self.branching,
            strength=self.strength,
            confidence=self.confidence or CONFIDENCE,
        )
