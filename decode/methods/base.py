"""What a decoding method is: typed settings and a generator."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Literal

from valuetree.decode.prefix import Node
from valuetree.decode.queries import Guide, SamplingParams, Steps
from valuetree.decode.search import Search
from valuetree.runtime.settings import Settings

Need = Literal[
    "critic", "token head", "reward", "scale", "ranking", "reference", "amateur", "logits"
]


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


def ranking_needs(guide: Guide | None) -> set[Need]:
    """Of a method that orders texts by a guide."""
    if guide == "reward":
        return {"reward", "ranking"}
    return {guide} if guide else set()


def sample_until(
    growing: list[Node],
    search: Search,
    params: SamplingParams,
    pause: Callable[[Node, int], bool] | None = None,
) -> Steps[list[Node]]:
    """Sample on from each node until it is finished, or `pause(node, its new tokens)` is true.

    The nodes are returned in the order in which they stopped.
    """
    stopped: list[Node] = []
    length = 0
    while growing:
        children = yield from search.sample(growing, params)
        length += 1
        growing = []
        for child in children:
            stops = child.done or (pause is not None and pause(child, length))
            (stopped if stops else growing).append(child)
    return stopped
