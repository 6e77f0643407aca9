"""A weighted sum of rewards, and the normalisation of its parts. Every reward is one, if only of a single part."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from math import copysign
from typing import NamedTuple

from valuetree.rewards.function import FunctionReward
from valuetree.rewards.reward import Reward, RewardInput, Score, without_folders
from valuetree.storage.checkpoints import PartScale


class Part(NamedTuple):
    reward: Reward
    weight: float


class WeightedSum:
    """Its value is the parts' raw weighted sum, and its goal is the first part's."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts, names = parts, [without_folders(part.reward.name) for part in parts]
        # For logs and tables, where two lambdas must not share a column.
        self.names = [f"{name} ({n})" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]
        terms = [
            ("-" if weight < 0 else "+", f"{abs(weight):g}*" * (abs(weight) != 1) + reward.name)
            for reward, weight in parts
        ]
        self.name = " ".join(f"{sign} {term}" for sign, term in terms).removeprefix("+ ")
        self.fingerprint = " ".join(part.reward.fingerprint for part in parts)
        self.signature = " ".join(part.reward.signature for part in parts)

    @property
    def rows(self) -> int:
        return sum(part.reward.rows for part in self.parts)

    def set_step(self, done: int, steps: int) -> None:
        """Tell Python rewards how far the training is."""
        for reward, _ in self.parts:
            inner = getattr(reward, "inner", reward)
            if isinstance(inner, FunctionReward):
                inner.progress = {"global_step": done, "max_steps": steps}

    def __call__(self, samples: Sequence[RewardInput]) -> list[Score]:
        return [self._combine(scores) for scores in zip(*(part.reward(samples) for part in self.parts), strict=True)]

    def _combine(self, scores: Sequence[Score]) -> Score:
        return Score(
            sum(part.weight * score.value for part, score in zip(self.parts, scores, strict=True)),
            scores[0].goal if scores[0].goal is None else scores[0].goal == (self.parts[0].weight > 0),
            any(score.cut for score in scores),
            any(score.applies for score in scores),
            tuple(score.value if score.applies else None for score in scores),
            {name: value for score in scores for name, value in score.metrics.items()},
            {name: value for score in scores for name, value in score.extras.items()},
        )


@dataclass(frozen=True)
class Scale:
    """Each part's normalisation, fixed once under the initial policy so that values keep their meaning."""

    parts: Sequence[PartScale]

    @classmethod
    def fit(cls, reward: WeightedSum, scores: Sequence[Score] = ()) -> "Scale":
        parts = []
        for index, (name, part) in enumerate(zip(reward.names, reward.parts, strict=True)):
            values = [value for score in scores if (value := score.parts[index]) is not None] or [0.0]
            spread = statistics.pstdev(values)
            parts.append(
                PartScale(
                    name=name, weight=part.weight, mean=statistics.fmean(values), std=spread if spread > 1e-6 else 1
                )
            )
        return cls(parts)

    @property
    def mix(self) -> list[float]:
        """The sizes of the weights. Their signs go with the parts, so that more of each part is better."""
        return [abs(part.weight) for part in self.parts]

    def normalise(self, parts: Sequence[float | None]) -> list[float]:
        """A part that does not apply counts as its mean."""
        pairs = zip(parts, self.parts, strict=True)
        return [0.0 if raw is None else copysign(1, each.weight) * (raw - each.mean) / each.std for raw, each in pairs]

    def total(self, parts: Sequence[float | None], mix: Sequence[float] | None = None) -> float:
        """What the critic predicts."""
        return sum(weight * value for weight, value in zip(mix or self.mix, self.normalise(parts), strict=True))
