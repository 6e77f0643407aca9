"""Two real processes over gloo on loopback: forked, launched as one machine, and as two."""

import json
import os
import subprocess
import sys

import pytest
import torch
import yaml

from tests.support import decoding, forks, ranks, tiny, training, victim
from tests.support.paths import ROOT

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback"),
    pytest.mark.xdist_group("launches"),
]


def launch(port, *arguments, machines=1, rank=0, config=None, **environment):
    options = f"--config_file {ROOT}/configs/accelerate/{config}" if config else "--multi_gpu"
    options += f" --num_processes 2 --num_machines {machines} --machine_rank {rank}"
    options += f" --main_process_ip 127.0.0.1 --main_process_port {port} --same_network"
    return subprocess.Popen(
        [
            sys.executable,
            "-m",
            "accelerate.commands.launch",
            *options.split(),
            *map(str, arguments),
        ],
        env=os.environ
        | {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    try:
        return process.communicate(timeout=200)[0]
    finally:
        process.terminate()


@pytest.fixture(scope="module")
def job(assets, train_flags, run, tmp_path_factory):
    """One launch runs all of these, since a launch takes longer than any of them."""
    folder = tmp_path_factory.mktemp("ranks")
    decode = [
        "decode",
        "--checkpoint",
        str(run),
        "--prompts",
        assets.prompts,
        "--method",
        "mcts",
        "--batch_size",
        "3",
    ]
    commands = {
        "train": [
            "train",
            *train_flags,
            "--output_dir",
            f"{folder}/train",
            "--episodes_per_step",
            "7",
            "--steps",
            "3",
        ],
        "seven": [*decode, "--output", f"{folder}/seven.jsonl"],
        "one": [*decode, "--limit", "1", "--output", f"{folder}/one.jsonl"],
    }
    (folder / "commands.json").write_text(json.dumps(commands))
    for status, log in forks.two_ranks(ranks.run, folder, logs=folder, WANDB_MODE="offline"):
        assert status == 0, log
    return folder, commands, [torch.load(folder / f"rank-{rank}.pt") for rank in (0, 1)]


def test_both_ranks_hold_the_same_weights_and_all_have_moved(job):
    _, _, (first, second) = job
    assert (first["world"], second["world"]) == ((0, 2), (1, 2))
    assert (len(first["sampled"]), len(second["sampled"])) == (4, 3)
    assert first["held for saving"] > second["held for saving"] == 0
    torch.testing.assert_close(first["after"], second["after"], atol=0, rtol=0)
    assert not [
        name
        for name, weight in first["before"].items()
        if name[-3:] not in ("ean", "std", "art", "tre") and weight.equal(first["after"][name])
    ]


def test_an_update_on_two_processes_equals_the_update_on_one(job):
    _, _, (first, _) = job
    assert max(gradient.abs().max() for gradient in first["gradients"]) > 0.01
    torch.testing.assert_close(first["gradients"], first["gradients alone"], atol=1e-5, rtol=1e-3)
    by_position = (first[name].pop("held_out_explained_variance") for name in ("row", "row alone"))
    assert next(by_position) == pytest.approx(next(by_position), abs=2e-3)
    assert first["row"] == pytest.approx(first["row alone"], abs=1e-5)


def test_empty_completions_on_one_rank_and_a_reward_that_fails_on_one(job):
    _, _, (first, second) = job
    assert first["lengths"] == second["lengths"] == [5, 1] * 4
    assert first["error"] == second["error"]
    assert "returned nan" in first["error"]


def test_two_processes_train_what_one_would_and_one_loads_it(job, cli, tmp_path):
    folder, commands, _ = job
    cli(*commands["train"], "--output_dir", tmp_path)
    assert decoding.probe(folder / "train") == pytest.approx(decoding.probe(tmp_path), abs=5e-3)
    assert [row["step"] for row in tiny.rows(folder / "train/metrics.jsonl")] == [1, 2, 3]
    assert len(list(folder.glob("train/wandb/offline-run-*"))) == 1


def test_rows_are_whole_in_order_and_those_of_one_process(job, cli, tmp_path):
    folder, commands, _ = job
    cli(*commands["seven"], "--output", tmp_path / "alone.jsonl", "--batch_size", 64)
    assert [row["prompt"] for row in tiny.rows(folder / "seven.jsonl")] == tiny.PROMPTS
    assert tiny.rows(folder / "seven.jsonl") == tiny.rows(tmp_path / "alone.jsonl")
    assert tiny.rows(folder / "one.jsonl") == tiny.rows(tmp_path / "alone.jsonl")[:1]


def test_a_death_is_noticed_and_two_machines_resume_the_job(assets, tmp_path, cli):
    (tmp_path / "mortal.py").write_text(
        "import os, pathlib\n"
        "def reward(completions):\n"
        "    flag = pathlib.Path(__file__).with_name('armed')\n"
        "    saved = any(flag.parent.glob('out/ppo/*/step-*'))\n"
        "    if os.environ['RANK'] == '1' and flag.exists() and saved:\n"
        "        flag.unlink()\n"
        "        os.kill(os.getpid(), 9)\n"
        "    return list(map(len, completions))\n"
    )
    train = {
        "model": assets.gpt2,
        "steps": 3,
        "save_steps": 1,
        "episodes_per_step": 4,
        "calibration_episodes": 4,
        "max_new_tokens": 4,
    }
    compare = {"fluency_model": assets.gpt2, "methods": [{"method": ["sample", "mcts"]}]}
    (tmp_path / "my.yaml").write_text(
        yaml.safe_dump(
            {
                "reward": f"{tmp_path}/mortal.py:reward",
                "prompts": assets.prompts,
                "train": train,
                "compare": compare,
            }
        )
    )
    (tmp_path / "armed").touch()

    command = ["run", "--config", tmp_path / "my.yaml", "--output_dir", tmp_path / "out"]
    (code, output), _ = forks.two_ranks(victim.run, command, logs=tmp_path)
    assert code != 0
    assert "error: another process of this job died" in output
    assert decoding.probe(tmp_path / "out/ppo")

    port = forks.free_port()
    machines = [launch(port, "-m", "valuetree", *command, machines=2, rank=rank) for rank in (0, 1)]
    (output, code), (_, other_code) = [(finish(each), each.returncode) for each in machines]
    assert (code, other_code) == (0, 0), output
    assert "after step 1" in output
    assert (
        json.loads((tmp_path / "out/results/generations/mcts.jsonl.meta.json").read_text())[
            "processes"
        ]
        == 2
    )
    assert [
        each["prompts"]
        for each in json.loads((tmp_path / "out/results/results.json").read_text())["results"]
    ] == [
        7,
        7,
    ]


@pytest.mark.parametrize("plugin", ["FSDP", "DEEPSPEED"])
def test_other_kinds_of_sharding_are_pointed_to_fsdp2(
    train_flags, cli, tmp_path, monkeypatch, plugin
):
    monkeypatch.setenv(f"ACCELERATE_USE_{plugin}", "true")
    assert "fsdp2.yaml" in cli.fails("train", *train_flags, "--output_dir", tmp_path)


def test_fsdp2_shards_equals_one_process_resumes_and_opens_in_one(
    train_flags, assets, cli, tmp_path
):
    (tmp_path / "late.py").write_text(
        "import os\ndef reward(completions, trainer_state):\n"
        "    countdown = trainer_state.global_step + int(os.environ['RANK']) - 3\n"
        "    return [1 / countdown] * len(completions)\n"
    )
    # With seven episodes, one at a time, the processes have different numbers of passes to make.
    train = [
        "train",
        *train_flags,
        "--episodes_per_step",
        "7",
        "--batch_size",
        "1",
        "--dtype",
        "float32",
        "--resume",
    ]
    kinds = {
        "lora": [*train, "--critic_steps", "1", "--value_lam", "0.9"],
        "full": [
            *train,
            "--model",
            assets.llama,
            "--lora",
            "false",
            "--learning_rate",
            "1e-3",
            "--gradient_checkpointing",
        ],
    }
    commands = [[*flags, "--output_dir", f"{tmp_path}/{name}"] for name, flags in kinds.items()]
    commands += [
        [*kinds["full"], "--output_dir", f"{tmp_path}/parts", "--steps", steps] for steps in "12"
    ]
    commands += [
        [
            *train,
            "--output_dir",
            f"{tmp_path}/late",
            "--steps",
            "5",
            "--reward",
            f"{tmp_path}/late.py:reward",
        ]
    ]
    (tmp_path / "commands.json").write_text(json.dumps(commands))
    process = launch(
        forks.free_port(), "-m", "tests.support.sharded_ranks", tmp_path, config="fsdp2.yaml"
    )
    output = finish(process)
    assert process.returncode == 0, output
    for rank in (0, 1):
        assert json.loads((tmp_path / f"held-{rank}.json").read_text()) == [0.5, 0.5, 0.5]
        assert json.loads((tmp_path / f"statuses-{rank}.json").read_text()) == [0, 0, 0, 0, 1], (
            output
        )
    assert (tmp_path / "late/checkpoints/step-000002").exists()
    torch.testing.assert_close(
        training.weights(tmp_path / "parts"), training.weights(tmp_path / "full"), atol=0, rtol=0
    )
    for name, flags in kinds.items():
        cli(*flags, "--output_dir", tmp_path / f"{name}-alone")
        sharded, alone = (
            training.weights(tmp_path / name),
            training.weights(tmp_path / f"{name}-alone"),
        )
        moments = [
            key for key in alone if key.endswith("exp_avg")
        ]  # Unlike Adam's steps, they show a wrong scale.
        assert sharded.keys() == alone.keys()
        torch.testing.assert_close(
            [sharded[key] for key in moments], [alone[key] for key in moments], atol=2e-4, rtol=0.02
        )
        assert decoding.probe(tmp_path / name) == pytest.approx(
            decoding.probe(tmp_path / f"{name}-alone"), abs=5e-3
        )
