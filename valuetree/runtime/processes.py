"""The processes of one job, as `accelerate launch` started them."""

import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from valuetree.errors import ValuetreeError, brief
from valuetree.runtime.devices import resolved
from valuetree.runtime.files import locked
from valuetree.runtime.settings import Runtime
from valuetree.runtime.signals import Stopped

T = TypeVar("T")
R = TypeVar("R", bound=Runtime)
# A process may wait long for a slower one. A dead one is noticed by its closed socket.
_PATIENCE = timedelta(hours=24)
_BUCKET_ELEMENTS = 2**25


class World:
    """This process's place among those of its job, and how they talk.

    With one process every method is trivial, and accelerate's global state is left alone.
    """

    def __init__(self, device: str = "auto", alone: bool = False) -> None:
        self.rank = 0
        self.size = 1
        self.device = device
        self.broken = False  # Whether another process has died.
        self.fsdp = False  # Whether training shards its models.
        if alone:
            return
        _refuse_other_strategies()
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            self._join()

    def _join(self) -> None:
        from accelerate import PartialState

        cpu = self.device == "cpu" or not torch.cuda.is_available()
        state = PartialState(cpu=cpu, backend="gloo" if cpu else "nccl", timeout=_PATIENCE)
        self.rank = state.process_index
        self.size = state.num_processes
        self.fsdp = _launched_with("FSDP")
        self.device = "cpu" if cpu else str(state.device)
        # Python objects travel over gloo. It fails at once when a peer dies, where NCCL would wait.
        self._objects = None if cpu else dist.new_group(backend="gloo", timeout=_PATIENCE)

    @property
    def is_main(self) -> bool:
        """Whether this is the process that writes and reports."""
        return self.rank == 0

    def place(self, settings: R, stored_dtype: str | None = None) -> R:
        """The settings, with this process's own device and a dtype for it."""
        return resolved(settings.model_copy(update={"device": self.device}), stored_dtype)

    def shard(self, items: Sequence[T], rank: int | None = None) -> Sequence[T]:
        """The items that fall to a process: by default, to this one."""
        return items[self.rank if rank is None else rank :: self.size]

    def gather(self, value: T) -> list[T]:
        """Every process's value, in rank order. Also a barrier."""
        values = [value] * self.size
        if self.size > 1:
            with self._talking():
                dist.all_gather_object(values, value, group=self._objects)
        return values

    def each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` everywhere and gather the results. A failure anywhere is raised in all."""
        if self.size == 1:
            return [work()]
        outcome: T | ValuetreeError | Stopped
        try:
            outcome = work()
        except (ValuetreeError, Stopped) as error:
            outcome = error
        results = []
        for gathered in self.gather(outcome):
            if isinstance(gathered, ValuetreeError | Stopped):
                raise gathered
            results.append(gathered)
        return results

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` in the main process, and give every process its result or its error."""
        return self.each(lambda: [work()] if self.is_main else [])[0][0]

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the processes, in few messages."""
        if self.size == 1:
            return
        bucket: list[Tensor] = []
        for number, tensor in enumerate(tensors, 1):
            bucket.append(tensor)
            sizes = [each.numel() for each in bucket]
            if sum(sizes) >= _BUCKET_ELEMENTS or number == len(tensors):
                flat = torch.cat([each.flatten() for each in bucket])
                with self._talking():
                    dist.all_reduce(flat)
                for each, total in zip(bucket, flat.split(sizes), strict=True):
                    each.copy_(total.view_as(each))
                bucket = []

    @contextmanager
    def writing(self, what: Path, lock: Path) -> Iterator[None]:
        """Keep other jobs from `what`, and check that all our processes see the same folder."""
        with ExitStack() as stack:
            self.on_main(lambda: stack.enter_context(locked(lock, what)))
            if self.size > 1:
                self._check_shared(what, lock.parent)
            yield

    def _check_shared(self, what: Path, folder: Path) -> None:
        marker = folder / f".{self.gather(uuid.uuid4().hex)[0]}"
        self.on_main(marker.touch)
        # Listing the folder refreshes an NFS client's view of it.
        seen = self.gather(folder.is_dir() and marker.name in os.listdir(folder))
        self.on_main(marker.unlink)
        if not all(seen):
            raise ValuetreeError(
                f"process {seen.index(False)} cannot see {what}: put it on a shared file system"
            )

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.broken = True
            raise ValuetreeError(
                "another process of this job died; what was saved is intact, "
                f"so launch again ({brief(error)})"
            ) from error


def _refuse_other_strategies() -> None:
    refused = [plugin for plugin in ("DEEPSPEED", "MEGATRON_LM") if _launched_with(plugin)]
    if _launched_with("FSDP") and os.environ.get("FSDP_VERSION", "1") != "2":
        refused.append("FSDP version 1")
    if refused:
        raise ValuetreeError(
            f"{refused[0]} is not supported: shard with FSDP2, as in configs/accelerate/fsdp2.yaml"
        )


def _launched_with(plugin: str) -> bool:
    return os.environ.get(f"ACCELERATE_USE_{plugin}", "").lower() in ("true", "1")
