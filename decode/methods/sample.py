"""Greedy decoding and sampling."""

from valuetree.decode.methods.base import Method
from valuetree.decode.prefix import Node
from valuetree.decode.queries import SamplingParams, Search, Steps


class Greedy(Method):
    def decode(self, node: Node, search: Search) -> Steps[Node]:
        while not node.done:
            [[token]] = yield from search.best([node], 1)
            node = node.child(token)
            search.decide(node)
        return node


class Sample(Method, SamplingParams):
    def decode(self, node: Node, search: Search) -> Steps[Node]:
        while not node.done:
            [node] = yield from search.sample([node], self)
            search.decide(node)
        return node
