"""Recent prompts' slots, so that a later prompt that begins as one of them did reads less."""

from collections.abc import Sequence

import numpy as np

from valuetree.decode.backends.pool import Block, Pool

_MOST_PROMPTS = 128  # Each is compared with every new prompt.
_FEWEST_TOKENS = 8


class RecentPrompts:
    """It keeps up to `room` positions in a pool. The prompt used longest ago goes first."""

    def __init__(self, pool: Pool, room: int) -> None:
        self.room = room
        self._pool = pool
        self._blocks: dict[tuple[str, bytes], Block] = {}  # By salt and token ids, oldest first.

    def recall(self, ids: Sequence[int], salt: str | None) -> np.ndarray:
        """The slots of as many of the first tokens as it knows."""
        wanted = np.array(ids, np.int64)
        own = [key for key in self._blocks if key[0] == salt]
        counts = {key: _common(np.frombuffer(key[1], np.int64), wanted) for key in own}
        count = max(counts.values(), default=0)
        if count < _FEWEST_TOKENS:
            return wanted[:0]
        key = max(counts, key=counts.__getitem__)
        self._blocks[key] = self._blocks.pop(key)
        return self._blocks[key].slots[:count]

    def keep(self, ids: Sequence[int], salt: str | None, slots: np.ndarray) -> None:
        """Remember a prompt that has been read, or as much of its start as there is room for."""
        count = min(len(ids), self.room)
        if salt is None or count < _FEWEST_TOKENS:
            return
        text = np.array(ids[:count], np.int64).tobytes()
        own = [other for other_salt, other in self._blocks if other_salt == salt]
        if any(other.startswith(text) for other in own):
            return
        for start in filter(text.startswith, own):
            del self._blocks[salt, start]
        self._blocks[salt, text] = self._pool.spare_block(slots[:count])
        while len(self._blocks) > _MOST_PROMPTS or self._positions() > self.room:
            del self._blocks[next(iter(self._blocks))]

    def _positions(self) -> int:
        return sum(len(block.slots) for block in self._blocks.values())


def _common(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
