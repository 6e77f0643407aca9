"""Training's one way to the decoding engine."""

from collections.abc import Sequence
from typing import NamedTuple

from valuetree.decode.answers import Models
from valuetree.decode.backends.runner import Runner
from valuetree.decode.driver import Driver
from valuetree.decode.engine import Job
from valuetree.decode.methods.base import Method
from valuetree.decode.prefix import Task


class Sampled(NamedTuple):
    """One completion of a numbered task."""

    number: int
    sample: int
    task: Task
    tokens: list[int]
    logprobs: list[float]
    """Of each token as the sampler saw it, if they were asked for."""


def sample_tasks(
    tasks: Sequence[tuple[int, Task]],
    method: Method,
    policy: Runner,
    critic: Runner | None = None,
    *,
    samples: int,
    seed: str,
    banned: Sequence[int],
    batch_size: int,
    keep_logprobs: bool,
) -> list[Sampled]:
    """`samples` completions of each numbered task, in order."""
    models = Models(policy, critic, banned=banned, keep_logprobs=keep_logprobs)
    jobs = [Job(number, task, range(samples)) for number, task in tasks]
    by_number = dict(tasks)
    return [
        Sampled(each.number, each.sample, by_number[each.number], each.tokens, each.logprobs)
        for each in sorted(Driver(models, method, seed, batch_size).run(jobs))
    ]
