"""Greedy decoding and sampling."""

from typing_extensions import override

from valuetree.decode.context import Search
from valuetree.decode.draw_rule import Rule, SamplingParams
from valuetree.decode.methods.base import Asks, Method, sample_until
from valuetree.decode.next_tokens import BlockQuery, OptionsQuery
from valuetree.decode.requests import Steps
from valuetree.decode.tree import Node


class Greedy(Method):
    """Always takes the likeliest token."""

    @override
    def asks(self) -> Asks:
        return Asks(OptionsQuery(1))

    @override
    def decode(self, node: Node, search: Search) -> Steps[Node]:
        rule = Rule(top_k=1)
        search.sampled_with(rule)
        return search.extend(node, rule)


class Sample(Method, SamplingParams):
    """Samples each token from the policy."""

    @override
    def asks(self) -> Asks:
        return Asks(BlockQuery(self))

    @override
    def decode(self, node: Node, search: Search) -> Steps[Node]:
        rule = Rule.of(self)
        search.sampled_with(rule)
        return (
            self._in_one_block(node, search) if search.takes_blocks else search.extend(node, rule)
        )

    def _in_one_block(self, node: Node, search: Search) -> Steps[Node]:
        [node] = yield from sample_until([node], search, self)
        return node
