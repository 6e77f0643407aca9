"""Loading Hugging Face models and tokenizers."""

import re
import threading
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
from valuetree.runtime.console import warn
from valuetree.runtime.devices import avoid_cudnn_attention, resolved
from valuetree.runtime.files import refuse_missing_folder
from valuetree.runtime.settings import Runtime

_STATEFUL_ADAPTERS = ("XLORA", "POLY", "SHADOW", "ADAPTION_PROMPT")
# Weights that no text's result depends on: the heads and the pooler of pretraining, the parts for
# images, sound and drafts, and the constants that older releases of transformers saved.
_IDLE_WEIGHTS = re.compile(
    r"(^|\.)(lm_head|embed_out|cls\.(predictions|seq_relationship)|pooler|vocab_\w+|\w+_predictions"
    r"|visual|(\w+_)?(vision|audio)\w*|multi_modal_projector|mtp)\."
    r"|(masked_bias|attn\.bias|attention\.bias|position_ids|inv_freq|\.version)$"
)


_one_load_at_a_time = threading.RLock()


@contextmanager
def quietly() -> Iterator[None]:
    """Silences transformers' reports and progress bars.

    Threads take turns, since each would restore the process's logging and warnings as the other
    had left them.
    """
    logging = transformers.utils.logging
    with _one_load_at_a_time:
        verbosity = logging.get_verbosity()
        bars = logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            if bars:
                logging.enable_progress_bar()


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turns whatever the hub and the loaders raise into one line, and silences their reports."""
    try:
        refuse_missing_folder(name)
        with quietly(), out_of_memory(f"{name} does not fit; try --dtype bfloat16"):
            yield
    except ValuetreeError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            problem = f"{name} ships its own code; pass --trust_remote_code if you trust it"
        elif "Unrecognized configuration class" in str(error):
            problem = f"{name} is not the kind of model needed ({brief(error):.200})"
        else:
            problem = f"cannot load {name}: check the name or folder ({brief(error)})"
        raise ValuetreeError(problem) from error


def absolute(name: str) -> str:
    """A hub name as it is, and a folder so that it means the same from anywhere."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else name


def located(name: str) -> dict[str, Any]:
    """A loader's arguments for a folder, a hub name, or a hub NAME@REVISION."""
    repository, _, revision = (name, "", "") if Path(name).exists() else name.partition("@")
    return {"pretrained_model_name_or_path": repository, "revision": revision or None}


def find_file(name: str, filename: str) -> str | None:
    """The local path of one file of a model folder or hub repository, if it has that file.

    Offline, or without a gated model's token, the cache is all there is. Loading the model says if
    that is not enough.
    """
    repository, revision = located(name).values()
    with loading(name):
        return cached_file(
            repository,
            filename,
            revision=revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_gated_repo=False,
            _raise_exceptions_for_connection_errors=False,
        )


def base_of(adapter: PeftConfig) -> str:
    """The name of the model under an adapter, given its config."""
    name = absolute(adapter.base_model_name_or_path)
    return f"{name}@{adapter.revision}" if adapter.revision and not Path(name).exists() else name


def adapter_config(name: str) -> PeftConfig | None:
    """The peft config, if `name` is an adapter rather than a whole model."""
    if find_file(name, "adapter_config.json") is None:
        return None
    with loading(name):
        config = PeftConfig.from_pretrained(**located(name))
    refuse_unsupported(config, name)
    # An export names a base that it holds by a path from the adapter's own folder.
    base = config.base_model_name_or_path or ""
    if base.startswith(".") and (Path(name) / base).is_dir():
        config.base_model_name_or_path = str((Path(name) / base).resolve())
    return config


def refuse_unsupported(config: PeftConfig, name: str) -> None:
    """Refuse an adapter that needs peft's own forward pass around the model, which we bypass."""
    kinds = {
        "a prompt-tuning adapter": config.is_prompt_learning,
        "an activated LoRA (aLoRA)": getattr(config, "alora_invocation_tokens", None),
        f"an adapter of the kind {config.peft_type.value}": config.peft_type in _STATEFUL_ADAPTERS,
        # peft would import any module that this names.
        "a Megatron adapter": getattr(config, "megatron_config", None),
    }
    for kind, applies in kinds.items():
        if applies:
            raise ValuetreeError(
                f"{name} is {kind}: only adapters that change the weights alike for every token, "
                "as LoRA does, are supported"
            )


def load_model_config(name: str, runtime: Runtime) -> transformers.PreTrainedConfig:
    """A whole model's config, without its weights."""
    with loading(name):
        return transformers.AutoConfig.from_pretrained(
            **located(name), trust_remote_code=runtime.trust_remote_code
        )


def load_generation_config(name: str) -> transformers.GenerationConfig | None:
    """That of a model or of an adapter's base, if it has one."""
    adapter = adapter_config(name)
    if adapter:
        name = base_of(adapter)
    if find_file(name, "generation_config.json") is None:
        return None
    repository, revision = located(name).values()
    with loading(name):
        return transformers.GenerationConfig.from_pretrained(repository, revision=revision)


def load_model(
    name: str,
    runtime: Runtime,
    kind: Any = None,
    supplied: Collection[str] = (),
    spare: str | None = None,
    strict: bool = False,
    **options: Any,
) -> Any:
    """A whole model, frozen. `kind` is its class, if it is not to be a language model.

    A weight that its files lack is an error, unless it is `supplied`. One that the class has no
    place for draws a warning, unless it matches the pattern `spare`. If `strict`, such a weight
    outside the backbone is an error, since the model's own outputs would go through it.
    """
    runtime = resolved(runtime)
    avoid_cudnn_attention()
    kind = kind or language_model_class(load_model_config(name, runtime))
    if runtime.device != "cpu":  # The weights go straight there, with no whole copy on the host.
        options.setdefault("device_map", {"": runtime.device})
    with loading(name):
        model, report = kind.from_pretrained(
            **located(name),
            dtype=getattr(torch, runtime.dtype),
            trust_remote_code=runtime.trust_remote_code,
            output_loading_info=True,
            # The hub's kernels need a network, and are picked for inference though we may train.
            use_kernels=False,
            **options,
        )
    _refuse_missing(name, report, supplied)
    others = [key for key in report["unexpected_keys"] if not _IDLE_WEIGHTS.search(key)]
    unread = sorted(key for key in others if not spare or not re.match(spare, key))
    heads = [key for key in unread if not key.startswith(f"{model.base_model_prefix}.")]
    if strict and heads:
        raise ValuetreeError(
            f"{name} has the weights {', '.join(heads[:4])}, which would go unread: "
            "it is not the kind of model needed"
        )
    if unread:
        warn(f"{name} has the weights {', '.join(unread[:4])}, which go unread in such a model")
    for layer in model.modules():
        # bitsandbytes would repack a weight for inference, under those who train on it.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    model.hub_revision = located(name)["revision"]
    return model.eval().requires_grad_(False)


def _refuse_missing(name: str, report: dict[str, Any], supplied: Collection[str]) -> None:
    absent = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    # Sentence encoders are often saved without the pooler that they do not use.
    missing = sorted(key for key in absent.difference(supplied) if not key.startswith("pooler."))
    if missing:
        raise ValuetreeError(
            f"{name} lacks the weights {', '.join(missing[:4])}: it is not the kind of model needed"
        )


def language_model_class(config: transformers.PreTrainedConfig) -> Any:
    """The auto class that loads such a model to write text."""
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_causal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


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
    """The model's tokenizer. An adapter that has none takes its base's."""
    if find_file(name, "tokenizer_config.json") is None:
        adapter = adapter_config(name)
        name = base_of(adapter) if adapter else name
    with loading(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            **located(name), trust_remote_code=runtime.trust_remote_code
        )
    # When the files are missing, transformers builds a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValuetreeError(f"{name} has no tokenizer files: save the tokenizer beside the model")
    return tokenizer
