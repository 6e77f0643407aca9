"""The samples that are waiting for an answer, and whose turn it is."""

from collections import deque
from collections.abc import Sequence

from valuetree.decode.engine.sequence import RunningSample


class Queues:
    """One queue for each model and type of request.

    The longest is served first, so that the others fill up meanwhile and every batch is as large as
    it can be. But a queue is served as soon as one of its samples has run out of patience.
    """

    def __init__(self) -> None:
        self._waiting: dict[object, list[RunningSample]] = {}
        self._due: dict[object, int] = {}
        self._retries: deque[Sequence[RunningSample]] = deque()
        self._turn = 0

    def put(self, running: RunningSample) -> None:
        """Queue a sample for the model that its request is to."""
        self._queue_of(running, running.settings.patience).append(running)

    def put_back(self, batch: Sequence[RunningSample]) -> None:
        """Queue samples again that have come from one queue, with the same requests."""
        if batch:
            patience = min(each.settings.patience for each in batch)
            self._queue_of(batch[0], patience).extend(batch)

    def _queue_of(self, running: RunningSample, patience: int) -> list[RunningSample]:
        request = running.request
        key = type(request), request.role, running.settings.roles.answerer(request.role)
        queue = self._waiting.get(key)
        if queue is None:
            queue = self._waiting[key] = []
            self._due[key] = self._turn + patience
        elif self._turn + patience < self._due[key]:
            self._due[key] = self._turn + patience
        return queue

    def retry(self, batch: Sequence[RunningSample]) -> None:
        """Serve this batch by itself, before any other."""
        self._retries.appendleft(batch)

    def take(self) -> list[RunningSample]:
        """The next batch. It leaves out samples that were closed while they waited."""
        while self._retries or self._waiting:
            batch = self._retries.popleft() if self._retries else self._next_queue()
            alive = [running for running in batch if running.request.prefixes]
            if alive:
                return alive
        return []

    def _next_queue(self) -> list[RunningSample]:
        self._turn += 1
        key = min(self._due, key=self._due.__getitem__)
        if self._due[key] > self._turn:
            key = max(self._waiting, key=lambda each: len(self._waiting[each]))
        del self._due[key]
        return self._waiting.pop(key)
