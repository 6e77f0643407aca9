"""The rule by which a token is drawn, and the record of one draw."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, NamedTuple

from pydantic import Field

from valuetree.runtime.settings import Fraction, Positive, Settings

if TYPE_CHECKING:
    from numpy import ndarray

Mass = Annotated[float, Field(gt=0, le=1)]


class SamplingParams(Settings):
    """How a token is sampled."""

    temperature: Positive = 1.0
    """Divides the logits before sampling."""
    top_k: Annotated[int, Field(ge=0)] = 0
    """Sample among this many of the likeliest tokens; 0 keeps all."""
    top_p: Mass = 1.0
    """Sample among the likeliest tokens that together hold this probability."""
    min_p: Fraction = 0.0
    """Sample among the tokens that are at least this share as likely as the likeliest."""
    typical_p: Mass = 1.0
    """Sample among the tokens nearest to the expected surprise that hold this probability."""


CANDIDATES = 50
"""How many of the large model's tokens a proxy weighs, unless a method asks for more."""
CONFIDENCE = 0.88


class Rule(NamedTuple):
    """How each token of a run is drawn: shortlist the model's likeliest, tilt, filter and draw."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    branching: int = 0
    """The size of the shortlist, where it does not follow from `top_k` and the proxy."""
    strength: float | None = None
    """How hard the critic steers. With None it is not asked."""
    confidence: float = CONFIDENCE
    without_proxy: bool = False

    @classmethod
    def of(cls, params: SamplingParams) -> Rule:
        """The rule of plain sampling."""
        return cls(params.temperature, params.top_k, params.top_p, params.min_p, params.typical_p)

    def width(self, has_proxy: bool) -> int:
        """The size of the shortlist, or 0 for the whole vocabulary."""
        return self.branching or (max(self.top_k, CANDIDATES) if has_proxy else self.top_k)


class Strengths(NamedTuple):
    """How hard one proxy steers. All but the first are for a critic that is not the job's."""

    proxy: float
    critic: float = 0.0
    confidence: float = CONFIDENCE
    mix: tuple[float, ...] | None = None


class Choice(NamedTuple):
    """How one token was drawn among some candidates."""

    tokens: Sequence[int] | ndarray
    own: Sequence[float] | ndarray
    """The model's own logits. Minus infinity marks a place that holds no candidate."""
    logits: Sequence[float] | ndarray
    """What they were drawn by. Any past the end of these had no chance."""
