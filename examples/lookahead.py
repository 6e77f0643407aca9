"""Try a few tokens, sample on from each, and keep the one whose text the critic likes best."""

import valuetree


class Lookahead(valuetree.Method):
    width: int = 4
    """How many of the likeliest next tokens to try."""
    depth: int = 2
    """How many more tokens to sample after each, before asking the critic."""

    def needs(self):
        return {"critic"}

    def decode(self, node, search):
        while not node.done:
            options = yield from search.options(node, self.width)
            children = ends = [node.child(token) for token in options.tokens]
            for _ in range(self.depth):
                grown = iter(
                    (yield from search.sample([end for end in ends if not end.done], top_k=20))
                )
                ends = [end if end.done else next(grown) for end in ends]
            values = yield from search.values(ends)
            node = children[values.index(max(values))]
            search.decide(node)
        return node
