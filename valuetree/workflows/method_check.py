"""`valuetree check-method`: does a method keep the engine's rules? It runs on formulas in place of models."""

from collections.abc import Sequence
from random import Random

import torch
from torch import Tensor

from valuetree.decode.answers import Models
from valuetree.decode.backends.base import Counters
from valuetree.decode.driver import Driver
from valuetree.decode.engine import Job
from valuetree.decode.methods.base import Method
from valuetree.decode.prefix import Prefix, Task
from valuetree.errors import ValuetreeError

_LETTERS = "\0 .\n0123456789abcdefghijklmnopqrstuvwxyz"


class _Formula:
    """A back end whose outputs are random, and fixed by the text."""

    device, position_bytes, fork_bytes, bytes_held = torch.device("cpu"), 1, 0, 0

    def __init__(self, role: str) -> None:
        self.role, self.counters = role, Counters()

    def logits(self, prefixes: Sequence[Prefix]) -> Tensor:
        streams = (Random(f"{self.role} {each.task.ids} {each.tokens()}") for each in prefixes)
        return torch.tensor([[stream.gauss() for _ in _LETTERS] for stream in streams])

    def values(self, prefixes: Sequence[Prefix]) -> Tensor:
        return self.logits(prefixes)[:, 0]

    def advantages(self, prefixes: Sequence[Prefix], tokens: Tensor) -> Tensor:
        return self.logits(prefixes).gather(1, tokens) / 10

    def likeness(self, prefixes: Sequence[Prefix]) -> Tensor:
        return self.values(prefixes).tanh()

    def run(self, prefixes: Sequence[Prefix]) -> None: ...

    def reserve(self, positions: int) -> None: ...

    def clear(self) -> None: ...


def _spell(before: Sequence[int], tokens: Sequence[int]) -> str:
    return "".join(_LETTERS[token] for token in tokens if token)


def check(method: Method) -> None:
    """Raises what is wrong. The engine itself refuses an undeclared need, and a step past a finished node."""
    needs, known = method.needs(), {"critic", "token head", "reward", "scale", "reference", "amateur"}
    if not isinstance(needs, set) or needs - known:
        raise ValuetreeError(f"needs() must return a set of {', '.join(sorted(known))}, not {needs!r}")
    roles = {role: _Formula(role) for role in {"policy"} | needs & {"critic", "reference", "amateur"}}
    models = Models(**roles)  # type: ignore[arg-type]
    if "reward" in needs:
        models.reward = lambda prefixes: _Formula("reward").values(prefixes).tolist()
    ends = [(1, frozenset()), (6, frozenset()), (12, frozenset(range(8)))]  # At once, by length, and by an end token.
    jobs = [Job(n, Task([9 + n], *end, spell=_spell), range(3)) for n, end in enumerate(ends)]

    def decoded(batch_size: int) -> list[list[int]]:
        return [each.tokens for each in sorted(Driver(models, method, 0, batch_size).run(jobs))]

    alone = decoded(1)
    if decoded(1) != alone or decoded(9) != alone:
        raise ValuetreeError(
            "the same seed gave other texts: take randomness from search.rng alone, and keep no state between calls"
        )
    for job, tokens in zip(jobs, alone[::3], strict=True):
        streamed = Driver(models, method, 0, 1).stream(job.task, job.number)
        if "".join(streamed) != job.task.completion(tokens):
            raise ValuetreeError("the result does not go on from a node that was passed to search.decide")
