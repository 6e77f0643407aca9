"""Reading a pass's keys and values: along each row's path of slots, and in its prompt's shared prefix.

Shapes: R rows, H query heads, K key heads, L the longest path, D a head's width. A store is [slots, K, D].
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from valuetree.decode.backends.tree.kv import SharedKV


class Gathered:
    """The same by copying each row's path, one layer at a time: for GPUs and half precision."""

    def __init__(self, paths: np.ndarray, store: Tensor) -> None:
        heads = store.shape[1]
        self.rows = torch.from_numpy(paths[:, None] * heads + np.arange(heads)[:, None]).to(store.device)

    def dots(self, queries: Tensor, keys: Tensor) -> Tensor:
        return (queries.unflatten(1, (keys.shape[1], -1)) @ self._copy(keys).mT).flatten(1, 2)

    def mix(self, weights: Tensor, values: Tensor) -> Tensor:
        return (weights.unflatten(1, (values.shape[1], -1)) @ self._copy(values)).flatten(1, 2)

    def _copy(self, store: Tensor) -> Tensor:
        """[R, K, L, D]"""
        return F.embedding(self.rows, store.flatten(0, 1))


class Span(NamedTuple):
    """The adjacent rows that grow from one shared prefix."""

    kv: SharedKV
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


def additive(visible: np.ndarray, store: Tensor) -> Tensor:
    """A mask to add to scores."""
    return torch.from_numpy(np.where(visible, np.float32(0), np.float32(-np.inf))).to(store.device)


def capped(scores: Tensor, cap: float | None) -> Tensor:
    return scores if cap is None else cap * torch.tanh(scores / cap)
