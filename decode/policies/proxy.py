"""A small trained policy steering a large model (proxy-tuning, arXiv 2401.08565).

Among the large model's likeliest tokens,

    log q = log p_large + strength (z_trained - z_reference) + a constant,

where z are the logits of the small policy and of the model that its training started from.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from valuetree.decode.caches import Cache
from valuetree.decode.policies import from_logits
from valuetree.decode.policies.base import (
    BlockPolicy,
    Distribution,
    OpenPolicy,
    Policy,
    PolicyAbility,
)
from valuetree.decode.prefix import Prefix
from valuetree.decode.queries import Drawn, Options, OptionsQuery, SampleQuery

CANDIDATES = 50
"""How many of the large model's tokens the proxy weighs, unless a method asks for more."""


class Proxy(NamedTuple):
    """A small trained policy, and the model that its training started from."""

    trained: OpenPolicy
    reference: OpenPolicy

    def contrast(self, prefixes: Sequence[Prefix], tokens: Tensor) -> Tensor:
        """[prefixes, K]: how much training raised the logit of each of K tokens."""
        return self.trained.logits_of(prefixes, tokens) - self.reference.logits_of(prefixes, tokens)


class _Shortlist(NamedTuple):
    """The large model's likeliest tokens after one prefix."""

    tokens: np.ndarray
    logprobs: np.ndarray
    contrast: np.ndarray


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
        """The likeliest tokens under the proxy, with what it added to each."""
        asked = list(map(_of_base, queries))
        return list(map(self._options, self._shortlists(prefixes, asked), queries))

    def send_for(self, prefixes: Sequence[Prefix], queries: Sequence[OptionsQuery]) -> None:
        """Have a base with the ability `blocks` begin on what these `options` need."""
        cast(BlockPolicy, self.base).send_for(prefixes, list(map(_of_base, queries)))

    def _options(self, shortlist: _Shortlist, query: OptionsQuery) -> Options:
        logprobs = _log_softmax(shortlist.logprobs + self.strength * shortlist.contrast)
        probabilities = np.exp(_log_softmax(logprobs / query.temperature))
        order = np.argsort(-logprobs, kind="stable")[: query.k]
        columns = (shortlist.tokens, probabilities, logprobs, logprobs - shortlist.logprobs)
        return Options(*(column[order].tolist() for column in columns))

    def sample(
        self, prefixes: Sequence[Prefix], queries: Sequence[SampleQuery], seeds: Sequence[int]
    ) -> list[Drawn]:
        """The sampling settings apply to the steered shortlist."""
        found: dict[int, Drawn] = {}
        widths = [max(query.params.top_k, CANDIDATES) for query in queries]
        for width in set(widths):  # A draw depends on its table's width, so none is padded.
            rows = [row for row, own in enumerate(widths) if own == width]
            asked = [OptionsQuery(width, 1.0, queries[row].banned) for row in rows]
            tokens, logits, _ = self._table([prefixes[row] for row in rows], asked, width)
            unbanned = [queries[row]._replace(banned=frozenset()) for row in rows]
            drawn = from_logits.sample(logits, unbanned, [seeds[row] for row in rows])
            for row, own, (column, logprob) in zip(rows, tokens.tolist(), drawn, strict=True):
                found[row] = Drawn(own[column], logprob)
        return [found[row] for row in range(len(prefixes))]

    def distribution(self, prefixes: Sequence[Prefix], query: SampleQuery) -> Distribution:
        """The shortlists that `sample` drew from."""
        width = max(query.params.top_k, CANDIDATES)
        asked = [OptionsQuery(width, 1.0, query.banned)] * len(prefixes)
        return Distribution(*self._table(prefixes, asked, width))

    def _table(
        self, prefixes: Sequence[Prefix], asked: Sequence[OptionsQuery], width: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Tokens, steered logits and unsteered ones, each [prefixes, width]."""
        tokens = np.zeros((len(prefixes), width), np.int64)
        steered, unsteered = np.full((2, len(prefixes), width), -inf, np.float32)
        for row, shortlist in enumerate(self._shortlists(prefixes, asked)):
            filled = row, slice(len(shortlist.tokens))
            tokens[filled] = shortlist.tokens
            unsteered[filled] = shortlist.logprobs
            steered[filled] = shortlist.logprobs + self.strength * shortlist.contrast
        return torch.from_numpy(tokens), torch.from_numpy(steered), torch.from_numpy(unsteered)

    def _shortlists(
        self, prefixes: Sequence[Prefix], asked: Sequence[OptionsQuery]
    ) -> list[_Shortlist]:
        """Each is kept on its prefix, since a remote model should not be asked twice."""
        pairs = list(zip(prefixes, asked, strict=True))
        new = {pair: None for pair in pairs if ("shortlist", pair[1]) not in pair[0].answers}
        if new:
            unread = [prefix for prefix, _ in new]
            queries = [query for _, query in new]
            if "blocks" in self.base.abilities:  # The small models run while the server works.
                cast(BlockPolicy, self.base).send_for(unread, queries)
                self.read(unread)
            found = self.base.options(unread, queries)
            width = max(len(each.tokens) for each in found)
            tokens = [each.tokens + [0] * (width - len(each.tokens)) for each in found]
            contrasts = self.proxy.contrast(unread, torch.tensor(tokens)).double().numpy()
            from_logits.refuse_nan([contrasts.sum()])
            for (prefix, query), each, contrast in zip(new, found, contrasts, strict=True):
                prefix.answers["shortlist", query] = _Shortlist(
                    np.array(each.tokens), np.array(each.logprobs), contrast[: len(each.tokens)]
                )
        return [prefix.answers["shortlist", query] for prefix, query in pairs]


def _of_base(query: OptionsQuery) -> OptionsQuery:
    count = query.k if query.before_proxy else max(query.k, CANDIDATES)
    return OptionsQuery(count, 1.0, query.banned)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())
