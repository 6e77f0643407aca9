"""Which samples run: admission in order of arrival, within the batch size and the KV budget."""

from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from random import Random
from typing import NamedTuple
from weakref import WeakKeyDictionary

from valuetree.decode.backends.runner import Runner
from valuetree.decode.context import Search
from valuetree.decode.engine.jobs import GB, Job, JobSettings
from valuetree.decode.engine.sequence import RunningSample, begin
from valuetree.decode.tree import Node
from valuetree.errors import ValuetreeError


class Pending(NamedTuple):
    """Samples of a job that have yet to start."""

    job: Job
    samples: Sequence[int]


class Scheduler:
    """It expects each sample to keep a number of positions for each token: its method's width."""

    def __init__(self) -> None:
        self.running: dict[RunningSample, None] = {}  # Oldest first.
        self.caches: dict[Runner, None] = {}
        """Of every job since the engine was last idle."""
        self._pending: deque[Pending] = deque()
        self._widths: WeakKeyDictionary[JobSettings, float] = WeakKeyDictionary()
        self._budget = float("inf")
        self._changed = False

    @property
    def busy(self) -> bool:
        """Whether any sample is running or waiting to start."""
        return bool(self._pending or self.running)

    def add(self, job: Job) -> None:
        """Queue a job, or raise if it could not run even alone."""
        settings = job.settings
        roles = settings.roles
        largest = max((cache.position_bytes for cache in roles.caches.values()), default=0)
        least = (len(job.task.ids) + job.expected_tokens) * largest
        if least > settings.budget:
            raise too_small(job, least)
        if settings not in self._widths:
            # A method that starts by asking about several nodes, as best-of-n does, keeps them all.
            first = next(begin(settings, Node.root(job.task), Search(Random(0))), None)
            self._widths[settings] = len(getattr(first, "prefixes", ())) or 1
        self.caches |= dict.fromkeys(roles.caches.values())
        if roles.untrained:
            self.caches |= dict.fromkeys(roles.untrained.caches.values())
        self._pending.append(Pending(job, job.samples))
        self._changed = True

    def admit(self) -> Iterator[Pending]:
        """The samples that may start now, for the caller to put in `running` as they come.

        A job's samples start together, as many as could ever fit. One always runs if none does.
        """
        if not self._changed:
            return
        self._changed = False
        self._budget = min((each.settings.budget for each in self.running), default=float("inf"))
        promised = self._promised_bytes() if self._pending else 0.0
        admitted = False
        while self._pending:
            job, samples = self._pending[0]
            budget = min(self._budget, job.settings.budget)
            prompt = job.task.longest_prompt * _position_bytes(job)
            each = self._sample_bytes(job)
            fitting = int((job.settings.budget - prompt) / max(each, 1))
            count = max(1, min(len(samples), job.settings.batch_size, fitting))
            promised += prompt + count * each
            too_many = len(self.running) + count > job.settings.batch_size
            if self.running and (too_many or promised > budget):
                break
            self._pending.popleft()
            if count < len(samples):
                self._pending.appendleft(Pending(job, samples[count:]))
            self._budget = budget
            admitted = True
            yield Pending(job, samples[:count])
        if admitted:
            self._reserve()

    def remove(self, running: RunningSample) -> None:
        """Take out a sample that has finished or is given up."""
        running.close()
        del self.running[running]
        self._changed = True

    def drop(self, jobs: Collection[Job]) -> None:
        """Take out all of some jobs' samples."""
        self._pending = deque(each for each in self._pending if each.job not in jobs)
        for running in [each for each in self.running if each.job in jobs]:
            self.remove(running)
        self._changed = True

    def preempt(self, running: RunningSample) -> None:
        """Stop a sample now. It starts again later, and comes to the same result."""
        self.remove(running)
        self._pending.appendleft(Pending(running.job, [running.sample]))

    def bytes_held(self) -> int:
        """What the running samples' caches take."""
        return sum(cache.bytes_held for cache in self.caches)

    def keep_within_budget(self) -> Job | None:
        """If trees have outgrown the estimate, raise it and preempt the newest samples.

        Returns a job that is past its own budget while it runs alone.
        """
        if not self.running or self.bytes_held() <= self._budget:
            return None
        shortfall = max(1.1 * self._budget - self._promised_bytes(), 0)
        growth = shortfall / sum(_path_bytes(each.job) for each in self.running)
        for settings in {each.settings for each in self.running}:
            self._widths[settings] += growth
        while len(self.running) > 1 and self.bytes_held() > self._budget:
            self.preempt(next(reversed(self.running)))
        self._changed = False  # Nothing starts until something ends, or it would be stopped again.
        self._budget = min(each.settings.budget for each in self.running)
        oldest = next(iter(self.running)).job
        return oldest if self.bytes_held() > self._budget else None

    def _sample_bytes(self, job: Job) -> float:
        """Its tree, and the untrained model's reading of its result if KL is measured from that."""
        untrained = job.settings.roles.untrained
        measuring = (
            sum(each.position_bytes for each in untrained.caches.values()) if untrained else 0
        )
        length = len(job.task.ids) + job.expected_tokens
        return self._widths[job.settings] * _path_bytes(job) + length * measuring

    def _promised_bytes(self) -> float:
        """What the running samples are expected to need."""
        jobs = Counter(each.job for each in self.running)
        return sum(
            job.task.longest_prompt * _position_bytes(job) + count * self._sample_bytes(job)
            for job, count in jobs.items()
        )

    def _reserve(self) -> None:
        """Size each cache once, since growing it copies it."""
        expected: Counter[Runner] = Counter()
        most: Counter[Runner] = Counter()
        for job, count in Counter(each.job for each in self.running).items():
            generated = count * self._widths[job.settings] * job.expected_tokens
            for cache in job.settings.roles.stores:
                expected[cache] += job.task.longest_prompt + int(generated)
                most[cache] = max(most[cache], int(job.settings.budget / _position_bytes(job)))
        for cache, positions in expected.items():
            cache.reserve(min(positions, most[cache]), most[cache])


def _position_bytes(job: Job) -> int:
    return sum(cache.position_bytes for cache in job.settings.roles.stores)


def _path_bytes(job: Job) -> int:
    """Of one growing text. It has its own recurrent state, its parent's and its next one's."""
    forks = 3 * sum(cache.fork_bytes for cache in job.settings.roles.stores)
    return job.expected_tokens * _position_bytes(job) + forks


class BudgetError(ValuetreeError):
    """A search does not fit the KV budget even alone."""


def too_small(job: Job, needed: float) -> BudgetError:
    """The error for a job that needs more than its budget."""
    return BudgetError(
        f"{job.task.prompt.where}: one search needs over {needed / GB:.3g} GB of KV, and the "
        f"budget is {job.settings.budget / GB:.3g} GB; raise --kv_budget_gb, or search less widely"
    )
