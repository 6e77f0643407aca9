"""Copies of a model that only run forwards, with LoRA at its least cost."""

from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from valuetree.models.cpu import FrozenLinear, matrix, speed_up
from valuetree.models.structure import twin, unwrapped


class Adapted(nn.Module):
    """A layer and its LoRA, in two more products. The layer's weights stay shared with the other roles."""

    def __init__(self, base: Any, down: Tensor, up: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.base, self.down, self.up = base, down.T.to(dtype), up.T.to(dtype)

    @property
    def weight(self) -> Tensor:
        """Some models ask a layer's weight for its dtype."""
        return self.base.weight

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.base(inputs)
        reduced = inputs.flatten(0, -2).to(self.down.dtype) @ self.down
        outputs.view(len(reduced), -1).addmm_(reduced, self.up)
        return outputs


def for_inference(model: Any) -> Any:
    """A fast copy of the model as it is now. The model itself is not touched."""
    copy = unwrapped(twin(model))
    for parent in list(copy.modules()):
        for name, child in list(parent.named_children()):
            if _is_plain_lora(child):
                setattr(parent, name, _replacement(child, next(copy.parameters()).dtype))
    speed_up(copy)
    return copy


def _is_plain_lora(layer: Any) -> bool:
    if not isinstance(layer, LoraLayer) or type(layer).__name__ not in ("Linear", "Linear4bit"):
        return False
    special = layer.disable_adapters or layer.merged or layer.lora_variant or any(layer.lora_bias.values())
    return not special and bool(set(layer.active_adapters) & set(layer.lora_A))


def _replacement(layer: Any, dtype: torch.dtype) -> nn.Module:
    """A CPU merges in fp32. A GPU has no room for a copy, and half precision would round the adapter away."""
    base, names = layer.base_layer, [name for name in layer.active_adapters if name in layer.lora_A]
    down = torch.cat([layer.lora_A[name].weight.data for name in names])
    up = torch.cat([layer.lora_B[name].weight.data * layer.scaling[name] for name in names], 1)
    if type(base) not in (nn.Linear, Conv1D, FrozenLinear) or (down.device.type, dtype) != ("cpu", torch.float32):
        return Adapted(base, down, up, dtype)
    bias = base.offset if isinstance(base, FrozenLinear) else base.bias
    merged = nn.Linear(down.shape[1], len(up), bias=False, device="meta")
    merged.weight = nn.Parameter(torch.addmm(matrix(base), up.float(), down.float()), False)
    merged.bias = None if bias is None else nn.Parameter(bias, False)  # type: ignore[assignment]
    return merged
