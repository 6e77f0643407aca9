"""Evaluating on held-out prompts.

It has a seed of its own and changes no weight, so training goes as it would without it.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from valuetree.decode.engine.jobs import Roles
from valuetree.decode.methods.sample import Sample
from valuetree.rewards.reward import Score
from valuetree.rewards.weighted_sum import Scale
from valuetree.storage.ratings import PartRating, Rating
from valuetree.train import losses
from valuetree.train.run.resume import fingerprint, undated
from valuetree.train.stages.base import Stage
from valuetree.train.tables import places


def evaluate(stage: Stage, step: int) -> tuple[dict[str, Any], Rating | None]:
    """Figures for the log, and the policy's rating unless no text had a score.

    Each prompt is sampled once, always from one seed, so that steps differ by the policy alone.
    """
    environment = stage.environment
    models = stage.models
    environment.reward.set_step(step - 1, stage.settings.last_step)
    method = Sample(temperature=stage.settings.temperature)
    episodes = environment.play(environment.held_out, method, Roles(stage.actor()), "eval")
    figures = environment.describe(episodes)
    if models.has_policy and not models.inputs.large:  # A proxy writes no text of its own.
        log_ratios = models.policy.logprobs(episodes) - models.reference.logprobs(episodes)
        figures["kl"] = log_ratios.sum(1).mean().item()
    real = places(episodes, finished=True)
    values = stage.values(episodes) @ models.critic.mix
    returns = (environment.scores(episodes) @ models.critic.mix)[:, None].expand_as(values)
    figures["explained_variance"] = losses.explained_variance(values[real], returns[real])
    parts = rate_parts([episode.score for episode in episodes], environment.scale)
    measure = fingerprint((undated(environment.held_out, stage), environment.reward.signature))
    is_scored = any(part.scored for part in parts)
    rating = Rating(figures["reward"], measure, parts) if is_scored else None
    return {f"eval/{name}": value for name, value in figures.items()}, rating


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
