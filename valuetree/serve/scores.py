"""Tokens' log-probabilities and values, from the states that decoding has left in the caches."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from valuetree.decode.critics.mixing import mixed_values
from valuetree.decode.engine.jobs import JobSettings
from valuetree.decode.policies.local import LocalPolicy
from valuetree.decode.queries import refuse_nan
from valuetree.decode.sampling import best
from valuetree.decode.tree import Prefix
from valuetree.errors import ValuetreeError
from valuetree.runtime.batching import logit_slices

_IMPOSSIBLE = -9999.0  # JSON has no infinity, so OpenAI writes this.


class Chance(NamedTuple):
    """How likely the model itself found a token, before any steering or temperature."""

    logprob: float
    likeliest: dict[int, float]
    """Best first."""


@torch.inference_mode()
def completion_chances(model: LocalPolicy, path: Sequence[Prefix], count: int) -> list[Chance]:
    """Of each position's token, with `count` alternatives."""
    chances = []
    for part in logit_slices(len(path), model.caches["policy"].device):
        parents = [cast(Prefix, prefix.parent) for prefix in path[part]]
        tokens = [prefix.token for prefix in path[part]]
        chances += _chances(model.logits(parents, frozenset()), tokens, count)
    return chances


@torch.inference_mode()
def prompt_chances(model: LocalPolicy, root: Prefix, count: int) -> list[Chance | None]:
    """Of each token of the prompt that ends at `root`. Nothing predicts the first."""
    chances: list[Chance | None] = [None]
    for logits in model.prompt_logits(root):
        tokens = root.task.ids[len(chances) : len(chances) + len(logits)]
        chances += _chances(logits, tokens, count)
    return chances


def _chances(logits: Tensor, tokens: Sequence[int], count: int) -> list[Chance]:
    logprobs = logits.log_softmax(1).clamp_(min=_IMPOSSIBLE)
    own = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0].tolist()
    refuse_nan(own)
    top, ids = (each[:, :count].tolist() for each in best(logprobs, max(count, 1)))
    likeliest = (dict(zip(*row, strict=True)) for row in zip(ids, top, strict=True))
    return list(map(Chance, own, likeliest))


@torch.inference_mode()
def values(settings: JobSettings, path: Sequence[Prefix]) -> list[float]:
    """The critic's value of the text up to each position."""
    critic = settings.roles.critic
    assert critic is not None, "a request for values has a critic"
    if not path:
        return []
    if critic.vocabulary and max(prefix.token for prefix in path) >= critic.vocabulary:
        raise ValuetreeError("the model wrote a token that the critic cannot read, or value")
    return mixed_values(critic, path, [settings.mix] * len(path))
