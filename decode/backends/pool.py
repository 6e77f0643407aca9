"""Where a model's keys, values and last hidden states are kept: one slot for each position.

A prompt and the tree below it are one chain of slots, in which each knows its ancestors.
"""

import sys
from collections.abc import Hashable, Sequence
from itertools import pairwise
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from valuetree.decode.text.task import Task
from valuetree.decode.tree import SlotOwner

PADDING = 0
"""The slot that the padding rows of a pass write to. No position gets it."""

_FEWEST_LEVELS = 6
_FEWEST_CLAIMED = 256
_POWERS = 2 ** np.arange(32)[:, None]
_NO_SLOTS = np.zeros(0, np.int64)


def _hops(levels: int, start: int, end: int) -> np.ndarray:
    """[levels, end - start]: the places in a chain that lie 2^k before each of these."""
    return np.maximum(np.arange(start, end) - _POWERS[:levels], 0)


class Block:
    """A prompt's slots. Prompts that begin alike may share the first of them."""

    def __init__(self, pool: "Pool", slots: np.ndarray, read: int, is_spare: bool = False) -> None:
        self.slots = slots
        self.read = read
        """How many of the slots hold their tokens' states."""
        self._users = int(is_spare), slots
        self._released = pool.released

    def __del__(self) -> None:
        self._released.append(self._users)  # This may be on any thread, so the pool does the rest.


class Pool:
    """Its stores stay where they are until they must grow, since graphs hold their addresses.

    The lowest slots are used first, so the memory that is touched follows the live trees.
    """

    def __init__(self) -> None:
        self.stores: dict[Hashable, Tensor] = {}
        """[capacity, heads, width] under each name."""
        self.ancestors = np.zeros((_FEWEST_LEVELS, 1), np.int32)
        """Row k holds each slot's 2^k-th ancestor. A path's first slot is its own parent."""
        self._most = sys.maxsize
        self.clear()

    def clear(self) -> None:
        """Free every slot. Prefixes that are still alive no longer know theirs."""
        self.owner = SlotOwner()
        self.blocks: WeakKeyDictionary[Task, Block] = WeakKeyDictionary()
        self.released: list[tuple[int, np.ndarray]] = []
        self.users = np.zeros((2, self.capacity), np.int32)
        """How many searches' blocks, and how many spare ones, hold each slot."""
        self._is_claimed = np.arange(self.capacity) == PADDING
        self._claimed = 0
        self._only_spare = 0

    @property
    def capacity(self) -> int:
        """How many slots the stores have room for."""
        return self.ancestors.shape[1]

    @property
    def longest(self) -> int:
        """The longest path that the table of ancestors can follow."""
        return 2 ** len(self.ancestors)

    @property
    def positions(self) -> int:
        """How many positions the searches hold."""
        self._collect()
        return self._claimed - len(self.owner.free) - self._only_spare

    @property
    def nbytes(self) -> int:
        """What the stores take, in use or not."""
        return sum(store.nbytes for store in self.stores.values())

    def take(self, count: int) -> list[int]:
        """Slots for tree positions, which give them back through `owner.free`."""
        free = self.owner.free
        lacking = count - len(free)
        if lacking > 0:
            unclaimed = self._unclaimed(lacking)
            some = unclaimed[: max(lacking, _FEWEST_CLAIMED, self.capacity // 64)]
            free[:0] = self._claim(some)[::-1].tolist()
        return [free.pop() for _ in range(count)]

    def new_block(
        self, length: int, known: np.ndarray = _NO_SLOTS, adjacent: bool = False
    ) -> Block:
        """A prompt's chain, which begins with the `known` slots of an earlier prompt.

        With `adjacent`, its own slots lie side by side if there is such a gap.
        """
        count = length - len(known)
        self.follow(length)
        self._only_spare -= int(np.count_nonzero(self.users[0][known] == 0)) if len(known) else 0
        self.users[0][known] += 1  # Taking slots must not free these.
        own = self._adjacent(count) if adjacent and count else np.array(self.take(count), np.int64)
        self.users[0][own] += 1
        slots = np.concatenate([known, own])
        self.ancestors[:, own] = slots[_hops(len(self.ancestors), len(known), length)]
        return Block(self, slots, len(known))

    def spare_block(self, slots: np.ndarray) -> Block:
        """Keeps a prompt's slots for later prompts, though no search may hold them."""
        self.users[1, slots] += 1
        return Block(self, slots, len(slots), is_spare=True)

    def follow(self, length: int) -> None:
        """Make the table of ancestors deep enough for a path of this length."""
        while length > self.longest:
            for _ in range(2):  # Graphs are captured again at each change.
                last = self.ancestors[-1]
                self.ancestors = np.vstack([self.ancestors, last[last]])

    def link(self, slots: np.ndarray, parents: np.ndarray | Sequence[int]) -> None:
        """Put new slots below their parents, which may be among them."""
        self.ancestors[0, slots] = parents
        for nearer, further in pairwise(self.ancestors):
            further[slots] = nearer[nearer[slots]]

    def paths(self, slots: np.ndarray, longest: int) -> np.ndarray:
        """[slots, longest]: each slot, its parent, and so on. A path's first slot repeats."""
        paths = slots[:, None]
        for level in self.ancestors[: (longest - 1).bit_length()]:
            paths = np.concatenate([paths, level.take(paths[:, : longest - paths.shape[1]])], 1)
        return paths

    def write(self, name: Hashable, slots: Tensor, states: Tensor) -> Tensor:
        """Store `states` [rows, heads, width] on their own device, and return the whole store."""
        if name not in self.stores:
            self.stores[name] = states.new_empty(self.capacity, *states.shape[1:])
        return self.stores[name].index_copy_(0, slots.to(states.device), states)

    def reserve(self, positions: int, most: int | None = None) -> None:
        """Make room for `positions`. From now on, only slots in use grow the stores past `most`."""
        self._most = sys.maxsize if most is None else most + 1
        capacity = min(positions + 1, self._most)
        if capacity > self.capacity:
            self._grow(capacity)

    def _adjacent(self, count: int) -> np.ndarray:
        free = self.owner.free
        self._unclaim(np.array([free.pop() for _ in range(len(free))], np.int64))
        unclaimed = self._unclaimed(count)
        spans = unclaimed[count - 1 :] - unclaimed[: len(unclaimed) - count + 1]
        first = int(np.argmax(spans == count - 1))
        return self._claim(unclaimed[first : first + count])

    def _unclaimed(self, least: int) -> np.ndarray:
        self._collect()
        needed = self._claimed + 1 + least
        if needed > self.capacity:
            self._grow(needed)
        return np.flatnonzero(~self._is_claimed)

    def _claim(self, slots: np.ndarray) -> np.ndarray:
        self._is_claimed[slots] = True
        self._claimed += len(slots)
        return slots

    def _unclaim(self, slots: np.ndarray) -> None:
        self._is_claimed[slots] = False
        self._claimed -= len(slots)

    def _collect(self) -> None:
        """Free the slots that no block holds any more."""
        if not self.released:
            return
        released = [self.released.pop() for _ in range(len(self.released))]
        for kind, slots in released:
            self.users[kind][slots] -= 1
        slots = np.unique(np.concatenate([slots for _, slots in released]))
        self._unclaim(slots[~self.users[:, slots].any(0)])
        self._only_spare = int(np.count_nonzero(self.users[1, self.users[0] == 0]))

    def _grow(self, least: int) -> None:
        """Growing copies every store, so it leaves room to spare: less, once past the limit."""
        if least <= self._most:
            ample = min(self.capacity * 3 // 2, self._most)
        else:
            ample = self.capacity * 33 // 32
        more = max(least, ample) - self.capacity
        used = np.flatnonzero(self._is_claimed)[-1] + 1
        self.ancestors = np.pad(self.ancestors, ((0, 0), (0, more)))
        self.users = np.pad(self.users, ((0, 0), (0, more)))
        self._is_claimed = np.pad(self._is_claimed, (0, more))
        for name, old in self.stores.items():
            self.stores[name] = old.new_empty(self.capacity, *old.shape[1:])
            self.stores[name][:used] = old[:used]
