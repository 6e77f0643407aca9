"""What the two back ends have in common: a cache of last hidden states, and the answers that follow from those."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from valuetree.decode.backends.base import Counters
from valuetree.decode.backends.kv import KVCache
from valuetree.decode.prefix import Node, Prefix, Task
from valuetree.models.critics import CriticModel
from valuetree.models.structure import backbone, project


class BackendFactory(NamedTuple):
    """A back end that has passed its check, apart from any weights. It serves every model of that architecture."""

    on: Callable[[Any], "Runner"]
    """Makes a runner on a snapshot of a model."""
    read_texts: Callable[[Any, Sequence[Sequence[int]]], Tensor]
    """For training: a model's last hidden states [tokens, width] of texts, end to end, with gradients."""
    width: int
    """Of those states."""
    fast_layers: bool
    """Whether its linear layers may be swapped for faster ones in training too."""


class Runner(ABC):
    """A `Backend` on a snapshot of a model: a language model, or a critic's backbone with that `critic`'s heads."""

    kind: BackendFactory

    def __init__(self, snapshot: Any, critic: CriticModel | None) -> None:
        self.model, self.body, self.critic = snapshot, backbone(snapshot), critic
        self.device: torch.device = self.body.get_input_embeddings().weight.device
        self.last_token_only, self.fork_bytes = False, 0
        self.cache, self.counters = KVCache(), Counters()

    def measure(self) -> None:
        """Read one token, to learn what a position takes."""
        self.run([Node.root(Task([0], 1)).prefix])
        self.width, self.position_bytes = self.cache.stores["hidden"].shape[2], self.cache.position_bytes

    @abstractmethod
    def run(self, prefixes: Sequence[Prefix]) -> None: ...

    @abstractmethod
    def likeness(self, prefixes: Sequence[Prefix]) -> Tensor: ...

    def variant(self, critic: CriticModel | None = None, last_token_only: bool = False) -> Self:
        """The same weights with a cache of its own. With `last_token_only` it reads only a prompt's last token."""
        other = copy.copy(self)
        other.critic, other.last_token_only, other.counters = critic or self.critic, last_token_only, Counters()
        other.clear()
        return other

    @property
    def bytes_held(self) -> int:
        return self.cache.positions * self.position_bytes

    @torch.inference_mode()
    def reserve(self, positions: int) -> None:
        self.cache.reserve(positions)

    def clear(self) -> None:
        self.cache = KVCache()

    @torch.inference_mode()
    def logits(self, prefixes: Sequence[Prefix]) -> Tensor:
        self.counters.logits += len(prefixes)
        return project(self.model, self.hidden(prefixes))

    @torch.inference_mode()
    def values(self, prefixes: Sequence[Prefix]) -> Tensor:
        assert self.critic is not None, "only a critic has values"
        return self.critic.head(self.hidden(prefixes).float())[:, 0]

    @torch.inference_mode()
    def advantages(self, prefixes: Sequence[Prefix], tokens: Tensor) -> Tensor:
        assert self.critic is not None, "only a critic has advantages"
        return self.critic.advantages(self.hidden(prefixes), tokens)

    @torch.inference_mode()
    def hidden(self, prefixes: Sequence[Prefix]) -> Tensor:
        """Last-layer states [prefixes, width]."""
        self.run(prefixes)
        return self.cache.stores["hidden"][self._tensor(self._slots(prefixes)), 0]

    def _slots(self, prefixes: Sequence[Prefix]) -> np.ndarray:
        return np.array([prefix.slots[self.cache] for prefix in prefixes])

    def _assign_slots(self, leaf: Prefix, before: int | None = None) -> list[Prefix]:
        """Give slots to a prefix and to its ancestors that have none, and return those, parents first.

        A path's first position follows the slot `before`.
        """
        chain: list[Prefix] = []
        prefix: Prefix | None = leaf
        while prefix is not None and self.cache not in prefix.slots:
            chain.append(prefix)
            prefix = None if self.last_token_only and prefix.depth == 0 else prefix.parent
        parent = before if prefix is None else prefix.slots[self.cache]
        for prefix in reversed(chain):
            parent = prefix.slots[self.cache] = self.cache.take(parent)
        return chain[::-1]

    def _position(self, prefix: Prefix) -> int:
        return prefix.depth if self.last_token_only else prefix.length - 1

    def _shared(self, task: Task) -> int:
        return 0 if self.last_token_only else task.shared

    def _tensor(self, values: Any) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(self.device)
