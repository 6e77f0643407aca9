"""A model under its proxies, each a small trained policy or an instruction. See `steering.py`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from valuetree.decode.backends.runner import Runner
from valuetree.decode.candidates import RowRule, Shortlister
from valuetree.decode.draw_rule import CANDIDATES, Rule, Strengths
from valuetree.decode.next_tokens import Options, OptionsQuery
from valuetree.decode.policies.base import Policy, PolicyAbility
from valuetree.decode.policies.options import as_options, by_query
from valuetree.decode.proxy_kinds import AnyProxy, read_together
from valuetree.decode.tree import Prefix
from valuetree.runtime.batching import logit_slices


@dataclass(frozen=True)
class ProxyPolicy:
    """A trained proxy asks `base` only for its likeliest tokens, so that may be on a server."""

    base: Policy
    proxies: tuple[AnyProxy, ...]
    strengths: tuple[Strengths, ...]
    abilities: frozenset[PolicyAbility] = frozenset({"options"})

    @property
    def caches(self) -> Mapping[str, Runner]:
        """The large model's, and those of the proxies' small ones."""
        models: list[Policy | AnyProxy] = [self.base, *self.proxies]
        return {name: cache for model in models for name, cache in model.caches.items()}

    def read(self, prefixes: Sequence[Prefix]) -> None:
        """Run all of the models."""
        read_together([(prefixes, self.base, self.proxies, None)])

    def options(self, prefixes: Sequence[Prefix], queries: Sequence[OptionsQuery]) -> list[Options]:
        """The likeliest tokens under the proxies."""
        return by_query(self._options, prefixes, queries)

    def _options(self, prefixes: Sequence[Prefix], query: OptionsQuery) -> list[Options]:
        device = next((cache.device for cache in self.caches.values()), torch.device("cpu"))
        row = RowRule(Rule(branching=max(query.k, CANDIDATES)), query.banned, self.strengths)
        parts = [prefixes[part] for part in logit_slices(len(prefixes), device)]
        shortlisters = [Shortlister([row] * len(own), device, self.proxies) for own in parts]
        for own, shortlister in zip(parts, shortlisters, strict=True):
            shortlister.send_for(own, self.base)
        self.read(prefixes)
        tables = []
        for own, shortlister in zip(parts, shortlisters, strict=True):
            found = shortlister.of_policy(own, self.base)
            assert found.tokens is not None, "a proxy weighs a shortlist"
            logprobs = found.logits.log_softmax(1)
            probabilities = (logprobs / query.temperature).softmax(1)
            table = torch.stack([found.tokens.float(), probabilities, logprobs, found.own])
            order = logprobs.argsort(dim=1, descending=True, stable=True)[:, : query.k]
            tables.append(table.gather(2, order.expand(len(table), -1, -1)))
        return [options for table in tables for options in as_options(table)]
