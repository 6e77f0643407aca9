"""Steering with a head for each part and an all-token head."""

import json
import re
import shutil
from pathlib import Path
from random import Random

import pytest
import torch
import transformers

import valuetree
from tests.support import tiny
from tests.support.paths import FIXTURES
from valuetree.decode.methods.guided import Guided
from valuetree.decode.prefix import Node, Task
from valuetree.decode.queries import Options, Outlook
from valuetree.decode.search import Search


@pytest.mark.xdist_group("two_part_run")
def test_guidance_follows_the_part_that_the_mix_asks_for(two_part_run):
    def counts(**settings):
        texts = valuetree.Decoder(two_part_run).generate(
            tiny.PROMPTS, "guided", samples=30, **settings
        )
        return sum(tiny.vowels(texts)), sum(tiny.spaces(texts))

    free, first, second = (
        counts(strength=0),
        counts(strength=10, mix="1,0"),
        counts(strength=10, mix=[0, 1]),
    )
    assert first[0] > 1.5 * max(free[0], second[0])
    assert second[1] < 0.5 * free[1]
    assert counts(mix=(1, 0.5)) == counts()
    with pytest.raises(valuetree.ValuetreeError, match="3 weights, and this critic's reward has 2"):
        counts(mix="1,1,1")


@pytest.mark.xdist_group("two_part_run")
def test_guided_costs_one_critic_position_a_token_and_steers_another_model(
    two_part_run, assets, cli, tmp_path
):
    decode = [
        "decode",
        "--model",
        assets.gpt2,
        "--critic",
        two_part_run,
        "--prompts",
        assets.prompts,
        "--method",
        "guided",
    ]
    decode += ["--ban_eos", "--max_new_tokens", 3, "--output", tmp_path / "out.jsonl"]
    cli(*decode, "--mix", "1,0")
    assert json.loads((tmp_path / "out.jsonl.meta.json").read_text())["rows"] == {
        "policy": 14,
        "critic": 14,
    }
    assert "different mix" in cli.fails(*decode)
    assert "ignores --mix" in cli.fails(
        "decode", "--checkpoint", two_part_run, "--prompt=a", "--method=sample", "--mix=1,0"
    )


@pytest.mark.xdist_group("two_part_run")
def test_mix_changes_the_values_that_search_sees(two_part_run):
    def root_value(mix):
        [row] = valuetree.Decoder(two_part_run).decode(["we saw"], "mcts", trees=1, mix=mix)
        return row["trees"][0]["value"]

    first, second = root_value("1,0"), root_value("0,1")
    assert abs(first - second) > 1e-3
    assert (root_value(None), root_value("2,3")) == pytest.approx(
        (first + second / 2, 2 * first + 3 * second), abs=1e-4
    )


def test_run_leaves_out_a_guided_row_on_a_format_1_critic(assets, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1", tmp_path / "copy"))
    rows = [{"method": "guided", "checkpoint": "run"}, {"name": "new", "method": "sample"}]
    config = {
        "reward": f"classifier:{assets.classifier}:positive",
        "prompts": str(assets.prompts),
        "train": {
            "model": str(assets.gpt2),
            "steps": 1,
            "episodes_per_step": 4,
            "calibration_episodes": 4,
        },
        "compare": {"metrics": ["reward"], "limit": 2, "methods": rows},
    }
    Path("my.yaml").write_text(json.dumps(config))
    done = cli("run", "--config", "my.yaml", "--output_dir", "out")
    assert "the row guided is left out" in done.err
    assert [
        row["name"] for row in json.loads(Path("out/results/results.json").read_text())["results"]
    ] == ["new"]


def test_a_format_1_critic_is_told_how_to_get_an_all_token_head(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1", tmp_path / "copy"))
    decode = ["decode", "--checkpoint", "run", "--prompt", "a", "--method", "guided"]
    assert "valuetree fit-critic --checkpoint" in cli.fails(*decode)
    [function] = re.findall(r"def (\w+)", Path("reward.py").read_text())
    compare = [
        "compare",
        "--checkpoint",
        "run",
        "--prompts",
        "prompts.txt",
        "--limit",
        2,
        "--output_dir",
        "table",
    ]
    compare += ["--reward", f"reward.py:{function}", "--metrics", "reward"]
    Path("only.yaml").write_text("compare: {methods: [{method: guided}]}")
    assert "valuetree fit-critic --checkpoint" in cli.fails(*compare, "--config", "only.yaml")
    done = cli(*compare, "--config", "demo")
    assert "the row guided is left out" in done.err
    assert "PPO-MCTS" in done.out
    cli(
        "fit-critic",
        "--checkpoint",
        "run",
        "--prompts",
        "prompts.txt",
        "--reward",
        f"reward.py:{function}",
        "--steps",
        1,
    )
    assert cli(*decode, "--critic", "refit").out.startswith("a")


def test_easing_off_follows_its_formula():
    logprobs = torch.tensor([0.5, 0.3, 0.2]).log()
    terms, changes, others = torch.tensor([[0.4, -1, 2], [1, -2, 0.5], [0.1, 0.2, -0.3]])
    options = Options([0, 1, 2], [], (logprobs + terms).tolist(), terms.tolist())
    outlook = Outlook(others.tolist(), 0.7, changes.tolist())
    found = Guided(strength=3, confidence=0.8).logits(options, outlook)
    margin = 0.7 - torch.tensor(0.8).logit()
    expected = logprobs + torch.sigmoid(-2 * margin) * terms
    expected += 3 * torch.sigmoid(margin + changes).log() + others
    assert found == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize(("goal_logit", "strength_share"), [(-3, 0.988), (1.3863, 0.5), (9, 0)])
def test_the_record_says_how_hard_a_token_was_steered(goal_logit, strength_share):
    logprobs = torch.tensor([0.5, 0.3, 0.2]).log()
    terms, changes = torch.tensor([[0.4, -1, 2], [1, -2, 0.5]])
    options = Options([0, 1, 2], [0.5, 0.3, 0.2], (logprobs + terms).tolist(), terms.tolist())
    outlook = Outlook([0, 0, 0], goal_logit, changes.tolist())
    method = Guided(strength=3, confidence=0.8, temperature=0.5)
    search = Search(Random(0), recording=True)
    step = method.step(Node.root(Task([1], 5)), search)
    next(step)
    for answer in (options, outlook, 0.0):
        step.send([answer])
    with pytest.raises(StopIteration):
        step.send([outlook])
    [tree] = search.trees
    steered = torch.tensor(method.logits(options, outlook)).softmax(0)
    moved = (steered - (logprobs / 0.5).softmax(0)).clamp(min=0).sum()
    assert tree["moved"] == pytest.approx(float(moved), abs=1e-5)
    assert (tree["moved"] < 0.01) == (strength_share == 0)
    assert tree["strength_share"] == pytest.approx(strength_share, abs=1e-3)
    chances = [each["goal_chance"] for each in (tree, *tree["children"])]
    expected = (goal_logit + torch.tensor([0, *changes])).sigmoid()
    assert chances == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    "filters", [{"temperature": 0.5, "top_p": 0.8}, {"min_p": 0.3}, {"top_p": 0.01}]
)
def test_the_steered_logits_are_filtered_as_transformers_would(filters):
    logprobs, advantages = torch.randn(2, 12, generator=torch.Generator().manual_seed(0))
    options = Options(list(range(12)), [], logprobs.tolist())
    found = Guided(strength=0.5, **filters).logits(options, Outlook(advantages.tolist()))
    expected = (logprobs + 0.5 * advantages)[None] / filters.get("temperature", 1)
    expected = transformers.TopPLogitsWarper(filters.get("top_p", 1.0))(None, expected)
    expected = transformers.MinPLogitsWarper(filters.get("min_p", 0.0))(None, expected)
    assert found == pytest.approx(expected[0].tolist(), abs=1e-5)
    assert -torch.inf in found
