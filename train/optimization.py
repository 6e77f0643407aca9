"""Epochs of minibatch updates, shared among processes, and the optimiser's state."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor, nn

from valuetree.errors import ValuetreeError
from valuetree.runtime.processes import World
from valuetree.train.rollouts import Episode
from valuetree.train.settings import FitSettings
from valuetree.train.sharding import clip_gradients, is_sharded, placed_like, unsharded

Backward = Callable[[Sequence[Episode], Sequence[Episode], int], Mapping[str, float]]
"""Adds a microbatch's part of its minibatch's gradient, in this epoch, and returns its part of the figures."""


Passes = Callable[[nn.Module, Sequence[Episode]], Iterable[Sequence[Episode]]]
"""This process's microbatches of some episodes, each of which the network is to run once."""


class Schedule(NamedTuple):
    """A learning rate that falls linearly from `share` of its peak, to reach 0 just after the last step."""

    first: int
    last: int
    share: float = 1.0

    def at(self, step: int) -> float:
        return self.share * (1 - (step - self.first) / (self.last - self.first + 1))

    def moved(self, done: int, last: int) -> "Schedule":
        """With another last step, it falls from where it stands, so that the rate never jumps back up."""
        return self if last == self.last else Schedule(done, last, self.at(done))


class Optimizer:
    """AdamW over named modules, each with a learning rate of its own.

    Every process holds all of a step's episodes, so minibatches and losses are those of a single process. Only the
    forward and backward passes are sharded, and their gradients summed.
    """

    def __init__(self, settings: FitSettings, world: World, passes: Passes) -> None:
        self.settings, self.world, self.passes = settings, world, passes
        self.adam = torch.optim.AdamW([{"params": []}], betas=(0.9, 0.99), weight_decay=0)
        self.modules: dict[str, nn.Module] = {}

    def add(self, name: str, module: nn.Module, learning_rate: float) -> None:
        self.modules[name] = module
        for sharded in (False, True):  # Adam's batched kernels cannot mix the two kinds.
            weights = [weight for weight in trainable(module) if is_sharded(weight) == sharded]
            self.adam.add_param_group({"params": weights, "lr": learning_rate, "peak_lr": learning_rate})

    def set_rates(self, share: float) -> None:
        """Every learning rate, as a share of its peak."""
        for group in self.adam.param_groups[1:]:
            group["lr"] = group["peak_lr"] * share

    def run_epochs(
        self, step: int, episodes: Sequence[Episode], backward: Backward, *groups: Sequence[nn.Module]
    ) -> dict[str, float]:
        """Update each group of modules, clipped by itself, once for each minibatch.

        The first group starts with the network that `backward` runs. Returns the means of what that reports.
        """
        settings, rng = self.settings, Random(f"{self.settings.seed}/minibatches/{step}")
        sums: Counter[str] = Counter()
        for epoch in range(settings.epochs):
            shuffled = rng.sample(episodes, len(episodes))
            for minibatch in (shuffled[index :: settings.updates] for index in range(settings.updates)):
                for batch in self.passes(groups[0][0], minibatch):
                    sums.update(backward(batch, minibatch, epoch))
                self.step(step, groups)
        totals: Counter[str] = Counter()
        for shard in self.world.gather(sums):
            totals.update(shard)
        return {name: total / (settings.epochs * settings.updates) for name, total in totals.items()}

    def step(self, step: int, groups: Sequence[Sequence[nn.Module]]) -> None:
        by_group = [[weight for module in group for weight in trainable(module)] for group in groups]
        weights = list(chain(*by_group))
        for weight in weights:
            if weight.grad is None:  # This process had no episode in the minibatch.
                weight.grad = torch.zeros_like(weight)
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        self.world.all_reduce([each for each in gradients if not is_sharded(each)])
        for gradient in filter(is_sharded, gradients):
            gradient.mul_(self.world.size)  # FSDP has averaged what the losses expect to be summed.
        if not all(clip_gradients(own, self.settings.max_grad_norm).isfinite() for own in by_group):
            raise ValuetreeError(
                f"gradients overflowed at step {step}: lower the learning rates; checkpoints are intact"
            )
        self.adam.step()  # It passes over the other modules' weights, which have no gradient.
        self.adam.zero_grad()

    def state(self) -> dict[str, Tensor]:
        """What an exact resume needs. Shards are gathered onto the main process's host, so all must call this."""
        state = self._buffers()
        for name, weight in self._weights().items():
            own = {name: weight} | {f"{name}/{key}": value for key, value in self.adam.state[weight].items()}
            gathered = {key: unsharded(tensor) for key, tensor in own.items()}
            if self.world.is_main or not is_sharded(weight):
                state |= {key: tensor.cpu() for key, tensor in gathered.items()}
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Format 1 has no all-token head, which then starts afresh."""
        lacking = () if "token_head.up" in state else ("token_head.",)
        for name, buffer in self._buffers().items():
            if not name.startswith(lacking):
                buffer.copy_(state[name])
        for name, weight in self._weights().items():
            if name.startswith(lacking):
                continue
            weight.detach().copy_(placed_like(weight, state[name]))
            moments = {key: placed_like(weight, state[f"{name}/{key}"]) for key in ("exp_avg", "exp_avg_sq")}
            self.adam.state[weight] = {**moments, "step": state[f"{name}/step"].clone()}

    def _buffers(self) -> dict[str, Tensor]:
        return dict(
            each for role, module in self.modules.items() if "head" in role for each in module.named_buffers(role)
        )

    def _weights(self) -> dict[str, Tensor]:
        named = (each for role, module in self.modules.items() for each in module.named_parameters(role))
        return {name: weight for name, weight in named if weight.requires_grad}


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in module.parameters() if weight.requires_grad]
