"""Kills, signals, full disks and damaged files. KILLS=20 gives the long version."""

import errno
import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from tests.support import decoding, forks, tiny, training, victim
from valuetree.storage.checkpoints import checkpoints_in, open_checkpoint

KILLS = int(os.environ.get("KILLS", "4"))


@pytest.fixture(scope="module")
def start():
    started = []

    def launch(*arguments):
        started.append(forks.start(victim.run, arguments))
        return started[-1]

    yield launch
    for process in started:
        process.kill()


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.is_alive(), "it ended before the moment to stop it"
        assert time.monotonic() < deadline
        time.sleep(0.0005)


def lines(*paths):
    return sum(path.read_bytes().count(b"\n") for path in paths if path.exists())


def test_training_killed_at_random_moments_ends_as_an_unbroken_run(
    train_flags, cli, start, tmp_path
):
    steps, rng, run = 4 * KILLS + 8, random.Random(0), tmp_path / "killed"
    flags = [
        "train",
        *train_flags,
        "--steps",
        steps,
        "--lr_schedule",
        "linear",
        "--save_steps",
        2,
        "--resume",
    ]
    for kill in range(KILLS):
        before, process = lines(run / "metrics.jsonl"), start(*flags, "--output_dir", run)
        wait_until(lambda: lines(run / "metrics.jsonl") > before, process)  # noqa: B023
        if kill % 2:
            wait_until((run / "checkpoints/.writing/tokenizer").exists, process)
        time.sleep(rng.uniform(0, 0.01 if kill % 2 else 0.15))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        assert all(open_checkpoint(each) for each in checkpoints_in(run))
    cli(*flags, "--output_dir", run)
    cli(*flags, "--output_dir", tmp_path / "unbroken")
    torch.testing.assert_close(
        training.weights(run), training.weights(tmp_path / "unbroken"), atol=0, rtol=0
    )
    broken, unbroken = (
        [training.untimed(row) for row in tiny.rows(each / "metrics.jsonl")]
        for each in (run, tmp_path / "unbroken")
    )
    assert broken == unbroken
    assert [row["step"] for row in broken] == list(range(1, steps + 1))
    assert len(checkpoints_in(run)) == 2


def test_decoding_killed_at_random_moments_ends_with_the_same_rows(
    run, assets, cli, start, tmp_path
):
    flags = [
        "decode",
        "--checkpoint",
        run,
        "--prompts",
        assets.prompts,
        "--method",
        "mcts",
        "--samples",
        3 * KILLS,
        "--batch_size",
        3,
    ]
    rng, output = random.Random(0), tmp_path / "killed.jsonl"

    def saved():
        return lines(*tmp_path.glob("*.partial/*.jsonl"))

    for _ in range(KILLS):
        before, process = saved(), start(*flags, "--output", output)
        wait_until(lambda: saved() > before, process)  # noqa: B023
        time.sleep(rng.uniform(0, 0.05))
        process.kill()
        process.join()
        assert not output.exists()
    with next(tmp_path.glob("*.partial/*.jsonl")).open("a") as part:
        part.write('{"row": {"index": 6, "sam')
    assert "different seed" in cli.fails(*flags, "--output", output, "--seed", 1)
    done = saved()
    assert f"{done} of {21 * KILLS} rows are done" in cli(*flags, "--output", output).err
    cli(*flags, "--output", tmp_path / "unbroken.jsonl", "--batch_size", 64)
    assert output.read_text() == (tmp_path / "unbroken.jsonl").read_text()
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.parametrize("cause", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_exits(train_flags, start, tmp_path, cause):
    process = start(
        "train", *train_flags, "--steps", 10_000, "--save_steps", 10_000, "--output_dir", tmp_path
    )
    wait_until(lambda: lines(tmp_path / "metrics.jsonl") > 1, process)
    os.kill(process.pid, cause)
    process.join(60)
    assert process.exitcode == 128 + cause
    assert open_checkpoint(tmp_path).manifest.step == lines(tmp_path / "metrics.jsonl")


def test_a_file_from_before_a_setting_existed_counts_as_made_without_it(run, cli, tmp_path):
    decode = [
        "decode",
        "--checkpoint",
        run,
        "--prompt",
        "a",
        "--method",
        "guided",
        "--output",
        tmp_path / "out.jsonl",
    ]
    cli(*decode)
    meta = json.loads((tmp_path / "out.jsonl.meta.json").read_text())
    del meta["identity"]["top_p"]
    (tmp_path / "out.jsonl.meta.json").write_text(json.dumps(meta))
    assert "already finished" in cli(*decode).err
    assert "different top_p" in cli.fails(*decode, "--top_p", 0.5)


def test_no_run_is_overwritten_unasked_or_mixed(run, train_flags, cli, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    train = ["train", *train_flags, "--output_dir", copy]
    assert "already holds a run" in cli.fails(*train)
    assert "different kl_coef (was 0.05)" in cli.fails(*train, "--resume", "--kl_coef", 1)
    assert "different prompts" in cli.fails(*train, "--resume", "--limit", 2)
    assert "does not exist" in cli.fails(*train, "--overwrite", "--model", "./missing")
    assert tiny.rows(copy / "metrics.jsonl") == tiny.rows(run / "metrics.jsonl")
    cli(*train, "--overwrite", "--steps", 1)
    assert [path.name for path in checkpoints_in(copy)] == ["step-000001"]


def test_no_generations_are_overwritten_unasked_or_mixed(run, train_flags, assets, cli, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    train = ["train", *train_flags, "--output_dir", copy]
    output = tmp_path / "out.jsonl"
    decode = [
        "decode",
        "--checkpoint",
        copy,
        "--prompts",
        assets.prompts,
        "--method",
        "sample",
        "--output",
        output,
    ]
    output.write_text("mine")
    assert "--overwrite" in cli.fails(*decode)
    cli(*decode, "--overwrite")
    first = output.read_text()
    assert "already finished" in cli(*decode, "--batch_size", 2).err
    assert "different top_p" in cli.fails(*decode, "--top_p", 0.5)
    assert "different prompts" in cli.fails(*decode, "--offset", 1)
    cli(*train, "--resume", "--steps", 3)
    assert "different policy weights" in cli.fails(*decode)
    assert output.read_text() == first
    assert "is the prompt file" in cli.fails(*decode, "--prompts", output, "--overwrite")


def test_two_jobs_cannot_write_one_place(train_flags, assets, cli, tmp_path):
    with FileLock(tmp_path / ".lock"), FileLock(tmp_path / ".out.jsonl.lock"):
        assert "another job is writing" in cli.fails(
            "train", *train_flags, "--output_dir", tmp_path
        )
        assert "another job is writing" in cli.fails(
            "decode",
            "--model",
            assets.gpt2,
            "--prompt",
            "a",
            "--method",
            "greedy",
            "--output",
            tmp_path / "out.jsonl",
        )


def test_a_full_disk_is_named_and_loses_nothing(
    run, train_flags, assets, cli, tmp_path, monkeypatch
):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    copy = shutil.copytree(run, tmp_path / "run")
    train = [
        "train",
        *train_flags,
        "--output_dir",
        copy,
        "--resume",
        "--steps",
        3,
        "--keep_checkpoints",
        1,
    ]
    decode = [
        "decode",
        "--checkpoint",
        run,
        "--prompts",
        assets.prompts,
        "--method",
        "sample",
        "--output",
        tmp_path / "out.jsonl",
    ]
    with monkeypatch.context() as patch:
        patch.setattr("valuetree.train.models.actor_critic.save_file", full)
        patch.setattr(
            "valuetree.runtime.files.sync",
            lambda path: full() if path.name == ".out.jsonl.tmp" else None,
        )
        assert "No space left" in cli.fails(*train)
        assert "No space left" in cli.fails(*decode)
    assert decoding.probe(copy) == decoding.probe(run)
    cli(*train)
    assert "7 of 7 rows are done" in cli(*decode).err


def test_a_damaged_or_newer_file_is_named_and_earlier_checkpoints_load(
    train_flags, assets, cli, tmp_path
):
    cli("train", *train_flags, "--output_dir", tmp_path, "--save_steps", 1)
    first, last = checkpoints_in(tmp_path)
    decode = ["decode", "--prompt", "a", "--method", "mcts", "--checkpoint"]
    os.truncate(last / "critic/adapter_model.safetensors", 100)
    for command in (
        [*decode, tmp_path],
        ["train", *train_flags, "--output_dir", tmp_path, "--resume"],
    ):
        assert "has 100 bytes instead of" in (message := cli.fails(*command))
        assert f"fall back on {first.name}" in message
    cli(*decode, first, "--output", tmp_path / "out.jsonl")
    for path, command in [
        (first / "manifest.json", [*decode, first]),
        (Path(f"{tmp_path}/out.jsonl.meta.json"), ["evaluate", tmp_path / "out.jsonl"]),
    ]:
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
        assert "upgrade valuetree" in cli.fails(*command)
