"""A transformers `Cache` for one forward pass over rows from anywhere in the tree.

Keys and values stay in our slots, and each layer's are gathered along the rows' paths when it asks
for them. All else that the layers keep, such as recurrent state, is forked: cut into rows after a
pass, and joined again before the next.
"""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten
from transformers import DynamicCache, DynamicLayer

from valuetree.decode.backends.pool import Pool


@dataclass(frozen=True)
class _Rows:
    """Stands for a tensor with an entry for each row."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


@dataclass(eq=False)
class Fork:
    """One row's state."""

    leaves: list[Any]
    """The layers' attributes, flattened, with `_Rows` for those that are in `data`."""
    structure: TreeSpec
    data: Tensor
    """As bytes, so that a row costs one copy however many layers there are."""


class PathCache(DynamicCache):
    """Shows a model each row's path of slots as if it were an ordinary cached sequence.

    `paths` is [rows, length], and the last `new` columns are this pass's. `written` picks the
    positions to keep from those columns, flattened.
    """

    def __init__(
        self,
        config: Any,
        pool: Pool,
        paths: Tensor,
        new: int,
        written: Tensor,
        forks: Sequence[Fork],
    ) -> None:
        super().__init__(config=config)
        self._pool = pool
        self._paths = paths
        self._written = written
        self.targets = paths[:, -new:].flatten()[written]
        self._is_prefill = new == paths.shape[1]
        if forks:
            self._join(forks)
        if self._is_prefill:
            return
        for layer in self.layers:
            self._set_length(layer, paths.shape[1] - new)
            if hasattr(layer, "cumulative_length_linear"):
                layer.cumulative_length_linear.fill_(paths.shape[1] - new)

    def _keep(self, name: Hashable, states: Tensor) -> Tensor:
        """Store this pass's `states` [rows, new, heads, width], and return the whole store."""
        kept = states.flatten(0, 1).index_select(0, self._written.to(states.device))
        return self._pool.write(name, self.targets, kept)

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *arguments: Any, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """Store a layer's new keys and values, and return all that it may attend to."""
        layer = self.layers[layer_idx]
        seen = layer.get_mask_sizes(keys.shape[2])[0]
        key_store = self._keep(("k", layer_idx), keys.transpose(1, 2))
        value_store = self._keep(("v", layer_idx), values.transpose(1, 2))
        self._set_length(layer, self._paths.shape[1])
        if self._is_prefill:
            return keys, values
        visible = self._paths[:, -seen:].to(keys.device)
        return _along(visible, key_store), _along(visible, value_store)

    def forks(self) -> list[Fork]:
        """After the pass: each row's state, or nothing if the layers keep only keys and values."""
        attributes = [
            {name: each for name, each in vars(layer).items() if name not in ("keys", "values")}
            for layer in self.layers
        ]
        leaves, structure = tree_flatten(attributes)
        columns = []
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor) and leaf.dim():
                leaves[index] = _Rows(leaf.shape[1:], leaf.dtype, leaf.device)
                as_bytes = leaf.reshape(-1).view(torch.uint8).view(len(leaf), -1)
                columns.append(as_bytes.to(self._paths.device))
        if not columns:
            return []
        return [Fork(leaves, structure, row.clone()) for row in torch.cat(columns, 1)]

    def _join(self, forks: Sequence[Fork]) -> None:
        data = torch.stack([fork.data for fork in forks])
        leaves = []
        start = 0
        for leaf in forks[0].leaves:
            if isinstance(leaf, _Rows):
                end = start + leaf.shape.numel() * leaf.dtype.itemsize
                own = data[:, start:end].clone(memory_format=torch.contiguous_format)
                state = own.view(-1).view(leaf.dtype).view(len(forks), *leaf.shape)
                leaves.append(state.to(leaf.device))
                start = end
            else:
                leaves.append(leaf.clone() if isinstance(leaf, Tensor) else copy.copy(leaf))
        by_layer = tree_unflatten(leaves, forks[0].structure)
        for layer, attributes in zip(self.layers, by_layer, strict=True):
            vars(layer).update(attributes)

    def _set_length(self, layer: Any, length: int) -> None:
        """A layer reads its length off its keys, so it gets keys of that shape, on no memory."""
        if isinstance(layer, DynamicLayer):
            layer.keys = layer.values = self._paths[:, :1, None, None].expand(-1, 1, length, 1)
            layer.is_initialized = True
        if hasattr(layer, "cumulative_length"):
            layer.cumulative_length = length


def _along(paths: Tensor, store: Tensor) -> Tensor:
    """[rows, heads, length, width]"""
    return store.index_select(0, paths.flatten()).unflatten(0, paths.shape).transpose(1, 2)
