"""Critics with a head for each part and an all-token head: training them, storing them and steering with them."""

import json
import re
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from peft import AutoPeftModelForSequenceClassification

import valuetree
from valuetree.storage.checkpoints import open_checkpoint, recent_explained_variance
from valuetree.train import ppo
from valuetree.train.fit_critic import update_critic

FIXTURES = Path(__file__).parent / "fixtures"


def spaces(completions):
    return [text.count(" ") + text.count(".") + text.count(",") + text.count(":") for text in completions]


REWARD = {tiny.vowels: 1, spaces: -0.5}


@pytest.fixture(scope="module")
def fitted(assets, tmp_path_factory):
    settings = {"steps": 1, "critic_steps": 50, "episodes_per_step": 64, "batch_size": 64, "samples_per_prompt": 4}
    rates = {"head_learning_rate": 1e-2, "critic_learning_rate": 5e-3, "lr_schedule": "linear"}
    folder = tmp_path_factory.mktemp("fitted")
    return valuetree.train_ppo(
        assets.llama, tiny.PROMPTS, REWARD, folder, max_new_tokens=3, ban_eos=True, **settings, **rates
    )


def test_guidance_follows_the_part_that_the_mix_asks_for(fitted):
    def counts(**settings):
        texts = valuetree.Decoder(fitted).generate(tiny.PROMPTS, "guided", samples=30, **settings)
        return sum(tiny.vowels(texts)), sum(spaces(texts))

    free, first, second = counts(strength=0), counts(strength=10, mix="1,0"), counts(strength=10, mix=[0, 1])
    assert first[0] > 1.5 * max(free[0], second[0])
    assert second[1] < 0.5 * free[1]
    assert counts(mix=(1, 0.5)) == counts()
    with pytest.raises(valuetree.ValuetreeError, match="3 weights, and this critic's reward has 2"):
        counts(mix="1,1,1")


def test_guided_costs_one_critic_position_a_token_and_steers_another_model(fitted, assets, cli, tmp_path):
    decode = ["decode", "--model", assets.gpt2, "--critic", fitted, "--prompts", assets.prompts, "--method", "guided"]
    decode += ["--ban_eos", "--max_new_tokens", 3, "--output", tmp_path / "out.jsonl"]
    cli(*decode, "--mix", "1,0")
    assert json.loads((tmp_path / "out.jsonl.meta.json").read_text())["rows"] == {"policy": 14, "critic": 14}
    assert "different mix" in cli.fails(*decode)
    assert "ignores --mix" in cli.fails(
        "decode", "--checkpoint", fitted, "--prompt", "a", "--method", "sample", "--mix", "1,0"
    )


def test_the_log_has_each_part_and_held_out_figures_and_stock_peft_reads_the_sum(fitted):
    rows = tiny.rows(fitted / "metrics.jsonl")
    assert ["kl" in row for row in rows] == [True] + [False] * 50
    assert rows[-1]["reward"] == pytest.approx(
        rows[-1]["reward/python:vowels"] - 0.5 * rows[-1]["reward/python:spaces"]
    )
    assert len({each["prompt"] for each in rows[-1]["samples"]}) == 1
    first, *_, last = recent_explained_variance(rows)
    assert first < 0.1 < 0.25 < last
    stock = AutoPeftModelForSequenceClassification.from_pretrained(
        open_checkpoint(fitted).path / "critic", num_labels=1
    )
    assert stock(torch.tensor([[4, 5, 6, 7]])).logits.item() == pytest.approx(tiny.probe(fitted)[1], abs=1e-4)


def test_mix_changes_the_values_that_search_sees(fitted):
    def root_value(mix):
        return valuetree.Decoder(fitted).decode(["we saw"], "mcts", trees=1, mix=mix)[0]["trees"][0]["value"]

    first, second = root_value("1,0"), root_value("0,1")
    assert abs(first - second) > 1e-3
    assert (root_value(None), root_value("2,3")) == pytest.approx(
        (first + second / 2, 2 * first + 3 * second), abs=1e-4
    )


def test_each_head_learns_its_own_normalised_part_and_the_first_pays_the_kl(monkeypatch):
    trainer, given = tiny.trainer(reward={tiny.vowels: 2, spaces: -0.5}, kl_coef=0.3, ban_eos=True), []
    tiny.ppo_step(trainer, 1)
    monkeypatch.setattr(ppo, "update_critic", lambda *own: (given.append(own[3]), update_critic(*own))[1])
    rollout = ppo.rollout(trainer, 2)
    ppo.update(trainer, 2, rollout)
    raw = torch.tensor([episode.score.parts for episode in rollout.episodes])
    means, stds = torch.tensor([(part.mean, part.std) for part in trainer.scale.parts]).T
    expected = (raw - means) / stds * torch.tensor([1, -1])
    torch.testing.assert_close(given[0][:, -1], expected)
    expected[:, 0] -= 0.3 / 2 * (rollout.logprobs - rollout.reference_logprobs).sum(1)
    torch.testing.assert_close(given[0][:, 0], expected)


def test_critic_steps_freeze_the_policy_and_resume_exactly(train_flags, run, cli, tmp_path):
    flags = ["train", *train_flags, "--resume", "--output_dir"]
    cli(*flags, tmp_path / "whole", "--critic_steps", 3)
    parts = shutil.copytree(run, tmp_path / "parts")
    for steps in (1, 3):
        assert "held-out episodes" in cli(*flags, parts, "--critic_steps", steps).err
    torch.testing.assert_close(tiny.weights(parts), tiny.weights(tmp_path / "whole"), atol=0, rtol=0)
    (logprob, value), before = tiny.probe(parts), tiny.probe(run)
    assert (logprob, value != before[1]) == (before[0], True)
    assert "pass --steps 2" in cli.fails(*flags, parts, "--steps", 6)


def test_run_leaves_out_a_guided_row_on_a_format_1_critic(assets, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1", tmp_path / "copy"))
    rows = [{"method": "guided", "checkpoint": "run"}, {"name": "new", "method": "sample"}]
    config = {
        "reward": f"classifier:{assets.classifier}:positive",
        "prompts": str(assets.prompts),
        "train": {"model": str(assets.gpt2), "steps": 1, "episodes_per_step": 4, "calibration_episodes": 4},
        "compare": {"metrics": ["reward"], "limit": 2, "methods": rows},
    }
    Path("my.yaml").write_text(json.dumps(config))
    done = cli("run", "--config", "my.yaml", "--output_dir", "out")
    assert "the row guided is left out" in done.err
    assert [row["name"] for row in json.loads(Path("out/results/results.json").read_text())["results"]] == ["new"]


def test_a_format_1_critic_is_told_how_to_get_an_all_token_head(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1", tmp_path / "copy"))
    decode = ["decode", "--checkpoint", "run", "--prompt", "a", "--method", "guided"]
    assert "valuetree fit-critic --checkpoint" in cli.fails(*decode)
    [function] = re.findall(r"def (\w+)", Path("reward.py").read_text())
    compare = ["compare", "--checkpoint", "run", "--prompts", "prompts.txt", "--limit", 2, "--output_dir", "table"]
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
