"""Passes over tree positions on an accelerator: `prepare` on the host, and `forward` on the device.

A pass's whole input is one table of integers, with a column for each row of the pass.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from valuetree.decode.backends.graphs import BUCKETS, GraphError, Graphs
from valuetree.decode.backends.kernels import PLAIN, Kernel, KernelError, KernelPass
from valuetree.decode.backends.pool import PADDING, Pool
from valuetree.models.attention import Pass
from valuetree.runtime.batching import even_slices
from valuetree.runtime.console import warn
from valuetree.runtime.transfers import upload

Network = Callable[[Tensor, Tensor, Tensor, Pass], None]
"""Reads tokens at their positions, and keeps their states in their slots."""

_TOKEN, _POSITION, _SLOT, _LENGTH, _ANCESTORS = range(5)
_SHORTEST_PATHS = 64
_explained: set[tuple[str, str]] = set()


def give_way(who: str, what: str, reason: str) -> None:
    """Say that a faster path is given up. Networks that fail alike get one message."""
    if (what, reason) not in _explained:
        _explained.add((what, reason))
        warn(f"{who} runs without {what}, which is slower: {reason}")


class DevicePasses:
    """Queues a network's passes, each replayed from a graph if it may use those.

    If the kernel or the graphs fail, it goes on without them, unless it is `on_trial`.
    """

    def __init__(
        self, pool: Pool, device: torch.device, kernel: Kernel, graphs: bool, on_trial: bool
    ) -> None:
        self._pool = pool
        self._device = device
        self._kernel = kernel
        self._graphs = Graphs(device, on_trial) if graphs else None
        self._on_trial = on_trial
        self._ancestors = torch.empty(0)

    @property
    def description(self) -> str:
        """Its kernel, and whether it replays graphs."""
        return f"{self._kernel.name}, {'graphs' if self._graphs else 'no graphs'}"

    def wait(self) -> None:
        """Call this before anything else touches the pool."""
        if self._graphs:
            self._graphs.wait()

    def note(self, slots: np.ndarray) -> None:
        """Tell the device the ancestors of a prompt's slots. A pass brings its own rows'."""
        if self._ancestors.shape == self._pool.ancestors.shape:
            columns = upload(self._pool.ancestors[:, slots], self._device)
            self._ancestors.index_copy_(1, upload(slots, self._device), columns)

    def run(
        self,
        network: Network,
        tokens: np.ndarray,
        slots: np.ndarray,
        lengths: np.ndarray,
        pending: Tensor | None,
    ) -> None:
        """Queue rows that are in the pool's table, parents first. See `Runner.run` on `pending`."""
        if self._ancestors.shape != self._pool.ancestors.shape:  # The pool has grown.
            self._ancestors = upload(self._pool.ancestors.copy(), self._device)
            if self._graphs:
                self._graphs.drop()
        try:
            self._run_in_parts(network, tokens, slots, lengths, pending)
        except (GraphError, KernelError) as error:  # Either has dropped the graphs.
            if self._on_trial:
                raise
            if isinstance(error, GraphError):
                give_way("decoding", "CUDA graphs", str(error))
                self._graphs = None
            else:
                give_way("decoding", f"the {self._kernel.name}", str(error))
                self._kernel = PLAIN
            self.run(network, tokens, slots, lengths, pending)

    def _run_in_parts(
        self,
        network: Network,
        tokens: np.ndarray,
        slots: np.ndarray,
        lengths: np.ndarray,
        pending: Tensor | None,
    ) -> None:
        longest = self._path_length(int(lengths.max()))
        forward = partial(self._forward, network, longest)
        fitting = max(self._kernel.most_positions // longest, 1)
        most_rows = max(bucket for bucket in BUCKETS if bucket <= fitting)
        for part in even_slices(len(slots), most_rows):
            table = self._prepare(tokens[part], slots[part], lengths[part])
            if pending is not None:
                own = table[_TOKEN]
                drawn = pending.to(self._device).flatten()[own.clamp(max=0)]
                torch.where(own < 0, drawn, own, out=own)
            if self._graphs:
                self._graphs.replay((table.shape[1], longest), forward, table)
            else:
                forward(table)

    def _path_length(self, longest: int) -> int:
        """What the paths are padded to. Each length has graphs of its own."""
        if self._kernel.reads_in_place:  # Padding costs it nothing.
            return self._pool.longest
        if self._graphs:
            return max(2 ** (longest - 1).bit_length(), _SHORTEST_PATHS)
        return longest

    def _prepare(self, tokens: np.ndarray, slots: np.ndarray, lengths: np.ndarray) -> Tensor:
        rows = len(slots)
        padded = min(bucket for bucket in BUCKETS if bucket >= rows) if self._graphs else rows
        table = np.full((_ANCESTORS + len(self._ancestors), padded), PADDING, np.int64)
        table[:_ANCESTORS, :rows] = tokens, lengths - 1, slots, lengths
        table[_LENGTH, rows:] = 1
        table[_ANCESTORS:, :rows] = self._pool.ancestors[:, slots]
        return upload(table, self._device)

    def _forward(self, network: Network, longest: int, table: Tensor) -> None:
        slots = table[_SLOT]
        lengths = table[_LENGTH]
        self._ancestors.index_copy_(1, slots, table[_ANCESTORS:].int())
        paths = self._kernel.find_paths(self._ancestors, slots, lengths, longest)
        layout = KernelPass(self._kernel, self._pool, slots, paths, lengths)
        network(table[_TOKEN], table[_POSITION], slots, layout)
