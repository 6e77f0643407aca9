"""A small trained policy steering a large model (proxy-tuning, arXiv 2401.08565).

Among the large model's likeliest tokens,

    log q = log p_large + strength (z_trained - z_reference) + a constant,

where z are the logits of the small policy and of the model that its training started from.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from valuetree.decode.caches import Cache
from valuetree.decode.candidates import RowRule, Shortlister
from valuetree.decode.policies.base import Policy, PolicyAbility, Proxy
from valuetree.decode.policies.options import as_options, by_query
from valuetree.decode.queries import CANDIDATES, Options, OptionsQuery, Rule
from valuetree.decode.tree import Prefix
from valuetree.runtime.batching import logit_slices


@dataclass(frozen=True)
class ProxyPolicy:
    """`base` under a proxy. It asks `base` only for its likeliest tokens, so that may be remote."""

    base: Policy
    proxy: Proxy
    strength: float
    abilities: frozenset[PolicyAbility] = frozenset({"options"})

    @property
    def caches(self) -> Mapping[str, Cache]:
        """The large model's, and those of the proxy's two small ones."""
        return {**self.base.caches, **self.proxy.trained.caches, **self.proxy.reference.caches}

    def read(self, prefixes: Sequence[Prefix]) -> None:
        """Run all three models."""
        for policy in (self.base, *self.proxy):
            policy.read(prefixes)

    def options(self, prefixes: Sequence[Prefix], queries: Sequence[OptionsQuery]) -> list[Options]:
        """The likeliest tokens under the proxy."""
        return by_query(self._options, prefixes, queries)

    def _options(self, prefixes: Sequence[Prefix], query: OptionsQuery) -> list[Options]:
        device = next((cache.device for cache in self.caches.values()), torch.device("cpu"))
        row = RowRule(Rule(branching=max(query.k, CANDIDATES)), query.banned, self.strength)
        parts = [prefixes[part] for part in logit_slices(len(prefixes), device)]
        shortlisters = [Shortlister([row] * len(own), device, self.proxy) for own in parts]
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
