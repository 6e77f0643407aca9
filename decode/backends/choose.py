"""Choosing a model's back end: the fastest that is seen to equal the model's own forward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from valuetree.decode.backends.check import Check, with_narrow_window
from valuetree.decode.backends.runner import Counters, Runner
from valuetree.decode.backends.stock import MODES, StockRunner
from valuetree.decode.backends.tree.runner import TreeRunner
from valuetree.errors import ValuetreeError, brief
from valuetree.models.critics import CriticModel
from valuetree.models.structure import unwrapped
from valuetree.runtime.console import say, warn
from valuetree.runtime.devices import avoid_cudnn_attention


@torch.inference_mode()
def verified(
    model: Any, critic: CriticModel | None = None, backend: str = "auto", quiet: bool = False
) -> Runner:
    """A runner on the model. `backend` is auto, tree or stock. A `critic` needs no logits."""
    avoid_cudnn_attention()
    name = f"{type(unwrapped(model)).__name__} ({unwrapped(model).config.model_type})"
    tested = with_narrow_window(model)
    check = Check(tested, critic is not None, name)

    def attempt(make: Callable[[Any, CriticModel | None], Runner]) -> Runner | str:
        """The runner, or why it will not do."""
        try:
            runner = make(tested, critic)
            if not check.passes(runner):
                return "its output on a test tree is not its own"
        except torch.OutOfMemoryError:
            raise
        except NotImplementedError as error:
            return str(error)
        except Exception as error:
            return f"a test pass failed ({brief(error)})"
        if tested is not model:
            del runner  # Its packed weights go before the next runner's are made.
            runner = make(model, critic)
        runner.clear()
        runner.counters = Counters()
        return runner

    if backend != "stock":
        outcome = attempt(TreeRunner)
        if isinstance(outcome, Runner):
            return outcome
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
