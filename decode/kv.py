"""Where a network's keys, values and last hidden states are kept."""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from valuetree.decode.tree import Task

Stem = dict[Hashable, Tensor]
"""A long prompt's states, stored once: keys [heads, width, tokens], values [heads, tokens, width].

Both end in one more token, of zeros, which `Stems.merge` uses.
"""


class Pool:
    """One slot a tree position. Freed slots are used again first, so touched memory follows the live trees."""

    def __init__(self, capacity: int, longest_path: int) -> None:
        self.free: list[int] = []
        self.issued = 0
        self.paths = np.zeros((capacity, longest_path), np.int32)  # A slot's ancestors, oldest first, then itself.
        self.stores: dict[Hashable, Tensor] = {}  # [capacity, heads, width] under each name.
        self.stems: WeakKeyDictionary[Task, Stem] = WeakKeyDictionary()

    @property
    def positions(self) -> int:
        """How many token positions are alive, stems included."""
        return self.issued - len(self.free) + sum(task.stem for task in self.stems)

    def take(self, parent: int | None, place: int) -> int:
        """A slot for the position that stands at `place` in its path, after the slot `parent`."""
        if self.free:
            slot = self.free.pop()
        else:
            slot = self.issued
            if slot == len(self.paths):
                self._grow(slot + slot // 4 + 64)
            self.issued += 1
        if parent is not None:
            self.paths[slot] = self.paths[parent]
        self.paths[slot, place] = slot
        return slot

    def write(self, name: Hashable, slots: Tensor, states: Tensor) -> Tensor:
        """Store `states` [rows, heads, width], and return the whole store."""
        if name not in self.stores:
            self.stores[name] = states.new_empty(len(self.paths), *states.shape[1:])
        return self.stores[name].index_copy_(0, slots, states)

    def _grow(self, capacity: int) -> None:
        self.paths = np.pad(self.paths, ((0, capacity - len(self.paths)), (0, 0)))
        for name, old in self.stores.items():
            self.stores[name] = old.new_empty(capacity, *old.shape[1:])
            self.stores[name][: len(old)] = old
