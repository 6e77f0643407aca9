"""Choosing a model's back end: the fastest that is seen to equal the model's own forward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from valuetree.decode.backends.base import Counters
from valuetree.decode.backends.runner import Runner
from valuetree.decode.backends.stock import MODES, StockRunner, use_exact_attention
from valuetree.decode.backends.tree.runner import TreeRunner
from valuetree.decode.prefix import Node, Task
from valuetree.errors import ValuetreeError, brief
from valuetree.models.critics import CriticModel
from valuetree.models.structure import backbone, twin, unwrapped
from valuetree.runtime.console import say, warn

# Two branches of a prompt, a longer prompt read beside it, and one read apart. Each ends in two generated tokens.
_TEXTS = [[3, 1, 4, 1, 5], [3, 1, 4, 2, 6], [2, 7, 1, 8, 2, 8, 1, 8, 2, 8, 4], [1, 6, 1, 8, 3, 3]]


@torch.inference_mode()
def verified(model: Any, critic: CriticModel | None = None, backend: str = "auto", quiet: bool = False) -> Runner:
    """`backend` is auto, tree or stock. With a `critic`, the model need have no logits."""
    name = f"{type(unwrapped(model)).__name__} ({unwrapped(model).config.model_type})"
    expected = _own_outputs(model, critic, name)
    if backend != "stock":
        runner = _attempt(partial(TreeRunner, model, critic), expected)
        if isinstance(runner, Runner):
            return runner
        if backend == "tree":
            raise ValuetreeError(f"the tree back end cannot run {name}: {runner}; use --backend stock")
        if not quiet:
            say(f"{name} runs on the stock back end, since {runner}")
    for mode in MODES:
        runner = _attempt(partial(StockRunner, model, critic, mode), expected)
        if isinstance(runner, Runner):
            if not mode.cache and not quiet:
                warn(f"the cache of {name} cannot be forked, so each token reads its whole text again, which is slow")
            return runner
    raise ValuetreeError(f"the engine cannot run {name}: {runner}")


def _own_outputs(model: Any, critic: CriticModel | None, name: str) -> Tensor:
    own = unwrapped(twin(model))
    body = backbone(own)
    use_exact_attention(body.config)
    if own.config.is_encoder_decoder:
        raise ValuetreeError(f"the engine cannot run {name}: it is not a causal decoder")

    def read(text: list[int]) -> Tensor:
        inputs = {"input_ids": torch.tensor([text], device=body.get_input_embeddings().weight.device)}
        output = (own if critic is None else body)(**inputs, use_cache=False)
        return (output.logits if critic is None else output.last_hidden_state)[0].float()

    outputs = list(map(read, _TEXTS))
    if not all(each.isfinite().all() for each in outputs):
        raise ValuetreeError(f"{name} gives NaN or infinity: check its weights, or try --dtype float32")
    if not _close(outputs[0][:3], outputs[1][:3], body):
        raise ValuetreeError(f"the engine cannot run {name}: it is not causal, since later tokens change earlier ones")
    return torch.stack([each[-1] for each in outputs])


def _attempt(make: Callable[[], Runner], expected: Tensor) -> Runner | str:
    """The runner, or why it will not do."""
    try:
        runner, roots = make(), [Node.root(Task(text[:-2], 3)) for text in _TEXTS[1:]]
        runner.run([roots[-1].prefix])
        nodes = [roots[0], *roots]
        for place in (-2, -1):
            runner.run([node.prefix for node in nodes])
            nodes = [node.child(text[place]) for node, text in zip(nodes, _TEXTS, strict=True)]
        found = (runner.logits if runner.critic is None else runner.hidden)([node.prefix for node in nodes])
    except torch.OutOfMemoryError:
        raise
    except NotImplementedError as error:
        return str(error)
    except Exception as error:
        return f"a test pass failed ({brief(error)})"
    runner.clear()
    runner.counters = Counters()
    return runner if _close(found, expected, runner.body) else "its output on a test tree is not its own"


def _close(found: Tensor, expected: Tensor, body: Any) -> bool:
    tolerance = 2e-3 if body.get_input_embeddings().weight.dtype == torch.float32 else 0.15
    return bool((found.float() - expected).norm() <= tolerance * expected.norm() + 1e-6)
