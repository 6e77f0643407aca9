"""Words and phrases, also in scripts that put no spaces between words."""

from collections.abc import Sequence
from functools import cache

import regex

# About how much of a word one character is, in each such script.
_SHARES = {
    r"\p{Han}": 0.6,
    r"\p{Hiragana}\p{Katakana}ー": 0.35,
    r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}": 0.25,
}
_UNSPACED = "".join(_SHARES)
_UNSPACED_CHARACTER = regex.compile(f"[{_UNSPACED}]")
_WORD_OR_MARK = regex.compile(rf"[^\W{_UNSPACED}]+|\S")


def is_unspaced(text: str) -> bool:
    """Whether a third or more of the text is in scripts whose words no spaces tell apart."""
    count = len(_UNSPACED_CHARACTER.findall(text))
    return count > 0 and 3 * count >= len(text)


def words(text: str) -> list[str]:
    """What whitespace separates. In an unspaced text, each character stands for a word."""
    if is_unspaced(text):
        text = _UNSPACED_CHARACTER.sub(r" \g<0> ", text)
    return text.split()


def words_and_marks(text: str) -> list[str]:
    """Words, with each punctuation mark and each character of an unspaced script by itself."""
    return _WORD_OR_MARK.findall(text)


def ngrams(units: Sequence[str], n: int) -> list[tuple[str, ...]]:
    """Each run of `n` units, in order."""
    return list(zip(*(units[start:] for start in range(n)), strict=False))


def phrase_length(units: Sequence[str]) -> int:
    """How many of these units make three words: three, or more where they are characters."""
    if not units:
        return 3
    words_a_unit = sum(_share(unit[0]) for unit in units) / len(units)
    return round(3 / words_a_unit)


@cache
def _share(character: str) -> float:
    shares = (share for script, share in _SHARES.items() if regex.match(f"[{script}]", character))
    return next(shares, 1.0)
