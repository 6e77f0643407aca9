"""`not:`, `logit:` and `@completion`, around any reward."""

from collections.abc import Sequence
from dataclasses import replace
from math import log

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
        for prefix in reversed(self.prefixes):
            if prefix == "not":
                score = score._replace(value=1 - score.value, goal=None if score.goal is None else not score.goal)
            elif 0 <= score.value <= 1:
                score = score._replace(value=log(max(score.value, _EPSILON) / max(1 - score.value, _EPSILON)))
            else:
                raise ValuetreeError(f"logit: needs a probability, and {self.inner.name} gave {score.value:.3g}")
        return score
