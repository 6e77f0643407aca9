"""Stand-ins for CUDA's graphs and streams, on any device. They say nothing about speed.

As on a GPU, a capture refuses a pass that reads a tensor on the host or makes one from host data.
A replay runs the same operations on the same tensors, so Python values and replaced tensors go
stale. It runs as late as it may, so whoever forgets to wait for its stream reads old states.
"""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_ON_THE_HOST = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}
_FROM_THE_HOST = {"tensor", "from_numpy", "new_tensor"}
_BY_MASK = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)
counts = Counter()
"""Of captures, replays, and the host's waits for an event. `replaying` is 1 during a replay."""


class _RefuseHostCalls(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        if getattr(function, "__name__", "") in _ON_THE_HOST | _FROM_THE_HOST:
            raise RuntimeError(f"{function.__name__} is not permitted while capturing")
        return function(*arguments, **options or {})


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        if operator in _BY_MASK:
            waits = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        else:
            tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
            waits = tags & {*operator.tags}
        if waits or operator is aten.where.default:
            raise RuntimeError(f"{operator} is not permitted while capturing")
        result = operator(*arguments, **options)
        self.steps.append((operator, arguments, options, result))
        return result


class Stream:
    def __init__(self, device=None):
        self.queued = []

    def wait_stream(self, other):
        while other.queued:
            other.queued.pop(0)()

    def record_event(self):
        return SimpleNamespace(synchronize=lambda: counts.update(["waits"]))


_streams = [Stream()]


class Graph:
    def capture_begin(self, pool, capture_error_mode):
        assert len(_streams) > 1, "a graph cannot be captured on the default stream"
        counts["captures"] += 1
        self._refusals = _RefuseHostCalls().__enter__()
        self._recorder = _Recorder().__enter__()

    def capture_end(self):
        self._recorder.__exit__(None, None, None)
        self._refusals.__exit__(None, None, None)

    def replay(self):
        counts["replays"] += 1
        _streams[-1].queued.append(self._run)

    @torch.inference_mode()
    def _run(self):
        counts["replaying"] = 1
        for operator, arguments, options, recorded in self._recorder.steps:
            result = operator(*arguments, **options)
            for old, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        counts["replaying"] = 0


class SimCuda:
    """As much of `torch.cuda` as graphs need."""

    CUDAGraph = Graph
    Stream = Stream

    def current_stream(self, device=None):
        return _streams[-1]

    @contextmanager
    def stream(self, stream):
        _streams.append(stream)
        try:
            yield
        finally:
            _streams.pop()

    def graph_pool_handle(self):
        return None

    def get_sync_debug_mode(self):
        return 0

    def set_sync_debug_mode(self, mode):
        """The capture that follows refuses the same things."""
