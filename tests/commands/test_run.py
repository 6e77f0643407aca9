"""`valuetree run`."""

import gc
import json
import shutil

import pytest
import yaml
from peft import PeftModel
from safetensors.torch import load_file

from tests.support import training
from valuetree.config.layers import load_config, values_for
from valuetree.config.pipeline import plan_run
from valuetree.storage.checkpoints import open_checkpoint


@pytest.mark.parametrize("place", ["train", "run"])
def test_a_folder_that_only_training_needs_leaves_the_comparisons_prompts_alone(place):
    blank = {"prompts": "{prompts}/train.txt"}
    config = {
        "reward": "sentiment:positive",
        "train": {"model": "m"} | (blank if place == "train" else {}),
        "run": {"trainings": {"ppo": blank if place == "run" else {}}},
        "compare": {"prompts": "test.txt", "methods": [{"method": "sample"}]},
    }
    [training], comparison = plan_run(config, {"output_dir": "out", "prompts": "data"})
    assert "data/train.txt" in training.settings.prompts
    assert comparison.entries[0].decode.prompts == "test.txt"


def test_run_trains_sweeps_and_resumes(assets, cli, tmp_path):
    config = {
        "reward": f"classifier:{assets.classifier}:positive",
        "prompts": assets.prompts,
        "episodes_per_step": 4,
        "train": {"model": assets.gpt2, "steps": 1, "max_new_tokens": 4, "calibration_episodes": 4},
        "fit-critic": {"steps": 1},
        "run": {
            "trainings": {"short": {"refit": True}, "long": {"continues": "short", "steps": 3}}
        },
        "compare": {
            "fluency_model": assets.llama,
            "samples": 2,
            "baseline": "sample",
            "simulations": 4,
            "methods": [
                {"method": "sample"},
                {"name": "base", "method": "sample", "untrained": True},
                {"name": "longer", "method": "sample", "checkpoint": "{output_dir}/long"},
                {"method": "mcts", "critic": "refit", "branching": [2, 3], "c_puct": [1, 8]},
                {
                    "name": "other",
                    "method": "contrastive-decoding",
                    "model": assets.gpt2,
                    "amateur": assets.amateur,
                },
            ],
        },
    }
    (tmp_path / "my.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    command = [
        "run",
        "--config",
        tmp_path / "my.yaml",
        "--output_dir",
        tmp_path / "out",
        "--limit",
        3,
    ]
    first = cli(*command)
    results = json.loads((tmp_path / "out/results/results.json").read_text())["results"]
    assert [each["name"] for each in results[3:7]] == [
        f"mcts branching={k} c_puct={c}" for k in (2, 3) for c in (1, 8)
    ]
    assert results[3]["versus"]["reward"]["difference"] == pytest.approx(
        results[3]["reward"] - results[0]["reward"]
    )
    assert 0 < results[3]["rows_per_token"]["critic"] <= 4
    assert (results[0]["prompts"], results[0]["samples_per_prompt"]) == (3, 2)
    cli("train", "--config", tmp_path / "my.yaml", "--steps", 3, "--output_dir", tmp_path / "whole")
    assert all(
        weight.equal(training.weights(tmp_path / "whole")[name])
        for name, weight in training.weights(tmp_path / "out/long").items()
    )
    again = cli(*command)
    assert again.out == first.out
    assert again.err.count("already") == 3 + len(results)
    assert "different seed" in cli.fails(*command, "--seed", 1)


def test_a_later_training_of_a_run_starts_from_an_earlier_ones_critic(assets, cli, tmp_path):
    def config(critic):
        frozen = {"critic": critic, "critic_learning_rate": 0, "head_learning_rate": 0, "seed": 1}
        values = {
            "reward": f"classifier:{assets.classifier}:positive",
            "prompts": assets.prompts,
            "episodes_per_step": 4,
            "train": {
                "model": assets.gpt2,
                "steps": 1,
                "max_new_tokens": 4,
                "calibration_episodes": 4,
            },
            "run": {"trainings": {"first": {}, "second": frozen}},
            "compare": {"metrics": ["reward"], "methods": [{"method": "sample"}]},
        }
        (tmp_path / "my.yaml").write_text(yaml.safe_dump(values, sort_keys=False))
        return [
            "run",
            "--config",
            tmp_path / "my.yaml",
            "--output_dir",
            tmp_path / "out",
            "--limit",
            2,
        ]

    assert "frist" in cli.fails(*config("{output_dir}/frist"))
    assert not (tmp_path / "out/first").exists()
    cli(*config("{output_dir}/first"))
    first, second = (
        load_file(
            next((tmp_path / "out" / name).glob("checkpoints/*/critic/adapter_model.safetensors"))
        )
        for name in ("first", "second")
    )
    adapted = [name for name in first if "lora_B" in name]
    assert adapted
    assert all(first[name].any() and first[name].equal(second[name]) for name in adapted)
    stored = tmp_path / "out/second/config.yaml"
    assert "after step 1" in cli("train", "--config", stored, "--resume", "--steps", 2).err
    assert "critic" not in values_for("decode", load_config(str(stored)))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"method": "contrastive-decoding"}], "--amateur"),
        ([{"method": "mcts", "prompts": "absent.txt"}], "absent.txt"),
        (
            [
                {
                    "method": "mcts",
                    "simulations": list(range(1, 51)),
                    "branching": list(range(1, 51)),
                }
            ],
            "past the limit",
        ),
    ],
)
def test_run_checks_every_stage_before_it_trains(assets, cli, tmp_path, rows, message):
    config = {"prompts": assets.prompts, "reward": "degenerate", "train": {"model": assets.gpt2}}
    (tmp_path / "my.yaml").write_text(yaml.safe_dump(config | {"compare": {"methods": rows}}))
    assert message in cli.fails(
        "run", "--config", tmp_path / "my.yaml", "--output_dir", tmp_path / "out"
    )
    assert not (tmp_path / "out").exists()


def test_run_refuses_to_overwrite_what_it_needs_later(run, assets, cli, tmp_path):
    def fails(changes, *flags):
        config = {
            "prompts": assets.prompts,
            "reward": "degenerate",
            "train": {"model": assets.gpt2, "steps": 1},
            "compare": {"methods": [{"method": "sample"}]},
        }
        (tmp_path / "my.yaml").write_text(yaml.safe_dump(config | changes))
        return cli.fails("run", "--config", tmp_path / "my.yaml", "--output_dir", tmp_path, *flags)

    shutil.copytree(run, tmp_path / "ppo")
    row = {"method": "sample", "checkpoint": "{output_dir}/ppo/checkpoints/step-000002"}
    assert "would delete" in fails({"compare": {"methods": [row]}}, "--overwrite")
    shared = {
        "fit-critic": {"output_dir": str(tmp_path / "critic")},
        "run": {"trainings": {"a": {"refit": True}, "b": {"refit": True}}},
    }
    assert "two trainings would write" in fails(shared)


def test_a_continued_training_gets_its_own_copy_of_the_starting_model(run, assets, cli, tmp_path):
    start = {"model": open_checkpoint(run).policy, "steps": 1, "calibration_episodes": 4}
    config = {
        "prompts": assets.prompts,
        "reward": "degenerate",
        "train": start | {"episodes_per_step": 4, "max_new_tokens": 4},
        "run": {"trainings": {"short": {}, "long": {"continues": "short", "steps": 2}}},
        "compare": {"metrics": ["length"], "methods": [{"method": "sample"}]},
    }
    (tmp_path / "my.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    cli("run", "--config", tmp_path / "my.yaml", "--output_dir", tmp_path, "--limit", 1)
    shutil.rmtree(tmp_path / "short")
    long = open_checkpoint(tmp_path / "long")
    assert long.manifest.reference_model == "../../base"
    cli("decode", "--checkpoint", long.run, "--untrained", "--prompt", "a", "--method", "greedy")


def test_the_trainings_models_are_freed_before_the_comparison(assets, cli, tmp_path, monkeypatch):
    def adapted_models(*_):
        counts.append(sum(issubclass(type(each), PeftModel) for each in gc.get_objects()))

    sizes = {"steps": 1, "episodes_per_step": 4, "calibration_episodes": 4, "max_new_tokens": 2}
    config = {"prompts": assets.prompts, "reward": "degenerate", "methods": [{"method": "sample"}]}
    (tmp_path / "my.yaml").write_text(yaml.safe_dump(config | {"model": assets.gpt2} | sizes))
    monkeypatch.setattr("valuetree.commands.compare.run", adapted_models)
    counts = []
    gc.collect()
    adapted_models()
    gc.disable()
    try:
        cli("run", "--config", tmp_path / "my.yaml", "--output_dir", tmp_path / "out")
    finally:
        gc.enable()
    assert counts[1] == counts[0]
