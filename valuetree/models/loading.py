"""Loading Hugging Face models and tokenizers."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftConfig
from transformers.utils import cached_file

from valuetree.errors import ValuetreeError, brief, out_of_memory
from valuetree.runtime.files import refuse_missing_folder
from valuetree.runtime.settings import Runtime


def device_of(runtime: Runtime) -> torch.device:
    name = runtime.device
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValuetreeError(f"--device {name} is not available here ({brief(error)})") from error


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


def find_file(name: str, filename: str) -> str | None:
    """The local path of one file of a model folder or hub repository, if it has that file."""
    with loading(name):
        return cached_file(name, filename, _raise_exceptions_for_missing_entries=False)


def adapter_config(name: str) -> Any | None:
    """The peft config, if `name` is an adapter rather than a whole model."""
    if find_file(name, "adapter_config.json") is None:
        return None
    with loading(name):
        config = PeftConfig.from_pretrained(name)
    if getattr(config, "megatron_config", None):  # peft would import whichever module the file names.
        raise ValuetreeError(f"{name} is a Megatron adapter, which is not supported")
    return config


def load_model(
    name: str, runtime: Runtime, kind: str = "AutoModelForCausalLM", supplied: Collection[str] = (), **options: Any
) -> Any:
    """A whole model, frozen. Weights that transformers would make up are an error, unless they will be `supplied`."""
    device = device_of(runtime)
    with loading(name):
        model, report = getattr(transformers, kind).from_pretrained(
            name,
            dtype=getattr(torch, runtime.dtype),
            trust_remote_code=runtime.trust_remote_code,
            output_loading_info=True,
            **options,
        )
    # Sentence encoders are often saved without the pooler that they do not use.
    missing = sorted(key for key in report["missing_keys"] if not key.startswith("pooler.") and key not in supplied)
    if missing:
        raise ValuetreeError(f"{name} lacks the weights {', '.join(missing[:4])}: it is not the kind of model needed")
    with loading(name):
        return model.to(device).eval().requires_grad_(False)


def load_tokenizer(name: str, runtime: Runtime) -> Any:
    if find_file(name, "tokenizer_config.json") is None and (config := adapter_config(name)):
        name = config.base_model_name_or_path
    with loading(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=runtime.trust_remote_code)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # What transformers builds when the files are missing.
        raise ValuetreeError(f"{name} has no tokenizer files: save the tokenizer beside the model")
    return tokenizer
