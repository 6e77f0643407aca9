"""What the engine knows of the memory and the work of a model that runs here."""

from typing import Protocol

import torch

from valuetree.decode.backends.runner import Counters


class Cache(Protocol):
    """A network's store of the prefixes that it has read, each kept while that prefix lives."""

    device: torch.device
    counters: Counters
    position_bytes: int
    """What one position takes."""
    fork_bytes: int
    """What each node that can still grow takes besides: a recurrent model's state."""

    @property
    def bytes_held(self) -> int:
        """What the living prefixes take."""

    def reserve(self, positions: int, most: int | None = None) -> None:
        """Expect about this many positions to be alive at once, and not more than `most`."""

    def remember_prompts(self, positions: int) -> None:
        """Keep up to this many positions of recent prompts, for later ones that begin alike."""

    def clear(self) -> None:
        """Forget every prefix. One that is asked about afterwards is read again."""
