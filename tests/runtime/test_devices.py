"""Devices and loading: precision, 4-bit weights, and hub revisions."""

import json
import shutil
from importlib.util import find_spec

import huggingface_hub.constants
import pytest
import torch

import valuetree
from tests.support import tiny
from valuetree.models.loading import load_model
from valuetree.runtime.settings import Runtime
from valuetree.storage.checkpoints import open_checkpoint


def test_loading_fetches_no_kernels(assets):
    assert not load_model(assets.llama, Runtime()).use_kernels


def test_auto_follows_accelerate_and_a_resume_keeps_its_dtype(
    train_flags, assets, cli, tmp_path, monkeypatch
):
    train = ["train", *train_flags, "--output_dir", tmp_path, "--resume"]
    decode = [
        "decode",
        "--checkpoint",
        tmp_path,
        "--prompt",
        "a",
        "--method",
        "mcts",
        "--output",
        tmp_path / "a.jsonl",
    ]
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert "on cpu in bfloat16" in cli(*train).err
    assert "on cpu in bfloat16" in cli(*decode).err
    assert (
        json.loads((tmp_path / "a.jsonl.meta.json").read_text())["settings"]["dtype"] == "bfloat16"
    )
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    assert "already finished" in cli(*decode).err
    assert "in float32" in cli(*decode, "--overwrite").err
    cli(*train, "--steps", 3)
    assert open_checkpoint(tmp_path).manifest.dtype == "bfloat16"
    assert "dtype (was bfloat16)" in cli.fails(*train, "--steps", 4, "--dtype", "float32")


@pytest.mark.skipif(not find_spec("bitsandbytes"), reason="it needs the 4bit extra")
def test_qlora_trains_and_decoding_inherits_it(tmp_path):
    model = tiny.save(
        tiny.language_model("llama", hidden_size=64, intermediate_size=64), tmp_path / "model"
    )
    run = valuetree.train_ppo(
        model, tiny.PROMPTS, tiny.vowels, tmp_path / "run", load_in_4bit=True, **tiny.QUICK
    )
    first, second = tiny.rows(run / "metrics.jsonl")
    assert abs(first["kl"]) < 1e-3 < abs(second["kl"])
    inherited, whole = valuetree.Decoder(run), valuetree.Decoder(run, load_in_4bit=False)
    assert inherited.decode(tiny.PROMPTS, "mcts") != whole.decode(tiny.PROMPTS, "mcts")
    roles = inherited._models.policy_model, inherited._models.critic_model.model
    ours, critics = (
        {each.data_ptr() for each in role.parameters() if each.dtype == torch.uint8}
        for role in roles
    )
    assert len(ours) == 14
    assert ours == critics


def test_a_cached_model_opens_offline_at_the_revision_that_was_trained(
    assets, tmp_path, monkeypatch
):
    repository = tmp_path / "hub/models--team--gated"
    (repository / "refs").mkdir(parents=True)
    for name, commit, source in (("main", "a" * 40, assets.amateur), ("v1", "b" * 40, assets.gpt2)):
        shutil.copytree(source, repository / "snapshots" / commit)
        (repository / "refs" / name).write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def texts(*arguments, **options):
        return valuetree.Decoder(*arguments, **options).generate(tiny.PROMPTS, max_new_tokens=5)

    assert texts("team/gated", revision="v1") == texts(assets.gpt2) != texts("team/gated")
    settings = tiny.QUICK | {"learning_rate": 0, "revision": "v1"}
    run = valuetree.train_ppo("team/gated", tiny.PROMPTS, tiny.vowels, tmp_path / "run", **settings)
    assert texts(run) == texts(open_checkpoint(run).policy) == texts(assets.gpt2)
