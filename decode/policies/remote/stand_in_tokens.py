"""Stand-ins for the tokens of a server that gives only text, so that a search can count them."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Self
from zlib import crc32

from valuetree.data.prompts import Prompt
from valuetree.decode.text.task import Task

START = 0
"""It stands for the whole prompt."""
END = 1
_WORDS = re.compile(r" ?\w+| ?[^\w\s]|\s")


class Piece(int):
    """A token that carries its own text. Its number is a hash of that."""

    text: str

    def __new__(cls, text: str) -> Self:
        """Equal texts give equal tokens, in any process."""
        piece = super().__new__(cls, END + 1 + crc32(text.encode(errors="replace")))
        piece.text = text
        return piece


def count_words(text: str) -> int:
    """A guess at a text's length in tokens."""
    return len(_WORDS.findall(text))


def split(text: str, count: int) -> list[int]:
    """A text as `count` pieces, cut between words, and evenly."""
    words = _WORDS.findall(text)
    cuts = [-(-len(words) * place // count) for place in range(count + 1)] if count else []
    return [Piece("".join(words[start:end])) for start, end in pairwise(cuts)]


def spell(before: Sequence[int], tokens: Sequence[int]) -> str:
    """The text exactly as the server gave it."""
    return "".join(token.text for token in tokens if isinstance(token, Piece))


def text_task(prompt: Prompt, length: int, stop_texts: Sequence[str]) -> Task:
    """A task whose tokens are pieces."""
    silent = {START: "", END: "", Piece(""): ""}
    return Task([START], length, frozenset({END}), prompt, stop_texts, spell, silent)
