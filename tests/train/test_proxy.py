"""Training a policy as the proxy of a larger model."""

import pytest
import torch

import valuetree
from tests.support import tiny, training
from valuetree.storage.checkpoints import open_checkpoint
from valuetree.train import losses

SETTINGS = {"samples_per_prompt": 4, "critic_steps": 1, "max_new_tokens": 4, "ban_eos": True}


def test_the_proxy_learns_to_steer_the_larger_model(assets, tmp_path):
    settings = SETTINGS | {"steps": 12, "batch_size": 64, "learning_rate": 2e-2, "kl_coef": 0.01}
    run = valuetree.train_ppo(
        assets.gpt2, tiny.PROMPTS, tiny.vowels, tmp_path, proxy_for=assets.llama, **settings
    )
    log = tiny.rows(run / "metrics.jsonl")
    assert log[0]["kl"] == pytest.approx(0, abs=1e-4)
    assert log[11]["kl"] > 0.5
    decoder = valuetree.Decoder(assets.llama, proxy=run)
    plain = decoder.generate(tiny.PROMPTS, samples=20, proxy_strength=0)
    steered = decoder.generate(tiny.PROMPTS, samples=20)
    assert sum(tiny.vowels(steered)) > 1.5 * sum(tiny.vowels(plain))
    assert steered == decoder.generate(tiny.PROMPTS, samples=20, proxy_strength=1.5)


def test_it_goes_on_from_a_run_with_that_runs_reference_and_resumes(run, assets, cli, tmp_path):
    train = ["train", "--start_from", run, "--proxy_for", assets.llama, "--prompts", assets.prompts]
    train += ["--reward", f"soft:classifier:{assets.classifier}:positive", "--resume"]
    train += ["--episodes_per_step", 8, "--calibration_episodes", 8, "--samples_per_prompt", 2]
    train += ["--max_new_tokens", 4, "--critic_target", "goal", "--critic_steps", 1]
    cli(*train, "--steps", 2, "--save_steps", 1, "--keep_checkpoints", 3, "--output_dir", tmp_path)
    whole = training.weights(tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.resolve(checkpoint.manifest.reference_model) == assets.gpt2
    first = tiny.rows(tmp_path / "metrics.jsonl")[0]
    assert first["kl"] > 0.01
    for step in (2, 3):
        (tmp_path / f"checkpoints/step-{step:06d}").rename(tmp_path / f"gone-{step}")
    cli(*train, "--steps", 2, "--output_dir", tmp_path)
    torch.testing.assert_close(training.weights(tmp_path), whole)


def test_at_a_learning_rate_of_0_nothing_is_clipped(run, assets, tmp_path):
    settings = tiny.QUICK | SETTINGS | {"learning_rate": 0, "clip_range": 1e-3, "start_from": run}
    valuetree.train_ppo(
        None, tiny.PROMPTS, tiny.vowels, tmp_path, proxy_for=assets.llama, **settings
    )
    assert tiny.rows(tmp_path / "metrics.jsonl")[0]["clip_fraction"] == 0


def test_an_advantage_is_the_score_less_the_siblings_mean():
    scores = torch.tensor([1.0, 2.0, 6.0, 0.0, 0.0, 3.0])
    assert losses.against_siblings(scores, 3).tolist() == [-3, -1.5, 4.5, -1.5, -1.5, 3]
