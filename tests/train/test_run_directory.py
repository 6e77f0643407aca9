"""Nothing finished is lost, and nothing of the user's is removed."""

import json
import re
import shutil
import signal
import weakref

import pytest
import torch

import valuetree
from tests.support import decoding, forks, tiny, victim
from tests.support.paths import ROOT
from valuetree.commands import compare
from valuetree.plan import stored_scale
from valuetree.rewards.specs import load_reward
from valuetree.runtime.collector import collector_paused
from valuetree.runtime.settings import Runtime
from valuetree.storage import runs
from valuetree.storage.checkpoints import checkpoints_in, open_checkpoint
from valuetree.train import loop, losses
from valuetree.train.models.optimizer import Optimizer


def contents(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def test_overwrite_removes_only_ours_and_only_once_the_new_run_is_safe(
    run, train_flags, cli, tmp_path
):
    folder = shutil.copytree(run, tmp_path / "run")
    (folder / "checkpoints/notes.txt").write_text("mine")
    (tmp_path / "typo.py").write_text("def reward(completions):\n    return lenn(completions)\n")
    flags, before = ["train", *train_flags, "--output_dir", folder, "--overwrite"], contents(folder)
    assert "NameError" in cli.fails(*flags, "--reward", f"{tmp_path}/typo.py:reward")
    assert "would delete" in cli.fails(*flags, "--model", open_checkpoint(folder).policy)
    assert contents(folder) == before
    cli(*flags, "--steps", 1)
    assert [path.name for path in checkpoints_in(folder)] == ["step-000001"]
    assert len(tiny.rows(folder / "metrics.jsonl")) == 1
    assert (folder / "checkpoints/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("command", "name"), [("train", "config.yaml"), ("compare", "results.json")]
)
def test_a_file_of_the_users_under_one_of_our_names_is_kept(
    run, train_flags, cli, tmp_path, command, name
):
    (tmp_path / name).write_text("mine")
    flags = train_flags if command == "train" else ["--config", "demo", "--checkpoint", run]
    assert f"your {tmp_path / name}" in cli.fails(
        command, *flags, "--output_dir", tmp_path, "--overwrite"
    )
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize(
    ("fault", "status"),
    [("1 / 0", 1), ("os.kill(os.getpid(), 15); time.sleep(100)", 128 + signal.SIGTERM)],
)
def test_a_reward_that_fails_or_hangs_leaves_the_finished_steps_saved(
    train_flags, cli, tmp_path, fault, status
):
    (tmp_path / "late.py").write_text(
        "import os, time\ndef reward(completions, trainer_state):\n"
        "    if trainer_state.global_step == 3:\n"
        f"        {fault}\n    return list(map(len, completions))\n"
    )
    flags = [
        *train_flags,
        "--reward",
        f"{tmp_path}/late.py:reward",
        "--steps",
        9,
        "--output_dir",
        tmp_path / "run",
    ]
    assert "saved at step 3" in cli("train", *flags, expected=status).err
    assert open_checkpoint(tmp_path / "run").manifest.step == 3


@pytest.mark.parametrize("command", ["train", "fit-critic"])
@pytest.mark.parametrize("fault", ["full disk", "place taken"])
def test_a_save_that_fails_keeps_the_weights_and_says_where(
    train_flags, run, assets, cli, tmp_path, monkeypatch, command, fault
):
    folder = tmp_path / "run"
    place = folder / "checkpoints/step-000001"
    write_json = runs.write_json

    def failing(path, *arguments):
        if fault == "place taken":
            (place / "theirs").mkdir(parents=True, exist_ok=True)
        elif path.is_relative_to(folder):
            raise OSError("No space left on device")
        write_json(path, *arguments)

    monkeypatch.setattr(runs, "write_json", failing)
    monkeypatch.setattr(runs, "gettempdir", lambda: tmp_path)
    refit = ["--checkpoint", run, "--prompts", assets.prompts, "--episodes_per_step", 4]
    flags = train_flags if command == "train" else refit
    error = cli.fails(command, *flags, "--steps", 1, "--output_dir", folder)
    [rescued] = tmp_path.rglob("rescued-*")
    assert f"whole in {rescued}: move it to {place}" in error
    shutil.rmtree(place, ignore_errors=True)
    rescued.rename(place)
    assert decoding.probe(folder)


def test_a_checkpoint_that_cannot_be_pruned_stops_no_training(
    train_flags, cli, tmp_path, monkeypatch
):
    def refuse(path):
        raise PermissionError(path)

    monkeypatch.setattr(runs, "discard", refuse)
    flags = ["--save_steps", 1, "--keep_checkpoints", 1, "--steps", 3, "--output_dir", tmp_path]
    assert "were not pruned" in cli("train", *train_flags, *flags).err
    assert open_checkpoint(tmp_path).manifest.step == 3


def test_a_closed_log_is_no_success(train_flags, tmp_path):
    arguments = ["train", *train_flags, "--output_dir", tmp_path]
    assert forks.status(forks.start(victim.with_its_log_closed, arguments)) == 141


def test_an_edited_reward_warns_on_resume_and_loses_its_stored_scale(train_flags, cli, tmp_path):
    file, spec = tmp_path / "mine.py", f"{tmp_path}/mine.py:reward"
    flags = ["train", *train_flags, "--reward", spec, "--output_dir", tmp_path / "run", "--resume"]
    file.write_text("def reward(completions):\n    return list(map(len, completions))\n")
    cli(*flags)
    assert "has changed" not in cli(*flags, "--steps", 3).err
    assert stored_scale(open_checkpoint(tmp_path / "run"), load_reward(spec, Runtime()))
    file.write_text("def reward(completions):\n    return [-len(each) for each in completions]\n")
    assert not stored_scale(open_checkpoint(tmp_path / "run"), load_reward(spec, Runtime()))
    assert "has changed since step 3" in cli(*flags, "--steps", 4).err


def test_more_steps_on_a_linear_schedule_never_raise_the_rate(
    train_flags, cli, tmp_path, monkeypatch
):
    shares = []
    monkeypatch.setattr(Optimizer, "set_rates", lambda self, share: shares.append(share))
    for steps in (2, 5):
        cli(
            "train",
            *train_flags,
            "--lr_schedule",
            "linear",
            "--steps",
            steps,
            "--resume",
            "--output_dir",
            tmp_path,
        )
    assert shares == pytest.approx([1, 0.5, 0.375, 0.25, 0.125])


def test_running_out_of_memory_names_the_flag(assets, cli, monkeypatch):
    monkeypatch.setattr(
        "valuetree.decode.engine.engine.Engine.step",
        lambda *_: torch.empty(2**60, dtype=torch.uint8),
    )
    assert "--batch_size" in cli.fails(
        "decode", "--model", assets.gpt2, "--prompt", "a", "--method", "sample"
    )


def test_an_update_that_fails_before_it_moves_a_weight_leaves_the_last_step_saved(
    assets, tmp_path, monkeypatch
):
    step = Optimizer.step

    def failing(self, groups):
        return torch.empty(2**60, dtype=torch.uint8) if self.count == 8 else step(self, groups)

    monkeypatch.setattr(Optimizer, "step", failing)
    with pytest.raises(valuetree.ValuetreeError, match=r"(?s)out of memory.*saved at step 1"):
        valuetree.train_ppo(assets.gpt2, tiny.PROMPTS, tiny.vowels, tmp_path, **tiny.QUICK)
    assert open_checkpoint(tmp_path).manifest.step == 1


def test_gradients_that_overflow_are_never_saved(assets, tmp_path, monkeypatch):
    monkeypatch.setattr(losses, "whiten", lambda advantages, mask: advantages / 0)
    with pytest.raises(valuetree.ValuetreeError, match="overflowed at step 1"):
        valuetree.train_ppo(assets.gpt2, tiny.PROMPTS, tiny.vowels, tmp_path, **tiny.QUICK)
    assert not checkpoints_in(tmp_path)


def test_run_frees_its_training_before_it_compares_and_says_where_that_is(
    assets, cli, tmp_path, monkeypatch
):
    alive = weakref.WeakSet()
    calibrate = loop.calibrate
    monkeypatch.setattr(loop, "calibrate", lambda stage: (alive.add(stage), calibrate(stage)))

    def comparing(checked):
        raise valuetree.ValuetreeError(f"{len(alive)} are alive")

    monkeypatch.setattr(compare, "run", comparing)
    config = {"reward": "degenerate", "prompts": assets.prompts}
    config["train"] = tiny.QUICK | {"model": assets.gpt2, "steps": 1}
    config["compare"] = {"metrics": ["length"], "methods": [{"method": "sample"}]}
    (tmp_path / "my.yaml").write_text(json.dumps(config))
    with collector_paused():
        flags = ["--config", tmp_path / "my.yaml", "--output_dir", tmp_path / "out"]
        said = cli("run", *flags, expected=1).err
    assert said.splitlines()[-2:] == [
        f"{tmp_path / 'out/ppo'} is trained and saved",
        "error: 0 are alive",
    ]


def test_each_example_of_a_launch_leaves_time_for_the_last_save():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("configs/accelerate/*")]
    lines = [line for page in pages for line in page.read_text().splitlines()]
    launches = [line for line in lines if re.search("(?<!`)accelerate launch", line)]
    assert len(launches) >= 4
    assert all("TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600" in line for line in launches)
