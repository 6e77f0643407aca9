"""The parts of a transformers model, and copies of it that share its weights."""

import copy
import hashlib
from typing import Any

import torch
import torch.nn.functional as F
from peft import PeftModel
from torch import Tensor, nn

from valuetree.runtime.settings import MAX_TOKENS


def twin(model: Any) -> Any:
    """A frozen copy with its own modules and config, on the same weight storage. Never write to its weights."""
    shared: dict[int, Any] = {id(weight): nn.Parameter(weight.data, False) for weight in model.parameters()}
    shared |= {id(buffer): buffer for buffer in model.buffers()}
    return copy.deepcopy(model, shared).eval()


def unwrapped(model: Any) -> Any:
    """The transformers model inside a `PeftModel`, adapters still in place."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def backbone(model: Any) -> Any:
    """The part of a model that turns tokens into last hidden states."""
    return unwrapped(model).base_model


def project(model: Any, hidden: Tensor) -> Tensor:
    """Hidden states [rows, width] to fp32 logits [rows, vocabulary], as the model's own forward pass ends."""
    model = unwrapped(model)
    logits = model.get_output_embeddings()(hidden).float()
    scale = (getattr(model.config, "logit_scale", None) or 1) / (getattr(model.config, "logits_scaling", None) or 1)
    if scale != 1:
        logits = logits * scale
    if cap := getattr(model.config, "final_logit_softcapping", None):
        logits = cap * torch.tanh(logits / cap)
    return logits


def window_of(config: Any, tokenizer: Any | None = None) -> int | None:
    """How many tokens the model can read at once."""
    limits = [getattr(config, "max_position_embeddings", None), getattr(tokenizer, "model_max_length", None)]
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
