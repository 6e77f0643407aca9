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
UNSPACED = "".join(_SHARES)
"""Those scripts, as the inside of a character class of the `regex` library."""
_UNSPACED_CHARACTER = regex.compile(f"[{UNSPACED}]")
_WORD_OR_MARK = regex.compile(rf"[^\W{UNSPACED}]+|\S")


def has_unspaced_script(text: str) -> bool:
    """Whether some of the text is in a script whose words cannot be told apart by spaces."""
    return _UNSPACED_CHARACTER.search(text) is not None


def words(text: str) -> list[str]:
    """What whitespace separates. In a script with no spaces, each character stands for a word."""
    return _UNSPACED_CHARACTER.sub(r" \g<0> ", text).split()


def words_and_marks(text: str) -> list[str]:
    """Like `words`, with each punctuation mark by itself."""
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
