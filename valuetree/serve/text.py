"""How tokens read in a response: their names and bytes, and the marks around a model's thoughts."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby

from transformers.convert_slow_tokenizer import bytes_to_unicode

from valuetree.decode.text.stops import MarkedText
from valuetree.models.tokenization import Tokenization

_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}
_FIELD_AFTER = {
    "<think>": "reasoning_content",
    "</think>": "content",
    "[THINK]": "reasoning_content",
    "[/THINK]": "content",
    "<|channel>thought\n": "reasoning_content",
    "<channel|>": "content",
    "<|channel|>analysis<|message|>": "reasoning_content",
    "<|end|><|start|>assistant": "content",
    "<|channel|>final<|message|>": "content",
}


class Spelling:
    """What responses need of the tokenizer."""

    def __init__(self, tokenization: Tokenization) -> None:
        self._tokenization = tokenization
        self.name = cache(tokenization.spell)
        """A token as it reads in mid-text."""
        self.special = {token: name for token, name in tokenization.silent.items() if name}
        template = str(tokenization.tokenizer.chat_template)
        self.markers = {token for token, name in self.special.items() if name in template}
        """The special tokens that give a chat its structure."""
        added = tuple(filter(str.strip, tokenization.tokenizer.get_added_vocab()))
        self.thought_marks = [mark for mark in _FIELD_AFTER if mark.startswith(added)]

    def part(self, token: int) -> bytes | None:
        """The bytes of a token that holds part of a character."""
        if "\ufffd" in self.name(token):
            name = self._tokenization.tokenizer.convert_ids_to_tokens(token)
            if re.fullmatch("<0x[0-9A-F]{2}>", name):
                return bytes.fromhex(name[3:5])
            with suppress(KeyError):
                return bytes(_BYTE_OF[letter] for letter in name)
        return None

    def showing(
        self,
        shown: Collection[int],
        ends: Collection[int],
        before: Sequence[int],
        tokens: Sequence[int],
    ) -> str:
        """Like `Tokenization.completion`, but the `shown` special tokens are written out."""
        if tokens and tokens[-1] in ends:
            tokens = tokens[:-1]
        text = ""
        for is_shown, group in groupby(tokens, shown.__contains__):
            run = list(group)
            if is_shown:
                text += "".join(self.special[token] for token in run)
            else:
                text += self._tokenization.completion(before, run, ends=())
                before = [*before, *run]
        return text


class Thoughts:
    """Parts an answer, piece by piece, into its `reasoning_content` and its `content`."""

    def __init__(self, marks: Sequence[str], prompt: str) -> None:
        """The template may have opened the thoughts, at the end of the `prompt`."""
        self._marks = marks
        opened = (_FIELD_AFTER[mark] for mark in marks if prompt.rstrip().endswith(mark.strip()))
        self._field = next(opened, "content")
        self._held = ""  # It may be the start of a mark.

    def fields(self, piece: str, finished: bool) -> dict[str, str]:
        """What the piece adds to each field."""
        if not self._marks:
            return {"content": piece}
        fields = {"content": ""}
        parts = re.split(f"({'|'.join(map(re.escape, self._marks))})", self._held + piece)
        rest = parts.pop()
        begun = None if finished else MarkedText(rest).begun_stop(self._marks)
        parts.append(rest[:begun])
        self._held = rest[len(parts[-1]) :]
        for part in filter(None, parts):
            if part in self._marks:
                self._field = _FIELD_AFTER[part]
            else:
                fields[self._field] = fields.get(self._field, "") + part
        return fields
