"""The package works from outside the checkout, presets and prompts included."""

import os
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

SCRIPT = """
import sys
# Without the editable install's finder, a folder that the wheel lacks is not found in the checkout.
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
from valuetree import cli
assert "site" in cli.__file__.split("/"), cli.__file__
model, reward = sys.argv[1:]
small = "--limit 2 --max_new_tokens 2 --config demo".split()
short = "--steps 1 --critic_steps 1 --output_dir run".split()
assert cli.main(["train", *small, "--model", model, "--reward", reward, *short]) == 0
where = "--checkpoint run --output_dir run/results --metrics length".split()
assert cli.main(["compare", *small, "--reward", reward, *where]) == 0
"""


@pytest.mark.xdist_group("browser")  # Away from the slow launches.
def test_a_wheel_trains_and_decodes_elsewhere(assets, tmp_path):
    # It is built from the sdist, so that nothing stale gets in.
    build = [sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT]
    subprocess.run(build, check=True, capture_output=True, cwd=tmp_path)
    [wheel] = (tmp_path / "dist").glob("*.whl")
    site = tmp_path / "site"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, wheel]
    subprocess.run(install, check=True, capture_output=True)
    (tmp_path / "train.py").write_text("raise SystemExit('a user file was imported')")
    command = [
        sys.executable,
        "-c",
        SCRIPT,
        assets.gpt2,
        f"classifier:{assets.classifier}:positive",
    ]
    environment = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert "PPO-MCTS" in done.stdout
    assert (site / "valuetree/configs/papers/paper.yaml").exists()
    assert (tmp_path / "run/results/report.html").exists()
