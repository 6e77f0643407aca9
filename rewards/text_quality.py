"""The built-in parts that keep steered text readable: `coherence` and `degenerate`."""

from collections.abc import Sequence

from valuetree.data.degeneracy import is_degenerate
from valuetree.models.encoders import SentenceEncoder
from valuetree.rewards.reward import RewardInput, Score
from valuetree.runtime.settings import Runtime


class Coherence(SentenceEncoder):
    """The cosine of the prompt's and the completion's embeddings."""

    def __init__(self, model: str, runtime: Runtime) -> None:
        super().__init__(model, runtime)
        self.fingerprint = self.signature  # Generations files have stored this one.

    def __call__(self, samples: Sequence[RewardInput]) -> list[Score]:
        """Score each text, from -1 to 1."""
        pairs = [(sample.prompt.text, sample.completion) for sample in samples]
        cosines, cut = self.cosines(pairs)
        self.overflow.count(cut)
        return [Score(value, None, was_cut) for value, was_cut in zip(cosines, cut, strict=True)]


class Degenerate:
    """1 for a completion that is empty, loops or has a run of blank lines, and otherwise 0."""

    name = fingerprint = signature = "degenerate"
    rows = 0

    def __call__(self, samples: Sequence[RewardInput]) -> list[Score]:
        """Score each completion, without its prompt."""
        return [Score(float(is_degenerate(sample.completion))) for sample in samples]
