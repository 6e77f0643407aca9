"""`kernels.py` in Triton, reading paths in place. No grid depends on a length."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import triton
import triton.language as tl
from torch import Tensor

from valuetree.decode.backends.kernels import Kernel, KernelError
from valuetree.errors import brief
from valuetree.models.attention import Layer

_ENOUGH_PROGRAMS = 256  # About twice a large GPU's multiprocessors.
_NO_WINDOW = 2**30
_OPTIONS = {"num_stages": 2, "enable_fp_fusion": True}  # Triton warns if it must choose the second.


def find_paths(ancestors: Tensor, slots: Tensor, lengths: Tensor, longest: int) -> Tensor:
    """Paths [R, longest]. Past its length, a row is left unwritten."""
    paths = torch.empty(len(slots), longest, dtype=torch.int32, device=slots.device)
    levels, capacity = ancestors.shape
    with _launching(slots):
        _find_paths[len(slots), 8](
            ancestors, capacity, slots, lengths, paths, longest,
            LEVELS=levels, BLOCK=256, **_OPTIONS,
        )  # fmt: skip
    return paths


def attend(
    layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, paths: Tensor, lengths: Tensor
) -> Tensor:
    """Scaled queries [R, H, D] to [R, H, the values' width]. Few rows split their paths."""
    queries = queries.contiguous()
    rows, heads, _ = queries.shape
    shape = shape_of(layer, queries, values)
    splits = shape["SPLITS"]
    mixed = queries.new_empty(rows, heads, shape["V"])
    parts = log_masses = mixed
    if splits > 1:
        parts = queries.new_empty(rows, heads, splits, shape["V"], dtype=torch.float32)
        log_masses = queries.new_empty(rows, heads, splits, dtype=torch.float32)
    sinks = queries if layer.sinks is None else layer.sinks
    with _launching(queries):
        _attend[rows, shape["K"], splits](
            queries, keys, values, paths, paths.shape[1], lengths,
            layer.window or _NO_WINDOW, float(layer.cap or 1), sinks, parts, log_masses,
            **shape, **_OPTIONS,
        )  # fmt: skip
        if splits > 1:
            _merge[(rows * heads,)](
                parts, log_masses, mixed, SPLITS=splits, V=shape["V"], VP=shape["VP"], **_OPTIONS
            )
    return mixed


def shape_of(layer: Layer, queries: Tensor, values: Tensor) -> dict[str, int]:
    """The constants that `_attend` is compiled for. A name that ends in P is a padded size."""
    rows, heads, width = queries.shape
    _, key_heads, value_width = values.shape
    wanted = triton.cdiv(_ENOUGH_PROGRAMS, rows * key_heads)
    sizes = {"G": heads // key_heads, "D": width, "V": value_width}
    # `tl.dot` takes powers of two, from 16.
    padded = {f"{name}P": max(16, triton.next_power_of_2(size)) for name, size in sizes.items()}
    return {
        **sizes,
        **padded,
        "K": key_heads,
        "SPLITS": 1 if wanted == 1 else 4 if wanted <= 4 else 16,
        "BLOCK": 64 if width * queries.element_size() <= 256 else 16,
        "CAPPED": layer.cap is not None,
        "SINKS": layer.sinks is not None,
    }


TRITON = Kernel("Triton kernel", find_paths, attend, most_positions=2**26, reads_in_place=True)


@contextmanager
def _launching(like: Tensor) -> Iterator[None]:
    """On a tensor's GPU. A new shape is compiled at its first launch, so any launch may fail."""
    try:
        with torch.cuda.device_of(like):
            yield
    except Exception as error:
        raise KernelError(brief(error)) from error


@triton.jit(do_not_specialize=["capacity"])
def _find_paths(
    ancestors: tl.tensor, capacity: tl.tensor, slots: tl.tensor, lengths: tl.tensor,
    paths: tl.tensor, longest: tl.tensor, LEVELS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The slot n places back is found by one hop for each bit of n."""
    row = tl.program_id(0).to(tl.int64)
    length = tl.load(lengths + row).to(tl.int32)
    own = tl.load(slots + row).to(tl.int32)
    for start in range(tl.program_id(1) * BLOCK, length, tl.num_programs(1) * BLOCK):
        back = start + tl.arange(0, BLOCK)
        slot = own + tl.zeros([BLOCK], tl.int32)
        for level in tl.static_range(LEVELS):
            hops = (back < length) & (((back >> level) & 1) == 1)
            slot = tl.where(hops, tl.load(ancestors + level * capacity + slot, hops, 0), slot)
        tl.store(paths + row * longest + back, slot, back < length)


@triton.jit(do_not_specialize=["window"])
def _attend(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, paths: tl.tensor, longest: tl.tensor,
    lengths: tl.tensor, window: tl.tensor, cap: tl.tensor, sinks: tl.tensor, out: tl.tensor,
    log_masses: tl.tensor,
    K: tl.constexpr, G: tl.constexpr, GP: tl.constexpr, D: tl.constexpr, DP: tl.constexpr,
    V: tl.constexpr, VP: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
    CAPPED: tl.constexpr, SINKS: tl.constexpr,
) -> None:  # fmt: skip
    """One program reads one split of one row's path, for the G query heads of one key head."""
    row = tl.program_id(0).to(tl.int64)
    key_head = tl.program_id(1)
    split = tl.program_id(2)
    length = tl.minimum(tl.load(lengths + row).to(tl.int32), window)
    share = tl.cdiv(tl.cdiv(length, SPLITS), BLOCK) * BLOCK
    end = tl.minimum((split + 1) * share, length)

    group = tl.arange(0, GP)
    real = group < G
    heads = key_head * G + group
    own = row * K * G + heads
    d = tl.arange(0, DP)[None, :]
    v = tl.arange(0, VP)[None, :]
    query = tl.load(queries + own[:, None] * D + d, real[:, None] & (d < D), 0)

    # A running softmax: the best score so far, and the mass and the mixed values relative to it.
    best = tl.full([GP], -1e30, tl.float32)
    mass = tl.zeros([GP], tl.float32)
    mixed = tl.zeros([GP, VP], tl.float32)
    if SINKS:  # One more score, with no value, which the first split counts.
        best = tl.where(split == 0, tl.load(sinks + heads, real, 0).to(tl.float32), best)
        mass += (split == 0).to(tl.float32)
    for start in range(split * share, end, BLOCK):
        back = start + tl.arange(0, BLOCK)
        seen = back < end
        slot = tl.load(paths + row * longest + back, seen, 0).to(tl.int64)
        place = (slot * K + key_head)[:, None]
        key = tl.load(keys + place * D + d, seen[:, None] & (d < D), 0)
        value = tl.load(values + place * V + v, seen[:, None] & (v < V), 0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if CAPPED:
            scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)  # tanh
        scores = tl.where(seen[None, :], scores, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights = tl.exp(scores - new_best[:, None])
        kept = tl.exp(best - new_best)
        mass = mass * kept + tl.sum(weights, 1)
        added = tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        mixed = mixed * kept[:, None] + added
        best = new_best

    mass = tl.maximum(mass, 1e-30)  # A split may be empty.
    target = own * SPLITS + split
    mixed = (mixed / mass[:, None]).to(out.dtype.element_ty)
    tl.store(out + target[:, None] * V + v, mixed, real[:, None] & (v < V))
    if SPLITS > 1:
        tl.store(log_masses + target, best + tl.log(mass), real)


@triton.jit
def _merge(
    parts: tl.tensor, log_masses: tl.tensor, out: tl.tensor,
    SPLITS: tl.constexpr, V: tl.constexpr, VP: tl.constexpr,
) -> None:  # fmt: skip
    """One program averages one head's splits, by their masses."""
    head = tl.program_id(0).to(tl.int64)
    splits = head * SPLITS + tl.arange(0, SPLITS)
    v = tl.arange(0, VP)
    logs = tl.load(log_masses + splits)
    weights = tl.exp(logs - tl.max(logs, 0))
    own = tl.load(parts + splits[:, None] * V + v[None, :], (v < V)[None, :], 0)
    mixed = tl.sum(own * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + head * V + v, mixed.to(out.dtype.element_ty), v < V)
