"""Diversity of words."""

from collections import Counter
from collections.abc import Sequence

from valuetree.data.words import is_unspaced, ngrams, phrase_length, words

FEWEST_PROMPTS = 100
"""With fewer, 2% of the prompts is a single one, and every phrase would be stock."""


def distinct(samples: Sequence[str], n: int) -> float | None:
    """Distinct n-grams over one prompt's samples, divided by their total words."""
    texts = [words(text) for text in samples]
    total = sum(map(len, texts))
    found = {ngram for text in texts for ngram in ngrams(text, n)}
    return len(found) / total if total else None


def div(samples: Sequence[str]) -> float | None:
    """The product over n = 2, 3, 4 of distinct / total n-grams, counted per text and summed."""
    # Published figures split at whitespace, even where a few texts stray into Japanese.
    split = words if is_unspaced("".join(samples)) else str.split
    texts = [split(text) for text in samples]
    product = 1.0
    for n in (2, 3, 4):
        by_text = [ngrams(text, n) for text in texts]
        if not any(by_text):
            return None
        product *= sum(len(set(each)) for each in by_text) / sum(map(len, by_text))
    return product


def stock_phrases(samples: Sequence[str], groups: Sequence[int]) -> list[float]:
    """100 for each text with three words in a row that 2% of the prompts' texts have, else 0."""
    texts = [words(text.lower()) for text in samples]
    length = phrase_length([word for text in texts for word in text])
    phrases = [set(ngrams(text, length)) for text in texts]
    found = {(phrase, group) for own, group in zip(phrases, groups, strict=True) for phrase in own}
    prompts_with = Counter(phrase for phrase, _ in found)
    least = len(set(groups)) / 50
    return [100.0 * any(prompts_with[phrase] >= least for phrase in own) for own in phrases]
