"""From token ids to the text that they add."""

from collections.abc import Sequence
from itertools import groupby, islice
from os.path import commonprefix
from typing import Any

CONTEXT = 12
"""How many tokens can bear on how the next one is spelt, not counting silent ones."""
_BROKEN = "\ufffd"  # What stands for bytes that are no character.


class Speller:
    """Decodes tokens in their context, at a cost that does not grow with it."""

    def __init__(self, tokenizer: Any, vocabulary: dict[str, int], rows: int) -> None:
        self._tokenizer = tokenizer
        self.silent = dict.fromkeys(set(range(rows)).difference(vocabulary.values()), "")
        """The tokens that add no text: special ones with their names, and padding with none."""
        added = tokenizer.added_tokens_decoder
        special = {token for token in added if added[token].special}
        for token in special.union(tokenizer.all_special_ids):
            if not self._plain([token]):
                self.silent[token] = tokenizer.convert_ids_to_tokens(token)
        # SentencePiece's byte fallback spells a rare character in one token for each byte.
        names = {byte: f"<0x{byte:02X}>" for byte in range(256)}
        self._bytes = {vocabulary[name]: byte for byte, name in names.items() if name in vocabulary}

    def added_text(self, before: Sequence[int], tokens: Sequence[int]) -> str:
        """What `tokens` add. Decoded alone, they would lose SentencePiece's leading space."""
        backwards = (token for token in reversed(before) if token not in self.silent)
        context = list(islice(backwards, CONTEXT))[::-1]
        spoken = [token for token in tokens if token not in self.silent]
        whole = self._decode(context + spoken)
        known = commonprefix([self._decode(context), whole])
        return whole[len(known) :]

    def _decode(self, ids: list[int]) -> str:
        text = self._plain(ids)
        if _BROKEN in text and not self._bytes.keys().isdisjoint(ids):
            return self._tokenizer.convert_tokens_to_string(self._mended(ids))
        return text

    def _mended(self, ids: list[int]) -> list[str]:
        """The tokens' names, with the replacement character in place of each stray byte.

        Given one stray byte, the tokenizer would give up on the whole characters beside it too.
        """
        mended: list[str] = []
        for are_bytes, group in groupby(ids, self._bytes.__contains__):
            run = list(group)
            names = iter(self._tokenizer.convert_ids_to_tokens(run))
            if not are_bytes:
                mended += names
                continue
            text = bytes(self._bytes[token] for token in run).decode(errors="surrogateescape")
            for character in text:
                own = list(islice(names, len(character.encode(errors="surrogateescape"))))
                is_stray = "\udc80" <= character <= "\udcff"
                mended += [_BROKEN] if is_stray else own
        return mended

    def _plain(self, ids: list[int]) -> str:
        return self._tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
