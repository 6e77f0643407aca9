"""What a policy is asked about the tokens after a prefix, and the forms of its answers.

Queries are tuples, since the engine hashes one for every answer that it keeps.
"""

from collections.abc import Sequence
from typing import NamedTuple

from valuetree.decode.draw_rule import SamplingParams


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
