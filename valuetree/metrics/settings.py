"""How generations are scored."""

from typing import Literal

from valuetree.errors import ValuetreeError
from valuetree.rewards.parsing import parse_spec
from valuetree.runtime.settings import Count, Runtime

Metric = Literal[
    "goal_rate",
    "reward",
    "length",
    "perplexity",
    "dist_1",
    "dist_2",
    "dist_3",
    "degenerate",
    "div",
    "mauve",
    "coherence",
    "stock_phrases",
    "pass_at_k",
    "worst_reward",
    "worst_score",
    "any_fails",
    "kl",
]
_DEFAULT = ("goal_rate", "reward", "length", "perplexity", "dist_2", "dist_3", "degenerate")


class Scoring(Runtime):
    """Which metrics to give, and the models that measure them."""

    metrics: list[Metric] | None = None
    """By default goal_rate, reward, length, perplexity, dist_2, dist_3 and degenerate.

    docs/metrics.md describes these and the others.
    """
    reward: str | None = None
    """The reward; by default the one stored with the generations, unless that is Python code."""
    goal_threshold: float | None = None
    """For a reward with no classes: the goal is that it, or a sum's first part, reaches this."""
    judge: str | None = None
    """A second opinion, reported as judge_rate: a reward with classes, or a Python function."""
    judge_dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """The judge's precision, if not --dtype."""
    judge_samples: Count | None = None
    """Judge only this many samples of each prompt, since a large judge is slow."""
    fluency_model: str = "openai-community/gpt2"
    """The language model for perplexity."""
    coherence_model: str = "sentence-transformers/all-MiniLM-L6-v2"
    """The sentence encoder for coherence."""
    mauve_model: str = "openai-community/gpt2"
    """The language model whose features MAUVE compares."""
    batch_size: Count | None = None
    """At most this many texts in one forward pass. It changes only speed and memory."""
    seed: int = 0
    """Fixes the bootstrap and MAUVE's clustering."""

    @property
    def wanted(self) -> set[str]:
        """The metrics that were asked for, or else the default ones."""
        return set(self.metrics or _DEFAULT)


def check_judge(spec: str | None) -> None:
    """Refuse a judge that can neither pass nor fail a text, without loading it."""
    if spec and parse_spec(spec)[0].kind in ("model", "coherence", "degenerate", "stock"):
        raise ValuetreeError(
            f"--judge {spec} has no classes: use a classifier, a zero-shot judge or Python"
        )
