"""Draw n samples and keep the one that the guide likes best."""

from __future__ import annotations

from typing import TYPE_CHECKING

from valuetree.core.settings import Width
from valuetree.decode.method import Filters, Guide, Method, Need, Search, Steps
from valuetree.decode.tree import Node

if TYPE_CHECKING:
    from valuetree.decode.models import Models


class BestOfN(Method, Filters):
    candidates: Width = 10
    """How many whole samples to choose among."""
    guide: Guide = "critic"
    """What values a text."""

    def needs(self) -> set[Need]:
        return {self.guide}

    def positions(self, tokens: int) -> int:
        return self.candidates * tokens

    def decode(self, models: Models, node: Node, search: Search) -> Steps[Node]:
        growing = [node] * self.candidates
        finished: list[Node] = []
        del node
        while growing:
            growing = yield from models.draw(growing, search.rng, self)
            finished += [each for each in growing if each.done]
            growing = [each for each in growing if not each.done]
        values = yield from models.values(finished, self.guide)
        return finished[values.index(max(values))]
