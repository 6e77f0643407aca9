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
from valuetree.runtime.files import locked
from valuetree.runtime.settings import Runtime
from valuetree.runtime.signals import Stopped

T = TypeVar("T")
R = TypeVar("R", bound=Runtime)
# A process may wait long for a slower one's shard of the prompts. A dead one is noticed by its closed socket.
_PATIENCE = timedelta(hours=24)
_BUCKET_ELEMENTS = 2**25


class World:
    """With one process every method is trivial, and accelerate's global state is left alone."""

    def __init__(self, device: str = "auto", alone: bool = False) -> None:
        self.rank, self.size, self.device = 0, 1, device
        if alone:
            return
        for plugin in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
            if os.environ.get(f"ACCELERATE_USE_{plugin}", "").lower() in ("true", "1"):
                raise ValuetreeError(
                    f"{plugin} is not supported: each process needs whole models. Launch with data parallelism "
                    "(configs/accelerate), and save memory with LoRA, --dtype bfloat16 and --gradient_checkpointing"
                )
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            from accelerate import Accelerator, InitProcessGroupKwargs

            cpu = device == "cpu" or not torch.cuda.is_available()
            group = InitProcessGroupKwargs(backend="gloo" if cpu else "nccl", timeout=_PATIENCE)
            accelerator = Accelerator(cpu=cpu, kwargs_handlers=[group])
            self.rank, self.size = accelerator.process_index, accelerator.num_processes
            self.device = "cpu" if cpu else str(accelerator.device)
            # Python objects travel over gloo, which fails at once when a peer dies, where NCCL would wait.
            self._objects = None if cpu else dist.new_group(backend="gloo", timeout=_PATIENCE)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def place(self, settings: R) -> R:
        """The settings, with this process's own device."""
        return settings.model_copy(update={"device": self.device})

    def shard(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def gather(self, value: T) -> list[T]:
        """Every process's value, in rank order. Also a barrier."""
        values = [value] * self.size
        if self.size > 1:
            with _talking():
                dist.all_gather_object(values, value, group=self._objects)
        return values

    def each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` everywhere and gather the results. If it fails anywhere, it fails everywhere, alike."""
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
                with _talking():
                    dist.all_reduce(flat)
                for each, total in zip(bucket, flat.split(sizes), strict=True):
                    each.copy_(total.view_as(each))
                bucket = []

    @contextmanager
    def writing(self, what: Path, lock: Path) -> Iterator[None]:
        """Keep other jobs from `what`, and make sure that all of this job's processes see the same folder."""
        with ExitStack() as stack:
            self.on_main(lambda: stack.enter_context(locked(lock, what)))
            if self.size > 1:
                marker = lock.with_name(f".{self.gather(uuid.uuid4().hex)[0]}")
                self.on_main(marker.touch)
                # Listing the folder refreshes an NFS client's view of it.
                seen = self.gather(marker.parent.is_dir() and marker.name in os.listdir(marker.parent))
                self.on_main(marker.unlink)
                if not all(seen):
                    raise ValuetreeError(
                        f"process {seen.index(False)} cannot see {what}: put it on a shared file system"
                    )
            yield


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ValuetreeError(
            f"another process of this job died; what was saved is intact, so launch again to resume ({brief(error)})"
        ) from error
