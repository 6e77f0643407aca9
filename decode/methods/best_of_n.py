"""Draw n samples and keep the one that the guide likes best."""

from valuetree.decode.methods.base import Method, Need, sample_until
from valuetree.decode.prefix import Node
from valuetree.decode.queries import Guide, SamplingParams, Search, Steps
from valuetree.runtime.settings import Width


class BestOfN(Method, SamplingParams):
    candidates: Width = 10
    """How many whole samples to choose among."""
    guide: Guide = "critic"
    """What values a text."""

    def needs(self) -> set[Need]:
        return {self.guide}

    def decode(self, node: Node, search: Search) -> Steps[Node]:
        sampling = sample_until([node] * self.candidates, search, self)
        del node  # Holding the root would keep every node below it alive.
        finished = yield from sampling
        values = yield from search.values(finished, self.guide)
        return finished[values.index(max(values))]
