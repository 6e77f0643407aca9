"""Critics: a transformer with one linear layer on its last hidden state, however it was saved."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModel

from valuetree.errors import ValuetreeError
from valuetree.models.adapters import adapter_tensors, attach, save_adapter
from valuetree.models.heads import TokenHead
from valuetree.models.loading import adapter_config, base_of, find_file, load_model, loading
from valuetree.models.structure import backbone, embed, input_embeddings, twin, unwrapped
from valuetree.runtime.settings import Runtime

# TRL's old wrapper; TRL 1.12, reward models, OpenRLHF and verl; OpenRLHF; verl.
HEADS = ("v_head.summary", "score", "value_head", "classifier")
_ANY_HEAD = "|".join(map(re.escape, HEADS))
_HEAD_KEY = re.compile(rf"(?:base_model\.model\.)?({_ANY_HEAD})\.(weight|bias)")


@dataclass(frozen=True)
class CriticModel:
    """A critic's network, and the heads that read its last hidden state."""

    model: Any
    """Only its backbone is used."""
    head: nn.Linear
    """In fp32, with one output."""
    parts: Tensor | None = None
    """[parts, width]: a head for each part of the reward. `head` is their sum, by `mix`."""
    mix: Tensor | None = None
    token_head: TokenHead | None = None

    def mixed(self, mix: Sequence[float]) -> "CriticModel":
        """The same critic with other weights on its parts."""
        parts = self.head.weight if self.parts is None else self.parts
        if len(mix) != len(parts):
            raise ValuetreeError(
                f"--mix has {len(mix)} weights, and this critic's reward has {len(parts)} part(s)"
            )
        weights = parts.new_tensor(mix)
        head = linear_head(weights[None] @ parts, weights[0] * self.head.bias, parts.device)
        return replace(self, head=head, mix=weights)

    def advantages(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """[N, K]: what each of K next tokens would add to the value of each of N states."""
        if self.token_head is None or self.mix is None:
            raise ValuetreeError(
                "this critic has no all-token head: fit one with `valuetree fit-critic`"
            )
        return self.token_head(hidden, embed(self.model, tokens)) @ self.mix


def critic_from(model: Any) -> CriticModel:
    """The critic in a model that is already in memory."""
    inner = unwrapped(twin(model))
    stored = inner.state_dict()
    tensors = {re.sub(r"\.modules_to_save\.\w+", "", key): stored[key] for key in stored}
    body = getattr(inner, "pretrained_model", inner)
    return _assemble(body, tensors, type(model).__name__)


def load_critic(name: str, runtime: Runtime, base: Any | None = None) -> CriticModel:
    """A critic from a folder or the hub. For an adapter, `base` spares loading its base again."""
    config = adapter_config(name)
    tensors = adapter_tensors(name) if config else head_tensors(name)
    _head_name(tensors, name)
    if config is None:
        model = load_model(name, runtime, AutoModel, spare=_HEAD_KEY.pattern, strict=True)
    else:
        config.task_type = None  # It goes on a language model, and the head is read apart.
        others = [module for module in config.modules_to_save or () if module not in HEADS]
        config.modules_to_save = others or None
        head = list(filter(_HEAD_KEY.fullmatch, tensors))
        model = attach(base or load_model(base_of(config), runtime), name, config, head)
    return _with_our_heads(_assemble(model, tensors, name), name)


def _with_our_heads(critic: CriticModel, name: str) -> CriticModel:
    path = find_file(name, "heads.safetensors")
    if path is None:
        return critic
    device = critic.head.weight.device
    with loading(name):
        tensors = load_file(path)
        parts = tensors.pop("parts").to(device)
        mix = tensors.pop("mix").to(device)
        token_head = TokenHead(parts.shape[1], tensors["centre"][None], len(parts))
        token_head.load_state_dict(tensors)
    token_head.to(device).requires_grad_(False)
    return replace(critic, parts=parts, mix=mix, token_head=token_head)


def head_tensors(name: str) -> dict[str, Tensor]:
    """Read the head alone, from whichever shards hold it."""
    tensors = {}
    with loading(name):
        for shard in _head_shards(name):
            with safe_open(find_file(name, shard) or shard, "pt") as file:
                for key in filter(_HEAD_KEY.fullmatch, file.keys()):
                    tensors[key] = file.get_tensor(key)
    return tensors


def _head_shards(name: str) -> set[str]:
    index = find_file(name, "model.safetensors.index.json")
    if index:
        places = json.loads(Path(index).read_text())["weight_map"]
        return {shard for key, shard in places.items() if _HEAD_KEY.fullmatch(key)}
    if find_file(name, "model.safetensors"):
        return {"model.safetensors"}
    raise ValuetreeError(
        f"the critic {name} has no model.safetensors: if it is a pickle (.bin), convert it"
    )


def _head_name(tensors: dict[str, Tensor], name: str) -> str:
    """The name of the one head among the tensors, provided that it has one output."""
    keys = filter(_HEAD_KEY.fullmatch, tensors)
    found = [key.removesuffix(".weight") for key in keys if key.endswith(".weight")]
    if not found:
        known = ", ".join(f"{head}.weight" for head in HEADS)
        raise ValuetreeError(f"the critic {name} has no value head: none of {known}")
    if len(found) > 1:
        raise ValuetreeError(f"the critic {name} has several heads ({', '.join(found)}): keep one")
    labels = len(tensors[f"{found[0]}.weight"])
    if labels != 1:
        raise ValuetreeError(
            f"the critic {name} has {labels} labels, and a critic has one; "
            "a classifier is a --reward"
        )
    return found[0]


def _assemble(model: Any, tensors: dict[str, Tensor], name: str) -> CriticModel:
    prefix = _head_name(tensors, name)
    if getattr(backbone(model), "pooler", None) is not None:
        raise ValuetreeError(
            f"the critic {name} is an encoder, whose head reads a pooled text: it is a --reward"
        )
    weight = tensors[f"{prefix}.weight"].float()
    bias = tensors.get(f"{prefix}.bias", torch.zeros(1)).float()
    weight, bias = normalised(weight, bias, unwrapped(model).config)
    return CriticModel(model, linear_head(weight, bias, input_embeddings(model).device))


def normalised(weight: Tensor, bias: Any, config: Any) -> tuple[Tensor, Any]:
    """A head with the scale that OpenRLHF stores in the config, and applies unless told not to."""
    if not getattr(config, "normalize_reward", True) or not getattr(config, "std", None):
        return weight, bias
    bias = torch.zeros(len(weight)) if bias is None else bias
    return weight / config.std, (bias - getattr(config, "mean", 0.0)) / config.std


def linear_head(weight: Tensor, bias: Tensor, device: torch.device) -> nn.Linear:
    """A frozen layer with this weight [1, width] and bias [1]."""
    head = nn.Linear(weight.shape[1], 1, device="meta")
    head.weight = nn.Parameter(weight.to(device), requires_grad=False)
    head.bias = nn.Parameter(bias.to(device), requires_grad=False)
    return head


def save_with_heads(
    model: Any, parts: Tensor, mix: Tensor, token_head: TokenHead, folder: Path
) -> None:
    """Store a critic as a stock classifier of the parts' weighted sum, with our heads beside it."""
    parts = parts.detach().cpu()
    mix = mix.cpu()
    save_critic(model, (mix[:, None] * parts).sum(0, keepdim=True), folder)
    save_file({"parts": parts, "mix": mix, **token_head.state_dict()}, folder / "heads.safetensors")


def save_critic(model: Any, weight: Tensor, folder: Path) -> None:
    """Store a backbone and a head [1, width] as a stock one-label classifier."""
    folder.mkdir()
    if isinstance(model, PeftModel):
        modules = [*(model.active_peft_config.modules_to_save or ()), "score"]
        head = {"score.weight": weight}
        save_adapter(model, folder, head, task_type="SEQ_CLS", modules_to_save=modules)
        return
    body = backbone(model)
    prefix = body.base_model_prefix
    tensors = {f"{prefix}.{key}": value.contiguous() for key, value in body.state_dict().items()}
    save_file({**tensors, "score.weight": weight}, folder / "model.safetensors", {"format": "pt"})
    config = type(body.config).from_dict(body.config.to_dict())
    config.num_labels = 1
    config.architectures = [re.sub("Model$", "ForSequenceClassification", type(body).__name__)]
    config.save_pretrained(folder)
