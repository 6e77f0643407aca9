"""The one driver of the engine. Every command, the Python API, PPO's rollouts and calibration decode through it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

from valuetree.data.prompts import Prompt
from valuetree.decode.answers import Models
from valuetree.decode.backends.base import Counters
from valuetree.decode.engine import Engine, Finished, Job
from valuetree.decode.methods.base import Method
from valuetree.decode.tree import Task
from valuetree.errors import out_of_memory
from valuetree.models.tokenization import Tokenization
from valuetree.rewards.reward import Reward, Sample, Score

_REPORT_SECONDS = 0.5


class Scored(NamedTuple):
    job: Job
    finished: Finished
    sample: Sample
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
        engine = Engine(self.models, self.method, self.seed, self.batch_size, self.kv_budget_gb)
        for job in jobs:
            engine.add(job)
        for backend in engine.backends:
            backend.counters = Counters()
        done, reported, reported_at = 0, 0.0, monotonic()
        try:
            while engine.busy:
                with out_of_memory("lower --batch_size or --kv_budget_gb"):
                    finished = engine.step()
                yield from finished
                done += len(finished)
                if advance and (monotonic() > reported_at + _REPORT_SECONDS or not engine.busy):
                    progress = max(reported, done + engine.underway())
                    advance(progress - reported)
                    reported, reported_at = progress, monotonic()
        finally:
            for backend in engine.backends:
                backend.clear()

    def scored(self, jobs: Sequence[Job], tokenization: Tokenization, reward: Reward) -> list[Scored]:
        """The jobs' samples in order, with their rewards."""
        by_number = {job.number: job for job in jobs}
        done = sorted(self.run(jobs))
        samples = [to_sample(by_number[each.number].task, each.tokens, tokenization) for each in done]
        return list(map(Scored, (by_number[each.number] for each in done), done, samples, reward(samples)))


def to_sample(task: Task, tokens: list[int], tokenization: Tokenization) -> Sample:
    """A text as a reward takes it."""
    return Sample(task.prompt, tokenization.completion(task.ids, tokens), tokens)


def to_tasks(
    prompts: Sequence[Prompt], tokenization: Tokenization, length: int, chat: bool | None, window: int | None = None
) -> list[Task]:
    if chat is None:
        tokenization.warn_of_misread_chats(prompts)
    encoded = ((tokenization.encode(prompt, length, window), prompt) for prompt in prompts)
    return [Task(ids, length, tokenization.stop_after(prompt, ids), prompt) for ids, prompt in encoded]


def end_tokens(tasks: Iterable[Task]) -> list[int]:
    return sorted({token for task in tasks for token in task.stop})
