"""Counting the texts that are too long for a model, which then reads only part of each."""

from collections.abc import Sequence
from dataclasses import dataclass

from valuetree.runtime.console import warn


@dataclass
class Overflow:
    """Reports the first texts that are cut, and the count again whenever it has doubled."""

    whose: str
    """The model, as in "the reward model:NAME"."""
    window: int
    texts: int = 0
    cut: int = 0
    _reported: int = 0

    def count(self, were_cut: Sequence[bool]) -> None:
        """Take note of some more texts."""
        self.texts += len(were_cut)
        self.cut += sum(were_cut)
        if self.cut and self.cut >= 2 * self._reported:
            self._reported = self.cut
            warn(
                f"{self.cut} of {self.texts} texts so far were cut to fit the window of "
                f"{self.whose}, which is {self.window} tokens"
            )
