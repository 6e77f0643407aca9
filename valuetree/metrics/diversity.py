"""Diversity of words, split at whitespace."""

from collections.abc import Sequence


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
