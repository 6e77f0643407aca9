"""Fitting a critic's heads."""

import shutil

import pytest
import torch
from peft import AutoPeftModelForSequenceClassification

import valuetree
from tests.support import decoding, plain, tiny, training
from valuetree.storage.checkpoints import checkpoints_in, open_checkpoint, recent_explained_variance
from valuetree.train.stages import ppo
from valuetree.train.stages.critic import update_critic

ONE_STEP = {"steps": 1, "episodes_per_step": 4, "calibration_episodes": 4}


@pytest.mark.xdist_group("two_part_run")
def test_the_log_has_each_part_and_held_out_figures_and_stock_peft_reads_the_sum(two_part_run):
    rows = tiny.rows(two_part_run / "metrics.jsonl")
    assert ["kl" in row for row in rows] == [True] + [False] * 50
    assert rows[-1]["reward"] == pytest.approx(
        rows[-1]["reward/python:vowels"] - 0.5 * rows[-1]["reward/python:spaces"]
    )
    assert len({each["prompt"] for each in rows[-1]["samples"]}) == 1
    first, *_, last = recent_explained_variance(rows)
    assert first < 0.1 < 0.25 < last
    stock = AutoPeftModelForSequenceClassification.from_pretrained(
        open_checkpoint(two_part_run).path / "critic", num_labels=1
    )
    assert stock(torch.tensor([[4, 5, 6, 7]])).logits.item() == pytest.approx(
        decoding.probe(two_part_run)[1], abs=1e-4
    )


def test_each_head_learns_its_own_normalised_part_and_the_first_pays_the_kl(monkeypatch):
    stage = training.ppo(reward={tiny.vowels: 2, tiny.spaces: -0.5}, kl_coef=0.3, ban_eos=True)
    given = []
    training.take_step(stage, 1)
    monkeypatch.setattr(
        ppo, "update_critic", lambda *own: (given.append(own[3]), update_critic(*own))[1]
    )
    episodes = stage.rollout(2)
    nats = training.log_ratios(stage, episodes).sum(1)
    stage.update(2, episodes)
    raw = torch.tensor([episode.score.parts for episode in episodes])
    means, stds = torch.tensor([(part.mean, part.std) for part in stage.environment.scale.parts]).T
    expected = (raw - means) / stds * torch.tensor([1, -1])
    torch.testing.assert_close(given[0][:, -1], expected)
    expected[:, 0] -= 0.3 / 2 * nats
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
    for steps in (4, 6):
        assert "pass --steps 2" in cli.fails(*flags, parts, "--steps", steps)
    assert "already trained 5 steps" in cli(*flags, parts).err


def test_a_model_never_trained_with_ppo_gets_a_critic(assets, tmp_path):
    settings = {
        "steps": 20,
        "episodes_per_step": 128,
        "batch_size": 128,
        "minibatches": 1,
        "epochs": 2,
        "max_new_tokens": 2,
        "head_learning_rate": 3e-2,
        "critic_learning_rate": 1e-2,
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


def critic_stage(**changes):
    """A stage of critic steps after one of PPO, with a critic whose all-token head has opinions."""
    first, stage = training.stages(critic_steps=1, ban_eos=True, episodes_per_step=32, **changes)
    seeded = torch.Generator().manual_seed(0)
    torch.nn.init.normal_(stage.models.critic.token_head.up, generator=seeded)
    return first, stage


def ranks(stage):
    """How many tokens the policy finds likelier than each one that the stage samples."""
    found = []
    for episode in stage.rollout(3)[:8]:
        for position, token in enumerate(episode.tokens):
            text = [*episode.prompt_ids, *episode.tokens[:position]]
            logits = plain.logits(stage.models.inputs.model, text)
            logits[tiny.EOS] = -torch.inf
            found.append(int((logits > logits[token]).sum()))
    return found


@pytest.mark.parametrize("strength", [0, 0.01])
def test_critic_top_k_narrows_the_critic_steps_alone(strength):
    first, stage = critic_stage(critic_top_k=3, critic_strength=strength)
    assert set(ranks(stage)) == {0, 1, 2}
    assert max(ranks(first)) > 2


@torch.no_grad()
def mean_advantage(stage):
    critic = stage.models.critic
    gains = []
    for episode in stage.rollout(3):
        hidden, _ = critic.read([episode])
        gains.append(critic.token_head(hidden[:-1], critic.embeddings()[episode.tokens][:, None]))
    return float(torch.cat(gains).mean())


def test_critic_strength_samples_the_tokens_that_the_critic_favours():
    first, steered = critic_stage(critic_top_k=20, critic_strength=5)
    plain_first, unsteered = critic_stage(critic_top_k=20)
    assert mean_advantage(steered) > mean_advantage(unsteered) + 1
    assert first.rollout(1) == plain_first.rollout(1)


@pytest.mark.parametrize("critic_steps", [0, 1])
def test_critic_sampling_without_critic_steps_draws_a_warning(
    train_flags, cli, tmp_path, critic_steps
):
    flags = ["--critic_top_k", 4, "--critic_steps", critic_steps, "--output_dir", tmp_path]
    said = cli("train", *train_flags, *flags, "--model", "./missing", expected=1).err
    assert ("--critic_top_k does nothing without --critic_steps" in said) == (not critic_steps)


def test_prefixes_that_an_objective_leaves_out_teach_nothing():
    def weights_after(ignored_target):
        _, stage = critic_stage()
        episodes = stage.rollout(3)
        targets, learnt = stage.objective(episodes)
        targets[:, :2] = ignored_target
        learnt[:, :2] = False
        update_critic(stage.models, 3, episodes, targets, learnt)
        return training.snapshot(stage)

    torch.testing.assert_close(weights_after(0), weights_after(100), atol=0, rtol=0)


def test_a_checkpoint_records_what_its_critic_predicts(assets, tmp_path):
    def records(folder):
        """As it is stored, and as it is derived for format 2."""
        stored = open_checkpoint(folder)
        path = stored.path / "manifest.json"
        older = stored.manifest.model_copy(update={"format_version": 2})
        path.write_text(older.model_dump_json(exclude={"critic"}))
        return stored.manifest.critic, open_checkpoint(folder).manifest.critic

    settings = tiny.QUICK | {"steps": 1, "critic_steps": 1, "save_steps": 1, "critic_top_k": 5}
    run = valuetree.train_ppo(assets.gpt2, tiny.PROMPTS, tiny.vowels, tmp_path, **settings)
    first, last = checkpoints_in(run)
    refit = valuetree.fit_critic(first, ["a"], tiny.vowels, top_p=0.9, **ONE_STEP)
    found = [records(folder) for folder in (first, last, refit)]
    assert all(stored == derived for stored, derived in found)
    assert [
        (record.includes_kl, record.kl_coef, record.sampling["top_k"], record.sampling["top_p"])
        for record, _ in found
    ] == [(True, 0.05, 0, 1), (False, 0.05, 5, 1), (False, 0.05, 0, 0.9)]
