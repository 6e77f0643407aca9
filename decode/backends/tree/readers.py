"""Reading a pass's keys and values: along each row's path of slots, and in its prompt's shared prefix.

Shapes: R rows, H query heads, K key heads, L the longest path, D a head's width. A store is [slots, K, D].
"""

from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from valuetree.decode.backends.kv import KVCache


class Gathered:
    """Reads paths by copying each row's path, one layer at a time: for GPUs and half precision."""

    def __init__(self, paths: np.ndarray, store: Tensor) -> None:
        heads = store.shape[1]
        self.rows = torch.from_numpy(paths[:, None] * heads + np.arange(heads)[:, None]).to(store.device)

    def dots(self, queries: Tensor, keys: Tensor) -> Tensor:
        return (queries.unflatten(1, (keys.shape[1], -1)) @ self.copy(keys).mT).flatten(1, 2)

    def mix(self, weights: Tensor, values: Tensor) -> Tensor:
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
    """Attention to one shared prefix at a time, so that none is padded and its scores stay in the CPU's cache."""

    def __init__(
        self, spans: Sequence[Span], lengths: np.ndarray, window: int | None, heads: int, store: Tensor
    ) -> None:
        self.key_heads, self.groups = store.shape[1], heads // store.shape[1]
        self.shared = [span.kv for span in spans]
        self.sizes = [(span.end - span.start) * self.groups for span in spans]
        self.rows = torch.tensor([row for span in spans for row in range(span.start, span.end)], device=store.device)
        self.masks: Sequence[Tensor | None] = [None] * len(spans)
        if window:  # Masks of all shared prefixes alike, aligned at their ends, go to the device in one transfer.
            behind = lengths[:, None].repeat(self.groups, 0) + np.arange(max(span.tokens for span in spans))[::-1]
            mask = additive(behind < window, store)
            self.masks = [mask[start * self.groups : end * self.groups, -tokens:] for _, tokens, start, end in spans]

    def merge(self, mixed: Tensor, scores: Tensor, queries: Tensor, layer: int, cap: float | None) -> None:
        """Turn `mixed`, the result of attending to the paths with `scores`, into that of attending to everything.

        A row's path enters the shared prefix's softmax as its blank last token, scored by the path's log-sum-exp.
        """
        path_scores = self._by_span(scores.logsumexp(2, keepdim=True))
        from_shared, path_weights = [], []
        for kv, own, path, mask in zip(self.shared, self._by_span(queries), path_scores, self.masks, strict=True):
            dots = capped(torch.bmm(own, kv["k", layer]).float(), cap)
            if mask is not None:
                dots[..., :-1] += mask
            dots[..., -1:] = path
            weights = dots.softmax(2)
            from_shared.append(torch.bmm(weights.to(mixed.dtype), kv["v", layer]))
            path_weights.append(weights[..., -1:])
        whole = torch.addcmul(self._by_row(from_shared), self._by_row(path_weights), mixed.index_select(0, self.rows))
        mixed.index_copy_(0, self.rows, whole.to(mixed.dtype))

    def _by_span(self, rows: Tensor) -> Sequence[Tensor]:
        """[R, H, N], to each span's [K, queries, N]."""
        by_key = rows.index_select(0, self.rows).unflatten(1, (self.key_heads, -1)).transpose(0, 1)
        return by_key.flatten(1, 2).split(self.sizes, 1)

    def _by_row(self, parts: list[Tensor]) -> Tensor:
        """Each span's [K, queries, N], to [R, H, N]."""
        return torch.cat(parts, 1).unflatten(1, (-1, self.groups)).transpose(0, 1).flatten(1, 2)


class BlockAttention:
    """Attention to all shared prefixes at once, padded, so that a pass's operations do not grow with their number."""

    def __init__(
        self, spans: Sequence[Span], lengths: np.ndarray, window: int | None, heads: int, store: Tensor, cache: KVCache
    ) -> None:
        tokens, starts, ends = np.array([span[1:] for span in spans]).T[:, :, None]
        # Prefixes are aligned at their ends, and spans padded to the most rows. Padding repeats what is there.
        slots = np.stack([np.pad(span.kv.slots, (tokens.max() - span.tokens, 0), "edge") for span in spans])
        places = starts + np.arange((ends - starts).max())
        rows, behind = np.minimum(places, ends - 1), np.arange(tokens.max())[::-1]
        visible = (behind < tokens)[:, None] & (lengths[rows][:, :, None] + behind < (window or inf))
        self.cache, self.prefixes = cache, Gathered(slots, store)
        self.mask = additive(visible[:, None, :, None], store)  # [spans, 1, rows, 1, tokens]
        self.shape = (*rows.shape, store.shape[1], heads // store.shape[1])
        self.rows, self.real, self.targets = (
            torch.from_numpy(each).to(store.device)
            for each in (rows.ravel(), np.flatnonzero(places < ends), places[places < ends])
        )

    def merge(self, mixed: Tensor, scores: Tensor, queries: Tensor, layer: int, cap: float | None) -> None:
        """As `SharedAttention.merge`."""
        keys, values = (self.prefixes.copy(self.cache.stores[kind, layer]) for kind in "kv")
        own = self._by_span(queries)
        dots = capped((own.flatten(2, 3) @ keys.mT).float(), cap).unflatten(2, own.shape[2:4]).add_(self.mask)
        weights = torch.cat([dots, self._by_span(scores.logsumexp(2, keepdim=True))], 4).softmax(4).to(mixed.dtype)
        from_shared = (weights[..., :-1].flatten(2, 3) @ values).unflatten(2, own.shape[2:4])
        whole = from_shared.addcmul_(weights[..., -1:], self._by_span(mixed)).transpose(1, 2)
        mixed.index_copy_(0, self.targets, whole.reshape(-1, *mixed.shape[1:]).index_select(0, self.real))

    def _by_span(self, rows: Tensor) -> Tensor:
        """[R, H, N], to [spans, K, rows, H / K, N]."""
        return rows.index_select(0, self.rows).reshape(*self.shape, -1).transpose(1, 2)


def additive(visible: np.ndarray, store: Tensor) -> Tensor:
    """A mask to add to scores."""
    return torch.from_numpy(np.where(visible, np.float32(0), np.float32(-np.inf))).to(store.device)


def capped(scores: Tensor, cap: float | None) -> Tensor:
    return scores if cap is None else cap * torch.tanh(scores / cap)
