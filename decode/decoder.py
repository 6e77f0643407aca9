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
from valuetree.runtime.settings import Turn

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
        sent, depth = 0, 0
        for engine, finished in self._steps([Job(number, task, [0])]):
            decided = engine.decided()
            if finished:
                text = task.completion(finished[0].tokens)
            elif decided and decided.depth > depth:
                depth, text = decided.depth, _settled(task.completion(decided.tokens()), task.stop_texts)
            else:
                continue
            if text[sent:]:
                yield text[sent:]
                sent = len(text)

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
        samples = [to_sample(by_number[each.number].task, each.tokens) for each in done]
        return list(map(Scored, (by_number[each.number] for each in done), done, samples, reward(samples)))


def _settled(text: str, stop_texts: Sequence[str]) -> str:
    """Without an ending that later tokens may change: half of a character, or the start of a stop text."""
    text = text.rstrip("\ufffd")
    begun = [size for stop in stop_texts for size in range(1, len(stop)) if text.endswith(stop[:size])]
    return text[: len(text) - max(begun, default=0)]


def to_sample(task: Task, tokens: list[int]) -> Sample:
    """A text as a reward takes it."""
    return Sample(task.prompt, task.completion(tokens), tokens)


def to_tasks(
    prompts: Sequence[Prompt], tokenization: Tokenization, length: int, turn: Turn, window: int | None = None
) -> list[Task]:
    if turn.chat is None:
        tokenization.warn_of_misread_chats(prompts)
    encoded = ((tokenization.encode(prompt, length, window), prompt) for prompt in prompts)
    return [
        Task(ids, length, tokenization.stop_after(prompt, ids), prompt, turn.stop or (), tokenization.completion)
        for ids, prompt in encoded
    ]


def end_tokens(tasks: Iterable[Task]) -> list[int]:
    return sorted({token for task in tasks for token in task.stop})
