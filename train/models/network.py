"""One model in one role: whole in every process, or sharded among the processes."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from valuetree.decode.backends.runner import Runner
from valuetree.runtime.batching import sizes_for
from valuetree.runtime.transfers import has_streams, upload
from valuetree.train.models.placement import Placement
from valuetree.train.models.sharding import gathered, shard, skeleton, unsharded
from valuetree.train.rollouts import Episode
from valuetree.train.tables import Outputs, as_rows, collect


class Network:
    """Reads episodes with a model of its own. Every process must call each method."""

    def __init__(self, role: str, model: Any, placement: Placement) -> None:
        self.role = role
        self.model = model
        self.placement = placement
        self.device = placement.device
        self._learns_all = role != "reference" and not placement.settings.lora
        self._skeleton = skeleton(model) if self.placement.world.fsdp or self._learns_all else None
        self._kept: tuple[Runner, Any] | None = None
        if self.placement.world.fsdp:
            shard(model, self.device)
        elif not self._learns_all:
            placement.speed_up(model)

    def states(self, batch: Sequence[Episode], finished: bool = False) -> Tensor:
        """[tokens, width]: before each generated token and, if `finished`, after the last."""
        texts = [[*each.prompt_ids, *each.tokens[: None if finished else -1]] for each in batch]
        wanted: list[int] = []
        for episode, end in zip(batch, accumulate(map(len, texts)), strict=True):
            wanted += range(end - len(episode.tokens) - finished, end)
        with self.placement.autocast():
            hidden = self.placement.read(self.model, texts)
        return hidden.index_select(0, upload(wanted, hidden.device))

    def passes(self, episodes: Sequence[Episode]) -> Iterator[Sequence[Episode]]:
        """This process's microbatches, each of which the caller is to read once.

        A sharded model then runs idle until every process has made as many passes.
        """
        world = self.placement.world
        own = self._microbatches(world.shard(episodes))
        yield from own
        if not world.fsdp:
            return
        shards = (world.shard(episodes, rank) for rank in range(world.size))
        most = max(len(self._microbatches(each)) for each in shards)
        for _ in range(most - len(own)):
            hidden = self.states(episodes[:1])
            if hidden.requires_grad:
                hidden.backward(torch.zeros_like(hidden))

    def _microbatches(self, episodes: Sequence[Episode]) -> list[Sequence[Episode]]:
        """At most `batch_size` episodes at a time, and fewer if they are long."""
        ordered = sorted(episodes, key=_length)
        batches: list[Sequence[Episode]] = []
        while ordered:
            fitting = sizes_for(self.device).most_tokens // _length(ordered[-1])
            count = min(self.placement.settings.batch_size, max(1, fitting))
            batches.append(ordered[-count:])
            del ordered[-count:]
        return batches

    @torch.no_grad()
    def table(
        self,
        episodes: Sequence[Episode],
        read: Callable[[Sequence[Episode]], Tensor],
        finished: bool = False,
    ) -> Tensor:
        """What `read` makes of each microbatch's states, as the step's table."""
        outputs: Outputs = []
        for batch in self.passes(episodes):
            outputs += as_rows(read(batch), batch, finished)
        return collect(outputs, self.placement.world)[1]

    def runner(self) -> Runner:
        """The model as it is now, to sample with until its next update.

        A CPU gets a new runner each time, whose merged weights are then not held during updates.
        A GPU keeps one, and has the weights written into it, since graphs hold their addresses.
        """
        if self._kept:
            runner, copy = self._kept
            for weight, own in zip(copy.parameters(), self.model.parameters(), strict=True):
                if own.requires_grad and weight is not own:
                    weight.copy_(unsharded(own.detach().to(weight.dtype)))
            runner.refresh()
            return runner
        is_kept = has_streams(self.device)
        copy = self.model
        if self.placement.world.fsdp or (is_kept and self._learns_all):  # Those learn in fp32.
            copy = gathered(self.model, self._skeleton, self.device, self.placement.dtype)
        runner = self.placement.new_runner(copy)
        self._kept = (runner, copy) if is_kept else None
        return runner

    def whole(self) -> Any:
        """The model, for the main process to save."""
        if not self.placement.world.fsdp:
            return self.model
        host = torch.device("cpu") if self.placement.world.is_main else None
        return gathered(self.model, self._skeleton, host)


def _length(episode: Episode) -> int:
    return len(episode.prompt_ids) + len(episode.tokens)
