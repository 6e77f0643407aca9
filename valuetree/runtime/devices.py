"""From `auto` to a device and a dtype, and what the device has room for."""

import os
import platform
from typing import Any, TypeVar

import torch

from valuetree.errors import ValuetreeError, brief
from valuetree.runtime.settings import Runtime

R = TypeVar("R", bound=Runtime)
_MIXED_PRECISION = {"bf16": "bfloat16", "fp16": "float16"}
_CPU_KV_BYTES = 2 * 2**30


def device_of(runtime: Runtime) -> torch.device:
    """The device that the settings name, with its index. One that is absent is an error."""
    name = runtime.device
    if name == "auto":
        gpus = {"cuda": torch.cuda, "mps": torch.mps}
        name = next((kind for kind, module in gpus.items() if module.is_available()), "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValuetreeError(f"--device {name} is not available here ({brief(error)})") from error


def resolved(settings: R, stored_dtype: str | None = None) -> R:
    """The settings with no `auto` left in them. Work that is resumed keeps its `stored_dtype`."""
    device = device_of(settings)
    dtype = (stored_dtype or _best_dtype(device)) if settings.dtype == "auto" else settings.dtype
    return settings.model_copy(update={"device": str(device), "dtype": dtype})


def _best_dtype(device: torch.device) -> str:
    # The launcher exports "no" if none is set.
    asked = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if asked in _MIXED_PRECISION:
        return _MIXED_PRECISION[asked]
    if asked != "no":
        raise ValuetreeError(
            f"accelerate's mixed_precision {asked} is not supported: use bf16, or pass --dtype"
        )
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return "float32"
    return "float32" if device.type == "cpu" else "bfloat16"


def avoid_cudnn_attention() -> None:
    """Keep SDPA off cuDNN, in the whole process.

    torch prefers it on recent GPUs. But it plans anew for each shape, and decoding makes a new
    shape at every token.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def default_kv_budget(device: torch.device, reserved: int = 0) -> float:
    """In bytes: half of an accelerator's free memory, or 2 GB where that is not known.

    What the KV pools have already `reserved` counts as free, and so does what torch holds idle.
    """
    module: Any = torch.get_device_module(device)
    if device.type == "mps":
        free = module.recommended_max_memory() - module.current_allocated_memory()
    elif hasattr(module, "mem_get_info"):
        idle = module.memory_reserved(device) - module.memory_allocated(device)
        free = module.mem_get_info(device)[0] + idle
    else:
        return _CPU_KV_BYTES
    return (free + reserved) / 2


def hardware(runtime: Runtime) -> str:
    """What a timing was taken on."""
    device = device_of(runtime)
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return str(device)
