"""Draw n samples and keep the one that the guide likes best."""

from typing_extensions import override

from valuetree.decode.context import Search
from valuetree.decode.draw_rule import Rule, SamplingParams
from valuetree.decode.methods.base import Asks, Method, Need, ranking_needs, sample_until
from valuetree.decode.next_tokens import BlockQuery
from valuetree.decode.requests import Guide, Steps
from valuetree.decode.tree import Node
from valuetree.runtime.settings import Width


class BestOfN(Method, SamplingParams):
    """Draws several whole samples, and keeps the one that the guide likes best."""

    candidates: Width = 10
    """How many whole samples to choose among."""
    guide: Guide = "critic"
    """Whether the critic or the reward scores the texts."""

    @override
    def needs(self) -> set[Need]:
        return ranking_needs(self.guide)

    @override
    def asks(self) -> Asks:
        return Asks(BlockQuery(self), self.candidates)

    @override
    def decode(self, node: Node, search: Search) -> Steps[Node]:
        search.sampled_with(Rule.of(self), among=self.candidates)
        sampling = sample_until([node] * self.candidates, search, self)
        del node  # Holding the root would keep every node below it alive.
        finished = yield from sampling
        values = yield from search.ranks(finished, self.guide)
        return finished[values.index(max(values))]
