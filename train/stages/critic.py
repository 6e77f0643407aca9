"""Fitting the critic: a stage of its own, and the update that PPO's steps use too."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import override

from valuetree.decode.methods.base import Method
from valuetree.decode.methods.guided import Guided
from valuetree.decode.policies.base import Policy
from valuetree.runtime.transfers import upload
from valuetree.train import losses
from valuetree.train.models.actor_critic import ActorCritic
from valuetree.train.rollouts import Episode
from valuetree.train.stages.base import Sampling, Stage
from valuetree.train.tables import Outputs, as_rows, flatten, places


class CriticStage(Stage):
    """Steps that fit the critic to the score, with the policy frozen."""

    top_k_by_default = 0

    @property
    @override
    def sampling(self) -> Sampling:
        settings = self.settings
        top_k = settings.critic_top_k or self.top_k_by_default
        top_p = getattr(settings, "top_p", 1.0)
        return Sampling(settings.temperature, top_k, top_p, settings.critic_strength)

    @override
    def method(self) -> Method:
        temperature, top_k, top_p, strength = self.sampling
        if not strength:
            return self.sampling.plain()
        branching = top_k or Guided().branching
        return Guided(strength=strength, branching=branching, temperature=temperature, top_p=top_p)

    @cached_property
    def _frozen_actor(self) -> Policy:
        return self.models.actor()

    @override
    def actor(self) -> Policy:
        return self._frozen_actor

    def objective(self, episodes: Sequence[Episode]) -> tuple[Tensor, Tensor]:
        """The targets, and the prefixes that learn. With no KL to pay, each return is the score."""
        learnt = places(episodes, finished=True)
        return self.environment.scores(episodes)[:, None].repeat(1, learnt.shape[1], 1), learnt

    @override
    def update(self, step: int, episodes: Sequence[Episode]) -> dict[str, Any]:
        targets, learnt = self.objective(episodes)
        return update_critic(self.models, step, episodes, targets, learnt, bool(self.goal))[0]


def update_critic(
    models: ActorCritic,
    step: int,
    episodes: Sequence[Episode],
    targets: Tensor,
    learnt: Tensor,
    is_goal: bool = False,
) -> tuple[dict[str, Any], Tensor]:
    """Fit the value heads to `targets` [B, T + 1, parts], and the all-token head to those heads.

    Only the prefixes at which `learnt` [B, T + 1] is true count. With `is_goal`, the first head
    gives a logit, and its targets are chances.

    Returns figures, and the mixed values [B, T + 1] from just before each episode was learnt. The
    episodes were still held out then, so these values are as good as those that search meets.
    """
    critic = models.critic
    device = critic.network.device
    embeddings = critic.embeddings()
    importance = upload((critic.mix / critic.mix.max()).square(), device)
    loss = losses.goal_loss if is_goal else losses.value_loss

    def backward(batch: Sequence[Episode], minibatch: Sequence[Episode], epoch: int) -> Outputs:
        count = int(flatten(learnt, minibatch, finished=True).sum())
        wanted = upload(flatten(targets, batch, finished=True), device)
        weights = upload(flatten(learnt, batch, finished=True), device)[:, None] * importance
        hidden, values = critic.read(batch)
        value_loss = (loss(values, wanted) * weights).sum() / count

        # The all-token head learns V(s a) - V(s), for each token a that was sampled.
        rows, tokens = upload(_sampled_tokens(batch), device).T
        embedded = F.embedding(tokens[:, None], embeddings)
        estimates = critic.token_head(hidden.detach()[rows], embedded)[:, 0]
        gains = (values[rows + 1] - values[rows]).detach()
        positions = sum(len(episode.tokens) + 1 for episode in minibatch)
        token_loss = (losses.value_loss(estimates, gains) * importance).sum() / positions

        (value_loss + token_loss).backward()
        seen = as_rows(values, batch, finished=True) if epoch == 0 else []
        return [
            ("loss/value", value_loss.detach()),
            ("loss/token_head", token_loss.detach()),
            *seen,
        ]

    groups = [critic.network.model, *critic.heads], [critic.token_head]
    figures, seen = models.optimizer.run_epochs(step, episodes, critic.network, backward, groups)
    if is_goal:
        values, returns = seen[..., 0].sigmoid(), targets[..., 0]
    else:
        values, returns = seen @ critic.mix, targets @ critic.mix
    return figures | _explained_variance(values, returns, learnt), values


def _sampled_tokens(batch: Sequence[Episode]) -> Tensor:
    """[tokens, 2]: the row of the critic's state before each token, and the token."""
    pairs: list[tuple[int, int]] = []
    first = 0
    for episode in batch:
        pairs += enumerate(episode.tokens, first)
        first += len(episode.tokens) + 1
    return torch.tensor(pairs)


def _explained_variance(values: Tensor, returns: Tensor, learnt: Tensor) -> dict[str, Any]:
    by_position = [
        losses.explained_variance(values[rows, at], returns[rows, at]) if rows.any() else 0.0
        for at, rows in enumerate(learnt.T)
    ]
    return {
        "explained_variance": losses.explained_variance(values[learnt], returns[learnt]),
        "held_out_explained_variance": [round(figure, 3) for figure in by_position],
    }
