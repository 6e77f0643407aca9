"""An engine that several threads may use, and the ways to read its events."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence, Sized
from contextlib import contextmanager
from functools import partial
from typing import Any

from valuetree.decode.engine.engine import Engine, Watcher
from valuetree.decode.engine.jobs import Decided, Event, Failed, Finished, Job
from valuetree.decode.text.streaming import TextStream

_REPORT_SECONDS = 0.5

Post = Callable[[Event], object]
"""Called on the owner's thread, so it must only pass its argument on."""


class SharedEngine:
    """Callers submit jobs, and take turns to own the engine for a step.

    The owner works on everybody's jobs, and posts each event to its caller. There is no thread in
    the background, so a program with one thread runs its rewards, and gets its signals, there.
    Where the callers cannot take turns, as in a server, one thread calls `serve` for them.
    """

    def __init__(self, watcher: Watcher | None = None, models: Any = None) -> None:
        """`models` is the lock of another engine that runs the same models."""
        self._models = models or threading.RLock()
        self._in_reward = threading.Event()
        self.engine = Engine(watcher, partial(_lent, self._models, self._in_reward))
        self.bytes_held = 0
        """By the running samples' caches, before the last step. Any thread may read it."""
        self._nested: SharedEngine | None = None
        self._turn = threading.Condition()
        self._owner: int | None = None
        self._is_served = False
        self._is_closed = False
        self._changes: deque[tuple[Sequence[Job], Post | None]] = deque()
        """Jobs to begin, with where their events go, or else to drop."""
        self._posts: dict[Job, Post] = {}

    def submit(self, jobs: Sequence[Job], post: Post) -> None:
        """Begin jobs at the next step. They must be withdrawn in the end, finished or not."""
        with self._turn:
            self._changes.append((jobs, post))
            self._turn.notify_all()

    def withdraw(self, jobs: Sequence[Job]) -> None:
        """Free what is left of jobs. It waits for no step, since the collector may be in one."""
        with self._turn:
            self._changes.append((jobs, None))
            if self._is_served:
                self._turn.notify_all()
            elif self._owner is None and self._models.acquire(blocking=False):
                self._owner = threading.get_ident()
                try:
                    self._apply_changes()
                finally:
                    self._owner = None
                    self._models.release()

    def serve(self) -> None:
        """Take every turn until `close`."""
        self._is_served = True
        while True:
            with self._turn:
                self._turn.wait_for(lambda: self._changes or self.engine.busy or self._is_closed)
            if self._is_closed:
                return
            try:
                self._step_or_wait(inbox=())
            except BaseException as error:  # No job is to blame, or a plug-in has called sys.exit.
                failure = RuntimeError("a step of the engine failed")
                failure.__cause__ = error
                for job, post in self._posts.copy().items():
                    post(Failed(job, failure))
                    self.withdraw([job])

    def close(self) -> None:
        """End `serve` after its present step."""
        with self._turn:
            self._is_closed = True
            self._turn.notify_all()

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
                self._nested = self._nested or SharedEngine(models=self._models)
            yield from self._nested.events(jobs)
            return
        inbox: deque[Event] = deque()
        unfinished = sum(len(job.samples) for job in jobs)
        self.submit([job for job in jobs if job.samples], inbox.append)
        try:
            while unfinished:
                while not inbox:
                    self._step_or_wait(inbox, before_step)
                event = inbox.popleft()
                if isinstance(event, Failed):
                    raise event.error
                unfinished -= isinstance(event, Finished)
                yield event
        finally:
            self.withdraw(jobs)

    def _apply_changes(self) -> None:
        while self._changes:
            jobs, post = self._changes.popleft()
            if post is None:
                self.engine.abort(*jobs)
            for job in jobs:
                if post is None:
                    self._posts.pop(job, None)
                else:
                    self._posts[job] = post
                    self.engine.add(job)
        self.bytes_held = self.engine.bytes_held()

    def _step_or_wait(self, inbox: Sized, before_step: Callable[[], None] = lambda: None) -> None:
        try:
            with self._turn:
                self._turn.wait_for(lambda: inbox or self._owner is None)
                if inbox:
                    return
                self._owner = threading.get_ident()
            with self._models:
                self._apply_changes()
                before_step()
                due = time.monotonic() + _REPORT_SECONDS
                events = self.engine.step(lambda: not self._changes and time.monotonic() < due)
            for event in events:
                self._posts[event.job](event)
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
