"""Loading a classifier or a reward model so that it gives what its own library gives."""

import re
from contextlib import suppress
from typing import Any

import transformers
from peft import PeftConfig
from torch import Tensor, nn
from transformers.modeling_layers import GenericForSequenceClassification

from valuetree.errors import ValuetreeError
from valuetree.models.adapters import adapter_tensors, as_in_base, attach
from valuetree.models.critics import head_tensors, normalised
from valuetree.models.loading import adapter_config, base_of, load_model, load_model_config
from valuetree.models.structure import unwrapped
from valuetree.runtime.settings import Runtime

_OUTPUT_WEIGHT = re.compile(r"(score|classifier|classifier\.out_proj)\.weight")


def load_classifier(name: str, runtime: Runtime) -> Any:
    """A classifier of texts or of tokens, or an adapter that makes one."""
    adapter = adapter_config(name)
    stored: dict[str, Tensor] = {}
    with suppress(ValuetreeError):  # Loading says what is wrong, or reads a form that this cannot.
        stored = adapter_tensors(name) if adapter else head_tensors(name)
    tensors = {as_in_base(key): tensor for key, tensor in stored.items()}
    base = base_of(adapter) if adapter else name
    config = load_model_config(base, runtime)
    for key in filter(_OUTPUT_WEIGHT.fullmatch, tensors):  # Its config may name no labels.
        config.num_labels = len(tensors[key])
    kind = _class_for(base, config, adapter, runtime)
    if adapter:  # It may well replace a head that its base has.
        model = load_model(base, runtime, kind, supplied=tensors, config=config)
    else:
        model = load_model(base, runtime, kind, spare=r"score\.bias", strict=True, config=config)
    if isinstance(getattr(model, "score", None), nn.Linear):
        _complete_head(model.score, tensors.get("score.bias"), config)
    return unwrapped(attach(model, name, adapter)) if adapter else model


def _class_for(name: str, config: Any, adapter: PeftConfig | None, runtime: Runtime) -> Any:
    saved_as = (config.architectures or [""])[0]
    has_own_code = saved_as and saved_as in str(getattr(config, "auto_map", ""))
    if has_own_code and not hasattr(transformers, saved_as) and not runtime.trust_remote_code:
        raise ValuetreeError(
            f"{name} is a {saved_as}, which ships its own code; "
            "pass --trust_remote_code if you trust it"
        )
    if adapter.task_type == "TOKEN_CLS" if adapter else "ForTokenClassification" in saved_as:
        return transformers.AutoModelForTokenClassification
    return sequence_classifier(config)


def sequence_classifier(config: Any) -> Any:
    """The class that puts a head on this model, even if transformers has none for its family."""
    language_models = (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    )
    known = [models[type(config)] for models in language_models if type(config) in models]
    if not known or type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return transformers.AutoModelForSequenceClassification
    ancestors = known[0].__mro__
    family = next(each for each in ancestors if each.__name__.endswith("PreTrainedModel"))
    name = family.__name__.replace("PreTrainedModel", "ForSequenceClassification")
    own = {"base_model_prefix": family.base_model_prefix, "config_class": type(config)}
    own["__module__"] = family.__module__  # transformers reads a model's abilities from its file.
    return type(name, (GenericForSequenceClassification, family), own)


def _complete_head(head: nn.Linear, bias: Tensor | None, config: Any) -> None:
    """Other trainers give the head a bias or a scale, for which transformers has no place."""
    weight, scaled_bias = normalised(head.weight, bias, config)
    head.weight = nn.Parameter(weight, requires_grad=False)
    if scaled_bias is not None:
        head.bias = nn.Parameter(scaled_bias.to(weight), requires_grad=False)
