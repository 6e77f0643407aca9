"""Attention along tree paths, plugged into stock transformers models through `AttentionInterface`.

The model sees one sequence of unrelated rows, so no layer computes on padding. Each row attends to its
prompt's stem and to its own path of slots. Shapes: K key heads, R rows, Q = R times the query heads per
key head, L the longest path, P the longest stem, D a head's width.
"""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from valuetree.decode.kv import Pool, Stem

IMPLEMENTATION = "valuetree_paths"


class Span(NamedTuple):
    """The adjacent rows that grow from one stem."""

    stem: Stem
    tokens: int
    start: int
    end: int


class _InPlace:
    """Reads paths where they lie, with sparse kernels. On a CPU, copying them would cost as much as the model."""

    def __init__(self, paths: np.ndarray, visible: np.ndarray, groups: int, store: Tensor) -> None:
        heads, capacity, _ = store.shape
        paths, visible = paths.repeat(groups, 0), visible.repeat(groups, 0)
        self.shape = (heads, *paths.shape)
        self.filled = torch.from_numpy(np.flatnonzero(visible))
        self.columns = torch.from_numpy((paths[visible] + capacity * np.arange(heads)[:, None]).ravel())
        self.offsets = torch.from_numpy(np.concatenate([[0], np.tile(visible.sum(1), heads).cumsum()]))
        size = (heads * len(paths), heads * capacity)
        with warnings.catch_warnings(action="ignore"):  # "Sparse CSR tensor support is in beta state."
            self.pattern = torch.sparse_csr_tensor(
                self.offsets, self.columns, torch.zeros(len(self.columns)), size, check_invariants=False
            )

    def dots(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[K, Q, D] and a store, to [K, Q, L]."""
        dots = torch.sparse.sampled_addmm(self.pattern, queries.flatten(0, 1), keys.flatten(0, 1).T, beta=0)
        dense = torch.zeros(self.shape)
        dense.flatten(1).index_copy_(1, self.filled, dots.values().view(len(dense), -1))
        return dense

    def mix(self, weights: Tensor, values: Tensor) -> Tensor:
        """[K, Q, L] and a store, to [K, Q, D]."""
        weights = weights.flatten(1).index_select(1, self.filled).flatten()
        mixed = F.embedding_bag(
            self.columns, values.flatten(0, 1), self.offsets[:-1], mode="sum", per_sample_weights=weights
        )
        return mixed.view(*self.shape[:2], -1)


class _Gathered:
    """The same by copying each row's path, one layer at a time: for GPUs and half precision."""

    def __init__(self, paths: np.ndarray, store: Tensor) -> None:
        self.paths = torch.from_numpy(paths).to(store.device)

    def dots(self, queries: Tensor, keys: Tensor) -> Tensor:
        return (queries.unflatten(1, (len(self.paths), -1)) @ keys[:, self.paths].mT).flatten(1, 2)

    def mix(self, weights: Tensor, values: Tensor) -> Tensor:
        return (weights.unflatten(1, (len(self.paths), -1)) @ values[:, self.paths]).flatten(1, 2)


def reads_in_place(store: Tensor) -> bool:
    return store.device.type == "cpu" and store.dtype == torch.float32


class TreePass:
    """One forward pass over tree positions. Index tensors are built once and serve every layer."""

    def __init__(
        self, pool: Pool, slots: Tensor, paths: np.ndarray, lengths: np.ndarray, spans: Sequence[Span]
    ) -> None:
        self.pool, self.slots, self.paths, self.lengths, self.spans = pool, slots, paths, lengths, spans
        self.longest_stem = max((span.tokens for span in spans), default=0)
        self._plans: dict[tuple[int | None, int, int], tuple[_InPlace | _Gathered, Tensor]] = {}

    def plan(self, window: int | None, groups: int, store: Tensor) -> tuple[_InPlace | _Gathered, Tensor]:
        """A reader of the paths, and the additive mask [Q, P + L]."""
        key = (window, groups, len(store))
        if key not in self._plans:
            stems = np.zeros_like(self.lengths)
            for span in self.spans:
                stems[span.start : span.end] = span.tokens
            # How far behind each row each column lies.
            in_path = self.lengths[:, None] - 1 - np.arange(self.paths.shape[1])
            in_stem = (stems + self.lengths)[:, None] - 1 - np.arange(self.longest_stem)
            visible = np.hstack([in_stem >= self.lengths[:, None], in_path >= 0])
            if window is not None:
                visible &= np.hstack([in_stem, in_path]) < window
            mask = torch.from_numpy(np.where(visible, np.float32(0), np.float32("-inf")).repeat(groups, 0))
            reader: _InPlace | _Gathered
            if reads_in_place(store):
                reader = _InPlace(self.paths, visible[:, self.longest_stem :], groups, store)
            else:
                reader = _Gathered(self.paths, store)
            self._plans[key] = reader, mask.to(store.device)
        return self._plans[key]

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None, cap: float | None
    ) -> Tensor:
        # All rows are written before any is read, so a row may be the ancestor of another in the same pass.
        keys, values = self.pool.write(("k", layer), self.slots, key), self.pool.write(("v", layer), self.slots, value)
        groups, stem_end = len(query) // len(key), self.longest_stem
        queries = query.unflatten(0, (-1, groups)).transpose(1, 2).flatten(1, 2)  # [K, Q, D]
        reader, mask = self.plan(window, groups, keys)
        scores = reader.dots(queries, keys)
        spans = [(span, slice(span.start * groups, span.end * groups)) for span in self.spans]
        if spans:
            scores = F.pad(scores, (stem_end, 0))
        for span, rows in spans:
            scores[:, rows, : span.tokens] = torch.bmm(queries[:, rows], span.stem["k", layer].mT)
        weights = _capped(scores.float(), cap).add_(mask).softmax(-1).to(values.dtype)
        mixed = reader.mix(weights[..., stem_end:], values)
        for span, rows in spans:
            mixed[:, rows].add_(torch.bmm(span.stem["v", layer].mT, weights[:, rows, : span.tokens].mT).mT)
        return mixed.unflatten(1, (-1, groups)).transpose(0, 1).flatten(1, 2)  # [R, heads, D]


class StemPass:
    """Ordinary causal attention over one long prompt, keeping its keys and values."""

    def __init__(self) -> None:
        self.stem: Stem = {}

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None, cap: float | None
    ) -> Tensor:
        # Both lie transposed in memory: a product with one row is then a few long sweeps along the prompt.
        self.stem["k", layer], self.stem["v", layer] = key.mT.contiguous().mT, value.mT.contiguous().mT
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
            each.transpose(0, 1).index_select(0, self.rows).unflatten(0, self.shape).transpose(1, 2)
            for each in (query, key, value)
        )
        return _causal(query, key, value, window, cap).transpose(1, 2).flatten(0, 1).index_select(0, self.real)


Pass = TreePass | StemPass | TextsPass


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
        weights = _capped((queries @ key.mT).float(), cap).masked_fill_(hidden, float("-inf")).softmax(-1)
        blocks.append(weights.to(value.dtype) @ value)
    return torch.cat(blocks, 2)


def _capped(scores: Tensor, cap: float | None) -> Tensor:
    return scores if cap is None else cap * torch.tanh(scores / cap)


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
    query = query[0] * (query.shape[-1] ** -0.5 if scaling is None else scaling)
    layer = module.layer_idx
    return tree_pass.attend(layer, query, key[0], value[0], tree_windows[layer], softcap)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
