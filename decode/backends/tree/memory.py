"""Recent prompts' states, so that a later prompt that begins as one of them did reads less."""

from collections.abc import Hashable, Sequence

import numpy as np
from torch import Tensor

States = dict[Hashable, Tensor]
"""[tokens, heads, width] under the name of each of a cache's stores."""

_MOST_PROMPTS = 128  # Each is compared with every new prompt.
_FEWEST_TOKENS = 8  # Fewer are read as quickly as they are copied.


class PromptMemory:
    """Holds copies, apart from any cache. The prompt that was used longest ago goes first."""

    def __init__(self, positions: int) -> None:
        self._room = positions
        self._states: dict[bytes, States] = {}  # By token ids, oldest first.

    @property
    def positions(self) -> int:
        """How many it holds."""
        return sum(len(states["hidden"]) for states in self._states.values())

    def recall(self, ids: Sequence[int]) -> tuple[int, States]:
        """How many of the first tokens it knows, and their states."""
        wanted = np.array(ids, np.int64)
        counts = {key: _common(np.frombuffer(key, np.int64), wanted) for key in self._states}
        count = max(counts.values(), default=0)
        if count < _FEWEST_TOKENS:
            return 0, {}
        key = max(counts, key=counts.__getitem__)
        self._states[key] = self._states.pop(key)
        return count, {name: each[:count] for name, each in self._states[key].items()}

    def keep(self, ids: Sequence[int], states: States) -> None:
        """Remember a prompt, or as much of its start as there is room for."""
        count = min(len(ids), self._room)
        key = np.array(ids[:count], np.int64).tobytes()
        if count < _FEWEST_TOKENS or any(other.startswith(key) for other in self._states):
            return
        if not states["hidden"].isfinite().all():  # NaN spreads to a pass's earlier tokens too.
            return
        if count < len(ids):
            states = {name: each[:count].clone() for name, each in states.items()}
        others = {other: each for other, each in self._states.items() if not key.startswith(other)}
        self._states = others | {key: states}
        while len(self._states) > _MOST_PROMPTS or self.positions > self._room:
            del self._states[next(iter(self._states))]


def _common(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
