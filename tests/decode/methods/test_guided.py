"""Steering with a head for each part and an all-token head."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import valuetree
from tests.support import decoding, tiny
from tests.support.paths import FIXTURES
from tests.support.toy import Toy
from valuetree.decode.draw_rule import Strengths
from valuetree.decode.engine.jobs import Roles
from valuetree.decode.methods.guided import Guided
from valuetree.decode.policies.local import LocalPolicy
from valuetree.decode.policies.proxy import ProxyPolicy
from valuetree.decode.proxy_kinds import Proxy
from valuetree.decode.text.task import Task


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


class GoalCritic(Toy):
    """It expects the same of every text."""

    abilities = frozenset({"token head", "goal"})

    def __init__(self, logit, changes):
        super().__init__()
        self.logit = logit
        self.changes = changes
        self.weights = (1.0,) * changes.shape[1]

    def values(self, prefixes):
        return torch.zeros(len(prefixes), len(self.weights))

    def advantages(self, prefixes, tokens):
        return self.changes[tokens]

    def goal_logits(self, prefixes, tokens):
        return torch.full([len(prefixes)], float(self.logit)), self.changes[tokens]


LOGPROBS = torch.tensor([0.5, 0.3, 0.2]).log()
CONTRAST, CHANGES, OTHERS = torch.tensor([[0.4, -1, 2], [1, -2, 0.5], [0.1, 0.2, -0.3]])


def steered(critic, method, samples=1):
    """One token, under a proxy at strength 2."""
    rows = {"policy": LOGPROBS, "proxy": CONTRAST / 2, "reference": torch.zeros(3)}
    base, *small = (
        LocalPolicy(Toy(lambda tokens, row=row: row.tolist()), name) for name, row in rows.items()
    )
    roles = Roles(ProxyPolicy(base, (Proxy(*small),), (Strengths(2.0),)), critic)
    return decoding.finished(roles, method, Task([1], 1), samples, recorded=0, batch_size=samples)


def test_easing_off_follows_its_formula():
    critic = GoalCritic(0.7, torch.stack([CHANGES, OTHERS], 1))
    found = steered(critic, Guided(strength=3, confidence=0.8), samples=4000)
    margin = 0.7 - torch.tensor(0.8).logit()
    terms = {
        "proxy": torch.sigmoid(-2 * margin) * CONTRAST,
        "goal": 3 * torch.sigmoid(margin + CHANGES).log(),
        "critic": OTHERS,
    }
    expected = (LOGPROBS + sum(terms.values())).softmax(0)
    shares = torch.tensor([each.tokens[0] for each in found]).bincount() / 4000
    torch.testing.assert_close(shares, expected, atol=0.02, rtol=0)
    for token, child in enumerate(found[0].trees[0]["children"]):
        assert child["chance"] == pytest.approx(float(expected[token]), abs=1e-5)
        own = {name: float(term[token]) for name, term in terms.items()}
        assert child["terms"] == pytest.approx(own, abs=1e-5)


@pytest.mark.parametrize(("goal_logit", "strength_share"), [(-3, 0.988), (1.3863, 0.5), (9, 0)])
def test_the_record_says_how_hard_a_token_was_steered(goal_logit, strength_share):
    method = Guided(strength=3, confidence=0.8, temperature=0.5)
    [tree] = steered(GoalCritic(goal_logit, CHANGES[:, None]), method)[0].trees
    chances = torch.tensor([child["chance"] for child in tree["children"]])
    moved = (chances - (LOGPROBS / 0.5).softmax(0)).clamp(min=0).sum()
    assert tree["moved"] == pytest.approx(float(moved), abs=1e-5)
    assert (tree["moved"] < 0.01) == (strength_share == 0)
    assert tree["strength_share"] == pytest.approx(strength_share, abs=1e-3)
    goal_chances = [each["goal_chance"] for each in (tree, *tree["children"])]
    expected = (goal_logit + torch.tensor([0, *CHANGES])).sigmoid()
    assert goal_chances == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    "filters", [{"temperature": 0.5, "top_p": 0.8}, {"min_p": 0.3}, {"top_p": 0.01}]
)
def test_the_steered_logits_are_filtered_as_transformers_would(filters):
    logprobs, advantages = torch.randn(2, 12, generator=torch.Generator().manual_seed(0))
    critic = Toy(value=lambda tokens: float(advantages[tokens[1]]) if tokens[1:] else 0.0)
    roles = decoding.roles(Toy(lambda tokens: logprobs.tolist()), critic)
    [done] = decoding.finished(roles, Guided(strength=0.5, **filters), Task([1], 1), recorded=0)
    found = {child["token"]: child["chance"] for child in done.trees[0]["children"]}
    expected = (logprobs + 0.5 * advantages)[None] / filters.get("temperature", 1)
    expected = transformers.TopPLogitsWarper(filters.get("top_p", 1.0))(None, expected)
    expected = transformers.MinPLogitsWarper(filters.get("min_p", 0.0))(None, expected)
    assert found == pytest.approx(dict(enumerate(expected[0].softmax(0).tolist())), abs=1e-5)
    assert 0 in found.values()
