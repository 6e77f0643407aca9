"""Special cases that make a CPU faster, with the same functions in the same precision.

docs/performance.md gives what each saves. One that saves under 5% of a real job does not belong.
"""

import warnings
from functools import cached_property
from math import pi, sqrt
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP
from transformers.pytorch_utils import Conv1D

_MANY_ROWS = 256
_FEWEST_WEIGHTS = 2**14  # On a smaller layer, oneDNN takes longer to prepare than to multiply.
_VOCABULARY = 30_000  # A layer with this many outputs is taken for a projection onto the tokens.

# The first sparse tensor warns that they are "in beta state". Threads cannot safely silence it.
with warnings.catch_warnings(action="ignore"):
    torch.eye(1).to_sparse_csr()


def _packable(layer: Any) -> bool:
    if type(layer) not in (nn.Linear, Conv1D) or layer.weight.requires_grad:
        return False
    if layer.weight.numel() < _FEWEST_WEIGHTS:
        return False
    if hasattr(layer, "_hf_hook"):  # accelerate moves this layer's inputs from another device.
        return False
    if layer.weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):  # Measured on x86 only.
        return False
    if layer.weight.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return layer.weight.dtype == torch.float32


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)


def _gelu(x: Tensor) -> Tensor:
    """GELU's tanh form, by 1 + tanh(u) = 2 sigmoid(2u). torch's sigmoid is much the faster."""
    scale = 2 * sqrt(2 / pi)
    twice_u = torch.addcmul(x.new_full((), scale), x, x, value=0.044715 * scale).mul_(x)
    return twice_u.sigmoid_().mul_(x)


class PackedWeight:
    """A weight [out, in] in oneDNN's layout. A plain product lays it out again on every call.

    With only AVX2, MKL's plain product is still up to 15% faster once there are many rows, so
    there both are kept. That does not hold for a projection onto the vocabulary. Where `few_rows`
    are rare, the packed copy is not made.
    """

    def __init__(self, weight: Tensor, few_rows: bool) -> None:
        self.dtype = weight.dtype
        self.in_features = weight.shape[1]
        self.many_rows = _MANY_ROWS if few_rows else 0
        only_avx2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
        keeps_both = only_avx2 and torch.backends.mkl.is_available() and self.dtype == torch.float32
        self.plain = weight if keeps_both else None
        if self.plain is None:
            self.forward = _pack(weight)

    @cached_property
    def forward(self) -> Tensor:
        """The packed weight."""
        return _pack(self.dense())

    @cached_property
    def backward(self) -> Tensor:
        """The packed transpose, which gradients need."""
        # In two steps, so that the first copy is gone by the time that the packed one is made.
        return _pack(self.dense().T.contiguous())

    def dense(self) -> Tensor:
        """The weight as an ordinary tensor, which may be a copy."""
        return self.forward.to_dense() if self.plain is None else self.plain

    def product(
        self, inputs: Tensor, bias: Tensor | None, gelu: bool = False, transposed: bool = False
    ) -> Tensor:
        """As `F.linear`, on the weight or its transpose, and optionally followed by GELU."""
        if self.plain is not None:
            if gelu:  # With only AVX2, the fused GELU costs half as much as its product.
                return _gelu(self.product(inputs, bias))
            onto_vocabulary = len(self.plain) >= _VOCABULARY
            if onto_vocabulary and transposed:
                # MKL is as fast as oneDNN this way round, and a second packed copy is spared.
                columns = self.plain.T @ inputs.flatten(0, -2).T
                return columns.T.reshape(*inputs.shape[:-1], -1)
            if not onto_vocabulary and inputs.shape[:-1].numel() >= self.many_rows:
                return F.linear(inputs, self.plain.T if transposed else self.plain, bias)
        weight = self.backward if transposed else self.forward
        activation, algorithm = ("gelu", "tanh") if gelu else ("none", "")
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, activation, [], algorithm)

    def product_less(self, inputs: Tensor, bias: Tensor | None, other: Tensor) -> Tensor:
        """The product minus `other`, which is subtracted before the result is rounded."""
        return torch.ops.mkldnn._linear_pointwise.binary(inputs, other, self.forward, bias, "sub")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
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
        self.packed = packed
        self.in_features = packed.in_features
        self.offset = None if bias is None else bias.detach()
        self.weight = torch.empty(0, dtype=packed.dtype)  # Some models ask it for its dtype.
        self.then_gelu = False

    def forward(self, inputs: Tensor) -> Tensor:
        """[..., in] to [..., out], in the weight's dtype."""
        inputs = inputs.to(self.packed.dtype).contiguous()
        if inputs.requires_grad:
            outputs = _PackedProduct.apply(inputs, self.packed, self.offset)
            return F.gelu(outputs, approximate="tanh") if self.then_gelu else outputs
        return self.packed.product(inputs, self.offset, self.then_gelu)


def matrix(layer: Any) -> Tensor:
    """A linear layer's weight as [out, in]."""
    if isinstance(layer, FrozenLinear):
        return layer.packed.dense()
    return layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data


def bias_of(layer: Any) -> Tensor | None:
    """A linear layer's bias, whether or not the layer is packed."""
    return layer.offset if isinstance(layer, FrozenLinear) else layer.bias


def speed_up(
    module: nn.Module, shared: dict[int, PackedWeight] | None = None, few_rows: bool = True
) -> None:
    """Swap the frozen layers of a model of our own, in place.

    Models that are given the same `shared` pack each weight once.
    """
    is_plain_lora = type(module) is LoraLinear and not module.lora_variant
    if isinstance(module, BaseTunerLayer) and not is_plain_lora:
        return  # DoRA and other adapters read their base layer's weight.
    for name, child in list(module.named_children()):
        if name in ("lora_A", "lora_B"):
            continue
        if _packable(child):
            setattr(module, name, _frozen(child, {} if shared is None else shared, few_rows))
        elif type(child) is NewGELUActivation:  # Written as eight operations; torch has it as one.
            setattr(module, name, nn.GELU("tanh"))
        else:
            speed_up(child, shared, few_rows)
    if type(module) is GPT2MLP:
        _fuse_gelu(module)


def _frozen(layer: Any, known: dict[int, PackedWeight], few_rows: bool) -> FrozenLinear:
    address = layer.weight.data_ptr()
    if address not in known:
        known[address] = PackedWeight(matrix(layer), few_rows)
    return FrozenLinear(known[address], layer.bias)


def _fuse_gelu(mlp: Any) -> None:
    if isinstance(mlp.c_fc, FrozenLinear) and getattr(mlp.act, "approximate", "") == "tanh":
        mlp.c_fc.then_gelu = True
        mlp.act = nn.Identity()


def ascending(scores: Tensor) -> Tensor:
    """Each row's scores, lowest first. numpy sorts a vocabulary twenty times as fast as torch."""
    if scores.device.type != "cpu":
        return scores.sort(1).values
    return torch.from_numpy(np.sort(scores.numpy(), 1))


def reads_in_place(store: Tensor) -> bool:
    """Whether `InPlace` has kernels for this store."""
    return store.device.type == "cpu" and store.dtype == torch.float32


class InPlace:
    """Reads paths where they lie, with sparse kernels. A copy would cost as much as the model.

    Shapes: R rows, H query heads, L the longest path, D a head's width.
    """

    def __init__(self, paths: np.ndarray, visible: np.ndarray, heads: int, store: Tensor) -> None:
        capacity, key_heads, _ = store.shape
        self.shape = (len(paths), heads, paths.shape[1])
        filled = np.flatnonzero(np.broadcast_to(visible[:, None], self.shape))
        key_head = np.arange(heads)[:, None] // (heads // key_heads)
        columns = paths[:, None] * key_heads + key_head
        row_ends = visible.sum(1).repeat(heads).cumsum()
        self.filled = torch.from_numpy(filled)
        self.columns = torch.from_numpy(columns.ravel()[filled])
        self.offsets = torch.from_numpy(np.concatenate([[0], row_ends]))
        size = (len(paths) * heads, capacity * key_heads)
        self.pattern = torch.sparse_csr_tensor(
            self.offsets, self.columns, torch.zeros(len(filled)), size, check_invariants=False
        )

    def dots(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[R, H, D] and a store, to [R, H, L]."""
        dots = torch.sparse.sampled_addmm(
            self.pattern, queries.flatten(0, 1), keys.flatten(0, 1).T, beta=0
        )
        return torch.zeros(self.shape).put_(self.filled, dots.values())

    def mix(self, weights: Tensor, values: Tensor) -> Tensor:
        """[R, H, L] and a store, to [R, H, D]."""
        weights = weights.flatten().index_select(0, self.filled)
        starts = self.offsets[:-1]
        mixed = F.embedding_bag(
            self.columns, values.flatten(0, 1), starts, mode="sum", per_sample_weights=weights
        )
        return mixed.view(*self.shape[:2], -1)


def narrow_last_layer(model: Any) -> None:
    """Run a classifier's last feed-forward layer on the first token alone, if it reads no other."""
    if not type(model).__module__.startswith("transformers.models."):
        return  # A model's own code might pool otherwise.
    if model.config.model_type == "distilbert":
        attended = model.base_model.transformer.layer[-1].sa_layer_norm
    elif model.config.model_type in ("bert", "roberta"):
        attended = model.base_model.encoder.layer[-1].attention.output
    else:
        return
    attended.register_forward_hook(lambda module, inputs, states: states[:, :1])
