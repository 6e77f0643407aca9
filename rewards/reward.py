"""What every reward takes and gives."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from valuetree.data.prompts import Prompt
from valuetree.runtime.console import progress

_TEXTS_A_CALL = 256
# From the slash that opens an absolute path to its last slash, never reaching into the next part.
_FOLDERS = re.compile(r"(?<![^:*\s])/(?!/)(?:(?!\s[+-]\s(?:[\d.e+-]+\*)?/)[^:])*/")


class RewardInput(NamedTuple):
    """A text to score."""

    prompt: Prompt
    completion: str
    token_ids: Sequence[int] = ()


class Score(NamedTuple):
    """What a reward says of one text."""

    value: float
    goal: bool | None = None
    """Whether the text is in the desired class, for a reward that has classes."""
    cut: bool = False
    """Whether the start of the text was cut to fit the scorer's window."""
    applies: bool = True
    """False where a function returned None. The value is then 0, and is left out of means."""
    parts: tuple[float | None, ...] = ()
    """From a sum: each part's own value, or None where it does not apply."""
    metrics: Mapping[str, float] = {}
    extras: Mapping[str, Any] = {}
    """What a function logged through TRL's `log_metric` and `log_extra`."""

    def meets(self, threshold: float | None) -> bool | None:
        """Whether the text meets the goal: by its class, or by a threshold on its first part."""
        if threshold is None:
            return self.goal
        first = self.parts[0] if self.parts else self.value
        return first is not None and first >= threshold


class Reward(Protocol):
    """Scores texts in batches."""

    name: str
    fingerprint: str
    """Changes when the reward's weights or code do."""
    signature: str
    """Like the fingerprint, but the same in fp32 and bf16."""

    @property
    def rows(self) -> int:
        """Token positions run through its model so far."""

    def __call__(self, samples: Sequence[RewardInput]) -> list[Score]:
        """One score for each text, in order."""


def score_all(reward: Reward, samples: Sequence[RewardInput], label: str) -> list[Score]:
    """Score many samples, with progress."""
    scores: list[Score] = []
    with progress(label, len(samples)) as advance:
        for start in range(0, len(samples), _TEXTS_A_CALL):
            batch = samples[start : start + _TEXTS_A_CALL]
            scores += reward(batch)
            advance(len(batch))
    return scores


def without_folders(name: str) -> str:
    """A reward's name as it stays when its files move."""
    return _FOLDERS.sub("", name)
