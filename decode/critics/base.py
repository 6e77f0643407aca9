"""What the engine sees of a critic: anything that predicts the reward of an unfinished text."""

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

from torch import Tensor

from valuetree.decode.backends.runner import Runner
from valuetree.decode.tree import Prefix

CriticAbility = Literal["token head", "goal"]


class Critic(Protocol):
    """It answers for each part of its reward, and each job mixes the parts by its own weights."""

    @property
    def abilities(self) -> frozenset[CriticAbility]:
        """What it can do besides `values`. A method that needs more is refused."""

    @property
    def weights(self) -> Sequence[float]:
        """Of the parts, as it was trained."""

    @property
    def vocabulary(self) -> int | None:
        """It can read the token ids below this, if there is a limit."""

    @property
    def caches(self) -> Mapping[str, Runner]:
        """The networks that it runs here, by the names under which their cost is reported."""

    def values(self, prefixes: Sequence[Prefix]) -> Tensor:
        """[prefixes, parts], on the reward's normalised scale."""

    def advantages(self, prefixes: Sequence[Prefix], tokens: Tensor) -> Tensor:
        """[prefixes, K, parts]: what each of K next tokens adds. It needs a `token head`."""

    def goal_logits(self, prefixes: Sequence[Prefix], tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The logit [prefixes] of the chance of the `goal`, and `advantages` with that first."""
