"""Running a method on formulas in place of models, to check that it keeps the rules."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import Any, get_args

import torch
from torch import Tensor

from valuetree.decode.backends.runner import Runner
from valuetree.decode.critics.base import CriticAbility
from valuetree.decode.engine.jobs import Job, JobSettings, Roles
from valuetree.decode.engine.threads import SharedEngine
from valuetree.decode.methods.base import Method, Need
from valuetree.decode.policies.local import LocalPolicy
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Prefix
from valuetree.errors import ValuetreeError

_LETTERS = "\0 .\n0123456789abcdefghijklmnopqrstuvwxyz"


class _Formula:
    """Outputs that are random, and fixed by the text. It serves as a network and as a critic."""

    device = torch.device("cpu")
    abilities: frozenset[CriticAbility] = frozenset({"token head"})
    weights = (1.0,)
    vocabulary = len(_LETTERS)
    caches: Mapping[str, Runner] = {}

    def __init__(self, role: str) -> None:
        self._role = role

    def run(self, prefixes: Sequence[Prefix]) -> None:
        """There is nothing to read ahead."""

    def logits(self, prefixes: Sequence[Prefix]) -> Tensor:
        streams = (Random(f"{self._role} {each.task.ids} {each.tokens()}") for each in prefixes)
        return torch.tensor([[stream.gauss() for _ in _LETTERS] for stream in streams])

    def logits_of(self, prefixes: Sequence[Prefix], tokens: Tensor) -> Tensor:
        return self.logits(prefixes).gather(1, tokens)

    def values(self, prefixes: Sequence[Prefix]) -> Tensor:
        return self.logits(prefixes)[:, :1]

    def advantages(self, prefixes: Sequence[Prefix], tokens: Tensor) -> Tensor:
        return self.logits(prefixes).gather(1, tokens)[..., None] / 10

    def likeness(self, prefixes: Sequence[Prefix]) -> Tensor:
        return self.logits(prefixes)[:, 0].tanh()


def _spell(before: Sequence[int], tokens: Sequence[int]) -> str:
    return "".join(_LETTERS[token] for token in tokens if token)


def _roles(needs: set[Need]) -> Roles:
    formulas: dict[str, Any] = {role: _Formula(role) for role in ("policy", *get_args(Need))}
    models: dict[str, Any] = {}
    for role in {"policy"} | needs & {"reference", "amateur"}:
        models[role] = LocalPolicy(formulas[role])
        models[role].caches = {}
    if "critic" in needs:
        models["critic"] = formulas["critic"]
    if "reward" in needs:
        values = formulas["reward"].values
        models["reward"] = models["ranking"] = lambda prefixes: values(prefixes)[:, 0].tolist()
    return Roles(**models)


def check_rules(method: Method) -> None:
    """Raise what is wrong. The engine itself refuses an undeclared need, or a step past the end."""
    needs = method.needs()
    known = sorted(get_args(Need))
    if not isinstance(needs, set) or needs - set(known):
        raise ValuetreeError(f"needs() must return a set of {', '.join(known)}, not {needs!r}")
    tasks = [
        Task([9], 1, spell=_spell),  # It ends at once.
        Task([10], 6, spell=_spell),
        Task([11], 12, stop=frozenset(range(8)), spell=_spell),
    ]
    engine = SharedEngine()
    settings = JobSettings(method, _roles(needs))

    def decoded(batch_size: int) -> list[list[int]]:
        own = replace(settings, batch_size=batch_size)
        jobs = [Job(own, number, task, range(3)) for number, task in enumerate(tasks)]
        return [each.tokens for each in engine.in_order(jobs)]

    alone = decoded(1)
    if decoded(1) != alone or decoded(9) != alone:
        raise ValuetreeError(
            "the same seed gave other texts: take randomness from search.rng alone, and keep no "
            "state between calls"
        )
    for number, task in enumerate(tasks):
        streamed = "".join(engine.text(Job(settings, number, task, streams=True)))
        if streamed != task.completion(alone[3 * number]):
            raise ValuetreeError(
                "the result does not go on from a node that was passed to search.decide"
            )
