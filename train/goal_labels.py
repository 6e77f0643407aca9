"""How a reward's first part is read as the chance that a text meets the goal."""

from __future__ import annotations

from collections.abc import Sequence
from math import copysign, tanh
from typing import TYPE_CHECKING

from valuetree.errors import ValuetreeError
from valuetree.storage.manifest import GoalScale
from valuetree.train.rollouts import Episode

if TYPE_CHECKING:
    from valuetree.train.trainer import Trainer

_SURE = 8.0  # The logit that a chance of 1 stands for. Near 0.5, the labels have the same slope.


def _is_logit(trainer: Trainer) -> bool:
    return list(trainer.inputs.reward.parts[0].term.prefixes[:1]) == ["logit"]


def goal_labels(trainer: Trainer, episodes: Sequence[Episode]) -> list[float]:
    """From 0 to 1: by the threshold if there is one, else sigmoid(logit / 2) or the probability."""
    threshold = trainer.settings.goal_threshold
    is_subtracted = trainer.inputs.reward.parts[0].weight < 0
    if is_subtracted and threshold is not None:
        raise ValuetreeError(
            "--goal_threshold asks for more of the first part, which the reward subtracts: "
            "for --critic_target goal, make it a part that is added"
        )
    labels = []
    for score in (episode.score for episode in episodes):
        raw = score.parts[0]
        if raw is None or threshold is not None:
            labels.append(float(raw is not None and bool(score.meets(threshold))))
            continue
        chance = (1 + tanh(raw / 4)) / 2 if _is_logit(trainer) else raw
        if not 0 <= chance <= 1:
            raise ValuetreeError(
                f"--critic_target goal needs a probability, and {trainer.inputs.reward.names[0]} "
                f"gave {raw:.3g}: say what meets the goal with --goal_threshold"
            )
        labels.append(1 - chance if is_subtracted else chance)
    return labels


def goal_scale(trainer: Trainer) -> GoalScale:
    """The way back from a label to the first part's normalised score."""
    part = trainer.scale.parts[0]
    sign = copysign(1, part.weight)
    threshold = trainer.settings.goal_threshold
    if threshold is not None:  # A label does not say by how much, so take one deviation.
        return GoalScale(slope=2, offset=(threshold - part.mean) / part.std - 1)
    if _is_logit(trainer):  # Search on the logit itself would pay for ever more praise.
        return GoalScale(slope=2 * _SURE / part.std, offset=(-_SURE - sign * part.mean) / part.std)
    failure = 0 if sign > 0 else 1
    return GoalScale(slope=1 / part.std, offset=sign * (failure - part.mean) / part.std)
