"""Trainable copies of a frozen model."""

import copy
import re
import warnings
from functools import partial
from random import Random
from typing import Any

import torch
from peft import PeftModel, get_peft_model
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D
from trl import ModelConfig, get_peft_config

from valuetree.errors import ValuetreeError, brief
from valuetree.models.loading import quietly
from valuetree.models.structure import backbone, twin
from valuetree.train.settings import FitSettings


def trainable_copy(start: Any, role: str, settings: FitSettings) -> Any:
    """A model that equals `start` and can learn.

    It stays in eval mode, since dropout would make the ratio noisy. Policy and critic are separate
    `PeftModel`s on one storage of frozen weights: as two adapters of one model, selecting either
    would freeze the other.
    """
    if not settings.lora:
        model = _with_all_weights(start)
        (backbone(model) if role == "critic" else model).requires_grad_(True)
    elif isinstance(start, PeftModel):
        model = _with_its_adapter(start)
    else:
        with torch.random.fork_rng([]):  # peft draws on the CPU, so all processes get one adapter.
            torch.default_generator.manual_seed(Random(f"{settings.seed}/{role}").getrandbits(63))
            model = _with_a_new_adapter(start, settings)
    if not any(weight.requires_grad for weight in model.parameters()):
        raise ValuetreeError(
            "the starting adapter is not LoRA: merge it into its model first, or use --lora false"
        )
    if settings.gradient_checkpointing:
        # transformers' own switch works only in training mode, which would bring dropout back.
        # With none, the random state need not be kept, and reading it would break a CUDA graph.
        recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
        for layer in model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(recomputed, layer.forward)
    return model.eval()


def _with_all_weights(start: Any) -> Any:
    model = copy.deepcopy(start).float()
    if isinstance(model, PeftModel):
        model = model.merge_and_unload()
    return model.requires_grad_(False)


def _with_its_adapter(start: Any) -> Any:
    """Going on from the adapter lets stock peft load the result."""
    model = twin(start)
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data = weight.data.float().clone()
            weight.requires_grad = True
    return model


def _with_a_new_adapter(start: Any, settings: FitSettings) -> Any:
    options = ModelConfig(
        use_peft=True,
        lora_r=settings.lora_r,
        lora_alpha=settings.lora_alpha,
        lora_dropout=0.0,
        lora_target_modules=settings.lora_target_modules or _default_targets(start),
    )
    try:
        # peft remarks on GPT-2's transposes.
        with quietly(), warnings.catch_warnings(action="ignore"):
            return get_peft_model(twin(start), get_peft_config(options))
    except ValueError as error:
        raise ValuetreeError(
            f"LoRA cannot be added; check --lora_target_modules ({brief(error)})"
        ) from error


def _default_targets(model: Any) -> list[str]:
    """Every linear layer of the text backbone, but for those that an adapter cannot go on."""
    inside = set(backbone(model).modules())
    linear = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer is not model.get_output_embeddings()
    }
    # Mamba's fused kernels read out_proj's weight, and a router returns more than its product.
    unsuited = re.compile(r"(mixer|mamba)\.out_proj$|router$")
    suited = [name for name in linear if linear[name] in inside and not unsuited.search(name)]
    return ["all-linear"] if len(suited) == len(linear) else suited
