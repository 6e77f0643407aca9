"""Held-out figures, and starting from a critic."""

import json
import shutil

import pytest
import torch

import valuetree
from tests.support import decoding, tiny, training
from valuetree.config.layers import values_for
from valuetree.storage.checkpoints import checkpoints_in, open_checkpoint


def test_evaluation_leaves_training_as_it_was_and_keeps_the_best_checkpoint(
    assets, tmp_path, capsys
):
    def reward(completions, prompts, trainer_state):
        bonus = 9 * (prompts[0] == "held out" and trainer_state.global_step == 1)
        return [score + bonus for score in tiny.vowels(completions)]

    settings = tiny.QUICK | {
        "steps": 4,
        "critic_steps": 1,
        "keep_checkpoints": 1,
        "goal_threshold": 1,
        "chat": False,
    }
    plain = valuetree.train_ppo(assets.gpt2, tiny.PROMPTS, reward, tmp_path / "plain", **settings)
    held_out = {"eval_prompts": ["held out"] * 3, "eval_steps": 2}
    run = valuetree.train_ppo(
        assets.gpt2, tiny.PROMPTS, reward, tmp_path / "run", **settings, **held_out
    )
    torch.testing.assert_close(training.weights(run), training.weights(plain), atol=0, rtol=0)
    rows = tiny.rows(run / "metrics.jsonl")
    assert [row["step"] for row in rows if "eval/reward" in row] == [2, 4, 5]
    assert (rows[1]["eval/goal_rate"], rows[1]["eval/samples"][0]["prompt"]) == (100, "held out")
    assert rows[3]["eval/kl"] == rows[4]["eval/kl"] != 0
    assert [path.name for path in checkpoints_in(run)] == ["step-000002", "step-000005"]
    assert decoding.probe(run / "best") == decoding.probe(run / "checkpoints/step-000002")
    assert "before training: eval/reward" in capsys.readouterr().err
    with pytest.raises(valuetree.ValuetreeError, match="eval_prompts"):
        valuetree.Decoder(plain / "best")


def test_training_starts_from_a_critic_even_one_on_another_model(
    run, train_flags, assets, cli, tmp_path
):
    flags = [
        "train",
        *train_flags,
        "--model",
        assets.llama,
        "--critic",
        run,
        "--output_dir",
        tmp_path / "run",
    ]
    assert "another reward" in cli.fails(*flags, "--reward", "degenerate")
    cli(*flags, "--critic_learning_rate", 0, "--head_learning_rate", 0)
    assert decoding.probe(tmp_path / "run")[1] == pytest.approx(decoding.probe(run)[1], abs=1e-5)
    assert (
        open_checkpoint(tmp_path / "run").manifest.reward_parts
        == open_checkpoint(run).manifest.reward_parts
    )
    assert values_for("train", {"critic": "refit"}) == {}


def scripted(*by_step):
    """A reward that gives the held-out texts of each step a set score, or raises it."""

    def reward(completions, prompts, trainer_state):
        if prompts[0] in tiny.PROMPTS:
            return tiny.vowels(completions)
        score = by_step[trainer_state.global_step]
        if isinstance(score, Exception):
            raise score
        return [score] * len(completions)

    return reward


def train(assets, folder, reward, **changes):
    held_out = {"eval_prompts": ["held out"], "eval_steps": 1, "keep_checkpoints": 1}
    valuetree.train_ppo(
        assets.gpt2, tiny.PROMPTS, reward, folder, **tiny.QUICK | held_out | changes
    )
    return [open_checkpoint(path).manifest.step for path in checkpoints_in(folder)]


def best_step(run):
    return open_checkpoint(run / "best").manifest.step


def test_a_step_with_no_scores_is_not_the_best(assets, tmp_path):
    assert train(assets, tmp_path, scripted(-5, None)) == [1, 2]
    assert best_step(tmp_path) == 1


def test_the_best_outlives_critic_steps_and_other_held_out_prompts(assets, tmp_path):
    reward = scripted(9, 1, 2, 2)
    train(assets, tmp_path, reward)
    other = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-other"))
    unwatched = {"eval_prompts": None, "eval_steps": 10}
    assert train(assets, tmp_path, reward, resume=True, critic_steps=1, **unwatched) == [1, 3]
    assert best_step(tmp_path) == 1
    assert train(assets, other, reward, resume=True, steps=3, eval_prompts=["new"]) == [1, 3]
    assert best_step(other) == 3


def test_a_best_that_was_ranked_by_its_raw_reward_is_kept(assets, tmp_path):
    reward = scripted(3, 1, 9)
    train(assets, tmp_path, reward)
    for path in tmp_path.glob("checkpoints/*/manifest.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"eval_parts": None}))
    assert best_step(tmp_path) == 1
    assert train(assets, tmp_path, reward, resume=True, steps=3) == [1, 3]


@pytest.mark.parametrize("steps", [2, 3])
def test_an_interrupted_evaluation_is_done_again(assets, tmp_path, steps):
    with pytest.raises(valuetree.ValuetreeError, match="offline"):
        train(assets, tmp_path, scripted(1, OSError("offline")), steps=steps)
    assert best_step(tmp_path) == 1
    train(assets, tmp_path, scripted(1, 9, 2), steps=steps, resume=True)
    assert best_step(tmp_path) == 2
    logged = [row["eval/reward"] for row in tiny.rows(tmp_path / "metrics.jsonl")]
    assert logged == [1, 9, 2][:steps]


def test_the_last_step_is_on_disk_before_its_evaluation_begins(assets, tmp_path):
    saved = []

    def reward(completions, prompts):
        if prompts[0] not in tiny.PROMPTS:
            saved.append(len(checkpoints_in(tmp_path)))
        return tiny.vowels(completions)

    train(assets, tmp_path, reward, steps=1)
    assert saved == [0, 1]
