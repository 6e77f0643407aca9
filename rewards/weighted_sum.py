"""A weighted sum of rewards, and the normalisation of its parts."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from math import copysign, inf, isclose, sqrt
from typing import NamedTuple

from valuetree.rewards.function import FunctionReward
from valuetree.rewards.modified import modified_scores
from valuetree.rewards.reward import Reward, RewardInput, Score, without_folders
from valuetree.rewards.terms import Term, name_of, to_stored
from valuetree.runtime.console import warn
from valuetree.storage.manifest import PartScale

_LEAST_SPREAD = 1e-6
_ENOUGH_TO_CALL_RARE = 32


class Part(NamedTuple):
    """A reward in a sum, and the term that has its weight and its modifiers."""

    reward: Reward
    term: Term


class WeightedSum:
    """Every reward is one, if only of a single part.

    Its value is the parts' raw weighted sum, and its goal is the first part's.
    """

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        terms = [part.term for part in parts]
        self.weights = [term.weight for term in terms]
        self.name = name_of(terms)
        self.terms = to_stored(terms)
        """What to store beside the name, for `stored_terms` to read back."""
        short = [term.without_folders().name for term in terms]
        self.names = [
            f"{name} ({n})" if short.count(name) > 1 else name for n, name in enumerate(short, 1)
        ]
        """The parts' names in logs and tables, where two lambdas must not share a column."""
        self.fingerprint = " ".join(part.reward.fingerprint for part in parts)
        self.signature = " ".join(part.reward.signature for part in parts)
        self._functions = [each for each, _ in parts if isinstance(each, FunctionReward)]
        self.dependencies = " ".join(filter(None, (each.dependencies for each in self._functions)))
        """Changes with a Python part's file, and the modules and data files that this uses."""

    @property
    def rows(self) -> int:
        """Token positions run through the parts' models so far."""
        return sum(part.reward.rows for part in self.parts)

    def has_parts(self, stored: Sequence[PartScale]) -> bool:
        """Whether a checkpoint's parts have these names and weights, wherever their files are."""
        if len(stored) != len(self.parts):
            return False
        # A sum that was stored by its name alone has its weights to six digits.
        return all(
            name in (each.name, without_folders(each.name))
            and isclose(weight, each.weight, rel_tol=1e-5)
            for name, weight, each in zip(self.names, self.weights, stored, strict=True)
        )

    def set_step(self, done: int, steps: int) -> None:
        """Tell Python rewards how far the training is."""
        for function in self._functions:
            function.progress = {"global_step": done, "max_steps": steps}

    def compare_with(self, texts: Sequence[tuple[str, str]]) -> None:
        """Give the parts that compare texts a whole step's prompts and completions."""
        for reward, _ in self.parts:
            if hasattr(reward, "compare_with"):
                reward.compare_with(texts)

    def __call__(self, samples: Sequence[RewardInput]) -> list[Score]:
        """Score each text by every part."""
        if not samples:
            return []
        by_part = [modified_scores(*part, samples) for part in self.parts]
        return [self._combine(scores) for scores in zip(*by_part, strict=True)]

    def _combine(self, scores: Sequence[Score]) -> Score:
        goal = scores[0].goal
        if goal is not None and self.weights[0] < 0:
            goal = not goal
        weighted = zip(self.weights, scores, strict=True)
        return Score(
            value=sum(weight * score.value for weight, score in weighted),
            goal=goal,
            cut=any(score.cut for score in scores),
            applies=any(score.applies for score in scores),
            parts=tuple(score.value if score.applies else None for score in scores),
            metrics={name: value for score in scores for name, value in score.metrics.items()},
            extras={name: value for score in scores for name, value in score.extras.items()},
        )


@dataclass(frozen=True)
class Scale:
    """Each part's normalisation, fixed under the initial policy so that values keep one meaning."""

    parts: Sequence[PartScale]

    @classmethod
    def fit(cls, reward: WeightedSum, scores: Sequence[Score] = ()) -> "Scale":
        """Measure each part's mean and deviation on these scores. With none, parts stay raw."""
        parts = []
        for index, (name, weight) in enumerate(zip(reward.names, reward.weights, strict=True)):
            given = (score.parts[index] for score in scores)
            values = [value for value in given if value is not None] or [0.0]
            if index == 0:  # A later part may well be a penalty that is seldom due.
                _warn_if_flat(name, values)
            mean = statistics.fmean(values)
            parts.append(PartScale(name=name, weight=weight, mean=mean, std=_spread(values)))
        return cls(parts)

    @property
    def mix(self) -> list[float]:
        """The sizes of the weights. Their signs go with the parts, so more of each is better."""
        return [abs(part.weight) for part in self.parts]

    def normalise(self, parts: Sequence[float | None]) -> list[float]:
        """Each raw part in deviations from its mean. One that does not apply counts as its mean."""
        return [
            0.0 if raw is None else copysign(1, each.weight) * (raw - each.mean) / each.std
            for raw, each in zip(parts, self.parts, strict=True)
        ]

    def total(self, parts: Sequence[float | None], mix: Sequence[float] | None = None) -> float:
        """What the critic predicts: the normalised parts' weighted sum."""
        weighted = zip(mix or self.mix, self.normalise(parts), strict=True)
        return sum(weight * value for weight, value in weighted)

    def merit(self, parts: Sequence[float | None], mix: Sequence[float] | None = None) -> float:
        """What to rank texts by: `total`, except that a text with no score at all comes last."""
        return -inf if all(part is None for part in parts) else self.total(parts, mix)


def _spread(values: Sequence[float]) -> float:
    """The standard deviation, or a stand-in for it where the values are all alike."""
    spread = statistics.pstdev(values)
    if spread > _LEAST_SPREAD:
        return spread
    if len(values) >= _ENOUGH_TO_CALL_RARE and values[0] in (0, 1):
        # As if one had come out the other way. Else the luck of seeing one success in 128 would
        # make every success worth eleven times as much.
        return sqrt(len(values) - 1) / len(values)
    return 1.0


def _warn_if_flat(name: str, values: Sequence[float]) -> None:
    usual = statistics.mode(values)
    alike = values.count(usual)
    if len(values) >= _ENOUGH_TO_CALL_RARE and alike >= len(values) - 1:
        warn(
            f"{name} was {usual:g} for {alike} of the {len(values)} texts of its calibration, so "
            "its scale is a guess: use other prompts, or train with more --calibration_episodes"
        )
