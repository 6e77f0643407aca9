"""Special cases that make a CPU faster, with the same functions in the same precision.

docs/performance.md gives what each saves. One that saves under 5% of a real job does not belong here.
"""

import warnings
from functools import cached_property
from math import pi, sqrt
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP
from transformers.pytorch_utils import Conv1D

_MANY_ROWS, _VOCABULARY = 256, 30_000


def _packable(weight: Tensor) -> bool:
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):  # Measured on x86 only.
        return False
    return weight.dtype == torch.float32 or (
        weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)


def _gelu(x: Tensor) -> Tensor:
    """GELU's tanh form, by 1 + tanh(u) = 2 sigmoid(2u): torch's sigmoid is several times faster than its tanh."""
    scale = 2 * sqrt(2 / pi)
    return torch.addcmul(x.new_tensor(scale), x, x, value=0.044715 * scale).mul_(x).sigmoid_().mul_(x)


class PackedWeight:
    """A weight [out, in] in oneDNN's layout. A plain product lays it out again on every call.

    With only AVX2, MKL's plain product is still up to 15% faster once there are many rows, so there both are kept.
    That does not hold for a projection onto the vocabulary. Where `few_rows` are rare, the packed copy is not made.
    """

    def __init__(self, weight: Tensor, few_rows: bool) -> None:
        self.dtype, self.many_rows = weight.dtype, _MANY_ROWS if few_rows else 0
        both = torch.backends.cpu.get_cpu_capability() == "AVX2" and torch.backends.mkl.is_available()
        self.plain = weight if both and weight.dtype == torch.float32 else None
        if self.plain is None:
            self.forward = _pack(weight)

    @cached_property
    def forward(self) -> Tensor:
        return _pack(self.dense())

    @cached_property
    def backward(self) -> Tensor:
        return _pack(self.dense().T.contiguous())  # In two steps, so that the first copy is gone by then.

    def dense(self) -> Tensor:
        return self.forward.to_dense() if self.plain is None else self.plain

    def product(self, inputs: Tensor, bias: Tensor | None, gelu: bool = False, transposed: bool = False) -> Tensor:
        if self.plain is not None and gelu:  # With only AVX2, the fused GELU costs half as much as its product.
            return _gelu(self.product(inputs, bias))
        if self.plain is not None and len(self.plain) >= _VOCABULARY:
            if transposed:  # MKL is as fast as oneDNN this way round, and a second packed copy is spared.
                return (self.plain.T @ inputs.flatten(0, -2).T).T.reshape(*inputs.shape[:-1], -1)
        elif self.plain is not None and inputs.shape[:-1].numel() >= self.many_rows:
            return F.linear(inputs, self.plain.T if transposed else self.plain, bias)
        after: tuple[str, list[float], str] = ("gelu", [], "tanh") if gelu else ("none", [], "")
        return torch.ops.mkldnn._linear_pointwise(inputs, self.backward if transposed else self.forward, bias, *after)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        return self


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return weight.product(inputs, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.weight.product(gradient.contiguous(), None, transposed=True), None, None


class FrozenLinear(nn.Module):
    """A linear layer on packed weights. Gradients pass through it, to the adapters below."""

    def __init__(self, packed: PackedWeight, bias: Tensor | None) -> None:
        super().__init__()
        self.packed, self.offset = packed, None if bias is None else bias.detach()
        self.weight = torch.empty(0, dtype=packed.dtype)  # Some models ask a layer's weight for its dtype.
        self.then_gelu = False

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self.packed.dtype).contiguous()
        if inputs.requires_grad:
            outputs = _PackedProduct.apply(inputs, self.packed, self.offset)
            return F.gelu(outputs, approximate="tanh") if self.then_gelu else outputs
        return self.packed.product(inputs, self.offset, self.then_gelu)


def matrix(layer: Any) -> Tensor:
    """The layer's weight as [out, in]."""
    if isinstance(layer, FrozenLinear):
        return layer.packed.dense()
    return layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data


def speed_up(module: nn.Module, shared: dict[int, PackedWeight] | None = None, few_rows: bool = True) -> None:
    """Swap the frozen layers of a model of our own, in place. Models given one `shared` pack a weight once."""
    if isinstance(module, BaseTunerLayer) and (type(module) is not LoraLinear or module.lora_variant):
        return  # DoRA and other adapters read their base layer's weight.
    for name, child in list(module.named_children()):
        if name in ("lora_A", "lora_B"):
            continue
        layer: Any = child
        if type(layer) in (nn.Linear, Conv1D) and not layer.weight.requires_grad and _packable(layer.weight):
            known, key = {} if shared is None else shared, layer.weight.data_ptr()
            if key not in known:
                known[key] = PackedWeight(matrix(layer), few_rows)
            child = FrozenLinear(known[key], layer.bias)
        elif type(child) is NewGELUActivation:  # Written as eight operations; torch has it as one.
            child = nn.GELU("tanh")
        else:
            speed_up(child, shared, few_rows)
        setattr(module, name, child)
    mlp: Any = module
    if type(mlp) is GPT2MLP and isinstance(mlp.c_fc, FrozenLinear) and getattr(mlp.act, "approximate", "") == "tanh":
        mlp.c_fc.then_gelu, mlp.act = True, nn.Identity()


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


def narrow_last_layer(model: Any) -> None:
    """These classifiers read their first token's state alone, so the last feed-forward layer need see no other."""
    if model.config.model_type == "distilbert":
        attended = model.base_model.transformer.layer[-1].sa_layer_norm
    elif model.config.model_type in ("bert", "roberta"):
        attended = model.base_model.encoder.layer[-1].attention.output
    else:
        return
    if type(model).__module__.startswith("transformers.models."):  # A model's own code might pool otherwise.
        attended.register_forward_hook(lambda module, inputs, states: states[:, :1])
