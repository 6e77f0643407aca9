"""The built-in parts that keep steered text readable: `coherence` and `degenerate`."""

from collections.abc import Sequence

from valuetree.data.degeneracy import is_degenerate
from valuetree.models.encoders import SentenceEncoder
from valuetree.models.overflow import Overflow
from valuetree.rewards.reward import RewardInput, Score
from valuetree.runtime.settings import Runtime


class Coherence:
    """The cosine of the prompt's and the completion's embeddings."""

    def __init__(self, name: str, model: str, runtime: Runtime) -> None:
        self.name = name
        self.encoder = SentenceEncoder(model, runtime)
        self.overflow = Overflow(f"the reward {name}", self.encoder.window)
        self.fingerprint = self.signature = self.encoder.signature

    @property
    def rows(self) -> int:
        """Token positions run through the encoder so far."""
        return self.encoder.rows

    def __call__(self, samples: Sequence[RewardInput]) -> list[Score]:
        """Score each text, from -1 to 1."""
        if not samples:
            return []
        pairs = [(sample.prompt.text, sample.completion) for sample in samples]
        cosines, cut = self.encoder.cosines(pairs)
        self.overflow.count(cut)
        return [Score(value, None, was_cut) for value, was_cut in zip(cosines, cut, strict=True)]


class Degenerate:
    """1 for a completion that is empty, loops or has a run of blank lines, and otherwise 0."""

    name = fingerprint = signature = "degenerate"
    rows = 0

    def __call__(self, samples: Sequence[RewardInput]) -> list[Score]:
        """Score each completion, without its prompt."""
        return [Score(float(is_degenerate(sample.completion))) for sample in samples]
