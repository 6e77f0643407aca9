"""peft adapters: putting one on a model that other roles share, and saving it whole."""

import copy
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch
from peft import PeftModel, get_peft_model, get_peft_model_state_dict, load_peft_weights
from safetensors.torch import save_file
from torch import Tensor

from valuetree.errors import ValuetreeError
from valuetree.models.loading import adapter_config, base_of, find_file, load_model, load_tokenizer, loading, located
from valuetree.models.structure import twin
from valuetree.runtime.console import warn
from valuetree.runtime.settings import Runtime

_PREFIX = "base_model.model."


class _FrozenTensors(dict[str, Tensor]):
    """What an adapter's file holds besides LoRA's matrices. It never trains, so copies of a model share it."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def adapter_tensors(name: str) -> dict[str, Tensor]:
    repository, revision = located(name).values()
    with loading(name):
        return load_peft_weights(repository, device="cpu", revision=revision)


def as_in_base(key: str) -> str:
    return key.removeprefix(_PREFIX).replace(".base_layer.", ".")


def load_lm(name: str, runtime: Runtime, base: Any | None = None) -> Any:
    """A causal language model, or an adapter on one. `base` spares loading the adapter's base model again."""
    config = adapter_config(name)
    if config is None:
        return load_model(name, runtime)
    return attach(base or load_model(base_of(config), runtime), name, config)


def attach(base: Any, name: str, config: Any, strict: bool = False) -> Any:
    """The adapter on a twin of `base`, which stays as it was. With `strict`, no weight may be missing."""
    if config.is_prompt_learning:
        raise ValuetreeError(
            f"{name} is a prompt-tuning adapter; only adapters that change weights (LoRA) are supported"
        )
    tensors, model = adapter_tensors(name), twin(base)
    with loading(name), torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
        torch.default_generator.manual_seed(0)
        _resize_embeddings(model, name, tensors)
        written = set(map(as_in_base, tensors))
        rewrites_base = getattr(config, "init_lora_weights", True) not in (True, False, "gaussian")  # PiSSA, OLoRA...
        for key, weight in model.named_parameters(remove_duplicate=False):
            if rewrites_base or key in written:
                weight.data = weight.data.clone()
        model = get_peft_model(model, config)
        repository, revision = located(name).values()
        report = model.load_adapter(
            repository, "default", torch_device="cpu", strict_adapter_check="ignore", revision=revision
        )
    if report.missing_keys:
        problem = f"the adapter {name} lacks the weights {', '.join(sorted(report.missing_keys)[:4])}"
        if strict or len(report.unexpected_keys) >= sum("lora_" in key for key in tensors):
            raise ValuetreeError(f"{problem}: is it for this model, and of this kind?")
        warn(f"{problem}, so those layers stay as in its base model")
    model.frozen_tensors = _FrozenTensors({key: each for key, each in tensors.items() if "lora_" not in key})
    return model.eval().requires_grad_(False)


def _resize_embeddings(model: Any, name: str, tensors: Mapping[str, Tensor]) -> None:
    """For an adapter that added tokens: to its own embeddings or, as peft does, to its tokenizer."""
    weight = model.get_input_embeddings().weight
    keys = {key for key, each in model.named_parameters(remove_duplicate=False) if each is weight}
    sizes = [len(tensor) for key, tensor in tensors.items() if as_in_base(key) in keys]
    if not sizes and find_file(name, "tokenizer_config.json"):
        with suppress(ValuetreeError):
            sizes = [max(len(load_tokenizer(name, Runtime())), len(weight))]
    if sizes and sizes[0] != len(weight):
        model.resize_token_embeddings(sizes[0], mean_resizing=False)


def save_adapter(model: Any, folder: Path, head: Mapping[str, Tensor] = {}, **changes: Any) -> None:
    """LoRA's matrices as they are now, with all else that the starting adapter held. `changes` are to its config."""
    trained = get_peft_model_state_dict(model, save_embedding_layers=False)
    tensors = getattr(model, "frozen_tensors", {}) | {key: each for key, each in trained.items() if "lora_" in key}
    config = copy.deepcopy(model.active_peft_config)
    vars(config).update(inference_mode=True, revision=getattr(model, "hub_revision", None), **changes)
    config.save_pretrained(str(folder))
    tensors |= {_PREFIX + key: each for key, each in head.items()}
    save_file(
        {key: each.contiguous() for key, each in tensors.items()},
        folder / "adapter_model.safetensors",
        {"format": "pt"},
    )


def merged(model: Any) -> Any:
    """A whole model with any adapter merged in, on the CPU. The model itself is not touched."""
    whole = twin(model)
    if not isinstance(whole, PeftModel):
        return whole
    for weight in whole.parameters():
        weight.data = weight.data.to("cpu", copy=True)  # Merging writes to them.
    return whole.merge_and_unload()
