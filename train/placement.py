"""Where a training's models live: whole in every process, or sharded among the processes."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor, nn

from valuetree.decode.backends.choose import verified
from valuetree.decode.backends.runner import BackendFactory, Runner
from valuetree.errors import ValuetreeError
from valuetree.models.cpu import PackedWeight, speed_up
from valuetree.models.critics import CriticModel
from valuetree.models.structure import backbone, text_config, twin
from valuetree.models.texts import rope_switch
from valuetree.runtime.devices import device_of, resolved
from valuetree.runtime.processes import World
from valuetree.train.rollouts import Episode, hidden_states, microbatches
from valuetree.train.settings import FitSettings
from valuetree.train.sharding import Sharded
from valuetree.train.trainable import trainable_copy


class Placement:
    """Puts a copy of the starting model on the devices for each role, and runs it there."""

    def __init__(
        self, model: Any, settings: FitSettings, world: World, longest_prompt: int
    ) -> None:
        self.settings = settings
        self.world = world
        self.device = device_of(settings.loading)
        self.dtype: torch.dtype = getattr(torch, resolved(settings.loading).dtype)
        longest_text = longest_prompt + settings.max_new_tokens
        if world.fsdp and longest_text > rope_switch(text_config(model)):
            raise ValuetreeError(
                "under FSDP, a longrope model's texts must fit its original window: shorten them"
            )
        self._model = model
        self._backend = verified(self._on_device(model), None, settings.loading.backend).kind
        self._backends: dict[nn.Module, BackendFactory] = {model: self._backend}
        self._packed: dict[int, PackedWeight] = {}
        self._sharded: dict[nn.Module, Sharded] = {}

    def new_policy(self) -> Any:
        """A copy of the starting model that can learn."""
        learner = self._learner(self._model, "policy")
        return self._placed(learner, self._backend, pack=self.settings.lora)

    def new_reference(self, model: Any = None) -> Any:
        """A copy that stays as it is, of the starting model or of another of its kind."""
        return self._placed(twin(model or self._model), self._backend, pack=True)

    def frozen_runner(self, model: Any) -> Runner:
        """A back end on a whole model of the starting model's kind."""
        return self._backend.on(self._on_device(model))

    def new_critic(self, earlier: CriticModel | None) -> Any:
        """A copy that can learn of the starting model, or of an earlier critic's."""
        model = self._model
        backend = self._backend
        if earlier:  # It may have another architecture.
            model = earlier.model
            asked = self.settings.loading.backend
            backend = verified(self._on_device(model), earlier, asked, quiet=True).kind
        learner = self._learner(model, "critic")
        if not self.settings.lora:
            learner.requires_grad_(False)
            backbone(learner).requires_grad_(True)
        return self._placed(learner, backend, pack=self.settings.lora)

    def runner(self, model: Any) -> Runner:
        """A back end on the model as it is now. Every process must call this."""
        if model in self._sharded:
            return self._backends[model].on(self._sharded[model].gather(self.device, self.dtype))
        return self._backends[model].on(self._on_device(model))

    def width(self, model: Any) -> int:
        """The size of the model's last hidden state."""
        return self._backends[model].width

    def whole(self, model: Any) -> Any:
        """The model, for the main process to save. Every process must call this."""
        if model not in self._sharded:
            return model
        return self._sharded[model].gather(torch.device("cpu") if self.world.is_main else None)

    def autocast(self) -> torch.autocast:
        """The context in which products take the training's dtype."""
        is_bf16 = self.dtype == torch.bfloat16
        return torch.autocast(self.device.type, torch.bfloat16, enabled=is_bf16)

    def states(self, model: Any, batch: Sequence[Episode], finished: bool) -> Tensor:
        """[tokens, width]: before each generated token and, if `finished`, after the last."""
        with self.autocast():
            return hidden_states(self._backends[model], model, batch, finished)

    def passes(self, model: Any, episodes: Sequence[Episode]) -> Iterator[Sequence[Episode]]:
        """This process's microbatches.

        A sharded model then runs idle until every process has made as many passes.
        """
        own = self._microbatches(episodes, self.world.rank)
        yield from own
        if model not in self._sharded:
            return
        most = max(len(self._microbatches(episodes, rank)) for rank in range(self.world.size))
        for _ in range(most - len(own)):
            hidden = self.states(model, episodes[:1], finished=False)
            if hidden.requires_grad:
                hidden.backward(torch.zeros_like(hidden))

    def _microbatches(self, episodes: Sequence[Episode], rank: int) -> list[Sequence[Episode]]:
        shard = self.world.shard(episodes, rank)
        return list(microbatches(shard, self.settings.batch_size, self.device))

    def _learner(self, model: Any, role: str) -> Any:
        seed = Random(f"{self.settings.seed}/{role}").getrandbits(63)
        with torch.random.fork_rng([]):  # peft draws on the CPU, so all processes get one adapter.
            torch.default_generator.manual_seed(seed)
            return trainable_copy(model, self.settings)

    def _placed(self, model: Any, backend: BackendFactory, pack: bool) -> Any:
        self._backends[model] = backend
        if self.world.fsdp:
            self._sharded[model] = Sharded(model, self.device)
        elif pack and backend.takes_our_attention:
            speed_up(model, self._packed, few_rows=False)
        return model

    def _on_device(self, model: Any) -> Any:
        return twin(model).to(self.device) if self.world.fsdp else model
