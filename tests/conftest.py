import os

os.environ |= {
    "WANDB_MODE": "disabled",  # The tests of tracking turn it on, offline.
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}

import atexit
import gc
import json
from pathlib import Path
from types import SimpleNamespace

import hypothesis
import pytest

from tests.support import tiny
from tests.support.flags import overriding
from valuetree import train_ppo
from valuetree.cli import main
from valuetree.decode.methods import registry

gc.freeze()  # Or each full collection would visit all of torch and transformers.
atexit.register(gc.unfreeze)  # Or Triton reports its frozen objects as leaks, over the summary.
collect_ignore = ["servers"]  # `make test-servers` installs what those need, and runs them.

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def assets(tmp_path_factory):
    """Folders of tiny random models, and a prompt file."""
    root = tmp_path_factory.mktemp("assets")
    models = {
        "gpt2": tiny.language_model("gpt2"),
        "llama": tiny.language_model("llama"),
        "amateur": tiny.language_model("gpt2", 1),
    }
    paths = {name: tiny.save(model, root / name) for name, model in models.items()}
    paths["classifier"] = tiny.save_bert(root / "classifier", ["NEGATIVE", "POSITIVE"])
    (root / "prompts.txt").write_text("\n".join(tiny.PROMPTS))
    return SimpleNamespace(**paths, prompts=str(root / "prompts.txt"))


@pytest.fixture(scope="session")
def train_flags(assets):
    flags = f"--model {assets.gpt2} --prompts {assets.prompts}"
    flags += f" --reward classifier:{assets.classifier}:positive --learning_rate 1e-2"
    flags += " --steps 2 --episodes_per_step 8 --max_new_tokens 5 --calibration_episodes 8"
    return flags.split()


@pytest.fixture(scope="session")
def run(train_flags, tmp_path_factory):
    """A finished run of two steps. Tests must not change it."""
    folder = tmp_path_factory.mktemp("run")
    assert main(["train", *train_flags, "--output_dir", str(folder)]) == 0
    return folder


@pytest.fixture(scope="session")
def two_part_run(assets, tmp_path_factory):
    """A run whose critic has learnt to count vowels, and spaces against them."""
    steps = {"steps": 1, "critic_steps": 50, "episodes_per_step": 64, "batch_size": 64}
    sampling = {"samples_per_prompt": 4, "max_new_tokens": 3, "ban_eos": True}
    rates = {"head_learning_rate": 1e-2, "critic_learning_rate": 5e-3, "lr_schedule": "linear"}
    reward = {tiny.vowels: 1, tiny.spaces: -0.5}
    folder = tmp_path_factory.mktemp("two-parts")
    return train_ppo(assets.llama, tiny.PROMPTS, reward, folder, **steps, **sampling, **rates)


@pytest.fixture(scope="session")
def goal_run(assets, tmp_path_factory):
    """A run with a goal critic, which never ends a text early."""
    settings = {"critic_steps": 2, "critic_target": "goal", "goal_threshold": 1, "ban_eos": True}
    folder = tmp_path_factory.mktemp("goal")
    return train_ppo(assets.gpt2, tiny.PROMPTS, tiny.vowels, folder, **tiny.QUICK | settings)


@pytest.fixture(autouse=True)
def no_methods_of_earlier_tests():
    """A process remembers the users' methods that it has loaded."""
    registry._own.clear()


@pytest.fixture
def cli(capsys):
    """Runs a command that must succeed. `cli.fails` returns the error of one that must not."""

    def call(*arguments, expected=0):
        capsys.readouterr()
        code = main(overriding(arguments))
        captured = capsys.readouterr()
        assert code == expected, captured.err
        return captured

    def fails(*arguments):
        last = call(*arguments, expected=1).err.splitlines()[-1]
        assert last.startswith("error: ")
        return last

    call.fails = fails
    call.json = lambda *arguments: json.loads(call(*arguments, "--json").out)
    return call


@pytest.fixture
def public_data():
    folder = Path(os.environ.get("VALUETREE_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the public benchmark files are absent; VALUETREE_DATA names their folder")
    return folder
