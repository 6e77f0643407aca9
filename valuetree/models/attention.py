"""Our own attention, plugged into stock transformers models through `AttentionInterface`.

The model sees one sequence of unrelated rows, so no layer computes on padding. Only a `Pass` knows
which rows belong together.
"""

from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from valuetree.runtime.transfers import upload

_IMPLEMENTATION = "valuetree_paths"
_QUERY_BLOCK = 256


class Layer(NamedTuple):
    """How one layer attends."""

    number: int
    window: int | None = None
    """A query sees this many tokens, its own included."""
    cap: float | None = None
    sinks: Tensor | None = None
    """[heads]: one more score in each softmax, which has no value."""


class Pass(Protocol):
    """The layout of one forward pass's rows."""

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each tensor, and the result, is [rows, heads, width]. The queries are already scaled."""


class TextsPass:
    """Whole texts laid end to end, each attending to itself. Gradients pass through."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        sizes = np.array(lengths)[:, None]
        places = np.arange(max(lengths))
        # Past its end a text repeats its last row, where causal attention never looks.
        rows = sizes.cumsum(0) - sizes + np.minimum(places, sizes - 1)
        self._shape = rows.shape
        self._rows = upload(rows.ravel(), device)
        self._real = upload(np.flatnonzero(places < sizes), device)
        self.positions = self._real % len(places)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Pad the texts for attention alone, and lay the result end to end again."""
        mixed = causal(layer, self._padded(query), self._padded(key), self._padded(value))
        return mixed.transpose(1, 2).flatten(0, 1).index_select(0, self._real.to(mixed.device))

    def _padded(self, rows: Tensor) -> Tensor:
        padded = rows.index_select(0, self._rows.to(rows.device))
        return padded.unflatten(0, self._shape).transpose(1, 2)


def causal(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Causal attention on [texts, heads, tokens, width]. No scores are kept for the backward pass.

    The queries are already scaled. If there are fewer of them than keys, they are the last tokens'.
    """
    groups = query.shape[1] // key.shape[1]
    if groups > 1:
        key, value = (
            each[:, :, None].expand(-1, -1, groups, -1, -1).flatten(1, 2) for each in (key, value)
        )
    length = key.shape[2]
    window = min(layer.window or length, length)
    first = length - query.shape[2]
    if layer.cap is None and layer.sinks is None:
        if window == length and not first:
            return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=1)
        if window == length and first < query.shape[2]:
            # Blank queries for the earlier tokens cost less than doing without the causal kernel.
            return causal(layer, F.pad(query, (0, 0, first, 0)), key, value)[:, :, first:]
        band = _band(range(first, length), range(length), window, query)
        return F.scaled_dot_product_attention(query, key, value, band, scale=1)
    # No fused kernel has caps or sinks, so scores are made in blocks, and again for gradients.
    blocks = []
    for start in range(first, length, _QUERY_BLOCK):
        arguments = (layer, query, key, value, start, window)
        if torch.is_grad_enabled():
            blocks.append(checkpoint(_unfused_block, *arguments, use_reentrant=False))
        else:
            blocks.append(_unfused_block(*arguments))
    return torch.cat(blocks, 2)


def _unfused_block(
    layer: Layer, query: Tensor, key: Tensor, value: Tensor, start: int, window: int
) -> Tensor:
    end = min(start + _QUERY_BLOCK, key.shape[2])
    first = max(start - window + 1, 0)
    unasked = key.shape[2] - query.shape[2]
    own = query[:, :, start - unasked : end - unasked]
    scores = capped((own @ key[:, :, first:end].mT).float(), layer.cap)
    scores = scores + _band(range(start, end), range(first, end), window, scores)
    weights = softmax_with_sinks(scores.transpose(1, 2), layer.sinks).transpose(1, 2)
    return weights.to(value.dtype) @ value[:, :, first:end]


def _band(queries: range, keys: range, window: int, like: Tensor) -> Tensor:
    """An additive mask [queries, keys]: 0 at a query's own place and just before it."""
    blocked = like.new_full((len(queries), len(keys)), -inf)
    own = queries.start - keys.start
    return blocked.triu(own + 1) + blocked.tril(own - window)


def capped(scores: Tensor, cap: float | None) -> Tensor:
    """Scores squeezed smoothly into (-cap, cap), as Gemma 2 has them."""
    return scores if cap is None else cap * torch.tanh(scores / cap)


def softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """The weights of scores [..., heads, tokens]. A head's sink takes its share and is dropped."""
    if sinks is None:
        return scores.softmax(-1)
    column = sinks.float()[:, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], -1).softmax(-1)[..., :-1]


def use_our_attention(body: Any) -> None:
    """Prepare a backbone of our own for `run_rows`."""
    body.config._attn_implementation = _IMPLEMENTATION
    # GPT-2 would look for padding among its tokens, which makes the host wait for the device.
    body.warn_if_padding_and_no_attention_mask = _do_nothing


def _do_nothing(*arguments: Any) -> None:
    pass


def layer_windows(config: Any) -> list[int | None]:
    """How far back each layer looks. `NotImplementedError` says why our attention will not do."""
    rope = getattr(config, "rope_parameters", None) or {}
    ropes = [each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict)]
    if "dynamic" in ropes or "longrope" in ropes:
        raise NotImplementedError("its rotary embedding changes with the length of the text")
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    strange = set(kinds) - {"full_attention", "sliding_attention"}
    if strange:
        raise NotImplementedError(f"it has {', '.join(sorted(strange))} layers")
    window = getattr(config, "sliding_window", None) or None
    return [window if kind == "sliding_attention" else None for kind in kinds]


def run_rows(
    body: Any, tokens: Tensor, positions: Tensor, layout: Pass, windows: Sequence[int | None]
) -> Tensor:
    """Last hidden states [rows, width], from a backbone that has our attention."""
    output = body(
        input_ids=tokens[None],
        position_ids=positions[None],
        use_cache=False,
        tree_pass=layout,
        tree_windows=windows,
    )
    return output.last_hidden_state[0].to(tokens.device)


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
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    query = query * (query.shape[-1] ** -0.5 if scaling is None else scaling)
    layer = Layer(module.layer_idx, tree_windows[module.layer_idx], softcap, s_aux)
    return tree_pass.attend(layer, query, key, value)[None], None


AttentionInterface.register(_IMPLEMENTATION, _attention)
