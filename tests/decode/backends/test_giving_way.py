"""The kernel and the graphs each give way to the next slower path, with one message."""

import threading
import warnings

import pytest
import torch

from tests.support import families, plain, simgraph, tiny
from valuetree.decode.backends import device_passes, kernels
from valuetree.decode.backends.choose import fastest_mode
from valuetree.decode.backends.graphs import GraphError, Graphs, require_no_waits
from valuetree.decode.backends.kernels import PLAIN, KernelError
from valuetree.decode.backends.tree import TreeMode, TreeRunner
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Node

CPU = torch.device("cpu")
FAST = PLAIN._replace(name="Triton kernel", reads_in_place=True)
pytestmark = pytest.mark.usefixtures("simulated_graphs")


@pytest.fixture
def messages(monkeypatch):
    said = []
    monkeypatch.setattr(device_passes, "_explained", set())
    monkeypatch.setattr(device_passes, "warn", said.append)
    return said


def raising(error):
    def fail(*arguments, **options):
        raise error

    return fail


def kernel_that(change):
    """`change` is given the rows' lengths and the layer, and returns those that are used."""

    def attend(layer, queries, keys, values, paths, lengths):
        lengths, layer = change(lengths, layer)
        return kernels.attend(layer, queries, keys, values, paths, lengths)

    return FAST._replace(attend=attend)


def mode_of(model, kernel=lambda: FAST):
    with torch.inference_mode():
        return fastest_mode(model, None, "the model", kernel, graphs=True)


def assert_right(runner, model, rows):
    root = Node.root(Task([5, 6, 7], 5))
    nodes = [root.child(token) for token in range(rows)]
    expected = torch.stack([plain.logits(model, [5, 6, 7, token]) for token in range(rows)])
    found = runner.logits([node.prefix for node in nodes])
    torch.testing.assert_close(found, expected.float(), atol=1e-4, rtol=0)


def test_what_works_is_taken_in_silence(messages):
    assert mode_of(tiny.language_model("llama")) == TreeMode(FAST, graphs=True)
    assert not messages


KERNEL_FAULTS = {
    "No module named 'triton'": raising(ModuleNotFoundError("No module named 'triton'")),
    "no C compiler": lambda: kernel_that(raising(KernelError("no C compiler"))),
    "out of memory": lambda: kernel_that(raising(torch.OutOfMemoryError())),
}
WRONG_KERNELS = {
    "on long paths": lambda lengths, layer: (lengths.clamp(max=64), layer),
    "in a window": lambda lengths, layer: (lengths, layer._replace(window=None)),
    "on many rows": lambda lengths, layer: (lengths // (1 + (len(lengths) > 64)), layer),
}


@pytest.mark.parametrize("reason", KERNEL_FAULTS)
def test_a_kernel_that_cannot_run_is_mentioned_once_for_all_models(reason, messages):
    for family in ("llama", "gpt2"):
        assert mode_of(tiny.language_model(family), KERNEL_FAULTS[reason]) == TreeMode(PLAIN, True)
    [message] = messages
    assert "without the Triton kernel" in message
    assert reason in message


@pytest.mark.parametrize("fault", WRONG_KERNELS)
def test_a_wrong_kernel_is_seen(fault, messages):
    model = tiny.language_model("mistral", sliding_window=1024, max_position_embeddings=2048)
    assert mode_of(model, lambda: kernel_that(WRONG_KERNELS[fault])) == TreeMode(PLAIN, True)
    [message] = messages
    assert "not its own" in message


@pytest.mark.parametrize(
    ("method", "fault", "reason"),
    [
        ("capture_begin", raising(RuntimeError("not supported")), "not supported"),
        ("replay", raising(RuntimeError("launch failed")), "launch failed"),
        ("replay", lambda graph: None, "not its own"),
    ],
)
def test_graphs_that_fail_or_are_wrong_are_given_up(method, fault, reason, messages, monkeypatch):
    monkeypatch.setattr(simgraph.Graph, method, fault)
    assert mode_of(tiny.language_model("llama")) == TreeMode(FAST, graphs=False)
    [message] = messages
    assert "without CUDA graphs" in message
    assert reason in message


def test_a_pass_that_waits_for_the_device_is_never_captured(messages):
    model = tiny.language_model("llama")
    model.model.norm.register_forward_hook(lambda *given: simgraph.host_waits("item"))
    before = simgraph.counts["captures"]
    assert mode_of(model) == TreeMode(FAST, graphs=False)
    assert simgraph.counts["captures"] == before
    [message] = messages
    assert "makes the host wait" in message


def test_the_watch_for_waits_leaves_other_threads_and_warnings_alone():
    def work():
        other = threading.Thread(target=simgraph.host_waits, args=["item"])
        other.start()
        other.join()
        warnings.warn("unrelated", stacklevel=1)

    with pytest.warns(UserWarning, match="unrelated") as seen:
        require_no_waits(work, CPU)
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("fault", "left"),
    [("capture", "Triton kernel, no graphs"), ("kernel", "plain attention, graphs")],
)
def test_a_failure_at_a_later_shape_costs_only_speed(fault, left, messages):
    def change(lengths, layer):
        if len(lengths) > 4 and fault == "kernel":
            raise KernelError("out of shared memory")
        if len(lengths) > 4:
            lengths.max().item()
        return lengths, layer

    model = tiny.language_model("llama")
    first = TreeRunner(model, mode=TreeMode(kernel_that(change), graphs=True))
    for runner in (first, first.variant()):
        runner.reserve(100)
        for rows in (3, 9, 3):
            assert_right(runner, model, rows)
        assert runner.description == f"tree, {left}"
    assert len(messages) == 1


def test_an_interrupted_capture_leaves_graphs_on():
    def change(lengths, layer):
        if simgraph._capturing and interruptions:
            raise interruptions.pop()
        return lengths, layer

    interruptions = [KeyboardInterrupt()]
    model = tiny.language_model("llama")
    runner = TreeRunner(model, mode=TreeMode(kernel_that(change), graphs=True))
    with pytest.raises(KeyboardInterrupt):
        assert_right(runner, model, 3)
    runner.clear()
    assert_right(runner, model, 3)
    assert runner.description.endswith(", graphs")


def test_living_graphs_never_share_a_stream_and_dead_ones_finish_first():
    def replayed():
        graphs = Graphs(CPU)
        graphs.replay(1, total.add_, torch.ones(1))
        return graphs

    total = torch.zeros(1)
    living = [replayed() for _ in range(32)]
    with pytest.raises(GraphError, match="all 32 streams"):
        replayed()
    before = total.item()
    del living[7]
    assert total.item() == before + 1
    replayed()


def test_one_long_prompt_does_not_widen_later_copies_of_paths():
    widths = []

    def find_paths(ancestors, slots, lengths, longest):
        widths.append(longest)
        return kernels.find_paths(ancestors, slots, lengths, longest)

    model = tiny.language_model("llama")
    runner = TreeRunner(model, mode=TreeMode(PLAIN._replace(find_paths=find_paths), graphs=True))
    runner.run([Node.root(Task([5] * 100, 5)).child(3).prefix])
    assert_right(runner, model, 1)
    assert (widths[0], widths[-1]) == (128, 64)


def test_experts_are_grouped_under_graphs_and_the_model_is_left_alone():
    model = families.build("mixtral")
    runner = TreeRunner(model, mode=TreeMode(PLAIN, graphs=True))
    assert runner.body.layers[0].mlp.experts.config._experts_implementation == "grouped_mm"
    assert model.config._experts_implementation == "auto"
