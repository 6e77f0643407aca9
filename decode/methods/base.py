"""What a decoding method is: typed settings and a generator."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from itertools import compress, count
from math import exp
from random import Random
from typing import Literal

from valuetree.decode.prefix import Node
from valuetree.decode.queries import SamplingParams, Search, Steps
from valuetree.runtime.settings import Settings

Need = Literal["critic", "token head", "reward", "scale", "reference", "amateur"]


class Method(Settings):
    """A way to continue a prompt. Its fields are its flags."""

    @abstractmethod
    def decode(self, node: Node, search: Search) -> Steps[Node]:
        """Run one sample, from the prompt's node to a finished one, asking the models through `search`."""

    def needs(self) -> set[Need]:
        """What it asks besides the policy. `scale` is the reward's normalisation."""
        return set()


def softmax_choice(logits: Sequence[float], rng: Random) -> int:
    """An index, with probability proportional to exp(logit)."""
    top = max(logits)
    return rng.choices(range(len(logits)), [exp(logit - top) for logit in logits])[0]


def sample_until(
    growing: list[Node], search: Search, params: SamplingParams, pause: Callable[[Node, int], bool] | None = None
) -> Steps[list[Node]]:
    """Sample on from each node until it is finished, or `pause(node, its new tokens)`. They return as they stop."""
    stopped: list[Node] = []
    for length in count(1):
        growing = yield from search.sample(growing, params)
        stops = [each.done or bool(pause and pause(each, length)) for each in growing]
        stopped += compress(growing, stops)
        growing = [each for each, stop in zip(growing, stops, strict=True) if not stop]
        if not growing:
            break
    return stopped
