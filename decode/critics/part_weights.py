"""A critic's answers, with its parts weighted as each job asks."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from valuetree.decode.critics.base import Critic
from valuetree.decode.tree import Prefix
from valuetree.errors import ValuetreeError, refuse_nan
from valuetree.runtime.transfers import upload

Mixes = Sequence[Sequence[float] | None]
"""For each prefix, the weights of the parts. None stands for the trained ones."""


def mixed_values(critic: Critic, prefixes: Sequence[Prefix], mixes: Mixes) -> list[float]:
    """The critic's value of each prefix."""
    values = (critic.values(prefixes).cpu().numpy() * _weights(critic, mixes)).sum(1).tolist()
    refuse_nan(values)
    return values


def mixed_advantages(
    critic: Critic, prefixes: Sequence[Prefix], tokens: Tensor, mixes: Mixes
) -> Tensor:
    """[prefixes, K]: what each of K next tokens would add to that value."""
    require_token_head(critic)
    weights = upload(_weights(critic, mixes).astype(np.float32), tokens.device)
    return (critic.advantages(prefixes, tokens).to(tokens.device) * weights[:, None]).sum(2)


def require_token_head(critic: Critic) -> None:
    """Refuse a critic that cannot tell what each next token would add."""
    if "token head" not in critic.abilities:
        raise ValuetreeError("this critic has no all-token head: `valuetree fit-critic` adds one")


def _weights(critic: Critic, mixes: Mixes) -> np.ndarray:
    """[prefixes, parts], or one row for all."""
    if not any(mixes):
        return np.array([critic.weights])
    return np.array([mix or critic.weights for mix in mixes])
