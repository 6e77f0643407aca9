"""A network's passes as CUDA graphs, which replay on a stream of the network's own.

Nothing but replays and their captures runs on that stream. So the small models run beside the large
one, and whoever else touches a network's pool need only `wait` first.
"""

import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary, finalize

import torch
from torch import Tensor

from valuetree.errors import brief
from valuetree.runtime.collector import collector_paused

BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
"""A pass is padded to one of these numbers of rows."""

Forward = Callable[[Tensor], None]
"""A pass, from its one input to the pool. To run it twice must do no harm."""

_STREAMS = 32  # torch has so many for each device, and hands them out in turn.
_owners: "WeakValueDictionary[Any, Graphs]" = WeakValueDictionary()  # By stream.
_one_at_a_time = threading.RLock()  # During a capture, torch allows no other, and no replay.


class GraphError(RuntimeError):
    """A pass could not be made into a graph, or replayed."""


class Graphs:
    """One graph for each shape of pass, captured when it is first needed.

    They share a stream with no others, and are only dropped together: when torch frees a graph, it
    frees the cuBLAS workspace of that graph's stream, which the rest would go on using.
    """

    def __init__(self, device: torch.device, on_trial: bool = False) -> None:
        """If `on_trial`, a pass is first seen to make no wait, which would break its capture."""
        self._device = device
        self._on_trial = on_trial
        self._cuda: Any = torch.get_device_module(device)
        self._stream: Any = None
        self.drop()

    def drop(self) -> None:
        """Forget the graphs, since a tensor that they use has moved."""
        self.wait()
        self._graphs: dict[Hashable, tuple[Any, Tensor]] = {}
        self._memory = self._cuda.graph_pool_handle()

    def replay(self, shape: Hashable, forward: Forward, table: Tensor) -> None:
        """Queue the pass on this table. Passes of one `shape` must differ only in their tables."""
        with _one_at_a_time:
            self._stream = self._stream or self._free_stream()
            self.wait()  # The last replay may still be reading its inputs.
            try:
                if shape not in self._graphs:
                    self._graphs[shape] = self._capture(forward, table.clone())
                graph, inputs = self._graphs[shape]
                inputs.copy_(table)
                with self._own_stream(), _as_graph_error():
                    graph.replay()
            except BaseException:
                self.drop()
                raise

    def wait(self) -> None:
        """Have the device finish the replays before any later work. The host does not wait."""
        if self._stream:
            _join(self._cuda, self._device, self._stream)

    def _free_stream(self) -> Any:
        for _ in range(_STREAMS):
            stream = self._cuda.Stream(self._device)
            if _owners.setdefault(stream, self) is self:
                # The pool goes with its graphs, and must not be reused under a late replay.
                finalize(self, _join, self._cuda, self._device, stream).atexit = False
                return stream
        raise GraphError(f"other models' graphs have all {_STREAMS} streams")

    def _capture(self, forward: Forward, inputs: Tensor) -> tuple[Any, Tensor]:
        with self._own_stream(), collector_paused():  # Freeing a graph would break the capture.
            forward(inputs)  # It compiles kernels and makes cuBLAS's workspace for this stream.
            if self._on_trial:
                require_no_waits(partial(forward, inputs), self._device)
            self._cuda.empty_cache()  # A capture can neither use nor free what torch holds idle.
            with _as_graph_error():
                try:
                    return self._record(partial(forward, inputs), self._memory), inputs
                except BaseException:
                    # A broken capture leaves torch's random numbers unusable until another ends.
                    with suppress(RuntimeError):
                        self._record(inputs.zero_, None)
                    raise

    def _record(self, work: Callable[[], object], memory: Any) -> Any:
        graph = self._cuda.CUDAGraph()
        # The first capture makes tensors that other programs' captures write to, in any mode.
        with torch.inference_mode(False):
            graph.capture_begin(memory, capture_error_mode="thread_local")
        try:
            work()
        except BaseException:
            with suppress(RuntimeError):  # The first error says more.
                graph.capture_end()
            graph.reset()  # Now, and not when a traceback lets go of it.
            raise
        graph.capture_end()
        return graph

    @contextmanager
    def _own_stream(self) -> Iterator[None]:
        self._stream.wait_stream(self._cuda.current_stream(self._device))
        with self._cuda.stream(self._stream):
            yield


def _join(cuda: Any, device: torch.device, stream: Any) -> None:
    cuda.current_stream(device).wait_stream(stream)


@contextmanager
def _as_graph_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise GraphError(brief(error)) from error


def require_no_waits(work: Callable[[], None], device: torch.device) -> None:
    """Run a pass, and raise if the host waited for the device in it.

    torch's watch for waits covers every thread. So it only warns, and this thread's are counted.
    """
    cuda: Any = torch.get_device_module(device)
    waiting: set[int] = set()
    with _one_at_a_time, warnings.catch_warnings():
        show = warnings.showwarning

        def note(message: Warning | str, *place: Any) -> None:
            if str(message).startswith("called a synchronizing"):
                waiting.add(threading.get_ident())
            else:
                show(message, *place)

        warnings.showwarning = note  # type: ignore[assignment]
        warnings.filterwarnings("always", "called a synchronizing")
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        before = cuda.get_sync_debug_mode()
        cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            cuda.set_sync_debug_mode(before)
    if threading.get_ident() in waiting:
        raise GraphError("its forward pass makes the host wait for the device")


def group_experts(config: Any) -> None:
    """Have a mixture of experts run them as grouped products, in and out of a capture.

    Where those would wait, transformers has a capture copy an expert's weights for each token
    instead. For a large batch that is far slower than having no graphs.
    """
    if config._experts_implementation == "auto":
        config._experts_implementation = "grouped_mm"
