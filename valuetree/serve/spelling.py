"""How tokens read in a response: their names, their bytes, and the special ones."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from valuetree.models.tokenization import Tokenization

_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}


class Spelling:
    """What responses need of the tokenizer."""

    def __init__(self, tokenization: Tokenization, config: Any) -> None:
        self.tokenizer = tokenization.tokenizer
        self.config = config
        self._tokenization = tokenization
        self.name = cache(tokenization.spell)
        """A token as it reads in mid-text."""
        self.special = {token: name for token, name in tokenization.silent.items() if name}
        template = str(self.tokenizer.chat_template)
        self.markers = {token for token, name in self.special.items() if name in template}
        """The special tokens that give a chat its structure."""
        self.added = tuple(filter(str.strip, self.tokenizer.get_added_vocab()))

    def label(self, token: int, as_id: bool, text: str | None = None) -> str:
        """A token's name among log-probabilities. `text` is that of one that was chosen."""
        if as_id:
            return f"token_id:{token}"
        if text is not None:
            return text
        if part := self.part(token):
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in part)
        return self.name(token)

    def part(self, token: int) -> bytes | None:
        """The bytes of a token that holds part of a character."""
        if "\ufffd" in self.name(token):
            name = self.tokenizer.convert_ids_to_tokens(token)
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
