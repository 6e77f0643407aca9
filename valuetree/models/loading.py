"""Loading Hugging Face models and tokenizers."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftConfig
from transformers.utils import cached_file

from valuetree.errors import ValuetreeError, brief, out_of_memory
from valuetree.runtime.devices import resolved
from valuetree.runtime.files import refuse_missing_folder
from valuetree.runtime.settings import Runtime


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turns whatever the hub and the loaders raise into one line. Their reports are silenced: we check the keys."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        refuse_missing_folder(name)
        with out_of_memory(f"{name} does not fit; try --dtype bfloat16"):
            yield
    except ValuetreeError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise ValuetreeError(f"{name} ships its own code; pass --trust_remote_code if you trust it") from error
        raise ValuetreeError(f"cannot load {name}: check the name or folder ({brief(error)})") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def absolute(name: str) -> str:
    """A hub name as it is, and a folder so that it means the same from anywhere."""
    return str(Path(name).expanduser().resolve()) if Path(name).expanduser().is_dir() else name


def located(name: str) -> dict[str, Any]:
    """A loader's arguments for a folder, a hub name, or a hub NAME@REVISION."""
    repository, _, revision = (name, "", "") if Path(name).exists() else name.partition("@")
    return {"pretrained_model_name_or_path": repository, "revision": revision or None}


def find_file(name: str, filename: str) -> str | None:
    """The local path of one file of a model folder or hub repository, if it has that file.

    Offline, or without a gated model's token, the cache is all there is. Loading the model says if that is not enough.
    """
    repository, revision = located(name).values()
    lenient = {
        f"_raise_exceptions_for_{each}": False for each in ("missing_entries", "gated_repo", "connection_errors")
    }
    with loading(name):
        return cached_file(repository, filename, revision=revision, **lenient)


def base_of(adapter: Any) -> str:
    """The name of the model under an adapter, given its config."""
    name = absolute(adapter.base_model_name_or_path)
    return f"{name}@{adapter.revision}" if adapter.revision and not Path(name).exists() else name


def adapter_config(name: str) -> Any | None:
    """The peft config, if `name` is an adapter rather than a whole model."""
    if find_file(name, "adapter_config.json") is None:
        return None
    with loading(name):
        config = PeftConfig.from_pretrained(**located(name))
    if getattr(config, "megatron_config", None):  # peft would import whichever module the file names.
        raise ValuetreeError(f"{name} is a Megatron adapter, which is not supported")
    return config


def load_model_config(name: str, runtime: Runtime) -> Any:
    with loading(name):
        return transformers.AutoConfig.from_pretrained(**located(name), trust_remote_code=runtime.trust_remote_code)


def load_model(
    name: str, runtime: Runtime, kind: str = "AutoModelForCausalLM", supplied: Collection[str] = (), **options: Any
) -> Any:
    """A whole model, frozen. Weights that transformers would make up are an error, unless they will be `supplied`."""
    runtime = resolved(runtime)
    if kind == "AutoModelForCausalLM" and _is_only_multimodal(load_model_config(name, runtime)):
        kind = "AutoModelForImageTextToText"
    with loading(name):
        model, report = getattr(transformers, kind).from_pretrained(
            **located(name),
            dtype=getattr(torch, runtime.dtype),
            trust_remote_code=runtime.trust_remote_code,
            output_loading_info=True,
            **options,
        )
    # Sentence encoders are often saved without the pooler that they do not use.
    missing = sorted(key for key in report["missing_keys"] if not key.startswith("pooler.") and key not in supplied)
    if missing:
        raise ValuetreeError(f"{name} lacks the weights {', '.join(missing[:4])}: it is not the kind of model needed")
    for layer in model.modules():  # bitsandbytes would repack a weight for inference, under those who train on it.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    model.hub_revision = located(name)["revision"]
    with loading(name):
        return (model if "device_map" in options else model.to(runtime.device)).eval().requires_grad_(False)


def _is_only_multimodal(config: Any) -> bool:
    causal, multimodal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return type(config) not in causal and type(config) in multimodal


def four_bit(runtime: Runtime) -> dict[str, Any]:
    """`load_model`'s options for QLoRA's quantisation."""
    if find_spec("bitsandbytes") is None:
        raise ValuetreeError("--load_in_4bit needs bitsandbytes: pip install 'valuetree[4bit]'")
    runtime = resolved(runtime)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=getattr(torch, runtime.dtype),
    )
    return {"quantization_config": config, "device_map": {"": runtime.device}}


def load_tokenizer(name: str, runtime: Runtime) -> Any:
    if find_file(name, "tokenizer_config.json") is None and (config := adapter_config(name)):
        name = base_of(config)
    with loading(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            **located(name), trust_remote_code=runtime.trust_remote_code
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # What transformers builds when the files are missing.
        raise ValuetreeError(f"{name} has no tokenizer files: save the tokenizer beside the model")
    return tokenizer
