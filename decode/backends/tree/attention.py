"""Attention along tree paths, plugged into stock transformers models through `AttentionInterface`.

The model sees one sequence of unrelated rows, so no layer computes on padding. Each row attends to its
prompt's shared prefix and to its own path of slots. A pass's `attend` takes and returns [rows, heads, width].
"""

from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from valuetree.decode.backends.kv import Block, KVCache, SharedKV
from valuetree.decode.backends.tree.readers import BlockAttention, Gathered, SharedAttention, Span, additive, capped
from valuetree.models.cpu import InPlace, reads_in_place

IMPLEMENTATION = "valuetree_paths"


class _Plan(NamedTuple):
    paths: InPlace | Gathered
    mask: Tensor
    """Additive, [rows, 1, longest path]."""
    shared: SharedAttention | BlockAttention | None


class TreePass:
    """One forward pass over tree positions. Index tensors are built once and serve every layer."""

    def __init__(
        self, cache: KVCache, slots: Tensor, paths: np.ndarray, lengths: np.ndarray, spans: Sequence[Span]
    ) -> None:
        self.cache, self.slots, self.paths, self.lengths, self.spans = cache, slots, paths, lengths, spans
        self._plans: dict[tuple[int | None, int, int], _Plan] = {}

    def plan(self, window: int | None, heads: int, store: Tensor) -> _Plan:
        key = (window, heads, store.shape[1])
        if key not in self._plans:
            behind = self.lengths[:, None] - 1 - np.arange(self.paths.shape[1])
            visible = (behind >= 0) & (behind < (window or inf))
            shared = None
            if self.spans and isinstance(self.spans[0].kv, Block):
                shared = BlockAttention(self.spans, self.lengths, window, heads, store, self.cache)
            self._plans[key] = _Plan(
                InPlace(self.paths, visible, heads, store) if reads_in_place(store) else Gathered(self.paths, store),
                additive(visible[:, None], store),
                shared or (SharedAttention(self.spans, self.lengths, window, heads, store) if self.spans else None),
            )
        return self._plans[key]

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None, cap: float | None
    ) -> Tensor:
        # All rows are written before any is read, so a row may be the ancestor of another in the same pass.
        keys, values = (
            self.cache.write(("k", layer), self.slots, key),
            self.cache.write(("v", layer), self.slots, value),
        )
        paths, mask, shared = self.plan(window, query.shape[1], keys)
        scores = capped(paths.dots(query, keys).float(), cap).add_(mask)
        mixed = paths.mix(scores.softmax(-1).to(values.dtype), values)
        if shared:
            shared.merge(mixed, scores, query, layer, cap)
        return mixed


class PrefillPass:
    """Ordinary causal attention over one long prompt, keeping its keys and values."""

    def __init__(self) -> None:
        self.kv: SharedKV = {}

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None, cap: float | None
    ) -> Tensor:
        query, key, value = (each.transpose(0, 1) for each in (query, key, value))
        self.kv["k", layer] = F.pad(key.mT, (0, 1)).contiguous()
        self.kv["v", layer] = F.pad(value, (0, 0, 0, 1)).contiguous()
        return _causal(query[None], key[None], value[None], window, cap)[0].transpose(0, 1)


class TextsPass:
    """Whole texts laid end to end, each attending to itself. Only here are they padded. Gradients pass through."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        sizes, places = np.array(lengths)[:, None], np.arange(max(lengths))
        # Past its end a text repeats its last row, where causal attention never looks.
        rows = sizes.cumsum(0) - sizes + np.minimum(places, sizes - 1)
        self.shape, self.rows = rows.shape, torch.from_numpy(rows.ravel()).to(device)
        self.real = torch.from_numpy(np.flatnonzero(places < sizes)).to(device)
        self.positions = self.real % len(places)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None, cap: float | None
    ) -> Tensor:
        query, key, value = (
            each.index_select(0, self.rows).unflatten(0, self.shape).transpose(1, 2) for each in (query, key, value)
        )
        return _causal(query, key, value, window, cap).transpose(1, 2).flatten(0, 1).index_select(0, self.real)


class BlocksPass(TextsPass):
    """Several long prompts at once, keeping their keys and values in their blocks' slots."""

    def __init__(self, cache: KVCache, blocks: Sequence[Block], device: torch.device) -> None:
        super().__init__([len(block.slots) for block in blocks], device)
        self.cache = cache
        self.slots = torch.from_numpy(np.concatenate([block.slots for block in blocks])).to(device)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None, cap: float | None
    ) -> Tensor:
        self.cache.write(("k", layer), self.slots, key)
        self.cache.write(("v", layer), self.slots, value)
        return super().attend(layer, query, key, value, window, cap)


Pass = TreePass | PrefillPass | TextsPass


def _causal(query: Tensor, key: Tensor, value: Tensor, window: int | None, cap: float | None) -> Tensor:
    """Each is [texts, heads, tokens, D], and the queries are already scaled."""
    if (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    if cap is None and (window is None or window >= key.shape[2]):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=1)
    positions = torch.arange(key.shape[2], device=key.device)
    blocks = []
    for queries, at in zip(query.split(256, 2), positions.split(256), strict=True):
        behind = at[:, None] - positions
        hidden = (behind < 0) | (behind >= (window or len(positions)))
        weights = capped((queries @ key.mT).float(), cap).masked_fill_(hidden, float("-inf")).softmax(-1)
        blocks.append(weights.to(value.dtype) @ value)
    return torch.cat(blocks, 2)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_pass: Pass,
    tree_windows: Sequence[int | None],
    scaling: float | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if options.get("s_aux") is not None:
        raise NotImplementedError("it has attention sinks")
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    query = query * (query.shape[-1] ** -0.5 if scaling is None else scaling)
    layer = module.layer_idx
    return tree_pass.attend(layer, query, key, value, tree_windows[layer], softcap)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
