"""The whole product on the simulated GPU, with neither wandb nor plotly."""

import json
import os
import subprocess
import sys

import pytest
from torch.utils import backend_registration

from tests.support import families

FAMILIES = list(families.TREE) if os.environ.get("FAMILIES") == "all" else ["gpt2", "gpt_oss"]
pytestmark = [
    pytest.mark.xdist_group("simulated GPU"),
    pytest.mark.skipif(
        not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
        reason="this torch cannot simulate a device",
    ),
]


@pytest.fixture(scope="module")
def found(request, tmp_path_factory):
    """What a part of `on_sim` found. One process runs the parts of all the selected tests."""
    marks = [mark for item in request.session.items for mark in item.iter_markers("on_sim")]
    parts = dict.fromkeys(mark.args[0] for mark in marks)
    folder = tmp_path_factory.mktemp("sim")
    command = [sys.executable, "-m", "tests.support.on_sim", folder, *parts]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )

    def read(part):
        path = folder / f"{part}.json"
        assert path.exists(), done.stderr
        return json.loads(path.read_text())

    read.output = done.stdout
    return read


@pytest.mark.on_sim("memory")
def test_roles_share_the_weights_and_a_split_model_is_right(found):
    memory = found("memory")
    assert 1 <= memory["weights"] <= 1.2
    assert memory["rows"][0] == memory["rows"][1]
    assert memory["budget"] == 5
    assert max(memory["split"]) < 1e-4


@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=pytest.mark.on_sim(each)) for each in FAMILIES]
)
def test_a_family_trains_and_decodes_from_graphs_as_on_the_cpu(family, found):
    cpu, sim = found(family).values()
    assert sim["training"]["result"] == pytest.approx(cpu["training"]["result"], abs=2e-3)
    for method in ("guided", "mcts"):
        assert sim[method]["result"] == cpu[method]["result"]
    for work in sim.values():
        assert work["replays"] == work["passes"] > 0


@pytest.mark.on_sim("launches")
def test_a_guided_token_takes_few_operations_at_any_depth_and_one_wait(found):
    shallow, deeper = found("launches")
    assert shallow == deeper
    assert 0 < deeper["launches"] <= deeper["operations"] <= 200
    assert (deeper["waits"], deeper["replays"], deeper["captures"]) == (1, 4, 0)


@pytest.mark.on_sim("training_steps")
def test_training_keeps_its_graphs_and_waits_once_for_each_model_over_four_minibatches(found):
    expected = {"PpoStage": 3, "CriticStage": 1, "ProxyStage": 2, "GoalStage": 1}
    assert found("training_steps") == {name: [0, waits] for name, waits in expected.items()}


@pytest.mark.on_sim("gpu_check")
def test_gpu_check_passes_and_prints_its_table(found):
    check = found("gpu_check")
    assert (check["exit code"], check["failed"]) == (0, []), check["checks"]
    right = ["fast_path", "back_ends", "training_and_resume", "side_by_side", "operations"]
    assert check["passed"] == right
    assert check["measured"] == ["ppo_step", "sample", "guided", "mcts", "baselines"]
    assert check["skipped"] == ["hybrid_model", "model_on_two_gpus", "qlora", "nccl", "fsdp2"]
    assert f"skipped: {', '.join(check['skipped'])}" in found.output
    timed = [row for row in check["table"] if row["result"] is not None]
    assert len({row["figure"] for row in timed}) == 5
    assert {row["path"] for row in timed} == {"tree, plain attention, graphs"}
    assert all(row["floor_ms"] > 0 for row in timed)
    too_large = [row for row in check["table"] if row["rows"] > 8]
    assert too_large
    assert all(row["result"] is None for row in too_large)
    assert "GB of KV" in too_large[0]["path"]
    assert found.output.count("| skipped |") == len(too_large)
