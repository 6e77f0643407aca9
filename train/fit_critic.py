"""Fitting the critic: a stage of its own, and the update that PPO's steps use too."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from valuetree.decode.backends.runner import Runner
from valuetree.storage.manifest import CriticRecord
from valuetree.train import losses
from valuetree.train.policy import TrainingPolicy
from valuetree.train.rollouts import Episode, Rollout, flatten, to_table, unflatten
from valuetree.train.stage import Sampling, Stage
from valuetree.train.trainer import Trainer


@dataclass(frozen=True)
class Objective:
    """What the value heads are to say of each prefix of B episodes of at most T tokens."""

    targets: Tensor
    """[B, T + 1, parts]"""
    learnt: Tensor
    """[B, T + 1]: true for the prefixes that are learnt from. Padding is never read."""

    @classmethod
    def everywhere(cls, targets: Tensor) -> "Objective":
        """An objective that learns from every prefix."""
        return cls(targets, torch.ones(targets.shape[:2], dtype=torch.bool))

    def losses(self, values: Tensor, targets: Tensor) -> Tensor:
        """[prefixes, parts], from the heads' outputs and their targets."""
        return losses.value_loss(values, targets)

    def judged(self, values: Tensor, mix: Tensor) -> tuple[Tensor, Tensor]:
        """The predictions and targets [B, T + 1] by which the heads' outputs are judged."""
        return values @ mix, self.targets @ mix


class CriticStage(Stage[Rollout]):
    """Steps that fit the critic to the score, with the policy frozen."""

    relative_time = 0.65  # It neither reads the reference nor updates the policy.
    top_k_by_default = 0

    def __init__(
        self,
        trainer: Trainer,
        policy: TrainingPolicy,
        steps: range,
        kl_coef: float,
        top_p: float = 1.0,
    ) -> None:
        settings = trainer.settings
        top_k = settings.critic_top_k or self.top_k_by_default
        sampling = Sampling(settings.temperature, top_k, top_p, settings.critic_strength)
        super().__init__(trainer, policy, steps, sampling)
        self.kl_coef = kl_coef

    @cached_property
    def _snapshot(self) -> Runner:
        return self.policy.runner()

    def runner(self) -> Runner:
        """The policy no longer changes, so one snapshot serves every step."""
        return self._snapshot

    def rollout(self, step: int) -> Rollout:
        """Episodes of the frozen policy, steered by the critic if `critic_strength` is set."""
        return Rollout(self.trainer.sample(step, self.runner(), self.sampling.method()))

    def objective(self, rollout: Rollout) -> Objective:
        """With no KL to pay, every prefix's return is the score."""
        longest = max(len(episode.tokens) for episode in rollout.episodes)
        scores = self.trainer.scores(rollout.episodes)
        return Objective.everywhere(scores[:, None].expand(-1, longest + 1, -1))

    def update(self, step: int, rollout: Rollout) -> dict[str, Any]:
        """Update the critic alone."""
        _, figures = update_critic(self.trainer, step, rollout.episodes, self.objective(rollout))
        return self.trainer.describe(rollout.episodes) | figures

    def critic_record(self) -> CriticRecord:
        """The score, undiscounted. The price is the policy's, for `--kl_term` to charge."""
        return self._record(includes_kl=False, kl_coef=self.kl_coef, gamma=1.0)


def update_critic(
    trainer: Trainer, step: int, episodes: Sequence[Episode], objective: Objective
) -> tuple[Tensor, dict[str, Any]]:
    """Fit the value heads to the objective, and the all-token head to the value heads.

    Returns the mixed values [B, T + 1] from just before each episode was learnt, and figures.
    The episodes were still held out then, so these values are as good as those that search meets.
    """
    critic = trainer.critic
    device = trainer.placement.device
    embeddings = critic.embeddings()
    importance = (critic.mix / critic.mix.max()).square().to(device)
    seen: dict[int, Tensor] = {}

    def backward(
        batch: Sequence[Episode], minibatch: Sequence[Episode], epoch: int
    ) -> dict[str, float]:
        count = int(flatten(objective.learnt, minibatch, finished=True).sum())
        targets = flatten(objective.targets, batch, finished=True).to(device)
        weights = flatten(objective.learnt, batch, finished=True).to(device)[:, None] * importance
        hidden, values = critic(batch)
        value_loss = (objective.losses(values, targets) * weights).sum() / count

        # The all-token head learns V(s a) - V(s), for each token a that was sampled.
        rows, tokens = _sampled_tokens(batch, device)
        embedded = F.embedding(tokens[:, None], embeddings)
        estimates = critic.token_head(hidden.detach()[rows], embedded)[:, 0]
        gains = (values[rows + 1] - values[rows]).detach()
        positions = sum(len(episode.tokens) + 1 for episode in minibatch)
        token_loss = (losses.value_loss(estimates, gains) * importance).sum() / positions

        (value_loss + token_loss).backward()
        if epoch == 0:
            seen.update(unflatten(values, batch, finished=True))
        return {"loss/value": value_loss.item(), "loss/token_head": token_loss.item()}

    groups = [critic.model, *critic.heads], [critic.token_head]
    figures = trainer.optimizer.run_epochs(step, episodes, backward, *groups)
    values, returns = objective.judged(to_table(trainer.world.gather(seen)), critic.mix)
    return values, figures | _explained_variance(values, returns, episodes, objective.learnt)


def _sampled_tokens(batch: Sequence[Episode], device: torch.device) -> Tensor:
    """[2, tokens]: the row of the critic's state before each token, and the token."""
    pairs: list[tuple[int, int]] = []
    first = 0
    for episode in batch:
        pairs += enumerate(episode.tokens, first)
        first += len(episode.tokens) + 1
    return torch.tensor(pairs, device=device).T


def _explained_variance(
    values: Tensor, returns: Tensor, episodes: Sequence[Episode], learnt: Tensor
) -> dict[str, Any]:
    lengths = torch.tensor([len(episode.tokens) for episode in episodes])
    counted = learnt & (torch.arange(values.shape[1]) <= lengths[:, None])
    by_position = [
        losses.explained_variance(values[rows, at], returns[rows, at]) if rows.any() else 0.0
        for at, rows in enumerate(counted.T)
    ]
    return {
        "explained_variance": losses.explained_variance(values[counted], returns[counted]),
        "held_out_explained_variance": [round(figure, 3) for figure in by_position],
    }
