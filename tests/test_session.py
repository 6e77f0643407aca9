"""Loading what a decoding needs."""

import shutil

import pytest

import valuetree
from tests.support import tiny
from valuetree.storage.checkpoints import open_checkpoint


def test_a_decoder_outlives_its_checkpoint(run, tmp_path):
    decoder = valuetree.Decoder(shutil.copytree(run, tmp_path / "run"))
    shutil.rmtree(tmp_path / "run/checkpoints")
    assert decoder.decode(["a"], "mcts", kl_term=True) == valuetree.Decoder(run).decode(["a"], "mcts", kl_term=True)


def test_another_runs_critic_brings_its_own_scale(assets, tmp_path):
    settings = tiny.QUICK | {"max_new_tokens": 1, "ban_eos": True, "calibration_episodes": 32}
    policy = valuetree.train_ppo(assets.gpt2, tiny.PROMPTS, tiny.vowels, tmp_path / "a", **settings)
    critic = valuetree.fit_critic(assets.gpt2, tiny.PROMPTS, tiny.vowels, tmp_path / "b", steps=1, max_new_tokens=30)
    decoder = valuetree.Decoder(policy, critic=critic, reward=tiny.vowels)
    [row] = decoder.decode(["a"], "mcts", terminal_reward=True, trees=1)
    child, ours = row["trees"][0]["children"][0], open_checkpoint(critic).manifest
    assert ours.reward_mean > open_checkpoint(policy).manifest.reward_mean + 1
    expected = (tiny.vowels([child["text"]])[0] - ours.reward_mean) / ours.reward_std
    assert child["value"] == pytest.approx(expected, abs=1e-4)
