"""The public Python API."""

import copy
import logging
import re
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification

import valuetree
from tests.support import tiny
from tests.support.paths import ROOT
from valuetree.decode.methods.registry import METHODS

CHAT = [{"role": "user", "content": "hi"}]


def lengths(completions):
    return list(map(len, completions))


def snapshot(model):
    flags = [(name, type(module), module.training) for name, module in model.named_modules()]
    return (
        flags,
        [weight.requires_grad for weight in model.parameters()],
        model.config._attn_implementation,
        model.config.to_dict(),
    )


@pytest.mark.parametrize("adapted", [False, True])
def test_models_in_memory_are_left_as_they_were_found(tmp_path, adapted):
    policy, amateur = tiny.language_model("llama"), tiny.language_model("gpt2", 1)
    policy = (
        get_peft_model(policy, LoraConfig(init_lora_weights=False, target_modules="all-linear"))
        if adapted
        else policy
    )
    critic = tiny.language_model("llama", 2, AutoModelForSequenceClassification, num_labels=1)
    models = [model.train() for model in (policy, amateur, critic)]
    before, weights, rng = (
        list(map(snapshot, models)),
        copy.deepcopy([model.state_dict() for model in models]),
        torch.get_rng_state(),
    )
    decoder = valuetree.Decoder(
        policy, tiny.tokenizer(), critic=critic, amateur=amateur, reward=lengths
    )
    with pytest.raises(valuetree.ValuetreeError, match="valuetree fit-critic --model"):
        decoder.generate(["a"], "guided")
    for method in METHODS.keys() - {"guided"}:
        assert len(decoder.generate(["the cat", "a"], method, max_new_tokens=3, samples=2)) == 4
    settings = {"steps": 1, "episodes_per_step": 4, "calibration_episodes": 4, "learning_rate": 0}
    run = valuetree.train_ppo(
        policy, ["a"], lengths, tmp_path / "run", tokenizer=tiny.tokenizer(), **settings
    )
    assert list(map(snapshot, models)) == before
    torch.testing.assert_close([model.state_dict() for model in models], weights, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), rng)
    # The run holds its own copy of the model, and can be moved.
    assert valuetree.Decoder(run.rename(tmp_path / "moved")).generate(
        ["a"], "greedy"
    ) == decoder.generate(["a"], "greedy")


def test_chats_go_through_the_template_and_stop_on_the_models_end_tokens(tmp_path):
    model = tiny.language_model("llama")
    model.generation_config.eos_token_id = [0, 1]
    decoder = valuetree.Decoder(model, tiny.tokenizer())
    rows = decoder.decode([CHAT], samples=30, max_new_tokens=40)
    assert [row["token_ids"] for row in rows] == [
        row["token_ids"]
        for row in decoder.decode(["user: hi<end>assistant: "], samples=30, max_new_tokens=40)
    ]
    assert any(row["token_ids"][-1] == 1 for row in rows)
    assert not any(
        {0, 1} & set(row["token_ids"][:-1]) or "<end>" in row["completion"] for row in rows
    )
    seen = []

    def reward(prompts, completions):
        seen.append((prompts[0], completions[0][0]["role"]))
        return [len(each[0]["content"]) for each in completions]

    valuetree.train_ppo(
        model,
        [{"messages": CHAT}],
        reward,
        tmp_path,
        tokenizer=tiny.tokenizer(),
        steps=1,
        calibration_episodes=4,
    )
    assert seen == [(CHAT, "assistant")] * 2


def test_a_wrong_setting_is_an_error(assets):
    with pytest.raises(valuetree.ValuetreeError, match="did you mean samples"):
        valuetree.Decoder(assets.gpt2).generate(["a"], sample=2)
    with pytest.raises(valuetree.ValuetreeError, match=r"^samples True"):
        valuetree.Decoder(assets.gpt2).generate(["a"], samples=True)


def test_no_public_name_is_shadowed_by_a_module():
    assert all(callable(getattr(valuetree, name)) for name in valuetree.__all__)
    assert not set(valuetree.__all__) & {
        path.stem for path in [*ROOT.iterdir(), *ROOT.glob("valuetree/*")]
    }


def python_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_manuals_python_runs(run, assets, tmp_path, monkeypatch):
    """On tiny stand-ins for the models that it names."""
    monkeypatch.chdir(tmp_path)
    snippets = python_in("docs/python.md")
    shutil.copytree(run, "runs/demo")
    stand_ins = {"distilbert/distilgpt2": assets.amateur, "openai-community/gpt2": assets.gpt2}
    names = {}
    for snippet in snippets:
        for name, folder in stand_ins.items():
            snippet = snippet.replace(name, folder)
        exec(
            snippet.replace("sentiment:positive", f"classifier:{assets.classifier}:positive"), names
        )
    assert len(names["completions"]) > 0
    assert (names["run"] / "checkpoints").is_dir()


def test_a_program_can_capture_and_silence_the_messages(run, caplog, capsys):
    decoder = valuetree.Decoder(run)
    decoder.generate(["a"], "guided", max_new_tokens=6)
    assert [
        (each.name, each.levelname) for each in caplog.records if "trained on 5" in each.message
    ] == [("valuetree", "WARNING")]
    assert "warning: the critic was trained" in capsys.readouterr().err
    with caplog.at_level(logging.ERROR, "valuetree"):
        decoder.generate(["a"], "guided", max_new_tokens=6)
    assert capsys.readouterr().err == ""
