"""What a decoding method is: typed settings and a generator.

`decode` runs one sample. Whenever it needs a network it says `yield from models...`, and the engine
answers many samples' questions in one batch. Method modules import no torch, so that `--help` is quick.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from math import exp
from random import Random
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import Field

from valuetree.core.settings import Fraction, Positive, Settings
from valuetree.decode.tree import Node

if TYPE_CHECKING:
    from valuetree.decode.models import Models

T = TypeVar("T")
Query = tuple[Any, ...]
"""A function of a list of items, then its other arguments. Equal queries are answered in one call."""
Steps = Generator[tuple[Query, Sequence[Any]], Any, T]
Guide = Literal["critic", "reward"]
Need = Literal["critic", "reward", "scale", "reference", "amateur"]
Mass = Annotated[float, Field(gt=0, le=1)]


@dataclass
class Search:
    """What belongs to one sample."""

    rng: Random
    recording: bool = False
    trees: list[dict[str, Any]] = field(default_factory=list)
    """While recording, a tree search adds the tree behind each token."""


class Method(Settings):
    @abstractmethod
    def decode(self, models: Models, node: Node, search: Search) -> Steps[Node]:
        """From the prompt's node to a finished one. Rebind `node` on the way, so that the tree behind is freed."""

    def needs(self) -> set[Need]:
        """What it asks besides the policy. `scale` is the reward's normalisation."""
        return set()

    def positions(self, tokens: int) -> int:
        """About how many positions one search keeps alive in each network."""
        return tokens


class Filters(Settings):
    """How a token is sampled."""

    temperature: Positive = 1.0
    """Divides the logits before sampling."""
    top_k: Annotated[int, Field(ge=0)] = 0
    """Keep the k likeliest tokens; 0 keeps all."""
    top_p: Mass = 1.0
    """Keep the likeliest tokens that together hold this probability."""
    min_p: Fraction = 0.0
    """Keep tokens at least this share as likely as the likeliest."""
    typical_p: Mass = 1.0
    """Keep the tokens nearest to the expected surprise that together hold this probability."""


def softmax_choice(logits: Sequence[float], rng: Random) -> int:
    """An index, with probability proportional to exp(logit)."""
    top = max(logits)
    return rng.choices(range(len(logits)), [exp(logit - top) for logit in logits])[0]
