"""An engine that several threads may use, and the ways to read its events."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from valuetree.decode.engine import Engine
from valuetree.decode.jobs import Decided, Event, Failed, Finished, Job
from valuetree.decode.streaming import TextStream

_REPORT_SECONDS = 0.5


class SharedEngine:
    """Callers submit jobs, and take turns to own the engine for a step.

    The owner works on everybody's jobs, and posts each event to its caller. There is no thread in
    the background, so a program with one thread runs its rewards, and gets its signals, there.
    """

    def __init__(self, models: AbstractContextManager[Any] | None = None) -> None:
        """`models` is the lock of another engine that runs the same models."""
        self._models: Any = models or threading.RLock()
        self._in_reward = threading.Event()
        self.engine = Engine(around_reward=partial(_lent, self._models, self._in_reward))
        self._nested: SharedEngine | None = None
        self._turn = threading.Condition()
        self._owner: int | None = None
        self._arrivals: deque[tuple[Sequence[Job], deque[Event]]] = deque()
        self._departures: deque[tuple[Sequence[Job], Sequence[Job]]] = deque()
        """A call's jobs, and those of them that are unfinished."""
        self._inboxes: dict[Job, deque[Event]] = {}

    def finished(
        self, jobs: Sequence[Job], advance: Callable[[float], None] | None = None
    ) -> Iterator[Finished]:
        """Samples as they finish, in no fixed order. `advance` hears of progress, in samples."""
        done = 0
        reported = 0.0
        due = time.monotonic() + _REPORT_SECONDS

        def report() -> None:
            nonlocal reported, due
            if advance and time.monotonic() > due:
                progress = max(reported, done + self.engine.underway(jobs[0].settings))
                advance(progress - reported)
                reported = progress
                due = time.monotonic() + _REPORT_SECONDS

        for event in self.events(jobs, report):
            if isinstance(event, Finished):
                done += 1
                yield event
        if advance:
            advance(done - reported)

    def in_order(
        self, jobs: Sequence[Job], advance: Callable[[float], None] | None = None
    ) -> list[Finished]:
        """Every sample, by its job's number and then its own."""
        finished = self.finished(jobs, advance)
        return sorted(finished, key=lambda each: (each.job.number, each.sample))

    def text(self, job: Job) -> Generator[str, None, str]:
        """The pieces of a job's one sample, as they are decided. Returns why it ended."""
        stream = TextStream(job.task)
        for event in self.events([job]):
            piece = stream.piece(event.tokens, finished=isinstance(event, Finished))
            if piece:
                yield piece
        assert isinstance(event, Finished), "a job's last event is its sample"
        return event.reason

    def events(
        self, jobs: Sequence[Job], before_step: Callable[[], None] = lambda: None
    ) -> Iterator[Decided | Finished]:
        """The jobs' events. A failure is raised, and whatever is left unread is aborted."""
        if self._in_reward.is_set() or self._owner == threading.get_ident():
            # A reward may be decoding, on any thread, and the step in hand is waiting for it.
            with self._turn:
                self._nested = self._nested or SharedEngine(self._models)
            yield from self._nested.events(jobs)
            return
        inbox: deque[Event] = deque()
        unfinished = {job: len(job.samples) for job in jobs if job.samples}
        self._arrivals.append((list(unfinished), inbox))
        try:
            while unfinished:
                while not inbox:
                    self._step_or_wait(inbox, before_step)
                event = inbox.popleft()
                if isinstance(event, Failed):
                    raise event.error
                if isinstance(event, Finished):
                    unfinished[event.job] -= 1
                    if not unfinished[event.job]:
                        del unfinished[event.job]
                yield event
        finally:
            self._departures.append((jobs, list(unfinished)))
            with self._turn:  # It must not wait for a step, since the collector may be running it.
                if self._owner is None and self._models.acquire(blocking=False):
                    self._owner = threading.get_ident()
                    try:
                        self._take_orders()
                    finally:
                        self._owner = None
                        self._models.release()

    def _take_orders(self) -> None:
        departures = [self._departures.popleft() for _ in range(len(self._departures))]
        while self._arrivals:
            jobs, inbox = self._arrivals.popleft()
            for job in jobs:
                self._inboxes[job] = inbox
                self.engine.add(job)
        for jobs, unfinished in departures:
            self.engine.abort(*unfinished)
            for job in jobs:
                self._inboxes.pop(job, None)

    def _step_or_wait(self, inbox: deque[Event], before_step: Callable[[], None]) -> None:
        try:
            with self._turn:
                self._turn.wait_for(lambda: inbox or self._owner is None)
                if inbox:
                    return
                self._owner = threading.get_ident()
            with self._models:
                self._take_orders()
                before_step()
                events = self.engine.step()
            for event in events:
                self._inboxes[event.job].append(event)
        finally:
            with self._turn:
                if self._owner == threading.get_ident():
                    self._owner = None
                    self._turn.notify_all()


@contextmanager
def _lent(models: Any, in_reward: threading.Event) -> Iterator[None]:
    """While a reward runs, the models are free for a nested engine."""
    in_reward.set()
    models.release()
    try:
        yield
    finally:
        models.acquire()
        in_reward.clear()
