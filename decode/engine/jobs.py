"""What goes into the engine, and what comes out of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch

from valuetree.decode.backends.runner import Runner
from valuetree.decode.candidates import RowRule
from valuetree.decode.critics.base import Critic
from valuetree.decode.draw_rule import Choice, Rule
from valuetree.decode.methods.base import Method
from valuetree.decode.policies.base import Policy
from valuetree.decode.policies.local import LocalPolicy
from valuetree.decode.policies.proxy import ProxyPolicy
from valuetree.decode.proxy_kinds import AnyProxy, rereadings
from valuetree.decode.requests import Role
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Prefix
from valuetree.errors import ValuetreeError
from valuetree.runtime.devices import default_kv_budget
from valuetree.runtime.settings import MAX_TOKENS

GB = 2**30
TextScorer = Callable[[Sequence[Prefix]], Sequence[float]]


def undeclared(need: str) -> ValuetreeError:
    """The error for a method that asks a model which it did not name."""
    return ValuetreeError(f'the method asks the {need}, so its needs() must hold "{need}"')


@dataclass(frozen=True, eq=False)
class Roles:
    """The models that a job may ask."""

    policy: Policy
    critic: Critic | None = None
    reference: LocalPolicy | None = None
    """What the KL term is charged against."""
    amateur: LocalPolicy | None = None
    reward: TextScorer | None = None
    ranking: TextScorer | None = None
    """The reward, as `Search.ranks` gives it."""
    untrained: LocalPolicy | None = None
    """What KL is measured from, where the policy's base has been trained."""

    @cached_property
    def caches(self) -> dict[str, Runner]:
        """The networks that the search itself runs, by name."""
        models = (self.policy, self.critic, self.reference, self.amateur)
        return {name: cache for each in models if each for name, cache in each.caches.items()}

    @cached_property
    def takes_blocks(self) -> bool:
        """Whether the policy is best asked for many tokens at a time."""
        return "blocks" in self.policy.abilities

    @cached_property
    def proxies(self) -> tuple[AnyProxy, ...]:
        """Those that steer the policy."""
        return self.policy.proxies if isinstance(self.policy, ProxyPolicy) else ()

    @cached_property
    def stores(self) -> list[Runner]:
        """`caches`, each as often as it keeps a text. An instruction is one more reading."""
        return [*self.caches.values(), *rereadings(self.policy.base, self.proxies)]

    @cached_property
    def readers(self) -> list[Runner]:
        """The networks that read the policy's own tokens."""
        own = self.critic.caches if self.critic and self.critic.vocabulary is None else {}
        return [cache for name, cache in self.caches.items() if name not in own]

    @cached_property
    def policy_key(self) -> object:
        """Jobs with the same key have their options found in one call."""
        return self if self.reference else self.policy

    def answerer(self, role: Role) -> object:
        """The model that answers for a role. Requests of one type to one model share a batch."""
        model = self.policy.base if role == "policy" else getattr(self, role)
        if model is None:
            raise undeclared(role)
        return model

    def steering(self, rule: Rule) -> tuple[tuple[AnyProxy, ...], Critic | None]:
        """The models that steer under a rule."""
        if rule.strength is not None and self.critic is None:
            raise undeclared("critic")
        proxies = () if rule.without_proxy else self.proxies
        return proxies, None if rule.strength is None else self.critic

    @cached_property
    def device(self) -> torch.device:
        """Where those networks are."""
        return next((cache.device for cache in self.caches.values()), torch.device("cpu"))

    def count_guesses(self, role: Role, count: int) -> None:
        """Note positions that were run ahead of need, or with -1 that one has been needed."""
        models = [self.critic] if role == "critic" else [self.policy, self.reference]
        caches = [cache for model in models if model for cache in model.caches.values()]
        if role != "critic":
            caches += rereadings(self.policy.base, self.proxies)
        for cache in caches:
            cache.counters.speculative += count


@dataclass(frozen=True, eq=False)
class JobSettings:
    """All of a job but its prompt. The jobs of one call share these."""

    method: Method
    roles: Roles
    seed: int | str = 0
    banned: frozenset[int] = frozenset()
    mix: Sequence[float] | None = None
    """The weights of the critic's parts, if not those that it was trained with."""
    kl_coef: float = 0.0
    gamma: float = 1.0
    keep_logprobs: bool = False
    """Note each sampled token's log-probability, which spares PPO a forward pass."""
    measures_kl: bool = False
    notes_log_ratios: bool = False
    """With `measures_kl`, each event says how far steering moved each of its tokens."""
    expected_tokens: int | None = None
    """The most tokens of a sample to keep room for, where most end long before their limit."""
    batch_size: int = 256
    """A sample starts only while fewer than this many are running."""
    kv_budget_gb: float | None = None
    patience: int = 16
    """How many steps a request may wait for its batch to fill."""

    @cached_property
    def budget(self) -> float:
        """The bytes that all running searches' caches may take, while one of these is running."""
        if self.kv_budget_gb:
            return self.kv_budget_gb * GB
        reserved = sum(cache.bytes_reserved for cache in self.roles.caches.values())
        return default_kv_budget(self.roles.device, reserved)

    def row_rule(self, rule: Rule) -> RowRule:
        """A method's rule, with what the job adds."""
        policy = self.roles.policy
        strengths = policy.strengths if isinstance(policy, ProxyPolicy) else ()
        return RowRule(rule, self.banned, strengths, tuple(self.mix) if self.mix else None)


@dataclass(frozen=True, eq=False)
class Job:
    """Samples of one prompt. They start together if they fit, and then share a tree."""

    settings: JobSettings
    number: int
    """With the seed and the sample's own number, it fixes a sample's random stream."""
    task: Task
    samples: Sequence[int] = (0,)
    recorded: int | None = None
    """The sample whose trees are kept."""
    streams: bool = False
    """Whether to report tokens as they are decided."""

    @property
    def expected_tokens(self) -> int:
        """How many new tokens of a sample to keep room for."""
        return min(self.task.max_new_tokens, self.settings.expected_tokens or MAX_TOKENS)


class Divergence(NamedTuple):
    """How far a completion's tokens were drawn from the untrained model's."""

    nats: float
    is_bound: bool
    """Whether it includes the most that choosing among whole texts can add."""
    candidates: int | None
    """How many tokens each was drawn among; None for the whole vocabulary."""


class Decided(NamedTuple):
    """A sample's completion is certain to begin with these tokens."""

    job: Job
    sample: int
    tokens: list[int]
    log_ratios: Sequence[float] = ()
    """log q - log p of each, if the job notes them and its method says how it drew them."""


class Finished(NamedTuple):
    """A whole sample."""

    job: Job
    sample: int
    tokens: list[int]
    reason: Literal["stop", "length"]
    logprobs: list[float]
    trees: list[dict[str, Any]]
    divergence: Divergence | None
    choices: Sequence[Choice]
    """If the job measures KL: how each steered token was drawn."""
    log_ratios: Sequence[float] = ()


class Failed(NamedTuple):
    """The job has ended, and no more of its samples will come."""

    job: Job
    error: Exception


Event = Decided | Finished | Failed
