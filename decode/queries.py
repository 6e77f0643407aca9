"""The questions that a search can put to the models, and the forms of their answers.

Queries are tuples, since the engine hashes one for every answer that it keeps.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import Field

from valuetree.decode.prefix import Prefix
from valuetree.runtime.settings import Fraction, Positive, Settings

if TYPE_CHECKING:
    from torch import Tensor

Guide = Literal["critic", "reward"]
Role = Literal["policy", "critic", "reward", "ranking", "divergence"]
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


class OptionsQuery(NamedTuple):
    """A prefix's `k` likeliest next tokens. The answer is `Options`."""

    k: int
    temperature: float = 1.0
    banned: frozenset[int] = frozenset()
    before_proxy: bool = False
    """Under a proxy, take the tokens that were the likeliest before it steered."""


class Options(NamedTuple):
    """A prefix's likeliest next tokens, best first."""

    tokens: list[int]
    probabilities: list[float]
    """At the query's temperature, over the whole vocabulary."""
    logprobs: list[float]
    """At temperature 1."""
    proxy_terms: Sequence[float] = ()
    """Under a proxy, what it added to each log-probability."""
    log_ratios: Sequence[float] = ()
    """log p - log p_ref of each token, if the job has a reference model."""

    def logprobs_before_proxy(self) -> list[float]:
        """The steered model's own log-probabilities."""
        if not self.proxy_terms:
            return self.logprobs
        return [own - term for own, term in zip(self.logprobs, self.proxy_terms, strict=True)]


NO_OPTIONS = Options([], [], [])


class SampleQuery(NamedTuple):
    """One next token, drawn with the seed in the request's details. The answer is `Drawn`."""

    params: SamplingParams
    banned: frozenset[int] = frozenset()
    keep_logprob: bool = False


class Drawn(NamedTuple):
    """A sampled token."""

    token: int
    logprob: float = 0.0
    """At the sampling temperature and before any filter, if it was asked for."""


KL_CANDIDATES = 20
"""How many of a server's likeliest tokens a sampled token's KL is measured among."""


class BlockQuery(NamedTuple):
    """Several next tokens, drawn with the seed in the request's details. The answer is `Block`."""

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


class ScoredQuery(NamedTuple):
    """Next tokens by a method's own scores: the `k` best, or with `k` 0 one that is drawn."""

    scorer: Scorer
    k: int


class LikenessQuery(NamedTuple):
    """The largest cosine between the policy's state at a prefix and at any earlier token."""


class ValueQuery(NamedTuple):
    """A number for a prefix's text."""

    role: Role


class AdvantagesQuery(NamedTuple):
    """What each of the tokens in the request's details would change. The answer is `Outlook`."""

    goal_apart: bool = False
    """Give a goal critic's chance of the goal apart from its other parts."""


class Outlook(NamedTuple):
    """What a critic expects of some next tokens, from its one pass over the text before them."""

    advantages: list[float]
    """What each adds to the value. If the goal is given apart, that is by the other parts."""
    goal_logit: float | None = None
    """The logit of the chance that the text meets the goal if it goes on unsteered."""
    goal_changes: Sequence[float] = ()
    """What each token adds to that logit."""
    goal_weight: float = 1.0
    """The goal's weight in the job's mix, as a share of its trained weight."""


class Choice(NamedTuple):
    """The chances with which a method drew one token among some options."""

    options: Options
    chances: list[float]


class DivergenceQuery(NamedTuple):
    """KL(q, p) of the token after a prefix, where p is the untrained model.

    q is the policy under `sampling`, or else the `Choice` in the request's details.
    """

    sampling: SampleQuery | None


Query = (
    OptionsQuery
    | SampleQuery
    | BlockQuery
    | ScoredQuery
    | LikenessQuery
    | ValueQuery
    | AdvantagesQuery
    | DivergenceQuery
)


class Request(NamedTuple):
    """A query about some prefixes. It is answered by a list with an entry for each."""

    role: Role
    query: Query
    prefixes: Sequence[Prefix]
    details: Sequence[Any] = ()
    """What else the query needs for each prefix, such as a seed."""


T = TypeVar("T")
Steps = Generator[Request, Any, T]
