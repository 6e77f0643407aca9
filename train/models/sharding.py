"""FSDP2: a model's weights, gradients and optimiser state, shared out among the processes."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from valuetree.models.structure import backbone, layers, twin, unwrapped


@cache
def _mesh(device_type: str) -> DeviceMesh:
    return init_device_mesh(device_type, (dist.get_world_size(),))


def shard(model: Any, device: torch.device) -> None:
    """Shard a model in place.

    The output embeddings stay whole, since logits are made a slice at a time and each process has
    its own number of slices.
    """
    body = backbone(model)
    mesh = _mesh(device.type)
    whole = set(model.parameters()) - set(body.parameters())
    whole |= set((unwrapped(model).get_output_embeddings() or nn.Module()).parameters())
    for weight in whole:
        weight.data = weight.data.to(device)
    for module in [*layers(model), body]:
        fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=whole)


def skeleton(model: Any) -> Any:
    """A model's modules without its weights. It must be taken before the model is sharded."""
    empty = twin(model)
    for weight in empty.parameters():
        weight.data = torch.empty(0)
    return empty


@torch.no_grad()
def gathered(
    model: Any, empty: Any, device: torch.device | None, dtype: torch.dtype | None = None
) -> Any:
    """A plain copy of a model, on its skeleton. A process with no `device` only helps."""
    copy = twin(empty)
    weights = dict(model.named_parameters())
    for name, weight in copy.named_parameters():
        own = weights[name] if dtype is None or "lora_" in name else weights[name].to(dtype)
        whole = unsharded(own)
        weight.data = weight.data if device is None else whole.to(device)
    for module in copy.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    return copy


def is_sharded(tensor: Tensor) -> bool:
    """Whether this process holds only its share of the tensor."""
    return isinstance(tensor, DTensor)


def unsharded(tensor: Tensor) -> Tensor:
    """The whole tensor, detached. If it is sharded, every process must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def placed_like(weight: Tensor, whole: Tensor) -> Tensor:
    """A copy of a tensor that every process has, placed and sharded as the weight is."""
    whole = whole.to(weight.device, copy=True)
    if not isinstance(weight, DTensor):
        return whole
    return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)


def clip_gradients(weights: Sequence[nn.Parameter], most: float) -> Tensor:
    """`clip_grad_norm_` for weights of which some may be sharded. Returns the norm."""
    whole = [weight for weight in weights if not is_sharded(weight)]
    sharded = [weight for weight in weights if is_sharded(weight)]
    groups = [group for group in (whole, sharded) if group]
    norms = []
    for group in groups:
        gradients = [weight.grad for weight in group if weight.grad is not None]
        norms.append(unsharded(nn.utils.get_total_norm(gradients)))
    norm = torch.stack(norms).norm()
    for group in groups:
        nn.utils.clip_grads_with_norm_(group, most, norm)
    return norm
