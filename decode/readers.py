"""Reading a pass's keys and values: along each row's path of slots, and in its prompt's stem.

Shapes: R rows, H query heads, K key heads, L the longest path, D a head's width. A store is [slots, K, D].
"""

import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from valuetree.decode.kv import Stem

# For this few queries, a weighted sum of rows is up to twice as fast as MKL's product, except on Intel's processors.
_FEW_QUERIES = 0 if "Intel" in torch.cpu.get_capabilities().get("cpu_name", "") else 8


def reads_in_place(store: Tensor) -> bool:
    return store.device.type == "cpu" and store.dtype == torch.float32


class InPlace:
    """Reads paths where they lie, with sparse kernels. On a CPU, copying them would cost as much as the model."""

    def __init__(self, paths: np.ndarray, visible: np.ndarray, heads: int, store: Tensor) -> None:
        capacity, key_heads, _ = store.shape
        self.shape = (len(paths), heads, paths.shape[1])
        filled = np.flatnonzero(np.broadcast_to(visible[:, None], self.shape))
        columns = paths[:, None] * key_heads + np.arange(heads)[:, None] // (heads // key_heads)
        self.filled, self.columns = torch.from_numpy(filled), torch.from_numpy(columns.ravel()[filled])
        self.offsets = torch.from_numpy(np.concatenate([[0], visible.sum(1).repeat(heads).cumsum()]))
        size = (len(paths) * heads, capacity * key_heads)
        with warnings.catch_warnings(action="ignore"):  # "Sparse CSR tensor support is in beta state."
            self.pattern = torch.sparse_csr_tensor(
                self.offsets, self.columns, torch.zeros(len(filled)), size, check_invariants=False
            )

    def dots(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[R, H, D] and a store, to [R, H, L]."""
        dots = torch.sparse.sampled_addmm(self.pattern, queries.flatten(0, 1), keys.flatten(0, 1).T, beta=0)
        return torch.zeros(self.shape).put_(self.filled, dots.values())

    def mix(self, weights: Tensor, values: Tensor) -> Tensor:
        """[R, H, L] and a store, to [R, H, D]."""
        weights = weights.flatten().index_select(0, self.filled)
        mixed = F.embedding_bag(
            self.columns, values.flatten(0, 1), self.offsets[:-1], mode="sum", per_sample_weights=weights
        )
        return mixed.view(*self.shape[:2], -1)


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
    """The adjacent rows that grow from one stem."""

    stem: Stem
    tokens: int
    start: int
    end: int


class Stems:
    """Attention to the stems, one at a time, so that none is padded and its scores stay in the processor's cache."""

    def __init__(
        self, spans: Sequence[Span], lengths: np.ndarray, window: int | None, heads: int, store: Tensor
    ) -> None:
        self.key_heads, self.groups, self.in_place = store.shape[1], heads // store.shape[1], reads_in_place(store)
        self.stems = [span.stem for span in spans]
        self.sizes = [(span.end - span.start) * self.groups for span in spans]
        self.rows = torch.tensor([row for span in spans for row in range(span.start, span.end)], device=store.device)
        self.masks: Sequence[Tensor | None] = [None] * len(spans)
        if window:  # Masks of all stems alike, aligned at their ends, go to the device in one transfer.
            behind = lengths[:, None].repeat(self.groups, 0) + np.arange(max(span.tokens for span in spans))[::-1]
            mask = additive(behind < window, store)
            self.masks = [mask[start * self.groups : end * self.groups, -tokens:] for _, tokens, start, end in spans]

    def merge(self, mixed: Tensor, scores: Tensor, queries: Tensor, layer: int, cap: float | None) -> None:
        """Turn `mixed`, the result of attending to the paths with `scores`, into that of attending to everything.

        A row's whole path enters the stem's softmax as its blank last token, scored the log-sum-exp of the path's.
        """
        path_scores = self._by_span(scores.logsumexp(2, keepdim=True))
        from_stems, path_weights = [], []
        for stem, own, path, mask in zip(self.stems, self._by_span(queries), path_scores, self.masks, strict=True):
            dots = capped(self._product(own, stem["k", layer]).float(), cap)
            if mask is not None:
                dots[..., :-1] += mask
            dots[..., -1:] = path
            weights = dots.softmax(2)
            from_stems.append(self._product(weights.to(mixed.dtype), stem["v", layer]))
            path_weights.append(weights[..., -1:])
        whole = torch.addcmul(self._by_row(from_stems), self._by_row(path_weights), mixed.index_select(0, self.rows))
        mixed.index_copy_(0, self.rows, whole.to(mixed.dtype))

    def _by_span(self, rows: Tensor) -> Sequence[Tensor]:
        """[R, H, N], to each span's [K, queries, N]."""
        by_key = rows.index_select(0, self.rows).unflatten(1, (self.key_heads, -1)).transpose(0, 1)
        return by_key.flatten(1, 2).split(self.sizes, 1)

    def _by_row(self, parts: list[Tensor]) -> Tensor:
        """Each span's [K, queries, N], to [R, H, N]."""
        return torch.cat(parts, 1).unflatten(1, (-1, self.groups)).transpose(0, 1).flatten(1, 2)

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        """[K, queries, N] @ [K, N, M]"""
        heads, queries, _ = shape = left.shape
        if queries > _FEW_QUERIES or not self.in_place:
            return torch.bmm(left, right)
        sums = torch.embedding_bag(right.flatten(0, 1), *_whole_heads(shape), per_sample_weights=left.flatten())[0]
        return sums.view(heads, queries, -1)


@lru_cache(512)
def _whole_heads(shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The indices and offsets of bags in which each query takes all the rows of its head."""
    heads, _, count = shape
    rows = torch.arange(heads * count, dtype=torch.int32).view(heads, 1, count).expand(shape).flatten()
    return rows, torch.arange(0, len(rows), count, dtype=torch.int32)


def additive(visible: np.ndarray, store: Tensor) -> Tensor:
    """A mask to add to scores."""
    return torch.from_numpy(np.where(visible, np.float32(0), np.float32(-np.inf))).to(store.device)


def capped(scores: Tensor, cap: float | None) -> Tensor:
    return scores if cap is None else cap * torch.tanh(scores / cap)
