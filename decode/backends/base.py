"""What the engine sees of a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from valuetree.decode.prefix import Prefix


@dataclass
class Counters:
    """Forward positions, by kind."""

    generated: int = 0
    prefill: int = 0
    logits: int = 0
    speculative: int = 0
    """Of the generated ones, those that were prefetched and never asked for."""


class Backend(Protocol):
    """One model. It reads each prefix once, and keeps what it needs of it for as long as the prefix is alive."""

    device: torch.device
    counters: Counters
    position_bytes: int
    """What one position takes in its cache."""
    fork_bytes: int
    """What it keeps besides for each node that a search can still go on from: a recurrent model's state."""

    @property
    def bytes_held(self) -> int: ...

    def reserve(self, positions: int) -> None:
        """Expect about this many positions to be alive at once."""

    def clear(self) -> None:
        """Forget every prefix, and free the cache."""

    def run(self, prefixes: Sequence[Prefix]) -> None:
        """Read the prefixes in as few passes as it can. The methods below read any that this has not."""

    def logits(self, prefixes: Sequence[Prefix]) -> Tensor:
        """[prefixes, vocabulary], in fp32."""

    def values(self, prefixes: Sequence[Prefix]) -> Tensor:
        """[prefixes], from a critic."""

    def advantages(self, prefixes: Sequence[Prefix], tokens: Tensor) -> Tensor:
        """[prefixes, K], from a critic's all-token head: what each of K next tokens would add to the value."""

    def likeness(self, prefixes: Sequence[Prefix]) -> Tensor:
        """[prefixes]: the largest cosine between a last token's hidden state and that of any token before it."""
