"""Evaluating on held-out prompts.

It has a seed of its own and changes no weight, so training goes as it would without it.
"""

import hashlib
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from valuetree.rewards.reward import Score
from valuetree.rewards.weighted_sum import Scale
from valuetree.storage.ratings import PartRating, Rating
from valuetree.train import losses
from valuetree.train.rollouts import flatten, logged_samples
from valuetree.train.stage import Sampling, Stage
from valuetree.train.trainer import Trainer


class Evaluation(NamedTuple):
    """Figures for the log, and the policy's rating unless no text had a score."""

    figures: dict[str, Any]
    rating: Rating | None


def evaluate(stage: Stage) -> Evaluation:
    """Sample each prompt once, always from one seed, so that steps differ by the policy alone."""
    trainer = stage.trainer
    method = Sampling(trainer.settings.temperature).plain()
    episodes = trainer.play(trainer.held_out, stage.runner(), method, "eval")
    figures: dict[str, Any] = trainer.describe(episodes) | stage.policy.figures(episodes)
    values = stage.values(episodes) @ trainer.critic.mix
    returns = (trainer.scores(episodes) @ trainer.critic.mix)[:, None].expand_as(values)
    figures["explained_variance"] = losses.explained_variance(
        flatten(values, episodes, finished=True), flatten(returns, episodes, finished=True)
    )
    figures["samples"] = logged_samples(episodes)
    parts = rate_parts([episode.score for episode in episodes], trainer.scale)
    rating = None
    if any(part.scored for part in parts):
        rating = Rating(figures["reward"], _identity(trainer), parts)
    return Evaluation({f"eval/{name}": value for name, value in figures.items()}, rating)


def rate_parts(scores: Sequence[Score], scale: Scale) -> list[PartRating]:
    """Each part's scores as training sees them: normalised, and then weighted."""
    normalised = [scale.normalise(score.parts) for score in scores]
    ratings = []
    for part, weight in enumerate(scale.mix):
        real = [
            weight * row[part]
            for row, score in zip(normalised, scores, strict=True)
            if score.parts[part] is not None
        ]
        share = len(real) / len(scores)
        mean = fmean(real) if real else None
        ratings.append(PartRating(scored=share, mean=mean, lowest=min(real, default=None)))
    return ratings


def _identity(trainer: Trainer) -> str:
    """A digest of the held-out prompts and the reward."""
    undated = trainer.inputs.tokenization.undated
    prompts = [(undated(task.prompt, task.ids), task.prompt.columns) for task in trainer.held_out]
    described = repr((prompts, trainer.inputs.reward.signature))
    return hashlib.sha256(described.encode()).hexdigest()[:16]
