"""A critic that predicts the chance of the goal, if the text goes on unsteered."""

import json
from math import log

import pytest
import torch

import valuetree
from tests.support import tiny, training
from valuetree.storage.checkpoints import open_checkpoint
from valuetree.train import losses

RARE = set("fjpqxz")
PROMPT = "a"  # With only one, even a tiny critic can tell how many tokens are left.


def has_a_rare_letter(completions):
    return [float(not RARE.isdisjoint(text)) for text in completions]


@pytest.fixture(scope="module")
def fitted(assets, tmp_path_factory):
    settings = {"episodes_per_step": 128, "batch_size": 128, "max_new_tokens": 3, "ban_eos": True}
    rates = {"head_learning_rate": 3e-2, "critic_learning_rate": 1e-2, "lr_schedule": "linear"}
    goal = {"critic_target": "goal", "critic_strength": 5}
    updates = {"steps": 25, "epochs": 3, "minibatches": 1}
    folder = tmp_path_factory.mktemp("goal")
    return valuetree.fit_critic(
        assets.gpt2, [PROMPT], has_a_rare_letter, folder, **settings | rates | goal | updates
    )


@pytest.mark.xdist_group("goal critic")
def test_it_predicts_the_unsteered_chance_although_its_episodes_were_steered(fitted):
    decoder = valuetree.Decoder(fitted)
    part = open_checkpoint(fitted).manifest.critic.parts[0]

    plain = decoder.decode([PROMPT], "guided", samples=300, strength=0)
    steered = decoder.generate([PROMPT], "guided", samples=100, strength=5)
    prompts, tokens, texts = (
        [row[key] for row in plain] for key in ("prompt", "token_ids", "completion")
    )
    chances = torch.tensor(decoder.values(prompts, tokens)) * part.std + part.mean
    met = torch.tensor(has_a_rare_letter(texts))

    assert sum(has_a_rare_letter(steered)) / len(steered) > met.mean() + 0.25
    assert abs(chances[:, 0].mean() - met.mean()) < 0.12
    assert chances[met == 1, -1].mean() > 0.7
    assert chances[met == 0, -1].mean() < 0.3


@pytest.mark.xdist_group("goal critic")
def test_guided_eases_off_once_the_goal_is_met(fitted):
    decoder = valuetree.Decoder(fitted)

    def nats(texts, confidence):
        """How hard the next token is steered."""
        rows = decoder.decode(texts, "guided", max_new_tokens=1, kl=True, confidence=confidence)
        return sum(row["kl"] for row in rows) / len(rows)

    met = [PROMPT + letter for letter in sorted(RARE)]
    assert nats([PROMPT], 0.6) > 0.2
    assert nats(met, 0.6) < nats(met, 1 - 1e-6) / 3


@pytest.mark.xdist_group("goal critic")
def test_the_run_stores_defaults_that_a_flag_beats(fitted, assets, cli, tmp_path):
    decode = ["decode", "--critic", fitted, "--prompts", assets.prompts, "--method", "guided"]
    cli(*decode, "--output", tmp_path / "a.jsonl", "--strength", 2)
    settings = json.loads((tmp_path / "a.jsonl.meta.json").read_text())["settings"]
    assert (settings["strength"], settings["confidence"], settings["branching"]) == (2, 0.88, 50)


def test_confidence_needs_a_goal_critic(run):
    with pytest.raises(valuetree.ValuetreeError, match="critic_target goal"):
        valuetree.Decoder(run).generate(["a"], "guided", confidence=0.5)


def test_only_the_positions_after_the_steering_are_learnt():
    changes = {"critic_steps": 1, "critic_target": "goal", "episodes_per_step": 64, "ban_eos": True}
    _, stage = training.stages(goal_threshold=1, **changes)
    episodes = stage.rollout(3)
    targets, learnt = stage.objective(episodes)
    firsts = learnt.int().argmax(1).tolist()
    assert firsts == [len(episode.choices) for episode in episodes]
    assert set(firsts) == set(range(6))
    assert learnt[:, -1].all()
    vowels = tiny.vowels([episode.completion for episode in episodes])
    assert targets[:, 0, 0].tolist() == [float(count > 0) for count in vowels]
    loss = losses.goal_loss(torch.tensor([[log(3)]]), torch.tensor([[1.0]]))
    assert loss.item() == pytest.approx(-log(0.75))


def test_a_reward_that_is_no_probability_is_refused_before_the_first_step(assets, tmp_path):
    settings = tiny.QUICK | {"critic_steps": 1, "critic_target": "goal", "max_new_tokens": 20}
    with pytest.raises(valuetree.ValuetreeError, match="goal_threshold"):
        valuetree.train_ppo(assets.gpt2, tiny.PROMPTS, tiny.vowels, tmp_path, **settings)
    assert not list(tmp_path.glob("checkpoints/step-*"))


def test_critic_steps_keep_the_target_that_they_began_with(train_flags, cli, tmp_path):
    train = ["train", *train_flags, "--output_dir", tmp_path, "--resume", "--critic_steps"]
    cli(*train, 1)
    for steps in (2, 3):
        assert "keeps the reward critic" in cli(*train, steps, "--critic_target", "goal").err
    assert open_checkpoint(tmp_path).manifest.critic.target == "reward"


def test_a_goal_critic_is_not_taken_for_another_goal(train_flags, assets, cli, tmp_path):
    goal = ["--critic_steps", 1, "--critic_target", "goal", "--output_dir", tmp_path / "a"]
    cli("train", *train_flags, *goal)
    assert "goal_threshold" in cli.fails(
        "train", *train_flags, *goal, "--resume", "--goal_threshold", 1
    )
    train = ["train", *train_flags, "--critic", tmp_path / "a", "--output_dir", tmp_path / "b"]
    reward = f"soft:classifier:{assets.classifier}"
    assert "another reward" in cli.fails(*train, "--reward", f"{reward}:negative")
    cli(*train, "--reward", f"{reward}:positive")


def test_a_further_fit_keeps_the_goal_critic_unless_asked(train_flags, cli, tmp_path):
    run = tmp_path / "run"
    cli("train", *train_flags, "--critic_steps", 1, "--critic_target", "goal", "--output_dir", run)
    fit = ["fit-critic", "--checkpoint", run, "--prompts", "demo:test/negative", "--limit", 4]
    fit += ["--steps", 1, "--episodes_per_step", 4, "--calibration_episodes", 4, "--overwrite"]
    cli(*fit, "--top_p", 1)
    record = open_checkpoint(run / "refit").manifest.critic
    assert (record.target, record.sampling["top_k"], record.defaults["branching"]) == (
        "goal",
        50,
        50,
    )
    for change in (["--critic_target", "reward"], ["--top_p", 0.9]):
        cli(*fit, *change)
        assert open_checkpoint(run / "refit").manifest.critic.target == "reward"


def test_decoding_takes_the_defaults_that_training_was_given(train_flags, assets, cli, tmp_path):
    defaults = {"strength": 2, "confidence": 0.7, "proxy_strength": 2.5}
    train = ["train", *train_flags, "--critic_steps", 1, "--critic_target", "goal"]
    cli(*train, "--decode_defaults", json.dumps(defaults), "--output_dir", tmp_path / "run")
    decoder = valuetree.Decoder(assets.amateur, proxy=tmp_path / "run")
    stored, given, weaker = (
        decoder.decode(tiny.PROMPTS, "guided", kl=True, **settings)
        for settings in ({}, defaults, defaults | {"proxy_strength": 1})
    )
    assert stored == given != weaker
    misspelt = ["--decode_defaults", '{"strenght": 2}', "--output_dir", tmp_path / "other"]
    assert "strength" in cli.fails(*train, *misspelt)
