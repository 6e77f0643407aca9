"""Attention along paths of slots, in plain torch, and the pass that a device runs it in.

Shapes: R rows, H query heads, K key heads, L the longest path, D a head's width. A store is
[slots, K, D]. A path lists a row's own slot, then its parent's, and so on.
"""

from collections.abc import Callable
from math import inf
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from valuetree.decode.backends.pool import Pool
from valuetree.models.attention import Layer, capped, softmax_with_sinks


class KernelError(RuntimeError):
    """A kernel could not be compiled or launched."""


class Kernel(NamedTuple):
    """One implementation of this module's two functions."""

    name: str
    find_paths: Callable[[Tensor, Tensor, Tensor, int], Tensor]
    attend: Callable[[Layer, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
    most_positions: int
    """A pass's rows times its longest path, which its temporary tensors grow with."""
    reads_in_place: bool = False


def find_paths(ancestors: Tensor, slots: Tensor, lengths: Tensor, longest: int) -> Tensor:
    """Paths [R, longest], from a table whose row k holds each slot's 2^k-th ancestor."""
    paths = slots[:, None]
    for level in ancestors[: (longest - 1).bit_length()]:
        paths = torch.cat([paths, level[paths[:, : longest - paths.shape[1]]]], 1)
    return paths


def attend(
    layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, paths: Tensor, lengths: Tensor
) -> Tensor:
    """Scaled queries [R, H, D] to [R, H, D]. It copies each row's path."""
    paths = paths[:, : layer.window]
    visible = torch.arange(paths.shape[1], device=paths.device) < lengths[:, None]
    reader = Gathered(paths)
    scores = capped(reader.dots(queries, keys).float(), layer.cap).where(visible[:, None], -inf)
    return reader.mix(softmax_with_sinks(scores, layer.sinks).to(values.dtype), values)


PLAIN = Kernel("plain attention", find_paths, attend, most_positions=2**18)


class Gathered:
    """Reads paths [R, L] by copying them, one store at a time."""

    def __init__(self, paths: Tensor) -> None:
        self._paths = paths

    def dots(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[R, H, D] and a store, to [R, H, L]."""
        return (queries.unflatten(1, (keys.shape[1], -1)) @ self.copy(keys).mT).flatten(1, 2)

    def mix(self, weights: Tensor, values: Tensor) -> Tensor:
        """[R, H, L] and a store, to [R, H, D]."""
        return (weights.unflatten(1, (values.shape[1], -1)) @ self.copy(values)).flatten(1, 2)

    def copy(self, store: Tensor) -> Tensor:
        """[R, K, L, D]"""
        heads = store.shape[1]
        rows = self._paths[:, None] * heads + torch.arange(heads, device=store.device)[:, None]
        return F.embedding(rows, store.flatten(0, 1))


class KernelPass(NamedTuple):
    """A pass over tree positions. It knows them only as tensors, so it can be replayed."""

    kernel: Kernel
    pool: Pool
    slots: Tensor
    paths: Tensor
    lengths: Tensor

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All rows are stored before any is read, so one may be the ancestor of another."""
        keys = self.pool.write(("k", layer.number), self.slots, key)
        values = self.pool.write(("v", layer.number), self.slots, value)
        paths = self.paths.to(query.device)  # A model's layers may be on several GPUs.
        return self.kernel.attend(layer, query, keys, values, paths, self.lengths.to(query.device))
