"""Accurate outputs from a linear layer in half precision, with no fp32 copy of its weights."""

from typing import TypeGuard

import torch
from torch import Tensor, nn

from valuetree.models.cpu import FrozenLinear


def in_fp32(layer: nn.Linear | FrozenLinear, inputs: Tensor) -> Tensor:
    """The layer's outputs, without the rounding that half precision gives them.

    bf16 has steps of 0.5 near -100, where GPT-2's logits lie. But a product is summed in fp32, and
    rounded only at its end. So a second product, which subtracts the first one's result before it
    rounds, gives what was lost. Two products in bf16 cost far less than one in fp32.
    """
    inputs = inputs.to(layer.weight.dtype)
    if _has_one_product(layer, inputs):
        outputs = torch.mm(inputs.flatten(0, -2), layer.weight.T, out_dtype=torch.float32)
        outputs = outputs if layer.bias is None else outputs.add_(layer.bias)
        return outputs.unflatten(0, inputs.shape[:-1])
    rounded = layer(inputs)
    if rounded.dtype == torch.float32:
        return rounded
    with torch.no_grad():
        lost = _lost(layer, inputs.flatten(0, -2), rounded.flatten(0, -2))
    return rounded.float().add_(lost.view_as(rounded))


def _has_one_product(layer: nn.Module, inputs: Tensor) -> TypeGuard[nn.Linear]:
    """CUDA can give a half-precision product's result in fp32, but has no gradient for that."""
    if not inputs.is_cuda or inputs.dtype == torch.float32 or inputs.device != layer.weight.device:
        return False
    return not torch.is_grad_enabled() and not torch.is_autocast_enabled("cuda")


def _lost(layer: nn.Linear | FrozenLinear, inputs: Tensor, rounded: Tensor) -> Tensor:
    if isinstance(layer, FrozenLinear):
        return layer.packed.product_less(inputs.contiguous(), layer.offset, rounded)
    lost = torch.addmm(rounded, inputs.to(rounded.device), layer.weight.T, beta=-1)
    return lost if layer.bias is None else lost + layer.bias
