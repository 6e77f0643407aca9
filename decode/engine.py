"""The scheduler: many searches advance independently, and their requests are answered in batches."""

from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

from valuetree.decode import prefetch
from valuetree.decode.answers import Models
from valuetree.decode.methods.base import Method
from valuetree.decode.prefix import Node, Prefix, Task
from valuetree.decode.queries import OptionsQuery, Query, Request, Search, Steps, ValueQuery
from valuetree.errors import ValuetreeError
from valuetree.runtime.devices import default_kv_budget

GB = 2**30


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


class Engine:
    """Runs `method` with at most `batch_size` searches at once, and fewer if their KV would pass the budget."""

    def __init__(
        self, models: Models, method: Method, seed: int | str, batch_size: int, kv_budget_gb: float | None = None
    ) -> None:
        self.models, self.method, self.seed, self.batch_size = models, method, seed, batch_size
        self.backends = list(models.backends.values())
        self.budget = kv_budget_gb * GB if kv_budget_gb else default_kv_budget(models.policy.device)
        self.peak_bytes = 0
        position_bytes = sum(backend.position_bytes for backend in self.backends)
        self._room = self.budget / position_bytes  # In positions.
        # A growing text has its own recurrent state, its parent's and its next one's. That too counts as positions.
        self._forked = 3 * sum(backend.fork_bytes for backend in self.backends) / position_bytes
        self._width = 0.0  # The positions that a search is expected to keep for each token.
        self._pending: deque[Job] = deque()
        self._running: dict[_Running, None] = {}  # Oldest first.
        self._waiting: dict[Query, dict[_Running, Request]] = {}
        self._finished: list[Finished] = []
        self._may_admit = True

    @property
    def busy(self) -> bool:
        return bool(self._pending or self._running)

    def add(self, job: Job) -> None:
        """Queue a job. Each of its samples comes back from some later `step`."""
        least = (len(job.task.ids) + job.task.max_new_tokens) * self.models.policy.position_bytes
        if least > self.budget:
            raise self._too_small(job, least)
        if not self._width:  # A method that starts by asking about several nodes, as best-of-n does, keeps them all.
            steps = self.method.decode(Node.root(job.task), Search(Random(0)))
            if not isinstance(steps, Generator):
                raise ValuetreeError(f"{type(self.method).__name__}.decode must ask `search` with `yield from`")
            self._width = len(getattr(next(steps, None), "nodes", ())) or 1
        self._pending.append(job)
        self._may_admit = True

    def step(self) -> list[Finished]:
        """Start the searches that there is room for, answer one batch, and return the samples that it finished."""
        if self._may_admit:
            self._admit()
        if self._waiting:
            self._answer()
            self._keep_within_budget()
        finished, self._finished = self._finished, []
        return finished

    def abort(self, number: int) -> None:
        """Drop the unfinished samples of the job with this number."""
        self._pending = deque(job for job in self._pending if job.number != number)
        for running in [each for each in self._running if each.job.number == number]:
            self._stop(running)
        self._may_admit = True

    def decided(self) -> Prefix | None:
        """How far the oldest search's text is fixed."""
        running = next(iter(self._running), None)
        prefixes = set(running.search.decided) if running else set()
        while len(prefixes) > 1:
            deepest = max(prefixes, key=lambda prefix: prefix.depth)
            prefixes = prefixes - {deepest} | {deepest.parent or deepest}
        return next(iter(prefixes), None)

    def underway(self) -> float:
        """How many samples' worth the unfinished searches have done, by the depth that they are asking about."""
        prefixes = [request.nodes[0].prefix for batch in self._waiting.values() for request in batch.values()]
        return sum(max(prefix.depth - 1, 0) / prefix.task.max_new_tokens for prefix in prefixes)

    def _promised(self) -> float:
        """The positions that the running searches are expected to need."""
        prompts = {id(running.job): len(running.job.task.ids) for running in self._running}
        tokens = sum(running.job.task.max_new_tokens + self._forked for running in self._running)
        return sum(prompts.values()) + self._width * tokens

    def _admit(self) -> None:
        """A job's samples start together, as many as could ever fit. A search always gets its chance alone."""
        self._may_admit, promised = False, self._promised() if self._pending else 0
        while self._pending:
            job = self._pending[0]
            prompt, each = len(job.task.ids), self._width * (job.task.max_new_tokens + self._forked)
            count = max(1, min(len(job.samples), self.batch_size, int((self._room - prompt) / each)))
            full = len(self._running) + count > self.batch_size or promised + prompt + count * each > self._room
            if self._running and full:
                break
            self._pending.popleft()
            if count < len(job.samples):
                self._pending.appendleft(job._replace(samples=job.samples[count:]))
            promised += prompt + count * each
            self._start(job._replace(samples=job.samples[:count]))
        forked = self._width * self._forked * len(self._running)
        for backend in self.backends:
            backend.reserve(int(min(promised - forked, self._room)))

    def _start(self, job: Job) -> None:
        root = Node.root(job.task)
        for sample in job.samples:
            rng = Random(f"{self.seed}/{job.number}/{sample}")
            search = Search(rng, self.models.kl_coef, self.models.gamma, recording=sample == job.recorded)
            running = _Running(job, sample, search, self.method.decode(root, search))
            self._running[running] = None
            self._resume(running, None)

    def _answer(self) -> None:
        """Serve the longest queue. The others fill up meanwhile, which keeps every batch as large as it can be."""
        query = max(self._waiting, key=lambda each: len(self._waiting[each]))
        batch = self._waiting.pop(query)
        nodes = [node for request in batch.values() for node in request.nodes]
        if isinstance(query, OptionsQuery | ValueQuery):
            self._remember(query, {node: each.search for each, request in batch.items() for node in request.nodes})
            answers: Sequence[Any] = [node.prefix.answers[query] for node in nodes]
        else:
            answers = self.models.answer(query, nodes, [each for request in batch.values() for each in request.details])
        start = 0
        for running, request in batch.items():
            self._resume(running, answers[start : start + len(request.nodes)])
            start += len(request.nodes)

    def _remember(self, query: Query, asked: dict[Node, Search]) -> None:
        """These answers depend on the prefix alone, so they are kept on it, and may be computed ahead of need."""
        guesses = [] if query == ValueQuery("reward") else prefetch.choose(query, asked, self.models.policy.device)
        self.models.count_speculative(query, len(guesses))
        nodes = [*asked, *guesses]
        for node, answer in zip(nodes, self.models.answer(query, nodes), strict=True):
            (node.prefix.answers if node in asked else node.prefix.prefetched)[query] = answer

    def _resume(self, running: _Running, answer: Any) -> None:
        try:
            request = running.steps.send(answer)
            if not isinstance(request, Request):
                raise ValuetreeError(f"{type(self.method).__name__}.decode must use `yield from`, never a bare `yield`")
            while len(request.nodes) == 1 and request.query in request.nodes[0].prefix.prefetched:
                prefix = request.nodes[0].prefix
                answer = prefix.answers[request.query] = prefix.prefetched.pop(request.query)
                self.models.count_speculative(request.query, -1)
                request = running.steps.send([answer])
        except StopIteration as end:
            if not isinstance(end.value, Node) or not end.value.done:
                raise ValuetreeError(f"{type(self.method).__name__}.decode must return a finished node") from None
            path = end.value.prefix.generated()
            tokens, logprobs = [each.token for each in path], [each.logprob for each in path]
            self._finished.append(Finished(running.job.number, running.sample, tokens, logprobs, running.search.trees))
            del self._running[running]
            self._may_admit = True
        else:
            self._waiting.setdefault(request.query, {})[running] = request

    def _stop(self, running: _Running) -> None:
        for batch in self._waiting.values():
            batch.pop(running, None)
        self._waiting = {query: batch for query, batch in self._waiting.items() if batch}
        running.steps.close()
        running.search.remaining = None
        del self._running[running]

    def _held(self) -> int:
        return sum(backend.bytes_held for backend in self.backends)

    def _keep_within_budget(self) -> None:
        """If trees outgrow the estimate, it is raised, and the newest search restarts later to the same result."""
        if self._held() > self.budget:
            tokens = sum(running.job.task.max_new_tokens + self._forked for running in self._running)
            self._width += max(1.1 * self._room - self._promised(), 0) / max(tokens, 1)
        while self._running and self._held() > self.budget:
            newest = next(reversed(self._running))
            if len(self._running) == 1:
                raise self._too_small(newest.job, self._held())
            self._stop(newest)
            self._pending.appendleft(newest.job._replace(samples=[newest.sample]))
        self.peak_bytes = max(self.peak_bytes, self._held())

    def _too_small(self, job: Job, needed: float) -> ValuetreeError:
        return ValuetreeError(
            f"{job.task.prompt.where}: one search needs over {needed / GB:.3g} GB of KV, and the budget is "
            f"{self.budget / GB:.3g} GB; raise --kv_budget_gb, or search less widely"
        )
