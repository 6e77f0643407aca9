"""Choosing a model's back end: the fastest that is seen to equal the model's own forward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from valuetree.decode.backends.device_passes import give_way
from valuetree.decode.backends.graphs import GraphError
from valuetree.decode.backends.kernels import PLAIN, Kernel, KernelError
from valuetree.decode.backends.runner import Runner
from valuetree.decode.backends.stock import MODES, StockRunner
from valuetree.decode.backends.tree import TreeMode, TreeRunner
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Node, Prefix
from valuetree.errors import ValuetreeError, brief
from valuetree.models.check import Check, with_narrow_window
from valuetree.models.critics import CriticModel
from valuetree.models.structure import unwrapped
from valuetree.runtime.console import say, warn
from valuetree.runtime.devices import avoid_cudnn_attention
from valuetree.runtime.transfers import has_streams

_CROWD = 256  # Rows: a kernel is compiled in other ways for many than for few.


@torch.inference_mode()
def verified(
    model: Any,
    critic: CriticModel | None = None,
    backend: str = "auto",
    quiet: bool = False,
    cuda_graphs: bool = True,
) -> Runner:
    """A runner on the model. `backend` is auto, tree or stock. A `critic` needs no logits."""
    avoid_cudnn_attention()
    name = f"{type(unwrapped(model)).__name__} ({unwrapped(model).config.model_type})"
    tested = with_narrow_window(model)
    check = Check(tested, critic is not None, name)

    def attempt(make: Callable[[Any, CriticModel | None], Runner]) -> Runner | str:
        outcome = _tried(check, partial(make, tested, critic))
        if isinstance(outcome, Runner) and tested is not model:
            del outcome  # Its packed weights go before the next runner's are made.
            return make(model, critic)
        return outcome

    if backend != "stock":
        is_on_cpu = all(weight.device.type == "cpu" for weight in model.parameters())
        outcome = attempt(partial(TreeRunner, mode=TreeMode(None if is_on_cpu else PLAIN)))
        if isinstance(outcome, TreeRunner):
            if not has_streams(outcome.device):
                return outcome
            kernel = _triton if outcome.device.type == "cuda" else None
            return TreeRunner(
                model, critic, mode=fastest_mode(model, critic, name, kernel, cuda_graphs)
            )
        if backend == "tree":
            raise ValuetreeError(
                f"the tree back end cannot run {name}: {outcome}; use --backend stock"
            )
        if not quiet:
            say(f"{name} runs on the stock back end, since {outcome}")
    for mode in MODES:
        outcome = attempt(partial(StockRunner, mode=mode))
        if isinstance(outcome, Runner):
            if not mode.cache and not quiet:
                warn(
                    f"the cache of {name} cannot be forked, "
                    "so each token reads its whole text again, which is slow"
                )
            return outcome
    raise ValuetreeError(f"the engine cannot run {name}: {outcome}")


def fastest_mode(
    model: Any,
    critic: CriticModel | None,
    name: str,
    kernel: Callable[[], Kernel] | None,
    graphs: bool,
) -> TreeMode:
    """Add the kernel and then the graphs, each if the model's outputs stay its own."""
    tested = with_narrow_window(model, long=True)
    check = Check(tested, critic is not None, name, long=True)

    def trial(what: str, mode: Callable[[], TreeMode], crowded: bool = False) -> bool:
        def make() -> Runner:
            return TreeRunner(tested, critic, mode=mode()._replace(on_trial=True))

        try:
            outcome = _tried(check, make, crowded)
        except torch.OutOfMemoryError:
            outcome = "its test ran out of memory"
        if isinstance(outcome, str):
            give_way(name, what, outcome)
        return not isinstance(outcome, str)

    best = PLAIN
    if kernel and trial("the Triton kernel", lambda: TreeMode(kernel()), crowded=True):
        best = kernel()
    on_one_device = len({weight.device for weight in model.parameters()}) == 1
    graphs = graphs and on_one_device and trial("CUDA graphs", partial(TreeMode, best, True))
    return TreeMode(best, graphs)


def _triton() -> Kernel:
    from valuetree.decode.backends.triton_kernels import TRITON

    return TRITON


def _tried(check: Check, make: Callable[[], Runner], crowded: bool = False) -> Runner | str:
    """A runner that has passed the check, with an empty pool, or why it will not do."""
    try:
        runner = make()
        if not _passes(runner, check, crowded):
            return "its output on a test tree is not its own"
    except torch.OutOfMemoryError:
        raise
    except (NotImplementedError, GraphError, KernelError) as error:
        return str(error)
    except Exception as error:
        return f"a test pass failed ({brief(error)})"
    return runner.variant()


def _passes(runner: Runner, check: Check, crowded: bool) -> bool:
    """Whether the runner gives the same, token by token. Its pool is left to be cleared.

    Its last two passes have one shape, so a graph that the first captures is replayed. If
    `crowded`, the last is then made again with many copies of each row.
    """
    texts = check.texts
    runner.reserve(len(texts) * max(map(len, texts)))
    roots = [Node.root(Task(text[:-2], 3)) for text in texts[1:]]
    runner.run([roots[-1].prefix])
    nodes = [roots[0], *roots]
    for place in (-2, -1):
        runner.run([node.prefix for node in nodes])
        nodes = [node.child(text[place]) for node, text in zip(nodes, texts, strict=True)]
    read = runner.hidden if check.is_critic else runner.logits
    last = [node.prefix for node in nodes]
    agrees = check.is_met_by(read(last))
    if not (agrees and crowded):
        return agrees
    copies = last * (_CROWD // len(last))
    crowd = [Prefix(each.task, each.parent, each.token, each.depth) for each in copies]
    runner.run(crowd)
    return check.is_met_by(read(crowd[-len(last) :]))
