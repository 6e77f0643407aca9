"""What a decoding method is: typed settings and a generator."""

from abc import abstractmethod
from typing import Literal, NamedTuple

from valuetree.decode.context import Search
from valuetree.decode.draw_rule import Rule, SamplingParams
from valuetree.decode.next_tokens import Query
from valuetree.decode.requests import Guide, Pause, Steps
from valuetree.decode.tree import Node
from valuetree.runtime.settings import Settings

Need = Literal[
    "critic", "token head", "reward", "scale", "ranking", "reference", "amateur", "logits"
]

_BLOCK_OF_UNKNOWN_LENGTH = 64


class Asks(NamedTuple):
    """What a method asks of the policy, by which a server that cannot answer is refused early."""

    query: Query | None = None
    """Its most demanding query. With none, a server refuses what it must when it is asked."""
    texts: int = 1
    """How many texts one sample grows at a time."""


class Method(Settings):
    """A way to continue a prompt. Its fields are its flags."""

    @abstractmethod
    def decode(self, node: Node, search: Search) -> Steps[Node]:
        """Write one sample, from the prompt's node to a finished one, by asking `search`."""

    def needs(self) -> set[Need]:
        """What it asks besides the policy.

        `scale` normalises the reward's values, and `ranking` allows `search.ranks` by the reward.
        `logits` is a look inside the policy's model, which a proxy or a server cannot give.
        """
        return set()

    def asks(self) -> Asks:
        """What it asks of the policy."""
        return Asks()


def ranking_needs(guide: Guide | None) -> set[Need]:
    """Of a method that orders texts by a guide."""
    if guide == "reward":
        return {"reward", "ranking"}
    return {guide} if guide else set()


def sample_until(
    nodes: list[Node],
    search: Search,
    params: SamplingParams,
    pause: Pause | None = None,
    longest: int | None = None,
) -> Steps[list[Node]]:
    """Sample on from each node to its end, for `longest` tokens, or until `pause` is true."""
    if search.takes_blocks:
        return _sample_in_blocks(nodes, search, params, pause, longest)
    return search.grow(nodes, Rule.of(params), longest, pause)


def _sample_in_blocks(
    nodes: list[Node],
    search: Search,
    params: SamplingParams,
    pause: Pause | None,
    longest: int | None,
) -> Steps[list[Node]]:
    """The same, by blocks that are cut where they pause."""
    size = longest or (_BLOCK_OF_UNKNOWN_LENGTH if pause else None)
    growing = [(node, 0) for node in nodes]
    stopped: list[tuple[Node, int]] = []
    while growing:
        paths = yield from search.blocks([node for node, _ in growing], params, size)
        lengths = [length for _, length in growing]
        growing = []
        for path, before in zip(paths, lengths, strict=True):
            for length, node in enumerate(path, before + 1):
                if node.done or length == longest or (pause and pause(node, length)):
                    stopped.append((node, length))
                    break
            else:
                growing.append((path[-1], before + len(path)))
    return [node for node, _ in sorted(stopped, key=lambda pair: pair[1])]
