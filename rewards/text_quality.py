"""The built-in parts that keep steered text readable: `coherence`, `degenerate` and `stock`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from valuetree.data.degeneracy import is_degenerate
from valuetree.data.words import ngrams, words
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


class Stock:
    """The share of a completion's trigrams that other prompts got in the same training step."""

    name = fingerprint = signature = "stock"
    rows = 0

    def __init__(self) -> None:
        self._prompts_with: dict[tuple[str, ...], set[str]] | None = None

    def compare_with(self, texts: Iterable[tuple[str, str]]) -> None:
        """Take a step's prompts and completions, from all processes."""
        self._prompts_with = defaultdict(set)
        for prompt, completion in texts:
            for trigram in _trigrams(completion):
                self._prompts_with[trigram].add(prompt)

    def __call__(self, samples: Sequence[RewardInput]) -> list[Score]:
        """Outside training it does not apply, or a text's score would depend on its batch."""
        if self._prompts_with is None:
            return [Score(0.0, applies=False)] * len(samples)
        scores = []
        for sample in samples:
            shared = [len(self._prompts_with[each]) > 1 for each in _trigrams(sample.completion)]
            scores.append(Score(fmean(shared or [0])))
        return scores


def _trigrams(text: str) -> list[tuple[str, ...]]:
    return ngrams(words(text.lower()), 3)
