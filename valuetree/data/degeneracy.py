"""Signs of broken text that neither a reward nor perplexity shows."""

import re


def loops(text: str) -> bool:
    """A fifth or more of its trigrams, of words and punctuation marks, are repeats."""
    words = re.findall(r"\w+|[^\w\s]", text.lower())
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    return bool(trigrams) and len(set(trigrams)) <= 0.8 * len(trigrams)


def has_blank_run(text: str) -> bool:
    """Two or more blank lines in a row."""
    return re.search(r"\n[^\S\n]*\n[^\S\n]*\n", text) is not None


def is_degenerate(text: str) -> bool:
    return not text.strip() or loops(text) or has_blank_run(text)
