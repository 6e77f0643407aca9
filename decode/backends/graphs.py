"""A network's passes as CUDA graphs, which replay on a stream of the network's own.

Nothing but replays and their captures runs on that stream. So the small models run beside the large
one, and whoever else touches a network's pool need only `wait` first.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from valuetree.runtime.collector import collector_paused

BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
"""A pass is padded to one of these numbers of rows."""

Forward = Callable[[Tensor], None]
"""A pass, from its one input to the pool. To run it twice must do no harm."""


class CaptureError(RuntimeError):
    """A pass could not be made into a graph."""


class Graphs:
    """One graph for each bucket, captured when it is first needed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._cuda: Any = torch.get_device_module(device)
        self._stream = self._cuda.Stream(device)
        self.drop()

    def drop(self) -> None:
        """Forget the graphs, since a tensor that they use has moved."""
        self._graphs: dict[int, tuple[Any, Tensor]] = {}
        self._memory = self._cuda.graph_pool_handle()

    def replay(self, forward: Forward, table: Tensor) -> None:
        """Queue the pass on this table [columns, a bucket's rows]."""
        rows = table.shape[1]
        if rows not in self._graphs:
            self._graphs[rows] = self._capture(forward, table.clone())
        graph, inputs = self._graphs[rows]
        inputs.copy_(table)
        with self._own_stream():
            graph.replay()

    def wait(self) -> None:
        """Have the device finish the replays before any later work. The host does not wait."""
        self._cuda.current_stream(self._device).wait_stream(self._stream)

    def _capture(self, forward: Forward, inputs: Tensor) -> tuple[Any, Tensor]:
        with self._own_stream(), collector_paused():  # Freeing a graph would break the capture.
            forward(inputs)  # It compiles kernels and makes cuBLAS's workspace for this stream.
            try:
                graph = self._cuda.CUDAGraph()
                graph.capture_begin(self._memory, capture_error_mode="thread_local")
                try:
                    forward(inputs)
                finally:
                    graph.capture_end()
            except Exception as error:
                raise CaptureError(str(error)) from error
        return graph, inputs

    @contextmanager
    def _own_stream(self) -> Iterator[None]:
        self._stream.wait_stream(self._cuda.current_stream(self._device))
        with self._cuda.stream(self._stream):
            yield


@contextmanager
def refusing_waits(device: torch.device) -> Iterator[None]:
    """Raise at what would break a capture, from which it is hard to recover."""
    cuda: Any = torch.get_device_module(device)
    before = cuda.get_sync_debug_mode()
    cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        cuda.set_sync_debug_mode(before)
