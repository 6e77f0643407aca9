"""`not:`, `logit:`, `soft:` and `@completion`, around any reward."""

from collections.abc import Sequence
from dataclasses import replace
from math import log, sqrt

from valuetree.errors import ValuetreeError
from valuetree.rewards.reward import Reward, RewardInput, Score

_EPSILON = 1e-7  # Nearer to 0 or 1, a probability in fp32 says nothing more.


class Modified:
    def __init__(self, inner: Reward, prefixes: Sequence[str], completion_only: bool) -> None:
        self.inner, self.prefixes, self.completion_only = inner, prefixes, completion_only
        self.name = ":".join([*prefixes, inner.name]) + "@completion" * completion_only
        self.fingerprint, self.signature = inner.fingerprint, inner.signature

    @property
    def rows(self) -> int:
        return self.inner.rows

    def __call__(self, samples: Sequence[RewardInput]) -> list[Score]:
        if self.completion_only:
            samples = [sample._replace(prompt=replace(sample.prompt, content="")) for sample in samples]
        return [self._modify(score) if score.applies else score for score in self.inner(samples)]

    def _modify(self, score: Score) -> Score:
        value, goal = score.value, score.goal
        for prefix in reversed(self.prefixes):
            if prefix == "not":
                value = 1 - value
                goal = None if goal is None else not goal
            elif not 0 <= value <= 1:
                raise ValuetreeError(
                    f"{prefix}: needs a probability, and {self.inner.name} gave {value:.3g}"
                )
            elif prefix == "soft":  # This equals sigmoid(logit / 2), and is defined at 0 and 1.
                value = sqrt(value) / (sqrt(value) + sqrt(1 - value))
            else:
                value = log(max(value, _EPSILON) / max(1 - value, _EPSILON))
        return score._replace(value=value, goal=goal)
