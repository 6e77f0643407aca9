"""What every reward takes and gives."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from valuetree.data.prompts import Prompt
from valuetree.runtime.console import progress


class Sample(NamedTuple):
    prompt: Prompt
    completion: str
    token_ids: Sequence[int] = ()


class Score(NamedTuple):
    value: float
    goal: bool | None = None
    """Whether the text is in the desired class, for a reward that has classes."""
    cut: bool = False
    """Whether the start of the text was cut to fit the scorer's window."""


class Reward(Protocol):
    name: str
    fingerprint: str
    """Changes when the reward's weights or code do."""
    rows: int
    """Token positions run through its model so far."""

    def __call__(self, samples: Sequence[Sample]) -> list[Score]: ...


@dataclass(frozen=True)
class Scale:
    """The normalisation of a reward, fixed once under the initial policy so that values keep their meaning."""

    mean: float = 0.0
    std: float = 1.0

    @classmethod
    def fit(cls, values: Sequence[float]) -> "Scale":
        spread = statistics.pstdev(values)
        return cls(statistics.fmean(values), spread if spread > 1e-6 else 1.0)

    def __call__(self, value: float) -> float:
        return (value - self.mean) / self.std


def score_all(reward: Reward, samples: Sequence[Sample], label: str) -> list[Score]:
    """Score many samples, with progress."""
    scores: list[Score] = []
    with progress(label, len(samples)) as advance:
        for start in range(0, len(samples), 256):
            scores += reward(samples[start : start + 256])
            advance(min(256, len(samples) - start))
    return scores
