"""An export stands alone, opens in stock libraries, and goes to a hub and back."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path
from unittest.mock import create_autospec

import huggingface_hub
import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM

import valuetree
from tests.support import decoding, plain, tiny
from tests.support.hub import Hub
from tests.support.paths import FIXTURES
from valuetree.storage.checkpoints import open_checkpoint
from valuetree.storage.exports import sizes_in

END_OF_TURN = 1
BRIEF = {**tiny.QUICK, "steps": 1, "episodes_per_step": 4, "calibration_episodes": 4}


@pytest.fixture
def base(assets, tmp_path, monkeypatch):
    """A model's folder that the test may change, in its working directory."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(assets.llama, tmp_path / "model")


def lengths(completions):
    return [len(str(each)) for each in completions]


def contents(folder):
    return {name: (folder / name).read_bytes() for name in sizes_in(folder)}


def run_the_card(folder):
    """Run its Python, and return the variables that it leaves."""
    card = (Path(folder) / "README.md").read_text()
    variables = {}
    for program in re.findall(r"```python\n(.*?)```", card, re.DOTALL):
        exec(program, variables)
    return variables


@pytest.mark.parametrize(("lora", "merge"), [(True, False), (True, True), (False, True)])
def test_an_export_needs_neither_its_run_nor_its_base_nor_its_place(
    train_flags, assets, cli, tmp_path, lora, merge
):
    source = tmp_path / "source"
    run = source / "run"
    base = shutil.copytree(assets.llama, source / "base")
    changes = ["--model", base, "--lora", lora, "--eval_prompts", assets.prompts]
    cli("train", *train_flags, *changes, "--output_dir", run)
    config = source / "my.yaml"
    config.write_text("compare: {methods: [{name: searched, method: mcts}], metrics: [reward]}")
    places = ["--checkpoint", run, "--prompts", assets.prompts, "--output_dir", run / "results"]
    cli("compare", "--config", config, *places)
    cli("export", "--checkpoint", run / "best", "--output_dir", tmp_path / "out", "--merge", merge)

    def behaviour(checkpoint):
        decoder = valuetree.Decoder(checkpoint)
        guided = decoder.decode(tiny.PROMPTS, "guided")
        return guided, decoder.decode(tiny.PROMPTS, "mcts", kl_term=True)

    expected = behaviour(run)
    logprob, value = decoding.probe(run)
    record = open_checkpoint(run).manifest.critic
    shutil.rmtree(source)
    out = (tmp_path / "out").rename(tmp_path / "moved")
    loader = transformers.AutoModelForCausalLM if merge else AutoPeftModelForCausalLM
    with contextlib.chdir(out):
        stock = loader.from_pretrained(out)
    stock_logprob = float(plain.logits(stock, [4, 5, 6]).log_softmax(0)[7])
    assert stock_logprob == pytest.approx(logprob, abs=1e-4)
    if merge:
        critic = transformers.AutoModelForSequenceClassification.from_pretrained(out / "critic")
        assert critic(torch.tensor([[4, 5, 6, 7]])).logits.item() == pytest.approx(value, abs=1e-4)
        assert not list(out.rglob("adapter_*"))
    assert behaviour(out) == expected
    greedy = ["--prompts", assets.prompts, "--method", "greedy", "--max_new_tokens", 3]
    as_a_model = cli("decode", "--model", out, *greedy).out
    assert as_a_model == cli("decode", "--checkpoint", out, *greedy).out
    kept = open_checkpoint(out).manifest.critic
    assert kept.model_dump(exclude={"parts"}) == record.model_dump(exclude={"parts"})
    card = (out / "README.md").read_text()
    assert all(word in card for word in ("eval/reward", "| searched |", "learning"))
    assert not [name for name, data in contents(out).items() if bytes(tmp_path.parent) in data]
    reward = f"classifier:{assets.classifier}:positive"
    refit = valuetree.fit_critic(
        out, tiny.PROMPTS, reward, tmp_path / "refit", steps=1, episodes_per_step=4
    )
    assert decoding.probe(refit)[0] == pytest.approx(logprob, abs=1e-4)


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_format_is_exported_with_its_critics_record(cli, tmp_path, version):
    run = FIXTURES / f"format-{version}/run"
    cli("export", "--checkpoint", run, "--output_dir", tmp_path / "out", "--merge")
    includes_kl = open_checkpoint(run).manifest.critic.includes_kl
    assert open_checkpoint(tmp_path / "out").manifest.critic.includes_kl == includes_kl
    assert decoding.probe(tmp_path / "out") == pytest.approx(decoding.probe(run), abs=1e-4)


@pytest.mark.parametrize("kind", ["plain", "chat", "messages", "critic", "critic of an adapter"])
def test_the_cards_example_loads_the_model_that_the_run_decodes_with(base, cli, kind):
    penalties = {"repetition_penalty": 5.0, "eos_token_id": tiny.EOS}
    transformers.GenerationConfig(**penalties).save_pretrained(base)
    prompts = tiny.PROMPTS
    settings = {"ban_eos": True} if kind == "plain" else {}
    if kind == "chat":
        settings = {"system": "be brief", "stop": ["z"]}
    if kind == "messages":
        prompts = [[{"role": "user", "content": text}] for text in prompts]
    if kind == "critic of an adapter":
        first = valuetree.train_ppo(base, prompts, tiny.vowels, "first", **BRIEF)
        base = open_checkpoint(first).policy
    if kind.startswith("critic"):
        fitting = {key: value for key, value in BRIEF.items() if key != "learning_rate"}
        valuetree.fit_critic(base, prompts, tiny.vowels, "run", **fitting)
    else:
        valuetree.train_ppo(base, prompts, lengths, "run", **BRIEF, **settings)
    for merge in (False, True):
        cli("export", "--checkpoint", "run", "--output_dir", "out", "--merge", merge, "--overwrite")
        check_the_card(kind)


def check_the_card(kind):
    example = run_the_card("out")
    is_chat = kind in ("chat", "messages")
    assert ("messages" in example) == is_chat
    ends = example["model"].generation_config.eos_token_id
    assert ends == ([tiny.EOS, END_OF_TURN] if is_chat else tiny.EOS)
    inputs = example["inputs"]
    written = example["model"].generate(**inputs, max_new_tokens=5, do_sample=False)
    prompt = example.get("messages", "YOUR PROMPT")
    [row] = valuetree.Decoder("run").decode([prompt], "greedy", stop=[])
    assert written[0, inputs["input_ids"].shape[1] :].tolist() == row["token_ids"]
    card = Path("out/README.md").read_text()
    assert ("A policy and its critic" in card) != kind.startswith("critic")


def test_an_export_has_its_bases_own_files_and_no_others(base, cli):
    wanted = {
        "LICENSE": "Share alike.",
        "preprocessor_config.json": '{"image_processor_type": "Any", "cache_dir": "/home/me/x"}',
        "additional_chat_templates/tools.jinja": "tools",
    }
    private = [
        ".env",
        "train.jsonl",
        "notes.txt",
        "run.py",
        "training_args.bin",
        "rows.safetensors",
    ]
    for name, text in (wanted | dict.fromkeys(private, "private")).items():
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text(text)
    valuetree.train_ppo(base, tiny.PROMPTS, tiny.vowels, "run", **BRIEF)
    cli("export", "--checkpoint", "run", "--output_dir", "out", "--merge")
    Path("out/.env").write_text("private")
    cli("export", "--checkpoint", "out", "--output_dir", "again")
    found = contents(Path("again"))
    assert not [name for name, data in found.items() if data == b"private"]
    assert {f"base/{name}" for name in wanted} <= found.keys()
    assert "additional_chat_templates/tools.jinja" in found
    assert json.loads(found["preprocessor_config.json"]) == {"image_processor_type": "Any"}


def test_a_base_that_has_gone_is_named(base, cli):
    valuetree.train_ppo(base, tiny.PROMPTS, tiny.vowels, "run", **BRIEF)
    base.rename("elsewhere")
    assert str(base) in cli.fails("export", "--checkpoint", "run", "--output_dir", "out")
    assert not Path("out").exists()


@pytest.mark.parametrize("merge", [False, True])
def test_an_export_that_a_run_was_trained_from_keeps_its_weights(
    run, train_flags, base, cli, merge
):
    def export(checkpoint):
        flags = ["--output_dir", "mine", "--merge", merge, "--overwrite"]
        return ["export", "--checkpoint", checkpoint, *flags]

    cli(*export(run))
    cli("train", *train_flags, "--model", "mine", "--steps", 1, "--output_dir", "runs/second")
    # Training takes a copy of an export, but a run of format 2 names the export itself.
    manifest = open_checkpoint("runs/second").path / "manifest.json"
    mine = Path("mine").resolve()
    names = {"base_model": str(mine if merge else mine / "base"), "reference_model": str(mine)}
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | names))
    before = contents(Path("mine"))
    for checkpoint in ("runs/second", FIXTURES / "format-2/run"):
        assert "was trained from" in cli.fails(*export(checkpoint))
        assert contents(Path("mine")) == before


def test_an_export_of_format_2_is_never_replaced_since_its_runs_may_be_anywhere(run, cli, tmp_path):
    old = shutil.copytree(FIXTURES / "releases/dfa07ee/export", tmp_path / "old")
    before = contents(old)
    flags = ["--checkpoint", run, "--output_dir", old, "--overwrite"]
    assert "kept no copy" in cli.fails("export", *flags)
    assert contents(old) == before


@pytest.mark.parametrize("public", [False, True])
def test_a_public_repository_gets_an_export_only_with_public(
    run, cli, tmp_path, monkeypatch, public
):
    hub = create_autospec(huggingface_hub.HfApi, instance=True)
    hub.create_repo.return_value.repo_id = "team/model"
    hub.repo_info.return_value.private = False
    hub.list_repo_files.return_value = [".gitattributes"]
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: hub)
    flags = ["--output_dir", tmp_path / "out", "--push_to_hub", "team/model", "--public", public]
    said = cli("export", "--checkpoint", run, *flags, expected=0 if public else 1).err
    assert hub.create_commit.called == public
    assert public or ("pass --public" in said and f"whole in {tmp_path / 'out'}" in said)


def test_an_export_replaces_only_an_export_and_only_its_files(run, cli, tmp_path):
    export = ["export", "--checkpoint", run, "--output_dir", tmp_path / "out"]
    cli(*export)
    (tmp_path / "out/notes.txt").write_text("mine")
    (tmp_path / "out/config.json").write_text("mine")
    assert "--overwrite" in cli.fails(*export)
    assert "would replace your" in cli.fails(*export, "--overwrite", "--merge")
    (tmp_path / "out/config.json").unlink()
    cli(*export, "--overwrite", "--merge")
    assert (tmp_path / "out/notes.txt").exists()
    assert not list(tmp_path.rglob("adapter_*"))
    assert "not an export" in cli.fails(*export, "--overwrite", "--output_dir", tmp_path)


def test_a_replacement_that_fails_halfway_leaves_the_earlier_export(
    run, cli, tmp_path, monkeypatch
):
    export = ["export", "--checkpoint", run, "--output_dir", tmp_path / "out"]
    cli(*export)
    before = contents(tmp_path / "out")
    replace = Path.replace

    def failing(path, target):
        if target == tmp_path / "out/model.safetensors":
            raise OSError("the disk has failed")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", failing)
    assert "disk has failed" in cli.fails(*export, "--overwrite", "--merge")
    assert contents(tmp_path / "out") == before


PUSHING = """
import pathlib, re, sys
import valuetree
from valuetree.cli import main

export = ["export", "--checkpoint", sys.argv[1], "--output_dir"]
push = ["--push_to_hub", "team/model"]
assert main([*export, "a", *push]) == 0
for program in re.findall("```python(.*?)```", pathlib.Path("a/README.md").read_text(), re.DOTALL):
    exec(program)
assert main([*export, "b", *push]) == 1
pathlib.Path("b/.env").write_text("private")
assert main([*export, "b", *push, "--merge", "--overwrite"]) == 0
assert main(["decode", "--checkpoint", "team/model", "--prompt", "a", "--method", "guided"]) == 0
print(valuetree.Decoder("team/model").decode(["we saw"], "mcts")[0]["token_ids"])
"""


def test_an_export_is_pushed_and_opens_by_its_id(run, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {}
        server.commits = 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        local = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_TOKEN": "stand-in",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
        }
        command = [sys.executable, "-c", PUSHING, run]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | local, capture_output=True, text=True
        )
        server.shutdown()
    assert done.returncode == 0, done.stderr
    [row] = valuetree.Decoder(run).decode(["we saw"], "mcts")
    assert json.loads(done.stdout.splitlines()[-1]) == row["token_ids"]
    assert server.commits == 2
    assert server.created.get("private") or server.created["visibility"] == "private"
    assert server.files.keys() == set(sizes_in(tmp_path / "b")) - {".env"}
