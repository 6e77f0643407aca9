"""Training's one way to the decoding engine."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

from valuetree.decode.critics.base import Critic
from valuetree.decode.engine.jobs import Job, JobSettings, Roles
from valuetree.decode.engine.scheduler import BudgetError
from valuetree.decode.engine.threads import SharedEngine
from valuetree.decode.methods.base import Method
from valuetree.decode.policies.base import Policy
from valuetree.decode.queries import Choice
from valuetree.decode.text.task import Task
from valuetree.errors import ValuetreeError
from valuetree.runtime.console import progress


class Sampled(NamedTuple):
    """One completion of a numbered task."""

    number: int
    sample: int
    task: Task
    tokens: list[int]
    logprobs: list[float]
    """Of each token as the sampler saw it, if they were asked for."""
    choices: Sequence[Choice]
    reason: str
    """Why it ended: `stop` or `length`."""


def sample_tasks(
    tasks: Sequence[tuple[int, Task]],
    method: Method,
    policy: Policy,
    critic: Critic | None = None,
    *,
    samples: int,
    seed: str,
    banned: Sequence[int],
    batch_size: int,
    keep_logprobs: bool,
    keep_choices: bool,
    label: str | None = None,
) -> list[Sampled]:
    """`samples` completions of each numbered task, in order. `label` shows progress."""
    settings = JobSettings(
        method,
        Roles(policy, critic),
        seed,
        frozenset(banned),
        keep_logprobs=keep_logprobs,
        measures_kl=keep_choices,
        batch_size=batch_size,
    )
    jobs = [Job(settings, number, task, range(samples)) for number, task in tasks]
    shown = progress(label, len(jobs) * samples) if label else nullcontext()
    try:
        with shown as advance:
            finished = SharedEngine().in_order(jobs, advance)
    except BudgetError as error:
        problem = str(error).rpartition(";")[0]
        raise ValuetreeError(f"{problem}; shorten it, or lower --max_new_tokens") from None
    return [
        Sampled(
            each.job.number,
            each.sample,
            each.job.task,
            each.tokens,
            each.logprobs,
            each.choices,
            each.reason,
        )
        for each in finished
    ]
