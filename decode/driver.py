"""The one driver of the engine. Every command, the Python API, PPO's rollouts and calibration decode through it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

from valuetree.decode.answers import Models
from valuetree.decode.backends.base import Counters
from valuetree.decode.engine import Engine, Finished, Job
from valuetree.decode.methods.base import Method
from valuetree.decode.prefix import Task
from valuetree.decode.streaming import TextStream
from valuetree.decode.tasks import reward_input
from valuetree.errors import out_of_memory
from valuetree.rewards.reward import Reward, RewardInput, Score

_REPORT_SECONDS = 0.5


class Scored(NamedTuple):
    job: Job
    finished: Finished
    sample: RewardInput
    score: Score


@dataclass(frozen=True)
class Driver:
    """A method, its models, and how many searches to run at once."""

    models: Models
    method: Method
    seed: int | str
    batch_size: int
    kv_budget_gb: float | None = None

    def run(self, jobs: Iterable[Job], advance: Callable[[float], None] | None = None) -> Iterator[Finished]:
        """Yields samples as they finish, in no fixed order. `advance` hears of progress, in samples."""
        done, reported, reported_at = 0, 0.0, monotonic()
        for engine, finished in self._steps(jobs):
            yield from finished
            done += len(finished)
            if advance and (monotonic() > reported_at + _REPORT_SECONDS or not engine.busy):
                progress = max(reported, done + engine.underway())
                advance(progress - reported)
                reported, reported_at = progress, monotonic()

    def stream(self, task: Task, number: int = 0) -> Iterator[str]:
        """The first sample's completion, in pieces, as the method decides it."""
        stream = TextStream(task)
        for engine, finished in self._steps([Job(number, task, [0])]):
            decided = engine.decided()
            if finished:
                piece = stream.piece(finished[0].tokens, finished=True)
            else:
                piece = stream.piece(decided.tokens()) if decided else ""
            if piece:
                yield piece

    def _steps(self, jobs: Iterable[Job]) -> Iterator[tuple[Engine, list[Finished]]]:
        engine = Engine(self.models, self.method, self.seed, self.batch_size, self.kv_budget_gb)
        for job in jobs:
            engine.add(job)
        for backend in engine.backends:
            backend.counters = Counters()
        try:
            while engine.busy:
                with out_of_memory("lower --batch_size or --kv_budget_gb"):
                    finished = engine.step()
                yield engine, finished
        finally:
            for backend in engine.backends:
                backend.clear()

    def scored(self, jobs: Sequence[Job], reward: Reward) -> list[Scored]:
        """The jobs' samples in order, with their rewards."""
        by_number = {job.number: job for job in jobs}
        done = sorted(self.run(jobs))
        samples = [reward_input(by_number[each.number].task, each.tokens) for each in done]
        return list(map(Scored, (by_number[each.number] for each in done), done, samples, reward(samples)))


