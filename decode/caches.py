"""What the engine knows of the memory and the work of a model that runs here."""

from collections.abc import Sequence
from typing import Protocol

import torch

from valuetree.decode.backends.runner import Counters
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Prefix


class Cache(Protocol):
    """A network's store of the prefixes that it has read, each kept while that prefix lives."""

    device: torch.device
    counters: Counters
    vocabulary: int
    """It can read the token ids below this."""
    fingerprint: str
    """Of its weights."""
    position_bytes: int
    """What one position takes."""
    fork_bytes: int
    """What each node that can still grow takes besides: a recurrent model's state."""
    runs_ahead: bool
    """Whether `run` takes tokens that are still on the device."""

    @property
    def window(self) -> int:
        """The longest text that it can read."""

    @property
    def bytes_reserved(self) -> int:
        """What its pool takes, in use or not."""

    @property
    def bytes_held(self) -> int:
        """What the living prefixes take."""

    def run(self, prefixes: Sequence[Prefix], pending: torch.Tensor | None = None) -> None:
        """Begin to read these. A negative token stands for the one at that index of `pending`."""

    def read_ahead(self, tasks: Sequence[Task], length: int) -> None:
        """Read the first `length` tokens of these prompts."""

    def reserve(self, positions: int, most: int | None = None) -> None:
        """Expect about this many positions to be alive at once, and not more than `most`."""

    def remember_prompts(self, positions: int) -> None:
        """Keep up to this many positions of recent prompts, for later ones that begin alike."""

    def clear(self) -> None:
        """Forget every prefix. One that is asked about afterwards is read again."""

    def rest(self) -> None:
        """Nothing will be asked for a while, so memory that is cheap to get again may go."""
