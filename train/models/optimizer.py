"""Epochs of minibatch updates, shared among processes, and the optimiser's state."""

import time
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from math import isfinite
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor, nn

from valuetree.errors import ValuetreeError
from valuetree.runtime.processes import World
from valuetree.storage import upgrade
from valuetree.train.models.network import Network
from valuetree.train.models.sharding import clip_gradients, is_sharded, placed_like, unsharded
from valuetree.train.rollouts import Episode
from valuetree.train.settings import FitSettings
from valuetree.train.tables import Outputs, collect

Backward = Callable[[Sequence[Episode], Sequence[Episode], int], Outputs]
"""Takes a microbatch, its minibatch and the epoch, and adds the microbatch's part of the gradient.

It reads nothing from the device, so the host can run ahead.
"""
Groups = Sequence[Sequence[nn.Module]]


class Schedule(NamedTuple):
    """A learning rate that falls linearly from `share` of its peak, to 0 after the last step."""

    first: int
    last: int
    share: float = 1.0

    def at(self, step: int) -> float:
        """The share of the peak rate at this step."""
        return self.share * (1 - (step - self.first) / (self.last - self.first + 1))

    def moved(self, done: int, last: int) -> "Schedule":
        """With another last step, it falls from where it stands and never jumps back up."""
        return self if last == self.last else Schedule(done, last, self.at(done))


class Optimizer:
    """AdamW over named modules, each with a learning rate of its own.

    Every process holds all of a step's episodes, so minibatches and losses are those of a single
    process. Only the forward and backward passes are shared out, and their gradients summed.
    """

    def __init__(self, settings: FitSettings, world: World) -> None:
        self.settings = settings
        self.world = world
        self.count = 0
        """How many times this process has begun to move the weights."""
        self.adam = torch.optim.AdamW([{"params": []}], betas=(0.9, 0.99), weight_decay=0)
        self.modules: dict[str, nn.Module] = {}
        self._buffers: dict[str, Tensor] = {}

    def add(
        self, name: str, module: nn.Module, learning_rate: float, save_buffers: bool = False
    ) -> None:
        """Train a module. Its keys in the saved state start with `name`."""
        self.modules[name] = module
        if save_buffers:
            self._buffers.update(module.named_buffers(name))
        for sharded in (False, True):  # Adam's batched kernels cannot mix the two kinds.
            weights = [weight for weight in trainable(module) if is_sharded(weight) == sharded]
            group = {"params": weights, "lr": learning_rate, "peak_lr": learning_rate}
            self.adam.add_param_group(group)

    def set_rates(self, share: float) -> None:
        """Set every learning rate to a share of its peak."""
        for group in self.adam.param_groups[1:]:
            group["lr"] = group["peak_lr"] * share

    def run_epochs(
        self,
        step: int,
        episodes: Sequence[Episode],
        network: Network,
        backward: Backward,
        groups: Groups = (),
    ) -> tuple[dict[str, float], Tensor]:
        """Update the network, or else each group of modules, once for each minibatch.

        Returns the means of the figures that `backward` gives, and the table of its rows.
        """
        started = time.monotonic()
        epochs = self.settings.epochs
        updates = self.settings.updates
        rng = Random(f"{self.settings.seed}/minibatches/{step}")
        outputs: Outputs = []
        for epoch in range(epochs):
            shuffled = rng.sample(episodes, len(episodes))
            for index in range(updates):
                minibatch = shuffled[index::updates]
                for batch in network.passes(minibatch):
                    outputs += backward(batch, minibatch, epoch)
                outputs += [("norm", norm) for norm in self.step(groups or [[network.model]])]
        totals, table = collect(outputs, self.world)
        if not isfinite(totals.pop("norm")):
            raise ValuetreeError(
                f"gradients overflowed at step {step}: lower the learning rates; "
                "checkpoints are intact"
            )
        figures = {name: total / (epochs * updates) for name, total in totals.items()}
        return figures | {f"seconds/{network.role}": time.monotonic() - started}, table

    def step(self, groups: Groups) -> list[Tensor]:
        """Sum the processes' gradients, and update the weights. Returns each group's norm."""
        by_group = [list(chain(*map(trainable, group))) for group in groups]
        gradients = []
        for weight in chain(*by_group):
            if weight.grad is None:  # This process had no episode in the minibatch.
                weight.grad = torch.zeros_like(weight)
            gradients.append(weight.grad)
        self.world.all_reduce([each for each in gradients if not is_sharded(each)])
        for gradient in filter(is_sharded, gradients):
            gradient.mul_(self.world.size)  # FSDP has averaged what the losses expect summed.
        norms = [clip_gradients(weights, self.settings.max_grad_norm) for weights in by_group]
        self.count += 1
        self.adam.step()  # It passes over the other modules' weights, which have no gradient.
        self.adam.zero_grad()
        return norms

    def tensors(self) -> dict[str, Tensor]:
        """What an exact resume needs, as this process holds it."""
        tensors = dict(self._buffers)
        for name, weight in self._weights().items():
            tensors[name] = weight
            tensors |= {f"{name}/{key}": value for key, value in self.adam.state[weight].items()}
        return tensors

    def state(self) -> dict[str, Tensor]:
        """`tensors`, whole and on the main process. The others help, and get nothing."""
        state = {}
        for name, tensor in self.tensors().items():
            whole = unsharded(tensor)
            if self.world.is_main:
                state[name] = whole.cpu() if is_sharded(tensor) else whole
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Go on from what `state` gave."""
        lacking = upgrade.unsaved_modules(state)
        for name, buffer in self._buffers.items():
            if not name.startswith(lacking):
                buffer.copy_(state[name])
        for name, weight in self._weights().items():
            if name.startswith(lacking):
                continue
            weight.detach().copy_(placed_like(weight, state[name]))
            if f"{name}/step" not in state:  # No stage has updated it yet.
                continue
            self.adam.state[weight] = {
                "exp_avg": placed_like(weight, state[f"{name}/exp_avg"]),
                "exp_avg_sq": placed_like(weight, state[f"{name}/exp_avg_sq"]),
                "step": state[f"{name}/step"].clone(),
            }

    def _weights(self) -> dict[str, Tensor]:
        return {
            name: weight
            for role, module in self.modules.items()
            for name, weight in module.named_parameters(role)
            if weight.requires_grad
        }


def trainable(module: nn.Module) -> list[nn.Parameter]:
    """The module's weights that learn."""
    return [weight for weight in module.parameters() if weight.requires_grad]
