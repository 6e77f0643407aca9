"""Evaluating on held-out prompts. It has a seed of its own and changes no weight, so training goes as without it."""

import hashlib
from typing import Any

from valuetree.decode.methods.sample import Sample as Sampling
from valuetree.train import losses
from valuetree.train.rollouts import flatten, logged_samples
from valuetree.train.trainer import Trainer


def evaluate(trainer: Trainer) -> dict[str, Any]:
    """One sample of each prompt, from the same seed each time, so that steps differ by the policy alone."""
    settings = trainer.settings
    episodes = trainer.play(trainer.held_out, Sampling(temperature=settings.temperature), f"{settings.seed}/eval")
    figures: dict[str, Any] = trainer.describe(episodes)
    if trainer.policy is not None:
        log_ratios = trainer.logprobs(trainer.policy, episodes) - trainer.logprobs(trainer.reference, episodes)
        figures["kl"] = log_ratios.sum(1).mean().item()
    values = trainer.values(episodes) @ trainer.mix
    scores = (trainer.scores(episodes) @ trainer.mix)[:, None].expand_as(values)
    pairs = (flatten(table, episodes, finished=True) for table in (values, scores))
    figures |= {"explained_variance": losses.explained_variance(*pairs), "samples": logged_samples(episodes)}
    return {f"eval/{name}": value for name, value in figures.items()}


def identity(trainer: Trainer) -> str:
    """Held-out rewards are compared only where this is the same."""
    undated = trainer.start.tokenization.undated
    prompts = [(undated(task.prompt, task.ids), task.prompt.columns) for task in trainer.held_out]
    return hashlib.sha256(repr((prompts, trainer.start.reward.signature)).encode()).hexdigest()[:16]
