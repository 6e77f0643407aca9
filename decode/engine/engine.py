"""The engine: many searches advance independently, and their requests are answered in batches."""

import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

from valuetree.decode.engine import dispatch, prefetch
from valuetree.decode.engine.jobs import Decided, Event, Failed, Finished, Job, JobSettings
from valuetree.decode.engine.queues import Queues
from valuetree.decode.engine.scheduler import Scheduler, too_small
from valuetree.decode.engine.sequence import RunningSample
from valuetree.decode.engine.token_loop import TokenLoop
from valuetree.decode.policies.base import Policy
from valuetree.decode.requests import DivergenceRequest, RunsRequest
from valuetree.decode.tree import Node, Prefix
from valuetree.errors import ValuetreeError, is_out_of_memory
from valuetree.runtime.collector import collector_paused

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
        self._loops: dict[Policy, TokenLoop] = {}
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

    def step(self, again: Callable[[], bool] = bool) -> list[Event]:
        """Start the samples that there is room for, answer one batch, and say what happened.

        While nothing has happened, it goes on for as long as `again` says so.
        """
        try:
            # Trees have no cycles, yet scanning them for some would double the cost of bookkeeping.
            with collector_paused() as was_running:
                self._step(was_running)
                while not self._events and self._scheduler.busy and again():
                    self._step(was_running)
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
        own = (each for each in self._scheduler.running if each.settings is settings)
        return sum(each.depth / each.job.task.max_new_tokens for each in own)

    def _step(self, collects: bool) -> None:
        for job, samples in self._scheduler.admit():
            self._start(job, samples)
        self._serve(self._queues.take(), collects)
        oversized = self._scheduler.keep_within_budget()
        if oversized:
            self._fail(oversized, too_small(oversized, self.bytes_held()))

    def _start(self, job: Job, samples: Sequence[int]) -> None:
        try:
            root = Node.root(job.task)
            started = [RunningSample(job, sample, root) for sample in samples]
        except Exception as error:
            self._fail(job, error)
            return
        self._scheduler.running |= dict.fromkeys(started)
        for running in started:
            self._resume(running)

    def _serve(self, batch: Sequence[RunningSample], collects: bool) -> None:
        if not batch:
            return
        started = time.perf_counter()
        first = batch[0].request
        try:
            if first.role in ("reward", "ranking"):  # The user's code may need the collector.
                with self._around_reward(), collector_paused(not collects):
                    answered = self._answer(batch)
            else:
                answered = self._answer(batch)
        except Exception as error:
            self._find_the_fault(batch, error)
            return
        if isinstance(first, DivergenceRequest):
            self.measuring_seconds += time.perf_counter() - started
        for running in answered:
            self._resume(running)

    def _answer(self, batch: Sequence[RunningSample]) -> Sequence[RunningSample]:
        """Returns the samples whose methods can go on. Those whose runs go on are queued again."""
        asked: Any = [(each.request, each.settings) for each in batch]
        if not isinstance(batch[0].request, RunsRequest):
            guesses = prefetch.choose(batch)
            dispatch.answer(asked + guesses)
            prefetch.set_aside(guesses)
            return batch
        base = batch[0].settings.roles.policy.base
        if base not in self._loops:
            self._loops[base] = TokenLoop(base)
        ended = self._loops[base].advance(asked)
        going_on = [each for each in batch if each.request not in ended]
        self._queues.put_back(going_on)
        for running in [each for each in going_on if each.job.streams]:
            self._resume(running, is_answered=False)
        return [each for each in batch if each.request in ended]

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

    def _resume(self, running: RunningSample, is_answered: bool = True) -> None:
        if running not in self._scheduler.running:  # A sibling has just failed.
            return
        try:
            finished = running.resume() if is_answered else None
            if is_answered and finished is None:
                self._queues.put(running)
            event = finished or (self._newly_decided(running) if running.job.streams else None)
            if event and self._watcher:
                self._watcher(event, running.path)
        except Exception as error:
            self._fail(running.job, error)
            return
        if event:
            self._events.append(event)
        if finished:
            self._scheduler.remove(running)

    def _newly_decided(self, running: RunningSample) -> Decided | None:
        """A sample that was preempted decides its tokens again, and they are reported once."""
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
        self._loops.clear()
        self._clear_caches()

    def _clear_caches(self) -> None:
        for cache in self._scheduler.caches:
            cache.clear()

    def _free_if_idle(self) -> None:
        if not self._scheduler.busy:
            for cache in self._scheduler.caches:
                cache.rest()
            self._scheduler.caches.clear()
            self._loops.clear()
            self._queues = Queues()
