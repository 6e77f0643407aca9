"""Running a method on formulas in place of models, to check it, or to learn what it asks."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from random import Random
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from valuetree.decode.caches import Cache
from valuetree.decode.critics.base import CriticAbility
from valuetree.decode.jobs import Job, JobSettings, Roles
from valuetree.decode.methods.base import Method, Need
from valuetree.decode.policies.base import PolicyAbility
from valuetree.decode.policies.local import LocalPolicy
from valuetree.decode.policies.proxy import Proxy, ProxyPolicy
from valuetree.decode.prefix import Prefix, Task
from valuetree.decode.queries import (
    Block,
    BlockQuery,
    Drawn,
    Options,
    OptionsQuery,
    Query,
    SampleQuery,
)
from valuetree.decode.shared_engine import SharedEngine
from valuetree.errors import ValuetreeError

_LETTERS = "\0 .\n0123456789abcdefghijklmnopqrstuvwxyz"


class _Formula:
    """Outputs that are random, and fixed by the text. It serves as a network and as a critic."""

    device = torch.device("cpu")
    abilities: frozenset[CriticAbility] = frozenset({"token head"})
    weights = (1.0,)
    caches: Mapping[str, Cache] = {}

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


class _Listener(LocalPolicy):
    """A formula in the place of a server, which notes each batch of queries."""

    abilities: frozenset[PolicyAbility] = frozenset({"options", "blocks"})

    def __init__(self) -> None:
        formula: Any = _Formula("policy")
        super().__init__(formula)
        self.caches = {}
        self.batches: list[Sequence[Query]] = []

    def send_for(self, prefixes: Sequence[Prefix], queries: Sequence[OptionsQuery]) -> None:
        """It answers at once."""

    def options(self, prefixes: Sequence[Prefix], queries: Sequence[OptionsQuery]) -> list[Options]:
        self.batches.append(queries)
        return super().options(prefixes, queries)

    def sample(
        self, prefixes: Sequence[Prefix], queries: Sequence[SampleQuery], seeds: Sequence[int]
    ) -> list[Drawn]:
        self.batches.append(queries)
        return super().sample(prefixes, queries, seeds)

    def extend(
        self, prefixes: Sequence[Prefix], queries: Sequence[BlockQuery], seeds: Sequence[int]
    ) -> list[Block]:
        self.batches.append(queries)
        return [Block([seed % len(_LETTERS)]) for seed in seeds]


class Demands(NamedTuple):
    """What a method asks of a server."""

    queries: list[Query]
    width: int
    """How many texts one sample starts with."""


def demands(method: Method, has_proxy: bool) -> Demands:
    """Found by decoding two tokens, since methods do not declare what they ask of the policy."""
    listener = _Listener()
    roles = replace(_roles(method.needs()), policy=listener)
    if has_proxy:
        small: Any = _roles(set()).policy
        roles = replace(roles, policy=ProxyPolicy(listener, Proxy(small, small), 1.0))
    if roles.reward:  # No text is good enough, so a method that would try harder does.
        roles = replace(roles, reward=lambda prefixes: [-1e3] * len(prefixes))
    with suppress(Exception):  # A real fault will show in the real run.
        SharedEngine().in_order([Job(JobSettings(method, roles), 0, Task([9], 2, spell=_spell))])
    queries = [query for batch in listener.batches for query in batch]
    return Demands(queries, len(listener.batches[0]) if listener.batches else 1)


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
