"""What a search says in its questions to the models, and the forms of their answers.

Queries are tuples, since the engine hashes one for every answer that it keeps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import isnan
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

from pydantic import Field

from valuetree.errors import ValuetreeError
from valuetree.runtime.settings import Fraction, Positive, Settings

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor

Guide = Literal["critic", "reward"]
Role = Literal["policy", "critic", "reward", "ranking"]
"""Who answers a request."""
Mass = Annotated[float, Field(gt=0, le=1)]
Logits = Callable[[Literal["policy", "reference", "amateur"]], "Tensor"]
"""Gives a model's logits [prefixes, vocabulary] for the batch in hand."""
Scorer = Callable[[Logits], "Tensor"]
"""Turns logits into the scores [prefixes, vocabulary] by which the next token is chosen."""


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


class OptionsQuery(NamedTuple):
    """A prefix's `k` likeliest next tokens. The answer is `Options`."""

    k: int
    temperature: float = 1.0
    banned: frozenset[int] = frozenset()


class Options(NamedTuple):
    """A prefix's likeliest next tokens, best first."""

    tokens: list[int]
    probabilities: list[float]
    """At the query's temperature, over the whole vocabulary."""
    logprobs: list[float]
    """At temperature 1."""
    unsteered: Sequence[float] = ()
    """Under a proxy, the steered model's own logits."""
    log_ratios: Sequence[float] = ()
    """log p - log p_ref of each token, if the job has a reference model."""


NO_OPTIONS = Options([], [], [])


KL_CANDIDATES = 20
"""How many of a server's likeliest tokens a sampled token's KL is measured among."""


class BlockQuery(NamedTuple):
    """Several next tokens, drawn by a server. The answer is `Block`."""

    params: SamplingParams
    banned: frozenset[int] = frozenset()
    length: int | None = None
    """The most tokens to draw. None goes on to the end of the text."""
    keep_options: bool = False


class Block(NamedTuple):
    """One sampled token or more."""

    tokens: list[int]
    options: Sequence[Options] = ()
    """The `KL_CANDIDATES` likeliest before each token, if they were asked for and given."""


Query = OptionsQuery | BlockQuery


class Choice(NamedTuple):
    """How one token was drawn among some candidates."""

    tokens: Sequence[int] | ndarray
    own: Sequence[float] | ndarray
    """The model's own logits. Minus infinity marks a place that holds no candidate."""
    logits: Sequence[float] | ndarray
    """What they were drawn by. Any past the end of these had no chance."""


def nan_error() -> ValuetreeError:
    """NaN ends a job, which would otherwise go on at random."""
    return ValuetreeError(
        "a model returned NaN: check its weights, or try --dtype float32 or bfloat16"
    )


def refuse_nan(numbers: Sequence[float]) -> None:
    """Raise `nan_error` if there is one among the numbers."""
    if isnan(sum(numbers)):
        raise nan_error()
