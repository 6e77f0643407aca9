"""PPO (Schulman et al. 2017): rollout, score, advantages, update.

Tables have a row for each of B episodes, of at most T tokens. Two things depart from the textbook,
for search's sake: the score's scale is fixed once, and the finished text's value is trained too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from valuetree.runtime.batching import logit_slices
from valuetree.storage.manifest import CriticRecord
from valuetree.train import losses
from valuetree.train.fit_critic import Objective, update_critic
from valuetree.train.policy import TrainablePolicy
from valuetree.train.rollouts import Episode, Rollout, flatten
from valuetree.train.settings import PpoSettings
from valuetree.train.stage import Sampling, Stage
from valuetree.train.trainer import Trainer

_POLICY_FIGURES = ("loss/policy", "clip_fraction", "entropy", "ratio")


@dataclass(frozen=True)
class PpoRollout(Rollout):
    """A step's episodes, and what the models said of them before the update, in tables [B, T]."""

    mask: Tensor
    logprobs: Tensor
    reference_logprobs: Tensor
    values: Tensor
    """[B, T, parts]. Zeros at `value_lam` 1, where the critic's targets do not depend on them."""


class PpoStage(Stage[PpoRollout]):
    """Steps that train the policy and its critic together."""

    trains_policy = True
    policy: TrainablePolicy

    def __init__(self, trainer: Trainer, settings: PpoSettings) -> None:
        policy = TrainablePolicy(trainer, settings.learning_rate)
        steps = range(1, settings.steps + 1)
        super().__init__(trainer, policy, steps, Sampling(settings.temperature))
        self.settings = settings

    def rollout(self, step: int) -> PpoRollout:
        """Sample and score the episodes, and read them with the models."""
        trainer = self.trainer
        episodes = trainer.sample(step, self.runner(), self.sampling.method(), keep_logprobs=True)
        mask = _table([[1.0] * len(episode.tokens) for episode in episodes])
        if trainer.placement.dtype == torch.float32:
            logprobs = _table([episode.logprobs for episode in episodes])
        else:  # The sampler's rounding would show up as KL.
            logprobs = self.policy.logprobs(episodes)
        if self.settings.value_lam < 1:
            values = trainer.critic.values(episodes)[:, :-1]
        else:
            values = torch.zeros(*mask.shape, len(trainer.critic.heads))
        reference_logprobs = self.policy.reference_logprobs(episodes)
        return PpoRollout(episodes, mask, logprobs, reference_logprobs, values)

    def update(self, step: int, rollout: PpoRollout) -> dict[str, Any]:
        """Update the critic and then the policy."""
        trainer = self.trainer
        episodes = rollout.episodes
        mask = rollout.mask
        rewards, targets = self._rewards_and_targets(rollout)

        # The critic goes first, since its pass also yields the values that advantages need.
        objective = Objective.everywhere(targets)
        values, critic_figures = update_critic(trainer, step, episodes, objective)

        values = values[:, :-1] * mask
        advantages = losses.gae(rewards, values, mask, self.settings.gamma, self.settings.lam)
        advantages = losses.whiten(advantages, mask)

        backward = partial(self.policy_backward, rollout.logprobs, advantages)
        policy_figures = trainer.optimizer.run_epochs(step, episodes, backward, [self.policy.model])

        kl = (rollout.logprobs - rollout.reference_logprobs).sum(1).mean().item()
        return trainer.describe(episodes) | {"kl": kl} | critic_figures | policy_figures

    def _rewards_and_targets(self, rollout: PpoRollout) -> tuple[Tensor, Tensor]:
        """The tokens' mixed rewards [B, T], and each head's targets [B, T + 1, parts].

        The last token gets each part's normalised score, and every token pays for its KL.
        """
        settings = self.settings
        mask = rollout.mask
        scores = self.trainer.scores(rollout.episodes)
        rewards = torch.zeros_like(mask)
        targets = []
        for part, weight in enumerate(self.trainer.scale.mix):
            # The first part carries the KL, at a price that its weight brings back to `kl_coef`.
            price = settings.kl_coef / weight if part == 0 else 0.0
            own = losses.token_rewards(
                rollout.logprobs, rollout.reference_logprobs, scores[:, part], mask, price
            )
            values = rollout.values[..., part] * mask
            returns = losses.returns(own, values, mask, settings.gamma, settings.value_lam)
            targets.append(losses.value_targets(returns, scores[:, part], mask))
            rewards += weight * own
        return rewards, torch.stack(targets, 2)

    def policy_backward(
        self,
        old_logprobs: Tensor,
        advantages: Tensor,
        batch: Sequence[Episode],
        minibatch: Sequence[Episode],
        epoch: int,
    ) -> Mapping[str, float]:
        """Add a microbatch's part of the gradient of the minibatch's mean clipped loss."""
        policy = self.policy
        device = self.trainer.placement.device
        count = sum(len(episode.tokens) for episode in minibatch)
        old = flatten(old_logprobs, batch).to(device)
        advantages = flatten(advantages, batch).to(device)
        hidden, tokens = policy.states(policy.model, batch)
        states = hidden.detach().requires_grad_()
        sums = torch.zeros(len(_POLICY_FIGURES), device=device)
        # The loss is a sum over tokens, so one slice's logits are dropped before the next are made.
        for part in logit_slices(len(tokens), device):
            logprobs, entropy = losses.logprobs_and_entropy(
                policy.logits(policy.model, states[part]), tokens[part]
            )
            loss, clipped = losses.clipped_policy_loss(
                logprobs, old[part], advantages[part], self.settings.clip_range
            )
            (loss.sum() / count).backward()
            ratios = (logprobs - old[part]).exp()
            sums += torch.stack([loss.sum(), clipped.sum(), entropy, ratios.sum()]).detach()
        hidden.backward(states.grad)
        return dict(zip(_POLICY_FIGURES, (sums / count).tolist(), strict=True))

    def critic_record(self) -> CriticRecord:
        """The discounted score, less the KL still to come."""
        settings = self.settings
        return self._record(includes_kl=True, kl_coef=settings.kl_coef, gamma=settings.gamma)


def _table(rows: Sequence[Sequence[float]]) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
