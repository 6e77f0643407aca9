"""One step of fitting a critic to a frozen policy. PPO updates its critic with the same function."""

from collections.abc import Sequence

import torch
from torch import Tensor

from valuetree.train import losses
from valuetree.train.rollouts import Episode, describe, flatten, in_order, to_table, unflatten
from valuetree.train.trainer import Trainer


def rollout(trainer: Trainer, step: int) -> list[Episode]:
    return in_order(trainer.world.each(lambda: trainer.sample(step)))


def update(trainer: Trainer, step: int, episodes: Sequence[Episode]) -> dict[str, float]:
    """With no KL to pay, every prefix's return is the score."""
    scores = torch.tensor([trainer.scale(episode.score.value) for episode in episodes])
    targets = scores[:, None].expand(-1, trainer.settings.max_new_tokens + 1)
    return describe(episodes) | update_critic(trainer, step, episodes, targets)[1]


def update_critic(
    trainer: Trainer, step: int, episodes: Sequence[Episode], targets: Tensor
) -> tuple[Tensor, dict[str, float]]:
    """Regress on `targets` [B, T + 1]. Returns the values from just before each episode was learnt, and figures."""
    seen: dict[int, Tensor] = {}

    def backward(batch: Sequence[Episode], minibatch: Sequence[Episode], epoch: int) -> dict[str, float]:
        values = trainer.head(trainer.critic_states(batch))
        errors = losses.value_loss(values, flatten(targets, batch, finished=True).to(trainer.device))
        loss = errors.sum() / sum(len(episode.tokens) + 1 for episode in minibatch)
        loss.backward()
        if epoch == 0:
            seen.update(unflatten(values, batch, finished=True))
        return {"loss/value": loss.item()}

    figures = trainer.optimizer.run_epochs(step, episodes, backward, trainer.critic, trainer.head)
    values = to_table(trainer.world.gather(seen))
    explained = losses.explained_variance(*(flatten(table, episodes, finished=True) for table in (values, targets)))
    return values, {"explained_variance": explained, **figures}
