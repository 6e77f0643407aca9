"""What released versions stored still opens, decodes and resumes."""

import json
import shutil
from pathlib import Path

import pytest

import valuetree
from tests.support import decoding, tiny
from tests.support.paths import ROOT

FORMAT_1 = ROOT / "tests/fixtures/format-1"


def test_a_format_1_checkpoint_opens_whole_and_resumes(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    stored = tiny.rows("mcts.jsonl")
    assert decoding.probe("run") == pytest.approx(
        json.loads(Path("probe.json").read_text()), abs=1e-4
    )
    prompts = [row["prompt"] for row in stored if row["sample"] == 0]
    assert (
        valuetree.Decoder("run").decode(prompts, "mcts", samples=2, simulations=4, branching=3)
        == stored
    )
    cli(
        "train",
        "--config",
        "run/config.yaml",
        "--model",
        "run/base",
        "--prompts",
        "prompts.txt",
        "--resume",
        "--steps",
        3,
        "--output_dir",
        "run",
    )
    assert [row["step"] for row in tiny.rows("run/metrics.jsonl")] == [1, 2, 3]


def test_a_format_1_generations_file_opens_whole(tmp_path, cli):
    folder = shutil.copytree(FORMAT_1, tmp_path / "copy")
    [result] = cli.json("evaluate", folder / "mcts.jsonl", "--metrics", "length")
    assert (result["prompts"], result["samples_per_prompt"], result["length"]) == (3, 2, 4)
    assert result["rows_per_token"].keys() == {"policy", "critic"}
    cli("report", folder)
    assert '"trees":' in (folder / "report.html").read_text()


def test_a_format_2_checkpoint_opens_whole_and_resumes(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1.with_name("format-2"), tmp_path / "copy"))
    stored = tiny.rows("guided.jsonl")
    prompts = [row["prompt"] for row in stored if row["sample"] == 0]
    assert (
        valuetree.Decoder("run/best").decode(prompts, "guided", samples=2, strength=300, mix="1,2")
        == stored
    )
    assert decoding.probe("run") == pytest.approx(
        json.loads(Path("probe.json").read_text()), abs=1e-4
    )
    cli("train", "--config", "run/config.yaml", "--resume", "--critic_steps", 2)
    assert [row["step"] for row in tiny.rows("run/metrics.jsonl")] == [1, 2, 3, 4]


def test_a_format_3_checkpoint_opens_whole_and_resumes(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1.with_name("format-2"), tmp_path / "copy"))
    shutil.copytree(FORMAT_1.with_name("format-3"), ".", dirs_exist_ok=True)
    decode = ["decode", "--model", "run/base", "--proxy", "proxy", "--method", "guided"]
    decode += ["--prompts", "prompts.txt", "--samples", 2]
    assert "already finished" in cli(*decode, "--output", "steered.jsonl").err
    cli(*decode, "--output", "again.jsonl")
    assert tiny.rows("again.jsonl") == tiny.rows("steered.jsonl")
    stored, again = cli.json("evaluate", "steered.jsonl", "again.jsonl", "--metrics", "kl")
    assert stored["kl"] == pytest.approx(again["kl"], abs=1e-3)
    cli("train", "--config", "proxy/config.yaml", "--resume", "--critic_steps", 2)
    assert [row["step"] for row in tiny.rows("proxy/metrics.jsonl")] == [1, 2, 3, 4]
