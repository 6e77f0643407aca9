"""Where a model's keys, values and last hidden states are kept."""

import sys
from collections.abc import Hashable
from itertools import pairwise
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from valuetree.decode.prefix import Task
from valuetree.runtime.settings import MAX_TOKENS

SharedKV = dict[Hashable, Tensor]
"""A long prompt's states, stored once: keys [heads, width, tokens], values [heads, tokens, width].

Both end in one more token, of zeros, which `SharedAttention.merge` uses.
"""


class Block:
    """A long prompt's slots, which are freed with it."""

    def __init__(self, cache: "KVCache", count: int) -> None:
        self._free = cache.free
        slots = [cache.take(None)]
        for _ in range(count - 1):
            slots.append(cache.take(slots[-1]))
        self.slots = np.array(slots)
        cache.link(self.slots)

    def __del__(self) -> None:
        self._free.extend(self.slots.tolist())


class KVCache:
    """One slot for each tree position.

    Freed slots are used again first, so the memory that is touched follows the live trees.
    """

    def __init__(self) -> None:
        self.free: list[int] = []
        self.issued = 0
        self._most = sys.maxsize
        # Row k holds each slot's 2^k-th ancestor, so a path of any length is read in a few steps.
        self.ancestors = np.zeros((MAX_TOKENS.bit_length(), 0), np.int32)
        self.stores: dict[Hashable, Tensor] = {}  # [capacity, heads, width] under each name.
        # A shared prefix is kept in one of these two ways.
        self.shared: WeakKeyDictionary[Task, SharedKV] = WeakKeyDictionary()
        self.blocks: WeakKeyDictionary[Task, Block] = WeakKeyDictionary()

    @property
    def capacity(self) -> int:
        """How many slots the stores have room for."""
        return self.ancestors.shape[1]

    @property
    def positions(self) -> int:
        """How many token positions are alive, shared prefixes included."""
        return self.issued - len(self.free) + sum(task.shared for task in self.shared)

    @property
    def position_bytes(self) -> int:
        """What one slot takes in all the stores together."""
        total = self.ancestors.nbytes + sum(store.nbytes for store in self.stores.values())
        return total // self.capacity

    def take(self, parent: int | None) -> int:
        """A slot for the position after the slot `parent`. A path's first is its own parent."""
        if self.free:
            slot = self.free.pop()
        else:
            slot = self.issued
            if slot == self.capacity:
                self._grow(slot + 1)
            self.issued += 1
        self.ancestors[0, slot] = slot if parent is None else parent
        return slot

    def link(self, slots: np.ndarray) -> None:
        """Work out the further ancestors of slots that have just been taken."""
        for nearer, further in pairwise(self.ancestors):
            further[slots] = nearer[nearer[slots]]

    def paths(self, slots: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """[slots, longest]: each one's ancestors, oldest first, and then itself.

        A short path repeats its last slot, since a stale one could hold NaN.
        """
        longest = int(lengths.max())
        behind = slots[:, None]
        for level in self.ancestors[: (longest - 1).bit_length()]:
            behind = np.concatenate([behind, level[behind]], 1)
        steps_back = np.maximum(lengths[:, None] - 1 - np.arange(longest), 0)
        return np.take_along_axis(behind, steps_back, 1)

    def write(self, name: Hashable, slots: Tensor, states: Tensor) -> Tensor:
        """Store `states` [rows, heads, width] on their own device, and return the whole store."""
        if name not in self.stores:
            self.stores[name] = states.new_empty(self.capacity, *states.shape[1:])
        return self.stores[name].index_copy_(0, slots.to(states.device), states)

    def reserve(self, positions: int, most: int | None = None) -> None:
        """Make room for `positions`. From now on, only slots in use grow the stores past `most`."""
        self._most = sys.maxsize if most is None else most
        positions = min(positions, self._most)
        if positions > self.capacity:
            self._grow(positions)

    def _grow(self, positions: int) -> None:
        """Growing copies every store, so it leaves room to spare: less, once past the limit."""
        if positions <= self._most:
            ample = min(self.capacity * 3 // 2, self._most)
        else:
            ample = self.capacity * 33 // 32
        capacity = max(positions, ample)
        self.ancestors = np.pad(self.ancestors, ((0, 0), (0, capacity - self.capacity)))
        for name, old in self.stores.items():
            self.stores[name] = old.new_empty(capacity, *old.shape[1:])
            self.stores[name][: self.issued] = old[: self.issued]
