"""A training's networks on its devices: whole in every process, or sharded among them."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor, nn

from valuetree.decode.backends.choose import verified
from valuetree.decode.backends.runner import BackendFactory, Runner
from valuetree.decode.backends.stock import rope_switch
from valuetree.errors import ValuetreeError
from valuetree.models.cpu import PackedWeight, speed_up
from valuetree.models.critics import CriticModel
from valuetree.models.structure import backbone, text_config, twin
from valuetree.runtime.devices import device_of, resolved
from valuetree.runtime.processes import World
from valuetree.train.rollouts import Episode, hidden_states, microbatches
from valuetree.train.settings import FitSettings
from valuetree.train.sharding import Sharded
from valuetree.train.trainable import trainable_copy


class Networks:
    """Makes copies of the starting model for each role, and runs them on episodes."""

    def __init__(self, model: Any, settings: FitSettings, world: World, longest_prompt: int) -> None:
        self.settings, self.world, self.device = resolved(settings), world, device_of(settings)
        if world.fsdp and longest_prompt + settings.max_new_tokens > rope_switch(text_config(model)):
            raise ValuetreeError("under FSDP, a longrope model's texts must fit its original window: shorten them")
        self._start = verified(self._on_device(model), None, settings.backend).kind
        self._kinds: dict[nn.Module, BackendFactory] = {model: self._start}
        self._packed: dict[int, PackedWeight] = {}
        self._sharded: dict[nn.Module, Sharded] = {}

    def learner(self, model: Any, role: str, critic: CriticModel | None = None) -> Any:
        """`critic` is the earlier one whose model this is, which may have another architecture."""
        kind = (
            verified(self._on_device(model), critic, self.settings.backend, quiet=True).kind if critic else self._start
        )
        with torch.random.fork_rng([]):  # peft draws on the CPU, so every process gets the same adapter.
            torch.default_generator.manual_seed(Random(f"{self.settings.seed}/{role}").getrandbits(63))
            learner = trainable_copy(model, self.settings)
        if role == "critic" and not self.settings.lora:
            backbone(learner.requires_grad_(False)).requires_grad_(True)
        return self._prepared(learner, kind, pack=self.settings.lora)

    def frozen(self, model: Any) -> Any:
        return self._prepared(twin(model), self._start, pack=True)

    def runner(self, model: Any) -> Runner:
        """A back end on the model as it is now. Every process must call this."""
        if model in self._sharded:
            return self._kinds[model].on(self._sharded[model].gather(self.device, getattr(torch, self.settings.dtype)))
        return self._kinds[model].on(self._on_device(model))

    def width(self, model: Any) -> int:
        return self._kinds[model].width

    def whole(self, model: Any) -> Any:
        """The model, for the main process to save. Every process must call this."""
        if model not in self._sharded:
            return model
        return self._sharded[model].gather(torch.device("cpu") if self.world.is_main else None)

    def autocast(self) -> Any:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.settings.dtype == "bfloat16")

    def states(self, model: Any, batch: Sequence[Episode], finished: bool) -> Tensor:
        with self.autocast():
            return hidden_states(self._kinds[model], model, batch, finished)

    def passes(self, model: Any, episodes: Sequence[Episode]) -> Iterator[Sequence[Episode]]:
        """This process's microbatches. A sharded model then runs idle until every process has made as many passes."""
        ranks = range(self.world.size) if model in self._sharded else [self.world.rank]
        size = self.settings.batch_size
        batches = {rank: list(microbatches(self.world.shard(episodes, rank), size, self.device)) for rank in ranks}
        yield from batches[self.world.rank]
        for _ in range(max(map(len, batches.values())) - len(batches[self.world.rank])):
            hidden = self.states(model, episodes[:1], finished=False)
            if hidden.requires_grad:
                hidden.backward(torch.zeros_like(hidden))

    def _prepared(self, model: Any, kind: BackendFactory, pack: bool) -> Any:
        self._kinds[model] = kind
        if self.world.fsdp:
            self._sharded[model] = Sharded(model, self.device)
        elif pack and kind.fast_layers:
            speed_up(model, self._packed, few_rows=False)
        return model

    def _on_device(self, model: Any) -> Any:
        return twin(model).to(self.device) if self.world.fsdp else model
