"""The parts of a transformers model, and copies of it that share its weights."""

import copy
import hashlib
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from valuetree.models.cpu import FrozenLinear
from valuetree.models.precision import in_fp32
from valuetree.runtime.settings import MAX_TOKENS

_DIGEST_SAMPLES = 65_536  # Of each tensor.


def twin(model: Any) -> Any:
    """A frozen copy with its own modules and config, on the same weights. Never write to those."""
    shared: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    for weight in model.parameters():
        if hasattr(weight, "quant_state"):
            shared[id(weight)] = weight
            shared[id(weight.quant_state)] = weight.quant_state
        else:
            shared[id(weight)] = nn.Parameter(weight.data, requires_grad=False)
    for module in model.modules():
        # Each has a dozen empty tables of hooks, over which deepcopy would take most of its time.
        tables = [each for each in vars(module).values() if type(each) is OrderedDict]
        shared |= {id(table): OrderedDict() for table in tables if not table}
        if isinstance(module, LoraLayer):  # One that is tied keeps views, which cannot be copied.
            views = module.kwargs.get("tied_adapter") or {}
            shared |= {id(view): view for view in views.values()}
    return copy.deepcopy(model, shared).eval()


def unwrapped(model: Any) -> Any:
    """The transformers model inside a `PeftModel`, adapters still in place."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def backbone(model: Any) -> Any:
    """The part that turns tokens into last hidden states. In a multimodal model, its text part."""
    model = unwrapped(model)
    body = getattr(model, "model", model) if model.base_model is model else model.base_model
    return getattr(body, "language_model", body)


def input_embeddings(model: Any) -> Tensor:
    """[vocabulary, width]. Its device is where the model takes its tokens."""
    return backbone(model).get_input_embeddings().weight


def text_config(model: Any) -> Any:
    """The model's config or, if it is multimodal, that of its text part."""
    return unwrapped(model).config.get_text_config()


def layers(model: Any) -> list[nn.Module]:
    """The backbone's repeated blocks."""
    stacks = [each for each in backbone(model).modules() if isinstance(each, nn.ModuleList)]
    return list(max(stacks, key=lambda stack: sum(each.numel() for each in stack.parameters())))


def project(model: Any, hidden: Tensor) -> Tensor:
    """Hidden states [rows, width] to logits [rows, vocabulary], as accurate as in fp32.

    Models scale and cap their logits in ways of their own. So the model's own forward pass runs,
    on a stand-in whose backbone returns these states. The model itself is not touched.
    """
    model = unwrapped(model)
    body = backbone(model)
    # A model may call any of these for its states. OPT, for one, calls its decoder directly.
    entries = {body, getattr(body, "decoder", body), model.base_model}
    states = _OnlyStates(last_hidden_state=hidden[None])
    output_layer = model.get_output_embeddings()

    def replace(child: nn.Module) -> nn.Module:
        if child in entries:
            return _stand_in(child, replace, lambda *arguments, **options: states)
        return with_fp32_outputs(child) if child is output_layer else child

    tokens = torch.zeros(1, len(hidden), dtype=torch.long, device=hidden.device)
    # The instance's `forward` may be a wrapper that is bound to the real model.
    output = type(model).forward(_stand_in(model, replace), input_ids=tokens, use_cache=False)
    return output.logits.squeeze(0).to(hidden.device, torch.float32)


class _OnlyStates(BaseModelOutput):
    """A backbone's output, with None for all else that a model may pass on from it."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


def _stand_in(
    module: nn.Module,
    replace: Callable[[Any], nn.Module],
    call: Callable[..., Any] | None = None,
) -> nn.Module:
    """A shallow copy with its children replaced. A `call` runs instead of it and of its hooks."""
    other = object.__new__(type(module))  # Under FSDP, `copy.copy` would build a whole new module.
    children = {name: replace(child) for name, child in module._modules.items()}
    vars(other).update(vars(module), _modules=children, _compiled_call_impl=call)
    return other


def with_fp32_outputs(layer: Any) -> nn.Module:
    """A stand-in for a linear layer, or for an adapter around one, that rounds no output."""
    if type(layer) in (nn.Linear, FrozenLinear):
        return _stand_in(layer, with_fp32_outputs, partial(in_fp32, layer))
    return _stand_in(layer, with_fp32_outputs)


def window_of(config: Any, tokenizer: Any | None = None) -> int | None:
    """How many tokens the model can read at once."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    limits = [positions, getattr(tokenizer, "model_max_length", None)]
    return min((limit for limit in limits if limit and 0 < limit < 10**9), default=None)


def scorer_window(model: Any, tokenizer: Any) -> int:
    """The window of a model that reads whole texts."""
    window = window_of(model.config, tokenizer) or MAX_TOKENS
    embeddings = getattr(model.base_model, "embeddings", None)
    positions = getattr(embeddings, "position_embeddings", None)
    padding = getattr(positions, "padding_idx", None)
    if padding is None:
        return min(window, MAX_TOKENS)
    # RoBERTa and its kin count positions from after their padding token.
    return min(window, model.config.max_position_embeddings - padding - 1)


def digest(*modules: nn.Module, dtype: torch.dtype = torch.float32) -> str:
    """A fingerprint of weights. It reads a spread of each tensor, so it is quick on any model."""
    fingerprint = hashlib.sha256()
    for module in modules:
        for weight in module.parameters():
            flat = weight.detach().flatten()
            spread = flat[:: len(flat) // _DIGEST_SAMPLES | 1]
            fingerprint.update(spread.to(dtype).float().cpu().numpy().tobytes())
    return fingerprint.hexdigest()[:16]


def embed(model: Any, tokens: Tensor) -> Tensor:
    """The tokens' rows of the input embeddings, with no gradient."""
    return F.embedding(tokens, input_embeddings(model).detach())
