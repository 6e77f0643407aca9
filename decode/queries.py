"""All that a method may ask of the models. Equal queries from many searches are answered in one batch."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import Field

from valuetree.decode.prefix import Node, Prefix
from valuetree.runtime.settings import Fraction, Positive, Settings

if TYPE_CHECKING:
    from torch import Tensor

Guide = Literal["critic", "reward"]
Mass = Annotated[float, Field(gt=0, le=1)]
Logits = Callable[[Literal["policy", "reference", "amateur"]], "Tensor"]
"""Gives a model's logits [nodes, vocabulary] for the batch in hand."""
Scorer = Callable[[Logits], "Tensor"]
"""Turns logits into the scores [nodes, vocabulary] by which the next token is chosen."""


def policy_logits(logits: Logits) -> Tensor:
    return logits("policy")


class SamplingParams(Settings):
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


class Options(NamedTuple):
    """A node's likeliest next tokens, best first."""

    tokens: list[int]
    probabilities: list[float]
    log_ratios: list[float]
    """log p - log p_ref of each token; zeros where there is no reference model."""


NO_OPTIONS = Options([], [], [])


@dataclass(frozen=True)
class OptionsQuery:
    k: int
    temperature: float


@dataclass(frozen=True)
class ValueQuery:
    guide: Guide


@dataclass(frozen=True)
class SampleQuery:
    params: SamplingParams
    scorer: Scorer


@dataclass(frozen=True)
class BestQuery:
    k: int
    scorer: Scorer


@dataclass(frozen=True)
class LikenessQuery:
    pass


@dataclass(frozen=True)
class AdvantagesQuery:
    pass


Query = OptionsQuery | ValueQuery | AdvantagesQuery | SampleQuery | BestQuery | LikenessQuery


class Request(NamedTuple):
    """A query about some nodes. It is answered by a list with an entry for each."""

    query: Query
    nodes: Sequence[Node]
    details: Sequence[Any] = ()
    """What else the query needs for each node, such as a seed."""


T = TypeVar("T")
Steps = Generator[Request, Any, T]
_VALUES = {"critic": ValueQuery("critic"), "reward": ValueQuery("reward")}


@dataclass
class Search:
    """One sample's random stream, and its way to the models: call these methods with `yield from`."""

    rng: Random
    kl_coef: float = 0.0
    gamma: float = 1.0
    recording: bool = False
    trees: list[dict[str, Any]] = field(default_factory=list)
    """While recording, a tree search adds the tree behind each token."""
    remaining: Callable[[Search], Steps[Any]] | None = None
    """Does the rest of the work in hand on a copy of its state. A method that sets it gets prefetch."""
    decided: Sequence[Prefix] = ()

    def decide(self, *nodes: Node) -> None:
        """Promise that the result goes on from one of these nodes, so that the text they share can be streamed."""
        self.decided = [node.prefix for node in nodes]

    def options(self, node: Node, k: int, temperature: float = 1.0) -> Steps[Options]:
        """The k likeliest next tokens, with probabilities over the whole vocabulary."""
        query = OptionsQuery(k, temperature)
        options = node.prefix.answers.get(query)
        if options is None:
            [options] = yield Request(query, [node])
        return options

    def value(self, node: Node, guide: Guide = "critic") -> Steps[float]:
        """The critic's value of the node, or the normalised reward of its text."""
        value = node.prefix.answers.get(_VALUES[guide])
        if value is None:
            [value] = yield Request(_VALUES[guide], [node])
        return value

    def values(self, nodes: Sequence[Node], guide: Guide = "critic") -> Steps[list[float]]:
        """`value` for several nodes at once."""
        query = _VALUES[guide]
        unknown = [node for node in nodes if query not in node.prefix.answers]
        if unknown:
            yield Request(query, unknown)
        return [node.prefix.answers[query] for node in nodes]

    def sample(
        self,
        nodes: Sequence[Node],
        params: SamplingParams | None = None,
        scorer: Scorer = policy_logits,
        **sampling: Any,
    ) -> Steps[list[Node]]:
        """One sampled child of each node. `sampling` takes temperature, top_k, top_p, min_p and typical_p."""
        params = params or SamplingParams.parse(sampling)
        seeds = [self.rng.getrandbits(64) for _ in nodes]
        return (yield Request(SampleQuery(params, scorer), nodes, seeds)) if nodes else []

    def best(self, nodes: Sequence[Node], k: int, scorer: Scorer = policy_logits) -> Steps[list[dict[int, float]]]:
        """Each node's k best next tokens with their scores, leaving out those scored minus infinity."""
        return (yield Request(BestQuery(k, scorer), nodes))

    def advantages(self, node: Node, tokens: Sequence[int]) -> Steps[list[float]]:
        """What each of these next tokens would add to the critic's value, from its one pass over the node."""
        return (yield Request(AdvantagesQuery(), [node], [tokens]))[0]

    def likeness(self, nodes: Sequence[Node]) -> Steps[list[float]]:
        """The largest cosine between the policy's state at each node and at any earlier token."""
        return (yield Request(LikenessQuery(), nodes))
