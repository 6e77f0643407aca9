"""A second device, "sim", that computes on the CPU but refuses what CUDA refuses.

Import it before anything is moved. Its tensors are plain torch.Tensors whose storage is host memory
labelled "sim", so Parameter, .data, views, deepcopy, inference_mode, autograd and safetensors
behave as they do on a GPU. It has `simgraph`'s streams and graphs, and tells that of each wait.
"""

import re
import weakref
from collections import Counter
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_map

from tests.support import simgraph


class _Module(backend_registration._DummyBackendModule, simgraph.SimCuda):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


backend_registration._setup_privateuseone_for_python_backend("sim", _Module())
torch.autograd.set_multithreading_enabled(False)  # No worker thread for the device.
torch.accelerator.empty_cache = lambda: None  # It has no allocator, and so no cache.
SIM = torch.device("sim:0")
CPU = torch.device("cpu")
aten = torch.ops.aten
Key = torch._C.DispatchKey
_CPU_KEYS = torch._C.DispatchKeySet(Key.CPU)
ops = Counter()
"""Those that were launched outside graphs. A view launches nothing."""
memory = Counter()
float64 = set()


def _storage(tensor, device):
    own = tensor.untyped_storage()
    return torch._C._construct_storage_from_data_pointer(own.data_ptr(), device, own.nbytes())


def _point(tensor, storage, like):
    aten.set_.source_Storage_storage_offset.redispatch(
        _CPU_KEYS, tensor, storage, like.storage_offset(), like.shape, like.stride()
    )
    return tensor


def _host(tensor):
    host = torch.empty(0, dtype=tensor.dtype)
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return host.set_(_storage(tensor, CPU), *place)


def _each(function, values):
    """Like `tree_map`, in a fraction of its time."""
    if isinstance(values, list | tuple):
        kind = list if isinstance(values, list) else tuple
        return kind(_each(function, value) for value in values)
    return function(values)


@cache
def _tensor_places(op):
    return [place for place, own in enumerate(op._schema.arguments) if str(own.type) == "Tensor"]


def _adopt(host, into=None):
    storage = _storage(host, SIM)
    storage.keep = host.untyped_storage()
    memory["now"] += storage.nbytes()
    memory["peak"] = max(memory["peak"], memory["now"])
    weakref.finalize(storage.keep, memory.subtract, {"now": storage.nbytes()})
    return _point(
        torch._C._acc.create_empty_tensor((0,), host.dtype) if into is None else into, storage, host
    )


def _run(op, *args, **kwargs):
    name = op.overloadpacket.__name__
    seen = {}
    if not simgraph.counts["replaying"]:
        ops[op.name()] += 1
    if simgraph.has_a_result_for_the_host(op, args):
        simgraph.host_waits(op)
    if name == "histc" and not args[0].is_floating_point():  # CUDA's takes integers too.
        return op(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    # As on CUDA: copies cross devices, indices may be on the host, and so may a 0-d tensor.
    checked = [args, *kwargs.values()]
    if name == "copy_":
        checked = []
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
        if args[0].device != args[1].device and not non_blocking:
            simgraph.host_waits("a blocking copy")
    elif name in ("index", "_index_put_impl_"):
        checked = [args[0], *args[2:]]

    def refuse_the_host(value):
        if isinstance(value, torch.Tensor) and value.is_cpu and value.dim():
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found sim:0 and cpu in {op}"
            )

    def down(value):
        if isinstance(value, torch.Tensor) and value.device == SIM:
            if value.dtype == torch.float64:
                float64.add(name)
            host = _host(value)
            if not value.numel():  # An out= tensor may be resized.
                host = torch.empty(value.shape, dtype=value.dtype)
            seen[id(host)] = (host, value)
            return host
        return CPU if isinstance(value, torch.device) else value

    def up(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in seen:
            return value if name == "copy_" else _adopt(value)
        original = seen[id(value)][1]
        return original if original.shape == value.shape else _adopt(value, original)

    _each(refuse_the_host, checked)
    args = _each(down, args)
    kwargs = {key: _each(down, value) for key, value in kwargs.items()}
    # A Python number that torch had wrapped as a tensor arrives bare, and needs another overload.
    numbers = not all(torch.is_tensor(args[at]) for at in _tensor_places(op) if at < len(args))
    return _each(up, (op.overloadpacket if numbers else op)(*args, **kwargs))


def _overload(name):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet, None), overload or "default", None)


_library = torch.library.Library("aten", "IMPL")
_METADATA = {"as_strided", "view", "_reshape_alias", "unfold", "set_", "is_set_to"}
# Its grouped product makes no wait, as an H100's in bf16.
_KERNELS = {"aten::copy_", "aten::_grouped_mm"}
for _name in {*torch._C._dispatch_get_registrations_for_dispatch_key("CPU"), *_KERNELS}:
    if _name.startswith("aten::") and (_op := _overload(_name)) is not None:
        if _op.overloadpacket.__name__ in _METADATA:
            _library.impl(_op, partial(_op.redispatch, _CPU_KEYS), "PrivateUse1")
        elif not torch._C._dispatch_has_kernel_for_dispatch_key(_name, "CompositeImplicitAutograd"):
            _library.impl(_op, partial(_run, _op), "PrivateUse1")
# As on CUDA, moving a module keeps its Parameter objects, and so its tied weights.
for _key in ("PrivateUse1", "AutogradPrivateUse1"):
    _library.impl(
        "_has_compatible_shallow_copy_type",
        lambda one, other: not (one.is_meta or other.is_meta),
        _key,
    )


def _to_copy(tensor, non_blocking=False, **options):
    """A copy to the host that does not block holds nonsense until the host has waited for it."""
    plain = partial(aten._to_copy.default.redispatch, _CPU_KEYS)
    if not non_blocking or tensor.device == CPU or options.get("device") != CPU:
        return plain(tensor, non_blocking=non_blocking, **options)
    ops["aten::copy_"] += 1
    values = plain(_host(tensor), **options)
    target = torch.full_like(values, -1)
    simgraph.arrivals.append(partial(np.copyto, target.numpy(), values.numpy()))
    return target


_library.impl("_to_copy", _to_copy, "PrivateUse1")
_clone = (
    torch.UntypedStorage.clone
)  # deepcopy asks for an allocator, which a Python backend cannot have.


def _clone_storage(storage):
    if storage.device.type != "sim":
        return _clone(storage)
    host = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    return _adopt(torch.empty(0, dtype=torch.uint8).set_(_clone(host))).untyped_storage()


torch.UntypedStorage.clone = _clone_storage


# CUDA's autocast policy, which differs from the CPU's, read from torch's own header.
def _autocast(op, dtype, *args, **kwargs):
    def cast(value):
        fits = (
            isinstance(value, torch.Tensor)
            and value.device.type == "sim"
            and value.is_floating_point()
        )
        return value.to(dtype or torch.get_autocast_dtype("sim")) if fits else value

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(Key.AutocastPrivateUse1)):
        return op(*tree_map(cast, args), **tree_map(cast, kwargs))


_others = torch.library.Library("_", "IMPL")
_others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
for _list, _dtype in (
    ("LOWER_PRECISION_FP", None),
    ("FP32", torch.float32),
    ("FP32_SET_OPT_DTYPE", torch.float32),
):
    _body = re.search(rf"#define AT_FORALL_{_list}\(_\)(.*?)\n\n", _header, re.S)[1]
    for _packet, _suffix in re.findall(r"_\((\w+)(?:, (\w+))?\)", _body):
        if (_op := _overload(f"{_packet}.{_suffix}")) is not None:
            _library.impl(_op, partial(_autocast, _op, _dtype), "AutocastPrivateUse1")
