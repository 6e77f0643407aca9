"""The passes with which the tree back end reads prompts and tree positions.

A tree position attends to its prompt's shared prefix, and to its own path of slots.
"""

from collections.abc import Hashable, Sequence
from math import inf
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from valuetree.decode.backends.kv import Block, KVCache, SharedKV
from valuetree.decode.backends.tree.memory import States
from valuetree.decode.backends.tree.readers import (
    BlockAttention,
    Gathered,
    SharedAttention,
    Span,
    additive,
)
from valuetree.models.attention import TextsPass, capped, causal
from valuetree.models.cpu import InPlace, reads_in_place


class _Plan(NamedTuple):
    paths: InPlace | Gathered
    mask: Tensor
    """Additive, [rows, 1, longest path]."""
    shared: SharedAttention | BlockAttention | None


class TreePass:
    """One forward pass over tree positions. Index tensors are built once and serve every layer."""

    def __init__(
        self,
        cache: KVCache,
        slots: Tensor,
        paths: np.ndarray,
        lengths: np.ndarray,
        spans: Sequence[Span],
    ) -> None:
        self.cache = cache
        self.slots = slots
        self.paths = paths
        self.lengths = lengths
        self.spans = spans
        self._plans: dict[tuple[int | None, int, int, torch.device], _Plan] = {}

    def plan(self, window: int | None, heads: int, store: Tensor) -> _Plan:
        """How `heads` query heads read a store. Layers that are alike share one plan."""
        key = (window, heads, store.shape[1], store.device)
        if key not in self._plans:
            self._plans[key] = self._new_plan(window, heads, store)
        return self._plans[key]

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        cap: float | None,
    ) -> Tensor:
        """All rows are stored before any is read, so one may be the ancestor of another."""
        keys = self.cache.write(("k", layer), self.slots, key)
        values = self.cache.write(("v", layer), self.slots, value)
        paths, mask, shared = self.plan(window, query.shape[1], keys)
        scores = capped(paths.dots(query, keys).float(), cap).add_(mask)
        mixed = paths.mix(scores.softmax(-1).to(values.dtype), values)
        if shared:
            shared.merge(mixed, scores, query, layer, cap)
        return mixed

    def _new_plan(self, window: int | None, heads: int, store: Tensor) -> _Plan:
        behind = self.lengths[:, None] - 1 - np.arange(self.paths.shape[1])
        visible = (behind >= 0) & (behind < (window or inf))
        paths: InPlace | Gathered
        if reads_in_place(store):
            paths = InPlace(self.paths, visible, heads, store)
        else:
            paths = Gathered(self.paths, store)
        shared: SharedAttention | BlockAttention | None = None
        if self.spans and isinstance(self.spans[0].kv, Block):
            shared = BlockAttention(self.spans, self.lengths, window, heads, store, self.cache)
        elif self.spans:
            shared = SharedAttention(self.spans, self.lengths, window, heads, store)
        return _Plan(paths, additive(visible[:, None], store), shared)


class PrefillPass:
    """Ordinary causal attention over one long prompt."""

    def __init__(self) -> None:
        self.kv: SharedKV = {}

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        cap: float | None,
    ) -> Tensor:
        """Attend, and keep the keys and values in `kv`."""
        self.kv |= as_shared(layer, key, value)
        return _within_one_text(query, key, value, window, cap)


class ResumedPass:
    """The rest of one prompt, after the tokens whose states are `known`, if any are."""

    def __init__(self, known: States) -> None:
        self._known = known
        self.states: States = {}
        """Of the whole prompt."""

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        cap: float | None,
    ) -> Tensor:
        """Attend to the known tokens and the new ones."""
        keys = self.extend(("k", layer), key)
        values = self.extend(("v", layer), value)
        return _within_one_text(query, keys, values, window, cap)

    def extend(self, name: Hashable, new: Tensor) -> Tensor:
        """Put the new tokens' states after the known ones', and return them all."""
        self.states[name] = torch.cat([self._known.get(name, new[:0]), new])
        return self.states[name]


def as_shared(layer: int, keys: Tensor, values: Tensor) -> SharedKV:
    """One layer's states [tokens, heads, width], laid out as a shared prefix's are."""
    return {
        ("k", layer): F.pad(keys.permute(1, 2, 0), (0, 1)).contiguous(),
        ("v", layer): F.pad(values.transpose(0, 1), (0, 0, 0, 1)).contiguous(),
    }


def _within_one_text(
    query: Tensor, key: Tensor, value: Tensor, window: int | None, cap: float | None
) -> Tensor:
    query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
    return causal(query, key, value, window, cap)[0].transpose(0, 1)


class BlocksPass(TextsPass):
    """Several long prompts at once."""

    def __init__(self, cache: KVCache, blocks: Sequence[Block], device: torch.device) -> None:
        super().__init__([len(block.slots) for block in blocks], device)
        self.cache = cache
        self.slots = torch.from_numpy(np.concatenate([block.slots for block in blocks])).to(device)

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        cap: float | None,
    ) -> Tensor:
        """Attend, and keep the keys and values in the blocks' slots."""
        self.cache.write(("k", layer), self.slots, key)
        self.cache.write(("v", layer), self.slots, value)
        return super().attend(layer, query, key, value, window, cap)
