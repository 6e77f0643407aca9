"""What a training takes over from other runs, and that it outlives them."""

import json
import shutil

import pytest
from filelock import FileLock

import valuetree
from tests.support import decoding, tiny
from valuetree.storage.checkpoints import checkpoints_in, open_checkpoint

SHORT = {"steps": 1, "episodes_per_step": 4, "calibration_episodes": 4, "max_new_tokens": 4}
FROZEN = SHORT | {"critic_learning_rate": 0, "head_learning_rate": 0}


def train(model, folder, **changes):
    return valuetree.train_ppo(model, tiny.PROMPTS, tiny.vowels, folder, **SHORT | changes)


def train_in_memory(folder, seed=0, **changes):
    return train(tiny.language_model("gpt2", seed), folder, tokenizer=tiny.tokenizer(), **changes)


def test_a_refit_outlives_the_pruning_of_its_source(run, tmp_path):
    source = shutil.copytree(run, tmp_path / "run")

    def pruning(completions):
        shutil.rmtree(source / "checkpoints", ignore_errors=True)
        return tiny.vowels(completions)

    refit = valuetree.fit_critic(source, tiny.PROMPTS, pruning, **SHORT)
    assert decoding.probe(refit)[0] == decoding.probe(run)[0]
    assert not (refit / ".policy").exists()


def test_a_run_outlives_the_run_that_it_started_from(tmp_path):
    first = train_in_memory(tmp_path / "first")
    policy = open_checkpoint(first).policy
    second = train(policy, tmp_path / "second")
    expected = decoding.probe(second)
    untrained = valuetree.Decoder(first).generate(["a"])
    train_in_memory(first, seed=1, overwrite=True, steps=2)
    assert [path.name for path in first.glob("base*")] == ["base-2"]
    assert decoding.probe(second) == expected
    reference = open_checkpoint(second).resolve(open_checkpoint(second).manifest.reference_model)
    train(policy, second, resume=True, steps=2)
    assert open_checkpoint(second).manifest.step == 2
    third = train(open_checkpoint(second).policy, tmp_path / "third", learning_rate=0)
    assert decoding.probe(third)[0] == pytest.approx(decoding.probe(second)[0], abs=1e-5)
    assert valuetree.Decoder(reference).generate(["a"], max_new_tokens=4) == untrained


def test_a_refit_moves_with_its_run_and_leaves_its_base_alone(tmp_path):
    run = train_in_memory(tmp_path / "run")
    for _ in range(2):
        refit = valuetree.fit_critic(run, tiny.PROMPTS, tiny.vowels, overwrite=True, **SHORT)
    expected = decoding.probe(refit)
    moved = run.rename(tmp_path / "moved")
    assert decoding.probe(moved / "refit") == expected
    # Format 2 named the base by where it was.
    path = checkpoints_in(moved / "refit")[-1] / "manifest.json"
    absolute = dict.fromkeys(["base_model", "reference_model"], str(run / "base"))
    path.write_text(json.dumps(json.loads(path.read_text()) | absolute))
    assert decoding.probe(moved / "refit") == expected
    with FileLock(moved / "refit/.lock"), pytest.raises(valuetree.ValuetreeError, match="another"):
        train_in_memory(moved, overwrite=True)
    assert decoding.probe(moved / "refit") == expected


def test_a_refit_keeps_what_it_can_of_the_critic_and_says_what_it_cannot(assets, tmp_path, capsys):
    file = tmp_path / "mine.py"
    file.write_text("def f(completions):\n    return [len(set(text)) for text in completions]\n")
    spec = f"{file}:f"
    run = valuetree.train_ppo(assets.gpt2, tiny.PROMPTS, spec, tmp_path / "run", **SHORT)
    value = decoding.probe(run)[1]
    assert abs(value) > 1e-4

    def refit(reward):
        capsys.readouterr()
        folder = valuetree.fit_critic(run, tiny.PROMPTS, reward, overwrite=True, **FROZEN)
        return decoding.probe(folder)[1], capsys.readouterr().err

    doubled, log = refit(f"2*{spec}")
    assert doubled == pytest.approx(2 * value, abs=1e-5)
    assert "warning: the r" not in log
    negated, log = refit(f"-{spec}")
    assert negated == 0
    assert "starts from nothing" in log
    file.write_text(file.read_text() + "# A comment.\n")
    kept, log = refit(spec)
    assert kept == pytest.approx(value, abs=1e-5)
    assert "has changed" in log
