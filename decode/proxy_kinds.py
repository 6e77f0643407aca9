"""The two kinds of proxy: a small trained policy, and an instruction."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from valuetree.decode.backends.runner import Runner
from valuetree.decode.critics.base import Critic
from valuetree.decode.policies.base import Policy
from valuetree.decode.policies.local import LocalPolicy
from valuetree.decode.tree import Prefix


class Proxy(NamedTuple):
    """A small trained policy and the model that it started from (arXiv 2401.08565)."""

    trained: LocalPolicy
    reference: LocalPolicy
    name: str = ""
    """The leading proxy has none, and its critic is the job's."""
    critic: Critic | None = None
    """A further proxy's own, which `guided` asks beside the job's."""

    @property
    def caches(self) -> Mapping[str, Runner]:
        """Its networks, by the names under which their cost is reported."""
        models = filter(None, [self.trained, self.reference, self.critic])
        own = {role: cache for model in models for role, cache in model.caches.items()}
        return {f"{self.name} {role}".strip(): cache for role, cache in own.items()}

    def contrast(self, prefixes: Sequence[Prefix], tokens: Tensor) -> Tensor:
        """[prefixes, K]: how much training raised the logit of each of K tokens."""
        return self.trained.logits_of(prefixes, tokens) - self.reference.logits_of(prefixes, tokens)


class Instruction(NamedTuple):
    """The model itself reads each text again, after an instruction (arXiv 2306.17806)."""

    name: str

    @property
    def caches(self) -> Mapping[str, Runner]:
        """It has no network of its own."""
        return {}

    def reading(self, prefixes: Sequence[Prefix]) -> list[Prefix]:
        """The same completions, after the instructed prompts."""
        return [prefix.instructed(self.name) for prefix in prefixes]


AnyProxy = Proxy | Instruction
Reading = tuple[Sequence[Prefix], Policy | None, Sequence[AnyProxy], Critic | None]
"""Some prefixes, with the model, the proxies and the critic that are to read them."""


def rereadings(base: Policy, proxies: Sequence[AnyProxy]) -> list[Runner]:
    """The model's network, once for each instruction."""
    return sum(isinstance(each, Instruction) for each in proxies) * list(base.caches.values())


def read_together(readings: Iterable[Reading], pending: Tensor | None = None) -> None:
    """Queue one pass for each network, so that they run side by side. See `Runner.run`."""
    unread: defaultdict[Runner, list[Prefix]] = defaultdict(list)
    for prefixes, base, proxies, critic in readings:
        instructed = [each.reading(prefixes) for each in proxies if isinstance(each, Instruction)]
        for cache in base.caches.values() if base else ():
            unread[cache] += [prefix for reading in (prefixes, *instructed) for prefix in reading]
        for model in filter(None, [*proxies, critic]):
            for cache in model.caches.values():
                unread[cache] += prefixes
    for cache, prefixes in unread.items():
        cache.run(prefixes, pending)
