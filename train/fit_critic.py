"""One step of fitting a critic to a frozen policy. PPO updates its critic with the same function."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from valuetree.train import losses
from valuetree.train.rollouts import Episode, flatten, to_table, unflatten
from valuetree.train.trainer import Trainer


def rollout(trainer: Trainer, step: int) -> list[Episode]:
    trainer.freeze_policy()
    return trainer.sample(step)


def update(trainer: Trainer, step: int, episodes: Sequence[Episode]) -> dict[str, Any]:
    """With no KL to pay, every prefix's return is the score."""
    targets = trainer.scores(episodes)[:, None].expand(-1, max(len(episode.tokens) for episode in episodes) + 1, -1)
    return trainer.describe(episodes) | update_critic(trainer, step, episodes, targets)[1]


def update_critic(
    trainer: Trainer, step: int, episodes: Sequence[Episode], targets: Tensor
) -> tuple[Tensor, dict[str, Any]]:
    """Regress each part's head on its `targets` [B, T + 1, parts].

    Returns the mixed values [B, T + 1] from just before each episode was learnt, and figures. Those episodes were
    still held out, so the explained variance of these values is what search will meet.
    """
    seen: dict[int, Tensor] = {}
    embeddings = trainer.critic_embeddings()
    importance = (trainer.mix / trainer.mix.max()).square().to(trainer.device)

    def backward(batch: Sequence[Episode], minibatch: Sequence[Episode], epoch: int) -> dict[str, float]:
        hidden, count = trainer.critic_states(batch), sum(len(episode.tokens) + 1 for episode in minibatch)
        values = trainer.part_values(hidden)
        errors = losses.value_loss(values, flatten(targets, batch, finished=True).to(trainer.device))
        value_loss = (errors * importance).sum() / count
        errors = _token_errors(trainer, embeddings, batch, hidden.detach(), values.detach())
        token_loss = (errors * importance).sum() / count
        (value_loss + token_loss).backward()
        if epoch == 0:
            seen.update(unflatten(values, batch, finished=True))
        return {"loss/value": value_loss.item(), "loss/token_head": token_loss.item()}

    groups = [trainer.critic, *trainer.heads], [trainer.token_head]
    figures: dict[str, Any] = trainer.optimizer.run_epochs(step, episodes, backward, *groups)
    values, returns = to_table(trainer.world.gather(seen)) @ trainer.mix, targets @ trainer.mix
    pairs = (flatten(table, episodes, finished=True) for table in (values, returns))
    figures["explained_variance"] = losses.explained_variance(*pairs)
    reached = torch.arange(values.shape[1])[:, None] <= torch.tensor([len(episode.tokens) for episode in episodes])
    figures["held_out_explained_variance"] = [
        round(losses.explained_variance(values[rows, position], returns[rows, position]), 3)
        for position, rows in enumerate(reached)
    ]
    return values, figures


def _token_errors(
    trainer: Trainer, embeddings: Tensor, batch: Sequence[Episode], hidden: Tensor, values: Tensor
) -> Tensor:
    """[tokens, parts]: the all-token head's loss against V(s a) - V(s), for each token a that was sampled."""
    firsts = accumulate((len(episode.tokens) + 1 for episode in batch), initial=0)
    pairs = [
        (first + t, token)
        for episode, first in zip(batch, firsts, strict=False)
        for t, token in enumerate(episode.tokens)
    ]
    rows, tokens = torch.tensor(pairs, device=trainer.device).T
    estimates = trainer.token_head(hidden[rows], F.embedding(tokens[:, None], embeddings))[:, 0]
    return losses.value_loss(estimates, values[rows + 1] - values[rows])
