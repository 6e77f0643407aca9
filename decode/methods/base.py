"""What a decoding method is: typed settings and a generator."""

from abc import abstractmethod
from collections.abc import Sequence
from math import exp
from random import Random
from typing import Literal

from valuetree.decode.queries import Search, Steps
from valuetree.decode.tree import Node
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
