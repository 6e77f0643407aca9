"""What a search asks of the engine. A request's type fixes what comes with it, and what comes back.

Options and values depend on the prefix alone, so they are left on it. The engine leaves any other
answer in the request's `found`.
"""

from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from typing_extensions import override

from valuetree.decode.draw_rule import Choice, Rule
from valuetree.decode.next_tokens import Block, BlockQuery, OptionsQuery
from valuetree.decode.tree import Node, Prefix

if TYPE_CHECKING:
    from torch import Tensor

Guide = Literal["critic", "reward"]
Role = Literal["policy", "critic", "reward", "ranking"]
"""Who answers a request."""
Logits = Callable[[Literal["policy", "reference", "amateur"]], "Tensor"]
"""Gives a model's logits [prefixes, vocabulary] for the batch in hand."""
Scorer = Callable[[Logits], "Tensor"]
"""Turns logits into the scores [prefixes, vocabulary] by which the next token is chosen."""
Pause = Callable[[Node, int], bool]
"""Given a node and the number of tokens that led to it, whether to stop there."""


@dataclass(slots=True, eq=False)
class Request:
    """A question about some prefixes."""

    role: Role
    prefixes: Sequence[Prefix]

    @property
    def key(self) -> Hashable:
        """Under what the answer is left on its prefix, if it is."""
        return None


@dataclass(slots=True, eq=False)
class PromptRequest(Request):
    """Read the first `length` tokens of a long prompt."""

    length: int


@dataclass(slots=True, eq=False)
class OptionsRequest(Request):
    """The prefix's likeliest next tokens."""

    query: OptionsQuery

    @property
    @override
    def key(self) -> Hashable:
        return self.query


@dataclass(slots=True, eq=False)
class ValuesRequest(Request):
    """A number for each prefix's text."""

    @property
    @override
    def key(self) -> Hashable:
        return self.role


@dataclass(slots=True, eq=False)
class AdvantagesRequest(Request):
    """What each of these next tokens would add to the prefix's value."""

    tokens: Sequence[int]
    found: list[float] = field(init=False)


@dataclass(slots=True, eq=False)
class BlocksRequest(Request):
    """From a server, several sampled tokens after each prefix."""

    query: BlockQuery
    seeds: Sequence[int]
    found: list[Block] = field(init=False)


@dataclass(slots=True, eq=False)
class ScoredRequest(Request):
    """Each prefix's `k` best next tokens by a method's own scores, or with a `seed` one drawn."""

    scorer: Scorer
    k: int
    seed: int | None = None
    found: list[dict[int, float]] = field(init=False)


@dataclass(slots=True, eq=False)
class LikenessRequest(Request):
    """The largest cosine between the policy's state at each prefix and at any earlier token."""

    found: list[float] = field(init=False)


@dataclass(slots=True, eq=False)
class RecordsRequest(Request):
    """For the explorer: how the rule steers the token after each prefix."""

    rule: Rule
    found: list[dict[str, Any]] = field(init=False)


@dataclass(slots=True, eq=False)
class DivergenceRequest(Request):
    """How far a text's tokens, whose positions these are, were drawn from the untrained model."""

    sampling: Rule | None
    """If all were sampled from the policy, the rule."""
    choices: Sequence[Choice]
    """How each was drawn, if that was noted."""
    nats: float = field(init=False)
    """The sum of each draw's KL(q, p)."""
    log_ratio: float = field(init=False)
    """The sum of log q - log p of the text's own tokens."""


@dataclass(slots=True, eq=False)
class Run:
    """One text that grows by a rule, a token a step, with no return to its method in between."""

    node: Node
    """As far as the host has read its tokens."""
    rule: Rule
    seed: int
    first: int
    last: int
    """The depth at which it began, and the greatest that it may reach."""
    pause: Pause | None = None
    logprobs: list[float] | None = None
    choices: list[Choice] | None = None
    """Where to note each draw, if anywhere."""
    ahead: Prefix | None = None
    """The position after `node`, while its token is still on the device."""
    stopped: bool = False
    met_nan: bool = False

    def close(self) -> None:
        """Let go of its text, since the token loop may still hold the run itself."""
        self.stopped = True
        self.ahead = None
        del self.node


@dataclass(slots=True, eq=False)
class RunsRequest(Request):
    """Grow each run until it stops."""

    runs: list[Run]
    decides: bool = False
    """Whether its one run is part of the result, and so may be streamed."""


T = TypeVar("T")
Steps = Generator[Request, None, T]
