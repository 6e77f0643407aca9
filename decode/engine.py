"""The engine: many searches advance independently, and their requests are answered in batches."""

import gc
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

from valuetree.decode import answers
from valuetree.decode.jobs import Decided, Event, Failed, Finished, Job, JobSettings
from valuetree.decode.prefix import Node, Prefix
from valuetree.decode.queues import Queues
from valuetree.decode.samples import RunningSample
from valuetree.decode.scheduler import Scheduler, too_small
from valuetree.errors import ValuetreeError, is_out_of_memory

Watcher = Callable[[Decided | Finished, Sequence[Prefix]], None]
"""Sees an event with its tokens' positions, while the models still have those in their caches."""


class Engine:
    """Runs jobs with any methods, seeds and models. Each gives what it would give alone.

    Only one thread may use it at a time. `SharedEngine` lets several take turns.
    """

    def __init__(
        self,
        watcher: Watcher | None = None,
        around_reward: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """An error in the `watcher` fails the job that it was shown.

        Rewards run inside `around_reward`. No model is in the middle of a pass then.
        """
        self._watcher = watcher
        self._around_reward = around_reward
        self.measuring_seconds = 0.0
        """Spent on measuring KL, which is no part of a method's cost."""
        self._scheduler = Scheduler()
        self._queues = Queues()
        self._events: list[Event] = []
        self._streamed: WeakKeyDictionary[Job, dict[int, int]] = WeakKeyDictionary()

    @property
    def busy(self) -> bool:
        """Whether `step` has anything left to do or to report."""
        return self._scheduler.busy or bool(self._events)

    def add(self, job: Job) -> None:
        """Queue a job. Later steps report each of its samples as finished, or the job as failed."""
        try:
            self._scheduler.add(job)
        except Exception as error:
            self._fail(job, error)

    def abort(self, *jobs: Job) -> None:
        """Drop what is left of some jobs, with no more events."""
        dropped = set(jobs)
        self._scheduler.drop(dropped)
        self._events = [event for event in self._events if event.job not in dropped]
        self._free_if_idle()

    def step(self) -> list[Event]:
        """Start the samples that there is room for, answer one batch, and say what happened."""
        try:
            for job, samples in self._scheduler.admit():
                self._start(job, samples)
            self._serve(self._queues.take())
            oversized = self._scheduler.keep_within_budget()
            if oversized:
                self._fail(oversized, too_small(oversized, self.bytes_held()))
        except BaseException:  # Such as Ctrl+C, anywhere in a pass.
            self._start_over()
            raise
        self._free_if_idle()
        events, self._events = self._events, []
        return events

    def bytes_held(self) -> int:
        """What the running samples' caches take."""
        return self._scheduler.bytes_held()

    def underway(self, settings: JobSettings) -> float:
        """How many samples' worth the unfinished searches with these settings have done."""
        requests = (each.request for each in self._scheduler.running if each.settings is settings)
        prefixes = [request.prefixes[0] for request in requests]
        return sum(max(prefix.depth - 1, 0) / prefix.task.max_new_tokens for prefix in prefixes)

    def _start(self, job: Job, samples: Sequence[int]) -> None:
        try:
            root = Node.root(job.task)
            started = [RunningSample(job, sample, root) for sample in samples]
        except Exception as error:
            self._fail(job, error)
            return
        self._scheduler.running |= dict.fromkeys(started)
        for running in started:
            self._resume(running, None)

    def _serve(self, batch: Sequence[RunningSample]) -> None:
        if not batch:
            return
        started = time.perf_counter()
        role = batch[0].request.role
        # A reward is the user's code, and may need the collector.
        context = self._around_reward if role in ("reward", "ranking") else _collector_paused
        try:
            with context():
                found = answers.answer(batch)
        except Exception as error:
            self._find_the_fault(batch, error)
            return
        if role == "divergence":
            self.measuring_seconds += time.perf_counter() - started
        with _collector_paused():
            for running, answer in zip(batch, found, strict=True):
                self._resume(running, answer)

    def _find_the_fault(self, batch: Sequence[RunningSample], error: Exception) -> None:
        """Halve a batch that failed, until the job at fault stands alone."""
        jobs = list(dict.fromkeys(running.job for running in batch))
        if not isinstance(error, ValuetreeError):  # A pass may have stopped half way.
            self._clear_caches()
        if len(jobs) == 1 or is_out_of_memory(error):  # No one job has used up the memory.
            for job in jobs:
                self._fail(job, error)
            return
        first_half = set(jobs[: len(jobs) // 2])
        self._queues.retry([running for running in batch if running.job not in first_half])
        self._queues.retry([running for running in batch if running.job in first_half])

    def _resume(self, running: RunningSample, answer: Any) -> None:
        if running not in self._scheduler.running:  # A sibling has just failed.
            return
        try:
            finished = running.resume(answer)
            if finished is None:
                self._queues.put(running)
            event = finished or self._newly_decided(running)
            if event and self._watcher:
                self._watcher(event, running.path(len(event.tokens)))
        except Exception as error:
            self._fail(running.job, error)
            return
        if event:
            self._events.append(event)
        if finished:
            self._scheduler.remove(running)

    def _newly_decided(self, running: RunningSample) -> Decided | None:
        """A sample that was preempted decides its tokens again, and they are reported once."""
        if not running.job.streams:
            return None
        streamed = self._streamed.setdefault(running.job, {})
        decided = running.decided(streamed.get(running.sample, 0))
        if decided:
            streamed[running.sample] = len(decided.tokens)
        return decided

    def _fail(self, job: Job, error: Exception) -> None:
        self._scheduler.drop({job})
        traceback.clear_frames(error.__traceback__)  # They would keep its trees alive.
        self._events.append(Failed(job, error))

    def _start_over(self) -> None:
        for running in reversed(list(self._scheduler.running)):
            self._scheduler.preempt(running)
        self._queues = Queues()
        self._clear_caches()

    def _clear_caches(self) -> None:
        for cache in self._scheduler.caches:
            cache.clear()

    def _free_if_idle(self) -> None:
        if not self._scheduler.busy:
            self._clear_caches()
            self._scheduler.caches.clear()
            self._queues = Queues()


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Trees have no cycles, yet scanning them for some would double the cost of bookkeeping."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
