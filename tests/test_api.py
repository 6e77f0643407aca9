"""The public Python API."""

import copy
import json
import logging
import re
import shutil
from contextlib import chdir, redirect_stdout
from io import StringIO
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, pipeline

import valuetree
from tests.support import tiny
from tests.support.paths import ROOT
from valuetree.decode.methods.registry import METHODS
from valuetree.storage.checkpoints import open_checkpoint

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


@pytest.fixture(scope="module")
def manual(run, assets, tmp_path_factory):
    """Runs docs/python.md on tiny stand-ins. Gives each example's output and the names after it."""
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(run, folder / "runs/demo")
    stand_ins = {
        "distilbert/distilgpt2": assets.amateur,
        "openai-community/gpt2": assets.gpt2,
        "sentiment:positive": f"classifier:{assets.classifier}:positive",
    }
    names, examples = {}, {}
    for snippet in python_in("docs/python.md"):
        code = snippet
        for name, stand_in in stand_ins.items():
            code = code.replace(name, stand_in)
        with chdir(folder), redirect_stdout(StringIO()) as printed:
            exec(code, names)
        examples[snippet] = SimpleNamespace(**names, out=printed.getvalue(), folder=folder)
    return lambda text: next(examples[snippet] for snippet in examples if text in snippet)


def decoded(cli, *flags):
    return cli("decode", "--prompt", "The film was", *flags).out.removeprefix("The film was")[:-1]


def test_the_manuals_completions_come_prompt_by_prompt(manual):
    example = manual("print(*completions")
    assert len(example.completions) == 4
    assert example.completions[:2] == example.decoder.generate(["The film was"], "mcts", samples=2)
    assert example.out == "".join(f"{text}\n" for text in example.completions)


def test_the_manuals_proxy_and_stream_give_what_the_command_gives(manual, run, assets, cli):
    steered = ["--model", assets.gpt2, "--proxy", run, "--dial", 1.5]
    assert manual("proxy=").out == f"{[decoded(cli, *steered, '--method', 'guided')]}\n"
    assert manual("decoder.stream").out == decoded(cli, "--checkpoint", run, "--method", "guided")


def test_the_manuals_values_start_alike_and_follow_each_token(manual):
    example = manual("decoder.values")
    liked, disliked = map(json.loads, example.out.splitlines())
    assert (len(liked), len(disliked)) == (1 + len(" really delicious"), 1 + len(" really awful"))
    shared = 1 + len(" really ")
    assert liked[:shared] == disliked[:shared]
    assert liked[shared:] != disliked[shared:]


def test_the_manuals_pipeline_writes_only_what_the_processor_allows(manual):
    example = manual("pipeline(")
    narrow = example.decoder.logits_processor(branching=1)
    found, greedy = (
        example.writer("The film was", max_new_tokens=8, **options)
        for options in ({"logits_processor": [narrow]}, {"do_sample": False})
    )
    assert found == greedy
    assert example.texts[0]["generated_text"].startswith("The film was")


def test_the_manuals_models_in_memory_decode_as_named_ones_do(manual, assets):
    named = valuetree.Decoder(assets.gpt2, amateur=assets.amateur)
    expected = named.generate(["The film was"], "contrastive-decoding", max_new_tokens=32)
    assert manual("contrasted =").contrasted == expected


def test_the_manuals_training_writes_a_run_and_a_refit(manual):
    example = manual("train_ppo")
    run = example.folder / example.run
    assert [open_checkpoint(each).manifest.step for each in (run, run / "refit")] == [2, 1]


def test_the_manuals_goal_rate_is_the_share_that_the_classifier_passes(manual, assets):
    example = manual("valuetree.evaluate")
    classify = pipeline("text-classification", assets.classifier)
    classify.tokenizer.truncation_side = "left"
    texts = [row["prompt"] + row["completion"] for row in example.rows]
    labels = classify(texts, truncation=True, max_length=24)
    assert example.scores["goal_rate"] == 50 * sum(each["label"] == "POSITIVE" for each in labels)
    assert example.out.startswith(f"{example.scores['goal_rate']} [")


def test_the_package_lists_its_public_names():
    assert set(dir(valuetree)) >= {"Decoder", "train_ppo", *valuetree.__all__}


@pytest.mark.parametrize("role", ["model", "critic", "amateur"])
def test_what_is_no_model_gets_one_line(assets, role):
    with pytest.raises(valuetree.ValuetreeError, match=f"^{role} takes a name.* not a dict"):
        valuetree.Decoder(**{"model": assets.gpt2, role: {"path": "x"}})


def test_a_run_that_is_not_there_is_named_at_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(valuetree.ValuetreeError, match="runs/demo: check the name or folder"):
        valuetree.Decoder("runs/demo")


def test_messages_name_arguments_and_commands_keep_their_flags(run, assets, capsys):
    decoder = valuetree.Decoder(assets.gpt2)
    with pytest.raises(valuetree.ValuetreeError, match=r"^method greedy ignores top_k,"):
        decoder.stream("a", "greedy", top_k=3)
    with pytest.raises(valuetree.ValuetreeError, match="`valuetree fit-critic --checkpoint RUN`"):
        valuetree.Decoder(run, critic="refit")
    list(decoder.stream("a", "greedy", chat=True, max_new_tokens=1))
    assert capsys.readouterr().err.endswith("raise max_new_tokens\n")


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


def test_training_reads_the_named_column_and_rows_of_a_table_in_memory(monkeypatch):
    monkeypatch.setattr("valuetree.api.run_training", lambda _, **given: given["prompts"])
    table = {"text": ["other"] * 3, "query": ["before", "meant", "after"]}
    selection = {"column": "query", "offset": 1, "limit": 1}
    [prompt] = valuetree.train_ppo("model", table, tiny.vowels, "run", **selection)
    assert prompt.content == "meant"
