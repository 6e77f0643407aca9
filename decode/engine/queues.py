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
        request = running.request
        settings = running.settings
        key = type(request), request.role, settings.roles.answerer(request.role)
        due = self._turn + settings.patience
        if key not in self._waiting:
            self._waiting[key] = []
            self._due[key] = due
        elif due < self._due[key]:
            self._due[key] = due
        self._waiting[key].append(running)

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
