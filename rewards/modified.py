"""What `not:`, `logit:`, `soft:` and `@completion` do to any reward."""

from collections.abc import Sequence
from dataclasses import replace
from math import log, sqrt, tanh

from valuetree.errors import ValuetreeError
from valuetree.rewards.reward import Reward, RewardInput, Score
from valuetree.rewards.terms import Term

_EPSILON = 1e-7  # Nearer to 0 or 1, a probability in fp32 says nothing more.


def modified_scores(reward: Reward, term: Term, samples: Sequence[RewardInput]) -> list[Score]:
    """Score each text, with the term's modifiers but not its weight."""
    if term.completion_only:
        samples = list(map(_without_prompt, samples))
    return [_with_prefixes(score, term) for score in reward(samples)]


def _without_prompt(sample: RewardInput) -> RewardInput:
    """A chat stays a chat, so that a reward gets its answer in the form that it expects."""
    prompt = sample.prompt
    content = "" if isinstance(prompt.content, str) else [{"role": "user", "content": ""}]
    return sample._replace(prompt=replace(prompt, content=content, template_options={}))


def _with_prefixes(score: Score, term: Term) -> Score:
    """A score with the term's prefixes applied, the innermost first."""
    value, goal = score.value, score.goal
    for prefix in reversed(term.prefixes if score.applies else ()):
        if prefix == "not":
            value = 1 - value
            goal = None if goal is None else not goal
        elif not 0 <= value <= 1:
            raise ValuetreeError(f"{prefix}: needs a probability, and {term.text} gave {value:.3g}")
        elif prefix == "soft":  # This equals sigmoid(logit / 2), and is defined at 0 and 1.
            value = sqrt(value) / (sqrt(value) + sqrt(1 - value))
        else:
            value = log(max(value, _EPSILON) / max(1 - value, _EPSILON))
    return score._replace(value=value, goal=goal)


def unmodified(value: float, term: Term) -> float:
    """The reward's own value, given what the term's prefixes made of it."""
    for prefix in term.prefixes:
        if prefix == "not":
            value = 1 - value
        elif prefix == "soft":
            value = value**2 / (value**2 + (1 - value) ** 2)
        else:
            value = (1 + tanh(value / 2)) / 2
    return value
