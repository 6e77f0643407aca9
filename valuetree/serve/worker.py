"""The one thread that owns the engine. Requests hand it orders, and it posts updates back."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple, cast

from valuetree.decode.engine import Engine
from valuetree.decode.jobs import Decided, Failed, Finished, Job
from valuetree.decode.policies.local import LocalPolicy
from valuetree.decode.prefix import Prefix
from valuetree.serve import scores
from valuetree.serve.orders import Order
from valuetree.serve.scores import Chance


class Update(NamedTuple):
    """What is new in one choice. Its chances and values are empty unless they were asked for."""

    job: Job
    sample: int
    tokens: list[int]
    reason: str | None
    """Why it has finished, if it has."""
    chances: Sequence[Chance]
    values: Sequence[float]
    prompt_chances: Sequence[Chance | None]


Post = Callable[[Update | Exception], object]
"""Called on the worker's thread, so it must only pass its argument on."""


@dataclass
class _Progress:
    order: Order
    post: Post
    reported: Counter[int] = field(default_factory=Counter)
    """How many tokens of each sample have been posted."""
    prompt_chances: Sequence[Chance | None] = ()


class Worker:
    """Takes new orders between steps, so a request joins the batch that is running."""

    def __init__(self, model: LocalPolicy) -> None:
        self.bytes_held = 0
        """By the running searches' caches, after the last step."""
        self._model = model
        self._engine = Engine(self._watch)
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._jobs: dict[Job, _Progress] = {}
        self._outbox: list[tuple[Post, Update | Exception]] = []
        self._thread = threading.Thread(target=self._work, name="valuetree engine", daemon=True)

    def start(self) -> None:
        """Start the thread."""
        self._thread.start()

    def stop(self) -> None:
        """End the thread after its present step, and wait for that."""
        self._inbox.put(None)
        self._thread.join()

    def submit(self, order: Order, post: Post) -> None:
        """Begin an order. It must be withdrawn in the end, whether or not it has finished."""
        self._inbox.put(partial(self._add, order, post))

    def withdraw(self, order: Order) -> None:
        """Free whatever is left of an order."""
        self._inbox.put(partial(self._drop, order.jobs))

    def _add(self, order: Order, post: Post) -> None:
        for job in order.jobs:
            self._jobs[job] = _Progress(order, post)
            self._engine.add(job)

    def _drop(self, jobs: Sequence[Job]) -> None:
        self._engine.abort(*jobs)
        for job in jobs:
            self._jobs.pop(job, None)

    def _work(self) -> None:
        while True:
            while not self._engine.busy or not self._inbox.empty():
                self.bytes_held = self._engine.bytes_held()
                chore = self._inbox.get()
                if chore is None:
                    return
                chore()
            self._step()

    def _step(self) -> None:
        try:
            failures = [event for event in self._engine.step() if isinstance(event, Failed)]
        except BaseException as error:  # No job is to blame, or a plug-in has called sys.exit.
            failure = RuntimeError("a step of the engine failed")
            failure.__cause__ = error
            failures = [Failed(job, failure) for job in self._jobs]
            self._engine.abort(*self._jobs)
        self._outbox += [(self._jobs[job].post, cause) for job, cause in failures]
        self.bytes_held = self._engine.bytes_held()
        for post, message in self._outbox:
            post(message)
        self._outbox.clear()

    def _watch(self, event: Decided | Finished, path: Sequence[Prefix]) -> None:
        progress = self._jobs[event.job]
        order = progress.order
        new = path[progress.reported[event.sample] :] if order.generates else []
        progress.reported[event.sample] = len(path)
        reason: str | None = None
        if isinstance(event, Finished):
            reason = event.reason if order.generates else "length"
        count = order.body.alternatives
        if count is not None and order.echoes and not progress.prompt_chances:
            root = cast(Prefix, path[0].parent)
            progress.prompt_chances = scores.prompt_chances(self._model, root, count)
        update = Update(
            event.job,
            event.sample,
            tokens=[prefix.token for prefix in new],
            reason=reason,
            chances=[] if count is None else scores.completion_chances(self._model, new, count),
            values=scores.values(event.job.settings, new) if order.body.return_values else [],
            prompt_chances=progress.prompt_chances,
        )
        self._outbox.append((progress.post, update))
