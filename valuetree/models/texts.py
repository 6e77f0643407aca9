"""Training's forward pass: the last hidden states [tokens, width] of whole texts, end to end.

Gradients pass through, and each state is as decoding would have it.
"""

from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from valuetree.models.attention import TextsPass, layer_windows, run_rows, use_our_attention
from valuetree.models.structure import backbone, input_embeddings
from valuetree.runtime.batching import padded
from valuetree.runtime.transfers import upload


def read_packed(model: Any, texts: Sequence[Sequence[int]]) -> Tensor:
    """With our attention, which the model then keeps. No other layer sees padding."""
    body = backbone(model)
    use_our_attention(body)
    tokens = upload(np.concatenate(texts), input_embeddings(model).device)
    layout = TextsPass([len(text) for text in texts], tokens.device)
    return run_rows(body, tokens, layout.positions, layout, layer_windows(body.config))


def read_padded(model: Any, texts: Sequence[Sequence[int]]) -> Tensor:
    """With the model's own attention, on a padded batch."""
    body = backbone(model)
    use_exact_attention(body.config)
    tokens = padded(texts, input_embeddings(model).device)["input_ids"]

    def read(length: int) -> Tensor:
        # A causal model never looks at padding on the right. Hiding it would only slow attention.
        part = tokens[:, :length].contiguous()
        output = body(input_ids=part, attention_mask=torch.ones_like(part), use_cache=False)
        return output.last_hidden_state.to(tokens.device)

    longest = tokens.shape[1]
    switch = int(min(rope_switch(body.config), longest))
    states = read(switch)
    if switch < longest:
        states = torch.cat([states, read(longest)[:, switch:]], 1)
    lengths = np.array([len(text) for text in texts])
    real = np.flatnonzero(np.arange(longest) < lengths[:, None])
    return states.flatten(0, 1).index_select(0, upload(real, tokens.device))


def rope_switch(config: Any) -> float:
    """The longest text with one rotary embedding. Past it, longrope changes earlier tokens' too."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else inf


def use_exact_attention(config: Any) -> None:
    """Leave SDPA for a model that caps its scores, since SDPA would omit the cap."""
    if getattr(config, "attn_logit_softcapping", None):
        config._attn_implementation = "eager"
