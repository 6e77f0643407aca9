"""The passes that the host lays out: over prompts, and over tree positions on a CPU.

Shapes are as in `kernels.py`.
"""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from valuetree.decode.backends.kernels import Gathered
from valuetree.decode.backends.pool import Pool
from valuetree.models.attention import Layer, TextsPass, capped, causal, softmax_with_sinks
from valuetree.models.cpu import InPlace, reads_in_place
from valuetree.runtime.transfers import upload


class PromptsPass(TextsPass):
    """The first tokens of several prompts."""

    def __init__(self, pool: Pool, chains: Sequence[np.ndarray], device: torch.device) -> None:
        super().__init__([len(chain) for chain in chains], device)
        self._pool = pool
        self.slots = upload(np.concatenate(chains), device)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend, and keep the keys and values."""
        self._pool.write(("k", layer.number), self.slots, key)
        self._pool.write(("v", layer.number), self.slots, value)
        return super().attend(layer, query, key, value)


class ResumedPass:
    """The tokens of one prompt's `chain` from `start` on. Those before it have been read."""

    def __init__(self, pool: Pool, chain: np.ndarray, start: int, device: torch.device) -> None:
        self._pool = pool
        self._chain = upload(chain, device)
        self.slots = self._chain[start:]
        self.positions = torch.arange(start, len(chain), device=device)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend to the earlier tokens and the new ones."""
        chain = self._chain.to(query.device)
        keys = self._pool.write(("k", layer.number), self.slots, key).index_select(0, chain)
        values = self._pool.write(("v", layer.number), self.slots, value).index_select(0, chain)
        by_head = (each.transpose(0, 1)[None] for each in (query, keys, values))
        return causal(layer, *by_head)[0].transpose(0, 1)


def path_reader(
    paths: np.ndarray, visible: np.ndarray, heads: int, store: Tensor
) -> InPlace | Gathered:
    """The faster way for `heads` query heads to read these paths of a store."""
    if reads_in_place(store):
        return InPlace(paths, visible, heads, store)
    return Gathered(upload(paths, store.device))


class Span(NamedTuple):
    """The adjacent rows of a pass that grow from one long prompt."""

    rows: slice
    slots: np.ndarray


class CpuPass:
    """A pass over tree positions, on a CPU.

    The rows below a long prompt read it together, by dense products. Their paths leave it out.
    """

    def __init__(
        self, pool: Pool, slots: np.ndarray, lengths: np.ndarray, spans: Sequence[Span]
    ) -> None:
        self._pool = pool
        self.slots = torch.from_numpy(slots)
        self._lengths = lengths
        self._paths = pool.paths(slots, int(lengths.max()))
        self._spans = [(rows, _index(prompt)) for rows, prompt in spans]
        self._readers: dict[tuple[int | None, int, int], tuple[InPlace | Gathered, Tensor]] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All rows are stored before any is read, so one may be the ancestor of another."""
        keys = self._pool.write(("k", layer.number), self.slots, key)
        values = self._pool.write(("v", layer.number), self.slots, value)
        reader, mask = self._reader(layer.window, query.shape[1], keys)
        scores = capped(reader.dots(query, keys).float(), layer.cap).add_(mask)
        mixed = reader.mix(softmax_with_sinks(scores, layer.sinks).to(values.dtype), values)
        if self._spans:
            log_masses = scores.logsumexp(2)
            if layer.sinks is not None:
                log_masses = log_masses.logaddexp(layer.sinks.float())
            self._add_prompts(layer, query, mixed, log_masses)
        return mixed

    def _reader(
        self, window: int | None, heads: int, store: Tensor
    ) -> tuple[InPlace | Gathered, Tensor]:
        """With an additive mask [R, 1, L]. Layers that are alike share them."""
        key = window, heads, store.shape[1]
        if key not in self._readers:
            paths = self._paths[:, :window]
            visible = np.arange(paths.shape[1]) < self._lengths[:, None]
            self._readers[key] = path_reader(paths, visible, heads, store), _mask(visible[:, None])
        return self._readers[key]

    def _add_prompts(self, layer: Layer, query: Tensor, mixed: Tensor, log_masses: Tensor) -> None:
        """A row's path enters its prompt's softmax as one more token, whose value is `mixed`."""
        keys = self._pool.stores["k", layer.number]
        values = self._pool.stores["v", layer.number]
        groups = query.shape[1] // keys.shape[1]

        def by_key_head(rows: Tensor) -> Tensor:
            """[R, H, N] to [K, R H / K, N]."""
            return rows.unflatten(1, (-1, groups)).transpose(0, 1).flatten(1, 2).contiguous()

        queries, path_scores, whole = map(by_key_head, (query, log_masses[..., None], mixed))
        for rows, prompt in self._spans:
            own = slice(rows.start * groups, rows.stop * groups)
            scores = capped((queries[:, own] @ keys[prompt].permute(1, 2, 0)).float(), layer.cap)
            if layer.window:
                behind = self._lengths[rows, None] + np.arange(scores.shape[2])[::-1]
                scores += _mask(behind.repeat(groups, 0) < layer.window)
            weights = torch.cat([scores, path_scores[:, own]], 2).softmax(2).to(mixed.dtype)
            from_prompt = weights[..., :-1] @ values[prompt].transpose(0, 1)
            whole[:, own].mul_(weights[..., -1:]).add_(from_prompt)
        mixed.copy_(whole.unflatten(1, (-1, groups)).transpose(0, 1).flatten(1, 2))


def _index(slots: np.ndarray) -> slice | Tensor:
    """Slots that lie side by side are read with no copy."""
    if (np.diff(slots) == 1).all():
        return slice(slots[0], slots[-1] + 1)
    return torch.from_numpy(slots)


def _mask(visible: np.ndarray) -> Tensor:
    return torch.from_numpy(np.where(visible, np.float32(0), np.float32(-inf)))
