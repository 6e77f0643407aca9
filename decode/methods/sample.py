"""Greedy decoding and sampling."""

from typing_extensions import override

from valuetree.decode.methods.base import Asks, Method, sample_until
from valuetree.decode.prefix import Node
from valuetree.decode.queries import BlockQuery, OptionsQuery, SamplingParams, Steps
from valuetree.decode.search import Search


class Greedy(Method):
    """Always takes the likeliest token."""

    @override
    def asks(self) -> Asks:
        return Asks(OptionsQuery(1))

    @override
    def decode(self, node: Node, search: Search) -> Steps[Node]:
        while not node.done:
            options = yield from search.options(node, 1)
            search.note_choice(options, [1.0])
            node = node.child(options.tokens[0])
            search.decide(node)
        return node


class Sample(Method, SamplingParams):
    """Samples each token from the policy."""

    @override
    def asks(self) -> Asks:
        return Asks(BlockQuery(self))

    @override
    def decode(self, node: Node, search: Search) -> Steps[Node]:
        search.sampled_with(self)
        if search.takes_blocks:
            [node] = yield from sample_until([node], search, self)
        while not node.done:
            [node] = yield from search.sample([node], self)
            search.decide(node)
        return node
