"""The scheduler: many searches advance independently, and their questions are answered in batches."""

import gc
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from random import Random
from time import monotonic
from typing import Any, NamedTuple

import torch

from valuetree.core.errors import ValuetreeError
from valuetree.decode.method import Method, Query, Search, Steps
from valuetree.decode.models import Models
from valuetree.decode.tree import Node, Task

GB = 2**30
_SPELL = 0.5  # Seconds between reports of progress, and between sweeps of the garbage collector.


class Job(NamedTuple):
    """Samples of one prompt. They start together and share a tree."""

    number: int
    task: Task
    samples: Sequence[int]
    recorded: int | None = None
    """The sample whose trees are kept."""


class Finished(NamedTuple):
    number: int
    sample: int
    tokens: list[int]
    logprobs: list[float]
    trees: list[dict[str, Any]]


@dataclass(eq=False)
class _Running:
    job: Job
    sample: int
    search: Search
    steps: Steps[Node]
    asked: Sequence[Any] = ()


class Engine:
    """Runs `method` with at most `batch_size` searches at once, and fewer if their KV would pass the budget."""

    def __init__(
        self, models: Models, method: Method, seed: int | str, batch_size: int, kv_budget_gb: float | None = None
    ) -> None:
        self.models, self.method, self.seed, self.batch_size = models, method, seed, batch_size
        self.networks = list(models.networks.values())
        self.position_bytes = sum(network.position_bytes for network in self.networks)
        self.budget = kv_budget_gb * GB if kv_budget_gb else _default_budget(models.policy.device)
        self.peak_bytes = 0
        self._pending: deque[Job] = deque()
        self._active: dict[int, list[_Running]] = {}  # By job, oldest first.
        self._waiting: dict[Query, list[_Running]] = {}
        self._finished: list[Finished] = []
        self._searches = self._promised = 0
        self._crowded = False

    def run(self, jobs: Sequence[Job], advance: Callable[[float], None] | None = None) -> Iterator[Finished]:
        """Yields samples as they finish, in no fixed order. `advance` hears of progress, in samples."""
        self._pending.extend(part for job in jobs for part in self._split(job))
        if not self._pending:
            return
        longest = max(len(job.task.ids) - job.task.stem + job.task.max_new_tokens for job in jobs)
        wanted = sum(self._positions(job.task, len(job.samples)) - job.task.stem for job in self._pending)
        widest = max(self._positions(job.task, 1) - job.task.stem for job in jobs)
        for network in self.networks:
            network.open(min(wanted, widest * self.batch_size, int(self.budget / self.position_bytes)), longest)
        finished, reported, reported_at = 0, 0.0, monotonic()
        try:
            while self._pending or self._active:
                self._admit()
                self._work(until=monotonic() + _SPELL)
                yield from self._finished
                finished += len(self._finished)
                self._finished.clear()
                if advance and (monotonic() > reported_at + _SPELL or not self._active):
                    progress = max(reported, finished + self._underway())
                    advance(progress - reported)
                    reported, reported_at = progress, monotonic()
        finally:
            for network in self.networks:
                network.close()

    def _underway(self) -> float:
        """How many samples' worth the unfinished searches have done, by the depth that they are asking about."""
        asked = (running.asked[0] for batch in self._waiting.values() for running in batch)
        prefixes = [(item if isinstance(item, Node) else item[0]).prefix for item in asked]
        return sum(max(prefix.depth - 1, 0) / prefix.task.max_new_tokens for prefix in prefixes)

    def _positions(self, task: Task, samples: int) -> int:
        return len(task.ids) + samples * self.method.positions(task.max_new_tokens)

    def _bytes(self, job: Job) -> int:
        return self._positions(job.task, len(job.samples)) * self.position_bytes

    def _split(self, job: Job) -> list[Job]:
        """Parts that fit. A search that is expected not to fit still gets its chance alone."""
        if (least := (len(job.task.ids) + job.task.max_new_tokens) * self.models.policy.position_bytes) > self.budget:
            raise self._too_small(job, least)
        room = (self.budget / self.position_bytes - len(job.task.ids)) / self.method.positions(job.task.max_new_tokens)
        size = max(1, min(self.batch_size, int(room)))
        return [job._replace(samples=job.samples[start : start + size]) for start in range(0, len(job.samples), size)]

    def _admit(self) -> None:
        while self._pending:
            job = self._pending[0]
            full = (
                self._searches + len(job.samples) > self.batch_size or self._promised + self._bytes(job) > self.budget
            )
            if self._active and (full or self._crowded):
                return
            self._start(self._pending.popleft())

    def _start(self, job: Job) -> None:
        # A task object of its own ties the stem's lifetime to this tree, not to the caller's list of jobs.
        root = Node.root(Task(**vars(job.task)))
        group = []
        for sample in job.samples:
            search = Search(Random(f"{self.seed}/{job.number}/{sample}"), recording=sample == job.recorded)
            group.append(_Running(job, sample, search, self.method.decode(self.models, root, search)))
        self._active[id(job)] = group
        self._searches += len(group)
        self._promised += self._bytes(job)
        for running in list(group):
            self._resume(running, None)

    def _work(self, until: float) -> None:
        """Answer batches until then, or until a search finishes and makes room for another."""
        with _collector_paused():
            while self._waiting:
                self._answer()
                self._keep_within_budget()
                # A user's reward may leave large tensors in cycles, so then every batch is swept.
                if self._finished or self.models.reward is not None or monotonic() > until:
                    return

    def _answer(self) -> None:
        """Serve the longest queue. The others fill up meanwhile, which keeps every batch as large as it can be."""
        query = max(self._waiting, key=lambda each: len(self._waiting[each]))
        batch = self._waiting.pop(query)
        with torch.inference_mode():
            answers = query[0]([item for running in batch for item in running.asked], *query[1:])
        start = 0
        for running in batch:
            end = start + len(running.asked)
            self._resume(running, answers and answers[start:end])
            start = end

    def _resume(self, running: _Running, answer: Any) -> None:
        try:
            query, running.asked = running.steps.send(answer)
        except StopIteration as end:
            path = end.value.prefix.generated()
            tokens, logprobs = [each.token for each in path], [each.logprob for each in path]
            self._finished.append(Finished(running.job.number, running.sample, tokens, logprobs, running.search.trees))
            self._retire(running)
            self._crowded = False
        else:
            self._waiting.setdefault(query, []).append(running)

    def _retire(self, running: _Running) -> None:
        group = self._active[id(running.job)]
        group.remove(running)
        running.asked = ()
        self._searches -= 1
        if not group:
            del self._active[id(running.job)]
            self._promised -= self._bytes(running.job)

    def _keep_within_budget(self) -> None:
        """Trees can outgrow their estimate. Then the newest search starts again later, with the same result."""
        while (held := sum(each.pool.positions * each.position_bytes for each in self.networks)) > self.budget:
            newest = next(reversed(self._active.values()))[-1]
            if self._searches == 1:
                raise self._too_small(newest.job, held)
            self._waiting = {
                query: others
                for query, batch in self._waiting.items()
                if (others := [each for each in batch if each is not newest])
            }
            newest.steps.close()
            self._retire(newest)
            self._pending.appendleft(newest.job._replace(samples=[newest.sample]))
            self._crowded = True
        self.peak_bytes = max(self.peak_bytes, held)

    def _too_small(self, job: Job, needed: float) -> ValuetreeError:
        return ValuetreeError(
            f"{job.task.prompt.where}: one search needs over {needed / GB:.3g} GB of KV, and the budget is "
            f"{self.budget / GB:.3g} GB; raise --kv_budget_gb, or search less widely"
        )


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Trees have no cycles, yet their many small objects would set off collections all through a batch.

    Afterwards only the new objects are swept. Left to itself, the collector would go on to the older trees.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.collect(0)
            gc.enable()


def _default_budget(device: torch.device) -> float:
    if device.type != "cuda":
        return 2 * GB
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + idle) / 2
