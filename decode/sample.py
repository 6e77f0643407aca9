"""Greedy decoding and sampling."""

from __future__ import annotations

from typing import TYPE_CHECKING

from valuetree.decode.method import Filters, Method, Search, Steps
from valuetree.decode.tree import Node

if TYPE_CHECKING:
    from valuetree.decode.models import Models


class Greedy(Method):
    def decode(self, models: Models, node: Node, search: Search) -> Steps[Node]:
        while not node.done:
            [[(token, _)]] = yield from models.best([node], 1)
            node = node.child(token)
        return node


class Sample(Method, Filters):
    def decode(self, models: Models, node: Node, search: Search) -> Steps[Node]:
        while not node.done:
            [node] = yield from models.draw([node], search.rng, self)
        return node
