"""Reading a pass's keys and values: along each row's path of slots, and in its shared prefix.

Shapes: R rows, H query heads, K key heads, L the longest path, D a head's width. A store is
[slots, K, D].
"""

from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from valuetree.decode.backends.kv import KVCache
from valuetree.models.attention import capped


class Gathered:
    """Reads paths by copying each row's path, one layer at a time: for GPUs and half precision."""

    def __init__(self, paths: np.ndarray, store: Tensor) -> None:
        heads = store.shape[1]
        self.rows = _beside(store, paths[:, None] * heads + np.arange(heads)[:, None])

    def dots(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[R, H, D] and a store, to [R, H, L]."""
        return (queries.unflatten(1, (keys.shape[1], -1)) @ self.copy(keys).mT).flatten(1, 2)

    def mix(self, weights: Tensor, values: Tensor) -> Tensor:
        """[R, H, L] and a store, to [R, H, D]."""
        return (weights.unflatten(1, (values.shape[1], -1)) @ self.copy(values)).flatten(1, 2)

    def copy(self, store: Tensor) -> Tensor:
        """[R, K, L, D]"""
        return F.embedding(self.rows, store.flatten(0, 1))


class Span(NamedTuple):
    """The adjacent rows that grow from one shared prefix."""

    kv: Any
    """A `SharedKV` or a `Block`."""
    tokens: int
    start: int
    end: int


class SharedAttention:
    """Attention to one shared prefix at a time: none is padded, and scores stay in the L2 cache."""

    def __init__(
        self,
        spans: Sequence[Span],
        lengths: np.ndarray,
        window: int | None,
        heads: int,
        store: Tensor,
    ) -> None:
        self.key_heads = store.shape[1]
        self.groups = heads // self.key_heads
        self.shared = [span.kv for span in spans]
        self.sizes = [(span.end - span.start) * self.groups for span in spans]
        rows = [row for span in spans for row in range(span.start, span.end)]
        self.rows = torch.tensor(rows, device=store.device)
        self.masks: Sequence[Tensor | None] = [None] * len(spans)
        if window:
            # One mask serves all the shared prefixes, aligned at their ends.
            from_end = np.arange(max(span.tokens for span in spans))[::-1]
            behind = lengths[:, None].repeat(self.groups, 0) + from_end
            mask = additive(behind < window, store)
            self.masks = [
                mask[span.start * self.groups : span.end * self.groups, -span.tokens :]
                for span in spans
            ]

    def merge(
        self, mixed: Tensor, scores: Tensor, queries: Tensor, layer: int, cap: float | None
    ) -> None:
        """Turn `mixed`, from attending to the paths with `scores`, into attention to everything.

        A row's path enters the shared prefix's softmax as its blank last token, whose score is the
        path's log-sum-exp.
        """
        path_scores = self._by_span(scores.logsumexp(2, keepdim=True))
        by_span = zip(self.shared, self._by_span(queries), path_scores, self.masks, strict=True)
        from_shared = []
        path_weights = []
        for kv, own_queries, path_score, mask in by_span:
            dots = capped(torch.bmm(own_queries, kv["k", layer]).float(), cap)
            if mask is not None:
                dots[..., :-1] += mask
            dots[..., -1:] = path_score
            weights = dots.softmax(2)
            from_shared.append(torch.bmm(weights.to(mixed.dtype), kv["v", layer]))
            path_weights.append(weights[..., -1:])
        from_paths = mixed.index_select(0, self.rows)
        whole = torch.addcmul(self._by_row(from_shared), self._by_row(path_weights), from_paths)
        mixed.index_copy_(0, self.rows, whole.to(mixed.dtype))

    def _by_span(self, rows: Tensor) -> Sequence[Tensor]:
        """[R, H, N], to each span's [K, queries, N]."""
        by_key = rows.index_select(0, self.rows).unflatten(1, (self.key_heads, -1)).transpose(0, 1)
        return by_key.flatten(1, 2).split(self.sizes, 1)

    def _by_row(self, parts: list[Tensor]) -> Tensor:
        """Each span's [K, queries, N], to [R, H, N]."""
        return torch.cat(parts, 1).unflatten(1, (-1, self.groups)).transpose(0, 1).flatten(1, 2)


class BlockAttention:
    """Attention to all shared prefixes at once, so that more prompts make no more operations."""

    def __init__(
        self,
        spans: Sequence[Span],
        lengths: np.ndarray,
        window: int | None,
        heads: int,
        store: Tensor,
        cache: KVCache,
    ) -> None:
        self.cache = cache
        tokens, starts, ends = np.array([span[1:] for span in spans]).T[:, :, None]
        longest = tokens.max()
        # Prefixes are aligned at their ends, and spans are padded to the most rows.
        # Padding repeats what is there.
        slots = [np.pad(span.kv.slots, (longest - span.tokens, 0), "edge") for span in spans]
        self.prefixes = Gathered(np.stack(slots), store)
        places = starts + np.arange((ends - starts).max())
        rows = np.minimum(places, ends - 1)
        from_end = np.arange(longest)[::-1]
        in_window = lengths[rows][:, :, None] + from_end < (window or inf)
        visible = (from_end < tokens)[:, None] & in_window
        self.mask = additive(visible[:, None, :, None], store)  # [spans, 1, rows, 1, tokens]
        self.shape = (*rows.shape, store.shape[1], heads // store.shape[1])
        self.rows = _beside(store, rows.ravel())
        self.real = _beside(store, np.flatnonzero(places < ends))
        self.targets = _beside(store, places[places < ends])

    def merge(
        self, mixed: Tensor, scores: Tensor, queries: Tensor, layer: int, cap: float | None
    ) -> None:
        """As `SharedAttention.merge`."""
        keys = self.prefixes.copy(self.cache.stores["k", layer])
        values = self.prefixes.copy(self.cache.stores["v", layer])
        queries = self._by_span(queries)
        rows_and_groups = queries.shape[2:4]
        dots = capped((queries.flatten(2, 3) @ keys.mT).float(), cap)
        dots = dots.unflatten(2, rows_and_groups).add_(self.mask)
        path_scores = self._by_span(scores.logsumexp(2, keepdim=True))
        weights = torch.cat([dots, path_scores], 4).softmax(4).to(mixed.dtype)
        from_shared = (weights[..., :-1].flatten(2, 3) @ values).unflatten(2, rows_and_groups)
        whole = from_shared.addcmul_(weights[..., -1:], self._by_span(mixed))
        by_row = whole.transpose(1, 2).reshape(-1, *mixed.shape[1:])
        mixed.index_copy_(0, self.targets, by_row.index_select(0, self.real))

    def _by_span(self, rows: Tensor) -> Tensor:
        """[R, H, N], to [spans, K, rows, H / K, N]."""
        return rows.index_select(0, self.rows).reshape(*self.shape, -1).transpose(1, 2)


def additive(visible: np.ndarray, store: Tensor) -> Tensor:
    """A mask to add to scores, on the store's device."""
    return _beside(store, np.where(visible, np.float32(0), np.float32(-np.inf)))


def _beside(store: Tensor, values: np.ndarray) -> Tensor:
    return torch.from_numpy(values).to(store.device)
