"""Signs of broken text that neither a reward nor perplexity shows."""

import re

from valuetree.data.words import ngrams, phrase_length, words_and_marks


def loops(text: str) -> bool:
    """Whether a fifth or more of its three-word phrases are repeats, and it gets nowhere.

    A worked sum says the same words of one number after another, so a phrase that recurs after a
    new number is excused, unless whole sentences or half of all phrases recur. Punctuation marks
    count as words.
    """
    text = text.lower()
    units = words_and_marks(text)
    phrases = ngrams(units, phrase_length(units))
    repeats = len(phrases) - len(set(phrases))
    if not phrases or 5 * repeats < len(phrases):
        return False
    if 2 * repeats >= len(phrases) or _repeats_a_sentence(text):
        return True
    return 5 * _idle_repeats(phrases) >= len(phrases)


def _repeats_a_sentence(text: str) -> bool:
    pieces = re.split(r"[.!?](?:\s|$)|[\n。！？]", text)
    sentences = [piece.strip() for piece in pieces if len(words_and_marks(piece)) >= 3]
    return len(set(sentences)) < len(sentences)


def _idle_repeats(phrases: list[tuple[str, ...]]) -> int:
    """How many phrases have been said already since the last new number."""
    numbers = set(phrases[0])
    said: set[tuple[str, ...]] = set()
    count = 0
    for phrase in phrases:
        newest = phrase[-1]
        if newest[0].isdigit() and newest not in numbers:
            numbers.add(newest)
            said.clear()
        count += phrase in said
        said.add(phrase)
    return count


def has_blank_run(text: str) -> bool:
    """Whether it has two or more blank lines in a row."""
    return re.search(r"\n[^\S\n]*\n[^\S\n]*\n", text) is not None


def is_degenerate(text: str) -> bool:
    """Whether it is empty, loops or has a run of blank lines."""
    return not text.strip() or loops(text) or has_blank_run(text)
