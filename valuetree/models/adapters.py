"""peft adapters: putting one on a model that other roles share, and saving it whole."""

import copy
import re
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch
from peft import PeftConfig, PeftModel, get_peft_model, get_peft_model_state_dict, load_peft_weights
from safetensors.torch import save_file
from torch import Tensor, nn

from valuetree.errors import ValuetreeError
from valuetree.models.loading import (
    adapter_config,
    base_of,
    find_file,
    load_model,
    load_tokenizer,
    loading,
    located,
)
from valuetree.models.structure import twin, unwrapped
from valuetree.runtime.console import warn
from valuetree.runtime.settings import Runtime

_PREFIX = "base_model.model."
_WRAPPER = re.compile(r"\.(modules_to_save|default)\b")


class _FrozenTensors(dict[str, Tensor]):
    """What an adapter holds besides LoRA's matrices. It never trains, so copies share it."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def adapter_tensors(name: str) -> dict[str, Tensor]:
    """All that an adapter's file holds, on the CPU."""
    repository, revision = located(name).values()
    with loading(name):
        return load_peft_weights(repository, device="cpu", revision=revision)


def as_in_base(key: str) -> str:
    """The name that an adapter's tensor has in the model without peft."""
    return key.removeprefix(_PREFIX).replace(".base_layer.", ".")


def load_lm(name: str, runtime: Runtime, base: Any | None = None) -> Any:
    """A causal language model, or an adapter on one. `base` spares loading its base again."""
    config = adapter_config(name)
    if config is None:
        return load_model(name, runtime)
    return attach(base or load_model(base_of(config), runtime), name, config)


def attach(base: Any, name: str, config: PeftConfig, head: Collection[str] = ()) -> PeftModel:
    """The adapter on a twin of `base`, which stays as it was.

    `head` names a critic's tensors that are read apart. A critic's adapter must be whole.
    """
    tensors = adapter_tensors(name)
    model = twin(base)
    repository, revision = located(name).values()
    with loading(name), torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
        torch.default_generator.manual_seed(0)
        _resize_embeddings(model, name, tensors)
        _unshare_written_weights(model, config, tensors)
        model = get_peft_model(model, config)
        report = model.load_adapter(
            repository,
            "default",
            torch_device="cpu",
            strict_adapter_check="ignore",
            revision=revision,
        )
    others = {key: tensor for key, tensor in tensors.items() if "lora_" not in key}
    if report.missing_keys:
        examples = ", ".join(sorted(report.missing_keys)[:4])
        problem = f"the adapter {name} lacks the weights {examples}"
        none_fits = len(report.unexpected_keys) >= len(tensors) - len(others)
        if head or none_fits:
            raise ValuetreeError(f"{problem}: is it for this model, and of this kind?")
        warn(f"{problem}, so those layers stay as in its base model")
    # peft names its wrappers in each key, and saves a second copy of embeddings that were resized.
    read = {_WRAPPER.sub("", key) for key in model.state_dict()}.union(head)
    unread = sorted({_WRAPPER.sub("", key) for key in report.unexpected_keys} - read)
    if unread:
        raise ValuetreeError(
            f"the adapter {name} has the weights {', '.join(unread[:4])}, which would go unread: "
            "is it for this model, and of this kind?"
        )
    model.frozen_tensors = _FrozenTensors(others)
    return model.eval().requires_grad_(False)


def _unshare_written_weights(model: Any, config: PeftConfig, tensors: Mapping[str, Tensor]) -> None:
    """Give a twin its own copy of each weight that loading the adapter writes to."""
    written = set(map(as_in_base, tensors))
    # PiSSA, OLoRA and their kin take their first matrices out of the base's weights.
    rewrites_base = getattr(config, "init_lora_weights", True) not in (True, False, "gaussian")
    for key, weight in model.named_parameters(remove_duplicate=False):
        if rewrites_base or key in written:
            weight.data = weight.data.clone()


def _resize_embeddings(model: Any, name: str, tensors: Mapping[str, Tensor]) -> None:
    """For an adapter that added tokens: to its embeddings or, as peft does, to its tokenizer."""
    weight = model.get_input_embeddings().weight
    keys = {key for key, each in model.named_parameters(remove_duplicate=False) if each is weight}
    sizes = [len(tensor) for key, tensor in tensors.items() if as_in_base(key) in keys]
    if not sizes and find_file(name, "tokenizer_config.json"):
        with suppress(ValuetreeError):
            sizes = [max(len(load_tokenizer(name, Runtime())), len(weight))]
    if sizes and sizes[0] != len(weight):
        model.resize_token_embeddings(sizes[0], mean_resizing=False)


def save_adapter(model: Any, folder: Path, head: Mapping[str, Tensor] = {}, **changes: Any) -> None:
    """Store LoRA's matrices as they are now, with all else that the starting adapter held.

    `changes` are made to the stored config.
    """
    config = copy.deepcopy(model.active_peft_config)
    revision = getattr(model, "hub_revision", None)
    vars(config).update(inference_mode=True, revision=revision, **changes)
    config.save_pretrained(str(folder))
    trained = get_peft_model_state_dict(model, save_embedding_layers=False)
    tensors = dict(getattr(model, "frozen_tensors", {}))
    tensors |= {key: tensor for key, tensor in trained.items() if "lora_" in key}
    tensors |= {_PREFIX + key: tensor for key, tensor in head.items()}
    tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def merged(model: Any) -> Any:
    """A whole model with any adapter merged in, on the CPU. The model itself is not touched."""
    whole = twin(model)
    if not isinstance(whole, PeftModel):
        return whole
    # Merging writes to the weights. Tied ones get a copy each, since an adapter on the output
    # layer must not reach the input embeddings, nor the reverse.
    for module in whole.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if type(weight) is nn.Parameter:
                weight = nn.Parameter(weight.data, requires_grad=False)
                setattr(module, name, weight)
            weight.data = weight.data.to("cpu", copy=True)
    configs = [each.config for each in unwrapped(whole).modules() if hasattr(each, "config")]
    tied = [config for config in configs if getattr(config, "tie_word_embeddings", False)]
    for config in tied:
        config.tie_word_embeddings = False
    whole = whole.merge_and_unload()
    inputs = whole.get_input_embeddings()
    outputs = whole.get_output_embeddings()
    if outputs is None or outputs.weight.equal(inputs.weight):
        for config in tied:
            config.tie_word_embeddings = True
        if tied and outputs is not None:
            outputs.weight = inputs.weight
    return whole
