"""Copies of a model that only run forwards, with LoRA at its least cost."""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from valuetree.models.cpu import FrozenLinear, bias_of, matrix, speed_up
from valuetree.models.structure import twin, unwrapped


class Adapted(nn.Module):
    """A layer and its LoRA, in two more products. Other roles still share the layer's weights."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.base = layer.base_layer
        self.matrices = partial(_matrices, layer)
        self.down, self.up = (each.T.to(dtype) for each in self.matrices())

    @property
    def weight(self) -> Tensor:
        """Some models ask a layer's weight for its dtype."""
        return self.base.weight

    def forward(self, inputs: Tensor) -> Tensor:
        """The base layer's outputs with the adapter's added, in the base's dtype."""
        outputs = self.base(inputs)
        reduced = inputs.flatten(0, -2).to(self.down) @ self.down
        rows = outputs.view(len(reduced), -1)
        if rows.dtype == reduced.dtype:
            rows.addmm_(reduced, self.up)
        else:  # An output layer gives fp32.
            rows.add_(reduced @ self.up)
        return outputs


def for_inference(model: Any) -> Any:
    """A fast copy of the model as it is now. The model itself is not touched.

    On an accelerator it shares every weight with the model, but for LoRA's matrices.
    """
    copy = unwrapped(twin(model))
    for parent in list(copy.modules()):
        for name, child in list(parent.named_children()):
            if _is_plain_lora(child):
                setattr(parent, name, _replacement(child, next(copy.parameters()).dtype))
    speed_up(copy)
    return copy


@torch.inference_mode()
def refresh_adapters(copy: Any) -> None:
    """Give such a copy its model's LoRA matrices as they are now, in the tensors that it has."""
    for layer in copy.modules():
        if isinstance(layer, Adapted):
            down, up = layer.matrices()
            layer.down.copy_(down.T)
            layer.up.copy_(up.T)


def _is_plain_lora(layer: Any) -> bool:
    if not isinstance(layer, LoraLayer) or type(layer).__name__ not in ("Linear", "Linear4bit"):
        return False
    if layer.disable_adapters or layer.merged:
        return False
    if layer.lora_variant or any(layer.lora_bias.values()):
        return False
    return any(name in layer.lora_A for name in layer.active_adapters)


def _matrices(layer: Any) -> tuple[Tensor, Tensor]:
    """Down [rank, in] and up [out, rank], with all the active adapters side by side."""
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    down = torch.cat([layer.lora_A[name].weight.data for name in names])
    up = torch.cat([layer.lora_B[name].weight.data * layer.scaling[name] for name in names], 1)
    return down, up


def _replacement(layer: Any, dtype: torch.dtype) -> nn.Module:
    base = layer.base_layer
    down, up = _matrices(layer)
    # On a GPU, a merged copy for each role would take the KV cache's room. In half precision it
    # would also round small updates away, so PPO would sample from another policy than it trains.
    can_merge = down.device.type == "cpu" and dtype == torch.float32
    if not can_merge or type(base) not in (nn.Linear, Conv1D, FrozenLinear):
        return Adapted(layer, dtype)
    merged = nn.Linear(down.shape[1], len(up), bias=False, device="meta")
    weight = torch.addmm(matrix(base), up.float(), down.float())
    merged.weight = nn.Parameter(weight, requires_grad=False)
    bias = bias_of(base)
    if bias is not None:
        merged.bias = nn.Parameter(bias, requires_grad=False)
    return merged
