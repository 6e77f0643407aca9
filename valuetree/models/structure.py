"""The parts of a transformers model, and copies of it that share its weights."""

import copy
import hashlib
from typing import Any

import torch
import torch.nn.functional as F
from peft import PeftModel
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from valuetree.runtime.settings import MAX_TOKENS


def twin(model: Any) -> Any:
    """A frozen copy with its own modules and config, on the same weight storage. Never write to its weights."""
    shared: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    for weight in model.parameters():
        is_quantised = hasattr(weight, "quant_state")
        shared[id(weight)] = weight if is_quantised else nn.Parameter(weight.data, False)
        if is_quantised:
            shared[id(weight.quant_state)] = weight.quant_state
    return copy.deepcopy(model, shared).eval()


def unwrapped(model: Any) -> Any:
    """The transformers model inside a `PeftModel`, adapters still in place."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def backbone(model: Any) -> Any:
    """The part of a model that turns tokens into last hidden states. In a multimodal model, that is its text part."""
    model = unwrapped(model)
    body = getattr(model, "model", model) if model.base_model is model else model.base_model
    return getattr(body, "language_model", body)


def text_config(model: Any) -> Any:
    return unwrapped(model).config.get_text_config()


def layers(model: Any) -> list[nn.Module]:
    """The backbone's repeated blocks."""
    stacks = [each for each in backbone(model).modules() if isinstance(each, nn.ModuleList)]
    return list(max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters())))


class _OnlyStates(BaseModelOutput):
    """A backbone's output, with None for all else that a model may pass on from it."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


def project(model: Any, hidden: Tensor) -> Tensor:
    """Hidden states [rows, width] to fp32 logits [rows, vocabulary].

    Models scale and cap their logits in ways of their own. So the model itself runs, with these states in its
    backbone's place.
    """
    model, body = unwrapped(model), backbone(model)
    entries = {body, getattr(body, "decoder", body), model.base_model} - {model}  # OPT calls its decoder directly.
    try:
        for entry in entries:  # Replacing `forward` would leave its hooks, and FSDP's gather the weights.
            entry._call_impl = lambda *arguments, **options: _OnlyStates(last_hidden_state=hidden[None])
        tokens = torch.zeros(1, len(hidden), dtype=torch.long, device=hidden.device)
        return model.forward(input_ids=tokens, use_cache=False).logits.squeeze(0).float()
    finally:
        for entry in entries:
            del entry._call_impl


def window_of(config: Any, tokenizer: Any | None = None) -> int | None:
    """How many tokens the model can read at once."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    limits = [positions, getattr(tokenizer, "model_max_length", None)]
    return min((limit for limit in limits if limit and 0 < limit < 10**9), default=None)


def scorer_window(model: Any, tokenizer: Any) -> int:
    """For a model that reads whole texts. RoBERTa and its kin count positions from after their padding token."""
    positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(positions, "padding_idx", None)
    learnt = MAX_TOKENS if padding is None else model.config.max_position_embeddings - padding - 1
    return min(window_of(model.config, tokenizer) or MAX_TOKENS, learnt)


def digest(*modules: nn.Module, dtype: torch.dtype = torch.float32) -> str:
    """A fingerprint of weights. It reads a spread of each large tensor, so it is quick on any model."""
    fingerprint = hashlib.sha256()
    for module in modules:
        for weight in module.parameters():
            flat = weight.detach().flatten()
            fingerprint.update(flat[:: len(flat) // 65_536 | 1].to(dtype).float().cpu().numpy().tobytes())
    return fingerprint.hexdigest()[:16]


def embed(model: Any, tokens: Tensor) -> Tensor:
    """The tokens' rows of the input embeddings, with no gradient."""
    return F.embedding(tokens, backbone(model).get_input_embeddings().weight.detach())
