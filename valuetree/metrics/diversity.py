"""Diversity of words, split at whitespace."""

from collections import Counter
from collections.abc import Sequence

FEWEST_PROMPTS = 100
"""With fewer, 2% of the prompts is a single one, and every phrase would be stock."""


def _ngrams(text: str, n: int) -> list[tuple[str, ...]]:
    words = text.split()
    return list(zip(*(words[start:] for start in range(n)), strict=False))


def distinct(samples: Sequence[str], n: int) -> float | None:
    """Distinct n-grams over one prompt's samples, divided by their total words."""
    words = sum(len(text.split()) for text in samples)
    return len({ngram for text in samples for ngram in _ngrams(text, n)}) / words if words else None


def div(texts: Sequence[str]) -> float | None:
    """The product over n = 2, 3, 4 of distinct / total n-grams, each counted per text and summed over texts."""
    product = 1.0
    for n in (2, 3, 4):
        ngrams = [_ngrams(text, n) for text in texts]
        if not any(ngrams):
            return None
        product *= sum(len(set(each)) for each in ngrams) / sum(map(len, ngrams))
    return product


def stock_phrases(texts: Sequence[str], groups: Sequence[int]) -> list[float]:
    """100 for each text that holds a trigram found in the completions of at least 2% of the prompts, else 0."""
    trigrams = [set(_ngrams(text.lower(), 3)) for text in texts]
    found = {(trigram, group) for own, group in zip(trigrams, groups, strict=True) for trigram in own}
    prompts, least = Counter(trigram for trigram, _ in found), len(set(groups)) / 50
    return [100.0 * any(prompts[trigram] >= least for trigram in own) for own in trigrams]
