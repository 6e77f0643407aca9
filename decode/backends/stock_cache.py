"""A transformers `Cache` for one forward pass over rows from anywhere in the tree.

Keys and values stay in our slots, and each layer's are gathered along the rows' paths when it asks for them. All else
that the layers keep, such as recurrent state, is forked: cut into rows after a pass, and joined again before the next.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers import DynamicCache, DynamicLayer

from valuetree.decode.backends.kv import KVCache


@dataclass(frozen=True)
class _Rows:
    """Stands for a tensor with an entry for each row."""

    shape: torch.Size
    dtype: torch.dtype


@dataclass(eq=False)
class Fork:
    """One row's state."""

    layout: tuple[list[Any], Any]
    """The layers' attributes, flattened, with `_Rows` for those in `data`."""
    data: Tensor
    """As bytes, so that a row costs one copy however many layers there are."""


class PathCache(DynamicCache):
    def __init__(
        self, config: Any, store: KVCache, paths: Tensor, new: int, written: Tensor, forks: Sequence[Fork]
    ) -> None:
        """`paths` [rows, length] are slots, of which the last `new` are this pass's. `written` are those to keep."""
        super().__init__(config=config)
        self._store, self._paths, self._written = store, paths, written
        self._targets = paths[:, -new:].flatten()[written]
        self._is_prefill = new == paths.shape[1]
        if forks:
            self._join(forks)
        for layer in [] if self._is_prefill else self.layers:
            self._set_length(layer, paths.shape[1] - new)
            if hasattr(layer, "cumulative_length_linear"):
                layer.cumulative_length_linear.fill_(paths.shape[1] - new)

    def keep(self, name: Any, states: Tensor) -> Tensor:
        """Store this pass's `states` [rows, new, heads, width], and return the whole store."""
        return self._store.write(name, self._targets, states.flatten(0, 1).index_select(0, self._written))

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *arguments: Any, **options: Any) -> Any:
        layer = self.layers[layer_idx]
        visible = self._paths[:, -layer.get_mask_sizes(keys.shape[2])[0] :]
        stores = [self.keep((kind, layer_idx), each.transpose(1, 2)) for kind, each in (("k", keys), ("v", values))]
        self._set_length(layer, self._paths.shape[1])
        if self._is_prefill:
            return keys, values
        gathered = (store.index_select(0, visible.flatten()).unflatten(0, visible.shape) for store in stores)
        return tuple(each.transpose(1, 2) for each in gathered)

    def forks(self) -> list[Fork]:
        """After the pass: each row's state, or nothing if the layers keep only keys and values."""
        kept = [
            {key: each for key, each in vars(layer).items() if key not in ("keys", "values")} for layer in self.layers
        ]
        leaves, structure = tree_flatten(kept)
        states = {n: leaf for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.dim()}
        if not states:
            return []
        for n, state in states.items():
            leaves[n] = _Rows(state.shape[1:], state.dtype)
        data = [state.reshape(-1).view(torch.uint8).view(len(state), -1) for state in states.values()]
        return [Fork((leaves, structure), row.clone()) for row in torch.cat(data, 1)]

    def _join(self, forks: Sequence[Fork]) -> None:
        (layout, structure), data, start = forks[0].layout, torch.stack([fork.data for fork in forks]), 0
        leaves = []
        for leaf in layout:
            if isinstance(leaf, _Rows):
                end = start + leaf.shape.numel() * leaf.dtype.itemsize
                own = data[:, start:end].clone(memory_format=torch.contiguous_format)
                leaves.append(own.view(-1).view(leaf.dtype).view(len(forks), *leaf.shape))
                start = end
            else:
                leaves.append(leaf.clone() if isinstance(leaf, Tensor) else copy.copy(leaf))
        for layer, attributes in zip(self.layers, tree_unflatten(leaves, structure), strict=True):
            vars(layer).update(attributes)

    def _set_length(self, layer: Any, length: int) -> None:
        """A layer reads its length off its keys, so it gets a tensor of that shape, on no memory."""
        if isinstance(layer, DynamicLayer):
            layer.keys = layer.values = self._paths[:, :1, None, None].expand(-1, 1, length, 1)
            layer.is_initialized = True
        if hasattr(layer, "cumulative_length"):
            layer.cumulative_length = length
