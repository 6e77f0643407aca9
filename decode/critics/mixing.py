"""A critic's answers, with its parts weighted as each job asks."""

from collections.abc import Sequence
from operator import mul

import torch

from valuetree.decode.critics.base import Critic
from valuetree.decode.policies.from_logits import refuse_nan
from valuetree.decode.prefix import Prefix
from valuetree.decode.queries import Outlook
from valuetree.errors import ValuetreeError
from valuetree.runtime.batching import padded


def mixed_values(
    critic: Critic, prefixes: Sequence[Prefix], mixes: Sequence[Sequence[float] | None]
) -> list[float]:
    """The critic's value of each prefix, with its parts mixed for each."""
    trained = critic.weights
    pairs = zip(mixes, critic.values(prefixes).tolist(), strict=True)
    values = [sum(map(mul, mix or trained, parts)) for mix, parts in pairs]
    refuse_nan(values)
    return values


def outlooks(
    critic: Critic,
    prefixes: Sequence[Prefix],
    tokens: Sequence[Sequence[int]],
    mixes: Sequence[Sequence[float] | None],
    goal_apart: bool,
) -> list[Outlook]:
    """What the critic expects of each prefix's `tokens`, with its parts mixed for each prefix."""
    if "token head" not in critic.abilities:
        raise ValuetreeError("this critic has no all-token head: `valuetree fit-critic` adds one")
    table = padded(tokens, torch.device("cpu"))["input_ids"]
    weights = torch.tensor([mix or critic.weights for mix in mixes], dtype=torch.float32)
    if not (goal_apart and "goal" in critic.abilities):
        mixed = (critic.advantages(prefixes, table).cpu() @ weights[:, :, None])[..., 0]
        refuse_nan([float(mixed.sum())])
        return [Outlook(row[: len(own)]) for row, own in zip(mixed.tolist(), tokens, strict=True)]

    logits, changes = (each.cpu() for each in critic.goal_logits(prefixes, table))
    refuse_nan([float(logits.sum() + changes.sum())])
    others = (changes[..., 1:] @ weights[:, 1:, None])[..., 0]
    shares = weights[:, 0] / critic.weights[0]
    columns = (each.tolist() for each in (others, logits, changes[..., 0], shares))
    return [
        Outlook(other[: len(own)], logit, change[: len(own)], share)
        for own, other, logit, change, share in zip(tokens, *columns, strict=True)
    ]
