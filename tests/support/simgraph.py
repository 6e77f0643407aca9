"""Stand-ins for CUDA's graphs and streams, on any device. They say nothing about speed.

As on a GPU, a capture refuses a pass that reads a tensor on the host or makes one from host data.
A replay runs the same operations on the same tensors, so Python values and replaced tensors go
stale. It runs as late as it may, so whoever forgets to wait for its stream reads old states.
"""

import warnings
from collections import Counter
from contextlib import contextmanager
from functools import cache
from itertools import cycle

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_ON_THE_HOST = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}
_FROM_THE_HOST = {"tensor", "from_numpy", "new_tensor"}
_BY_MASK = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
counts = Counter()
"""Of captures, replays, and the host's waits. `replaying` is 1 during a replay."""
arrivals = []
"""Copies to the host that have begun. Each arrives once the host has waited for it."""
_watch = ["default"]
_capturing = []


def host_waits(why):
    """Called by whatever makes the host wait for the device."""
    if counts["replaying"]:
        return
    if _capturing:
        raise RuntimeError(f"{why} is not permitted while capturing")
    if _watch[0] == "warn":
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
    counts["waits"] += 1


def has_a_result_for_the_host(operator, arguments):
    """Whether its result, or that result's shape, must be read on the host."""
    if operator.overloadpacket in _BY_MASK:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return _depends_on_data(operator)


@cache
def _depends_on_data(operator):
    tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    return bool(tags & {*operator.tags}) or operator is aten.where.default


class _RefuseHostCalls(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        if _capturing and getattr(function, "__name__", "") in _ON_THE_HOST | _FROM_THE_HOST:
            raise RuntimeError(f"{function.__name__} is not permitted while capturing")
        return function(*arguments, **options or {})


class _Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        if not _capturing:
            return operator(*arguments, **options)
        if has_a_result_for_the_host(operator, arguments):
            raise RuntimeError(f"{operator} is not permitted while capturing")
        result = operator(*arguments, **options)
        _capturing[-1].steps.append((operator, arguments, options, result))
        return result


class Event:
    def __init__(self):
        self._before = arrivals[:]

    def synchronize(self):
        host_waits("waiting for an event")
        for arrive in self._before:
            if arrive in arrivals:
                arrivals.remove(arrive)
                arrive()


class Stream:
    def __init__(self):
        self.queued = []

    def wait_stream(self, other):
        while other.queued:
            other.queued.pop(0)()

    def record_event(self):
        return Event()


_streams = [Stream()]


class Graph:
    def capture_begin(self, pool, capture_error_mode):
        assert len(_streams) > 1, "a graph cannot be captured on the default stream"
        counts["captures"] += 1
        _capturing.append(self)
        self.steps = []

    def capture_end(self):
        _capturing.pop()

    def reset(self):
        del self.steps

    def replay(self):
        counts["replays"] += 1
        _streams[-1].queued.append(self._run)

    @torch.inference_mode()
    def _run(self):
        counts["replaying"] = 1
        for operator, arguments, options, recorded in self.steps:
            result = operator(*arguments, **options)
            for old, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        counts["replaying"] = 0


class SimCuda:
    """As much of `torch.cuda` as graphs need."""

    CUDAGraph = Graph

    def __init__(self):
        self._side_streams = cycle([Stream() for _ in range(32)])

    def Stream(self, device=None):
        """As in torch, the same few come round again."""
        return next(self._side_streams)

    def is_available(self):
        """A CUDA build of torch asks this of whatever stands in for `torch.cuda`."""
        return False

    def empty_cache(self):
        pass

    def current_stream(self, device=None):
        return _streams[-1]

    @contextmanager
    def stream(self, stream):
        _streams.append(stream)
        try:
            with _RefuseHostCalls(), _Recorder():
                yield
        finally:
            _streams.pop()

    def graph_pool_handle(self):
        return None

    def get_sync_debug_mode(self):
        return _watch[0]

    def set_sync_debug_mode(self, mode):
        _watch[0] = mode
