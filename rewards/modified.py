"""`not:`, `logit:`, `soft:` and `@completion`, around any reward."""

from collections.abc import Sequence
from dataclasses import replace
from math import log, sqrt, tanh

from valuetree.data.prompts import Prompt
from valuetree.errors import ValuetreeError
from valuetree.rewards.reward import Reward, RewardInput, Score
from valuetree.rewards.terms import Term

_EPSILON = 1e-7  # Nearer to 0 or 1, a probability in fp32 says nothing more.


class Modified:
    """A reward with a term's prefixes applied to its scores, the innermost first."""

    def __init__(self, inner: Reward, term: Term) -> None:
        self.inner = inner
        self.term = term
        self.name = term.name
        self.fingerprint = inner.fingerprint
        self.signature = inner.signature

    @property
    def rows(self) -> int:
        """Token positions run through the inner reward's model so far."""
        return self.inner.rows

    def __call__(self, samples: Sequence[RewardInput]) -> list[Score]:
        """Score each text. Where the inner reward does not apply, nor does this."""
        if self.term.completion_only:
            samples = [sample._replace(prompt=_emptied(sample.prompt)) for sample in samples]
        return [self._modify(score) if score.applies else score for score in self.inner(samples)]

    def _modify(self, score: Score) -> Score:
        value, goal = score.value, score.goal
        for prefix in reversed(self.term.prefixes):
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


def unmodified(value: float, term: Term) -> float:
    """The inner reward's value, given what the term's prefixes made of it."""
    for prefix in term.prefixes:
        if prefix == "not":
            value = 1 - value
        elif prefix == "soft":
            value = value**2 / (value**2 + (1 - value) ** 2)
        else:
            value = (1 + tanh(value / 2)) / 2
    return value


def _emptied(prompt: Prompt) -> Prompt:
    """A chat stays a chat, so that a reward gets its answer in the form that it expects."""
    if isinstance(prompt.content, str):
        return replace(prompt, content="")
    return replace(prompt, content=[{"role": "user", "content": ""}], template_options={})
