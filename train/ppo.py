"""One step of PPO (Schulman et al. 2017): rollout, score, advantages, update.

Tables have a row for each of B episodes, of at most T tokens. Two things depart from the textbook, for search's sake:
the score's scale is fixed once, and the value of the finished text is trained too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from valuetree.runtime.batching import logit_slices
from valuetree.train import losses
from valuetree.train.fit_critic import update_critic
from valuetree.train.rollouts import Episode, flatten
from valuetree.train.settings import PpoSettings
from valuetree.train.trainer import Trainer


@dataclass(frozen=True)
class Rollout:
    """A step's episodes, and what the models said of them before the update. Each table is [B, T]."""

    episodes: list[Episode]
    mask: Tensor
    logprobs: Tensor
    reference_logprobs: Tensor
    values: Tensor
    """[B, T, parts]. Zeros at `value_lam` 1, where the critic's targets do not depend on them."""


def rollout(trainer: Trainer, step: int) -> Rollout:
    """Sample and score the episodes, and read them with the models. No weight changes."""
    settings, episodes = cast(PpoSettings, trainer.settings), trainer.sample(step)
    mask = pad_sequence([torch.ones(len(episode.tokens)) for episode in episodes], batch_first=True)
    if trainer.networks.settings.dtype == "float32":
        logprobs = pad_sequence([torch.tensor(episode.logprobs) for episode in episodes], batch_first=True)
    else:  # The sampler's rounding would show up as KL.
        logprobs = trainer.logprobs(trainer.policy, episodes)
    values = (
        trainer.values(episodes)[:, :-1] if settings.value_lam < 1 else torch.zeros(*mask.shape, len(trainer.heads))
    )
    return Rollout(episodes, mask, logprobs, trainer.logprobs(trainer.reference, episodes), values)


def update(trainer: Trainer, step: int, rollout: Rollout) -> dict[str, Any]:
    """Update the critic and then the policy, and return the step's figures."""
    settings, episodes, mask = cast(PpoSettings, trainer.settings), rollout.episodes, rollout.mask

    # Score: the last token gets each part of the normalised reward, and every token pays the first part for its KL.
    scores, kl_coefs = trainer.scores(episodes), [settings.kl_coef / trainer.scale.mix[0]] + [0] * len(trainer.heads)
    rewards, targets = torch.zeros_like(mask), []
    for part, weight in enumerate(trainer.scale.mix):
        own = losses.token_rewards(rollout.logprobs, rollout.reference_logprobs, scores[:, part], mask, kl_coefs[part])
        returns = losses.returns(own, rollout.values[..., part] * mask, mask, settings.gamma, settings.value_lam)
        targets.append(losses.value_targets(returns, scores[:, part], mask))
        rewards += weight * own

    # The critic goes first: its pass yields the values that advantages need, which spares a pass of their own.
    values, critic_figures = update_critic(trainer, step, episodes, torch.stack(targets, 2))

    # Advantages: GAE, whitened over the whole step.
    advantages = losses.whiten(losses.gae(rewards, values[:, :-1] * mask, mask, settings.gamma, settings.lam), mask)

    # The policy: the clipped loss.
    backward = partial(policy_backward, trainer, rollout.logprobs, advantages, settings.clip_range)
    policy_figures = trainer.optimizer.run_epochs(step, episodes, backward, [trainer.policy])

    kl = (rollout.logprobs - rollout.reference_logprobs).sum(1).mean().item()
    return trainer.describe(episodes) | {"kl": kl} | critic_figures | policy_figures


def policy_backward(
    trainer: Trainer,
    old_logprobs: Tensor,
    advantages: Tensor,
    clip_range: float,
    batch: Sequence[Episode],
    minibatch: Sequence[Episode],
    epoch: int,
) -> Mapping[str, float]:
    """Add a microbatch's part of the gradient of the minibatch's mean clipped loss."""
    count = sum(len(episode.tokens) for episode in minibatch)
    old, advantages = (flatten(table, batch).to(trainer.device) for table in (old_logprobs, advantages))
    hidden, tokens = trainer.policy_states(trainer.policy, batch)
    # The loss is a sum over tokens, so each slice's logits can be used and dropped before the next are made.
    states, sums = hidden.detach().requires_grad_(), torch.zeros(4, device=trainer.device)
    for part in logit_slices(len(tokens), trainer.device):
        logprobs, entropy = losses.logprobs_and_entropy(trainer.logits(trainer.policy, states[part]), tokens[part])
        loss, clipped = losses.clipped_policy_loss(logprobs, old[part], advantages[part], clip_range)
        (loss.sum() / count).backward()
        sums += torch.stack([loss.sum(), clipped.sum(), entropy, (logprobs - old[part]).exp().sum()]).detach()
    hidden.backward(states.grad)
    return dict(zip(("loss/policy", "clip_fraction", "entropy", "ratio"), (sums / count).tolist(), strict=True))
