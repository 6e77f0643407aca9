"""Fitting a critic's heads."""

import shutil

import pytest
import torch
from peft import AutoPeftModelForSequenceClassification

import valuetree
from tests.support import decoding, tiny, training
from valuetree.storage.checkpoints import checkpoints_in, open_checkpoint, recent_explained_variance
from valuetree.train import ppo
from valuetree.train.fit_critic import update_critic


def spaces(completions):
    return [
        text.count(" ") + text.count(".") + text.count(",") + text.count(":")
        for text in completions
    ]


REWARD = {tiny.vowels: 1, spaces: -0.5}


@pytest.fixture(scope="module")
def fitted(assets, tmp_path_factory):
    settings = {
        "steps": 1,
        "critic_steps": 50,
        "episodes_per_step": 64,
        "batch_size": 64,
        "samples_per_prompt": 4,
    }
    rates = {"head_learning_rate": 1e-2, "critic_learning_rate": 5e-3, "lr_schedule": "linear"}
    folder = tmp_path_factory.mktemp("fitted")
    return valuetree.train_ppo(
        assets.llama,
        tiny.PROMPTS,
        REWARD,
        folder,
        max_new_tokens=3,
        ban_eos=True,
        **settings,
        **rates,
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
    assert stock(torch.tensor([[4, 5, 6, 7]])).logits.item() == pytest.approx(
        decoding.probe(fitted)[1], abs=1e-4
    )


def test_each_head_learns_its_own_normalised_part_and_the_first_pays_the_kl(monkeypatch):
    stage = training.ppo(reward={tiny.vowels: 2, spaces: -0.5}, kl_coef=0.3, ban_eos=True)
    given = []
    training.take_step(stage, 1)
    monkeypatch.setattr(
        ppo, "update_critic", lambda *own: (given.append(own[3].targets), update_critic(*own))[1]
    )
    rollout = stage.rollout(2)
    stage.update(2, rollout)
    raw = torch.tensor([episode.score.parts for episode in rollout.episodes])
    means, stds = torch.tensor([(part.mean, part.std) for part in stage.trainer.scale.parts]).T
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
    torch.testing.assert_close(
        training.weights(parts), training.weights(tmp_path / "whole"), atol=0, rtol=0
    )
    (logprob, value), before = decoding.probe(parts), decoding.probe(run)
    assert (logprob, value != before[1]) == (before[0], True)
    assert "pass --steps 2" in cli.fails(*flags, parts, "--steps", 6)


def test_a_model_never_trained_with_ppo_gets_a_critic(assets, tmp_path):
    settings = {
        "steps": 40,
        "episodes_per_step": 32,
        "batch_size": 32,
        "max_new_tokens": 2,
        "head_learning_rate": 1e-2,
        "critic_learning_rate": 3e-3,
    }
    run = valuetree.fit_critic(assets.llama, tiny.PROMPTS, tiny.vowels, tmp_path, **settings)
    assert tiny.rows(run / "metrics.jsonl")[-1]["explained_variance"] > 0.15
    decoder = valuetree.Decoder(run)
    sampled = decoder.generate(tiny.PROMPTS, samples=8)
    assert sampled == valuetree.Decoder(assets.llama).generate(
        tiny.PROMPTS, samples=8, max_new_tokens=2
    )
    assert sum(tiny.vowels(decoder.generate(tiny.PROMPTS, "best-of-n", samples=8))) > 1.5 * sum(
        tiny.vowels(sampled)
    )


def test_refitting_goes_on_from_the_critic_and_keeps_the_policy(run, assets, cli, tmp_path):
    shutil.copytree(run, tmp_path / "run")
    decode = [
        "decode",
        "--checkpoint",
        tmp_path / "run",
        "--prompt",
        "a",
        "--method",
        "mcts",
        "--critic",
        "refit",
    ]
    assert "fit-critic" in cli.fails(*decode)
    fit = [
        "fit-critic",
        "--checkpoint",
        tmp_path / "run",
        "--prompts",
        assets.prompts,
        "--steps",
        1,
        "--episodes_per_step",
        8,
    ]
    cli(*fit, "--critic_learning_rate", 0, "--head_learning_rate", 0)
    assert decoding.probe(tmp_path / "run/refit") == pytest.approx(decoding.probe(run), abs=1e-6)
    cli(*fit, "--overwrite")
    logprob, value = decoding.probe(tmp_path / "run/refit")
    assert logprob == decoding.probe(run)[0]
    assert value != decoding.probe(run)[1]
    assert len(checkpoints_in(tmp_path / "run")) == 1
    cli(*decode)
