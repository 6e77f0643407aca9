"""The least time that a step can take: that of reading its weights and its KV once."""

import time
from functools import partial
from typing import Any

import torch

_REPEATS = 20


def bandwidth(device: torch.device, size: int) -> float:
    """Bytes a second: the better of summing a tensor of `size` bytes, and of copying it."""
    source = torch.ones(size // 4, device=device)
    target = torch.empty_like(source)
    rates = []
    for work, moved in ((source.sum, size), (partial(target.copy_, source), 2 * size)):
        work().flatten()[0].item()
        started = time.perf_counter()
        for _ in range(_REPEATS):
            result = work()
        result.flatten()[0].item()  # It waits for the device.
        rates.append(_REPEATS * moved / (time.perf_counter() - started))
    return max(rates)


def _kv_bytes(model: Any) -> int:
    """Of one position of a Llama."""
    config = model.config
    numbers = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return numbers * model.dtype.itemsize


def step_bytes(models: list[Any], positions: float) -> float:
    """What Llamas read for one token of each row. Only the first needs its whole output layer."""
    weights = [models[0].lm_head.weight]
    weights += [weight for model in models for weight in model.model.layers.parameters()]
    return sum(weight.nbytes for weight in weights) + positions * sum(map(_kv_bytes, models))
