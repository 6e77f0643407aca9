"""Finding stop texts in a completion, whose special tokens they may name but its text omits."""

from collections.abc import Sequence
from typing import NamedTuple


class Mark(NamedTuple):
    """A special token, and where in the text it stands."""

    offset: int
    name: str


class MarkedText(NamedTuple):
    """A text and its special tokens. Each stop text sees those that it names, and no others."""

    text: str
    marks: Sequence[Mark] = ()

    def first_stop(self, stops: Sequence[str]) -> int | None:
        """Where in the text the first stop text starts."""
        starts = []
        for stop in stops:
            seen, offsets = self._as_seen_by(stop)
            if stop in seen:
                starts.append(offsets[seen.index(stop)])
        return min(starts, default=None)

    def begun_stop(self, stops: Sequence[str]) -> int | None:
        """Where the longest ending starts that more text could make into a stop text."""
        starts = []
        for stop in stops:
            seen, offsets = self._as_seen_by(stop)
            sizes = [size for size in range(1, len(stop)) if seen.endswith(stop[:size])]
            starts += [offsets[len(seen) - size] for size in sizes]
        return min(starts, default=None)

    def without_half_character(self) -> "MarkedText":
        """Up to any last bytes that the next token may make into a character."""
        text = self.text.rstrip("\ufffd")
        return MarkedText(text, [mark for mark in self.marks if mark.offset <= len(text)])

    def _as_seen_by(self, stop: str) -> tuple[str, Sequence[int]]:
        """The text with the named tokens written in, and each character's offset without them."""
        named = [mark for mark in self.marks if mark.name in stop]
        if not named:
            return self.text, range(len(self.text) + 1)
        seen = self.text
        offsets = list(range(len(seen) + 1))
        for offset, name in reversed(named):
            seen = seen[:offset] + name + seen[offset:]
            offsets[offset:offset] = [offset] * len(name)
        return seen, offsets
