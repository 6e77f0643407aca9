"""Critics and amateurs that other tools saved."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification

from tests.support import plain, tiny
from valuetree.models.critics import critic_from, load_critic
from valuetree.runtime.settings import Runtime
from valuetree.storage.checkpoints import open_checkpoint

WEIGHT, BIAS = torch.linspace(-1, 1, 16)[None], torch.tensor([0.7])
FORMATS = {
    "trl-old": (
        {"v_head.summary.weight": WEIGHT, "v_head.summary.bias": BIAS},
        {},
        lambda value: value + 0.7,
    ),
    "trl-1.12": ({"score.weight": WEIGHT}, {}, lambda value: value),
    "openrlhf": (
        {"value_head.weight": WEIGHT},
        {"mean": 0.5, "std": 2.0},
        lambda value: (value - 0.5) / 2,
    ),
    "openrlhf-raw": (
        {"score.weight": WEIGHT},
        {"mean": 0.5, "std": 2.0, "normalize_reward": False},
        lambda value: value,
    ),
    "verl": ({"score.weight": WEIGHT, "score.bias": BIAS}, {}, lambda value: value + 0.7),
    "verl-gpt2": (
        {"classifier.weight": WEIGHT, "classifier.bias": BIAS},
        {},
        lambda value: value + 0.7,
    ),
}


def value(critic):
    return critic.head(plain.states(critic.model, [4, 5, 6])[-1]).item()


@pytest.mark.parametrize("name", FORMATS)
def test_each_head_format(assets, tmp_path, name):
    head, config, expected = FORMATS[name]
    kind = "gpt2" if "gpt2" in name else "llama"
    folder = shutil.copytree(getattr(assets, kind), tmp_path / "critic")
    save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | config)
    )
    raw = float(plain.states(tiny.language_model(kind), [4, 5, 6])[-1] @ WEIGHT[0])
    assert value(load_critic(str(folder), Runtime())) == pytest.approx(expected(raw), abs=1e-4)


def test_a_stock_classifier_in_shards_or_in_memory_needs_no_checkpoint(assets, tmp_path, cli):
    model = tiny.language_model("llama", 3, AutoModelForSequenceClassification, num_labels=1)
    model.save_pretrained(tmp_path, max_shard_size="4KB")
    expected = model(torch.tensor([[4, 5, 6]])).logits.item()
    assert [
        value(load_critic(str(tmp_path), Runtime())),
        value(critic_from(model)),
    ] == pytest.approx([expected] * 2, abs=1e-4)
    assert cli(
        "decode", "--model", assets.gpt2, "--critic", tmp_path, "--method", "mcts", "--prompt", "we"
    ).out.startswith("we")


def test_a_missing_head_is_named_never_made_up(assets, run, tmp_path, cli):
    decode = ["decode", "--model", assets.gpt2, "--method", "mcts", "--prompt", "a", "--critic"]
    assert "score.weight" in cli.fails(*decode, assets.gpt2)
    assert "has 2 labels" in cli.fails(*decode, assets.classifier)
    for lost, message in [
        ("score", "score.weight"),
        ("h.1.mlp.c_fc.lora_B", "h.1.mlp.c_fc.lora_B"),
    ]:
        folder = shutil.copytree(open_checkpoint(run).path / "critic", tmp_path / lost)
        tensors = load_file(folder / "adapter_model.safetensors")
        save_file(
            {key: each for key, each in tensors.items() if lost not in key},
            folder / "adapter_model.safetensors",
        )
        assert message in cli.fails(*decode, folder)


def test_an_amateur_may_pad_its_logits_but_not_change_the_tokens(assets, tmp_path, cli):
    decode = [
        "decode",
        "--method",
        "contrastive-decoding",
        "--prompts",
        assets.prompts,
        "--alpha",
        0,
    ]
    model = tiny.language_model("gpt2", 1)
    model.resize_token_embeddings(64, mean_resizing=False)
    model.lm_head.weight.data[tiny.VOCABULARY :] *= (
        30  # The padding would win, and distort the rest, if it counted.
    )
    wide = tiny.save(model, tmp_path / "wide")
    for role, other in (("--amateur", "--model"), ("--model", "--amateur")):
        assert (
            cli(*decode, other, assets.gpt2, role, wide).out
            == cli(*decode, other, assets.gpt2, role, assets.amateur).out
        )
    other = tiny.save(
        tiny.language_model("gpt2", 1), tmp_path / "other", tiny.tokenizer(tiny.LETTERS[::-1])
    )
    assert "different tokenizer" in cli.fails(*decode, "--model", assets.gpt2, "--amateur", other)
