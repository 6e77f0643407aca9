"""What the engine sees of a policy: anything that proposes next tokens."""

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol, TypeGuard

from valuetree.decode.backends.runner import Runner
from valuetree.decode.next_tokens import Block, BlockQuery, Options, OptionsQuery
from valuetree.decode.tree import Prefix

PolicyAbility = Literal["options", "blocks"]


class Policy(Protocol):
    """A model that continues texts. Each call takes a batch, with a query for each prefix."""

    @property
    def abilities(self) -> frozenset[PolicyAbility]:
        """What it can do besides sampling. A method that needs more is refused."""

    @property
    def caches(self) -> Mapping[str, Runner]:
        """The networks that it runs here, by the names under which their cost is reported."""

    @property
    def base(self) -> "Policy":
        """The policy that it wraps, or itself. Requests with one base share a batch."""

    def read(self, prefixes: Sequence[Prefix]) -> None:
        """Do at once the work that any query about these prefixes will need."""

    def options(self, prefixes: Sequence[Prefix], queries: Sequence[OptionsQuery]) -> list[Options]:
        """Each prefix's likeliest next tokens. It needs the ability `options`."""


class BlockPolicy(Policy, Protocol):
    """A policy with the ability `blocks`. It is far away, so that every call has a cost."""

    def extend(
        self, prefixes: Sequence[Prefix], queries: Sequence[BlockQuery], seeds: Sequence[int]
    ) -> list[Block]:
        """A block of sampled tokens after each prefix."""

    def send_for(self, prefixes: Sequence[Prefix], queries: Sequence[OptionsQuery]) -> None:
        """Begin on these `options`, so that the caller can do other work until it needs them."""


def is_far(policy: Policy) -> TypeGuard[BlockPolicy]:
    """Whether it has the ability `blocks`."""
    return "blocks" in policy.abilities
