"""From rows' rules to what their next tokens are drawn from: shortlist, tilt and filter.

The engine, the logits processor, the vLLM plug-in and training's samplers all come through here.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import inf, log
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from valuetree.decode import sampling, steering
from valuetree.decode.critics.base import Critic
from valuetree.decode.critics.mixing import require_token_head
from valuetree.decode.policies.base import Policy, Proxy, is_far, is_open
from valuetree.decode.queries import OptionsQuery, Rule
from valuetree.decode.tree import Prefix
from valuetree.runtime.transfers import upload

_NO_FILTER = np.array([1, np.inf, 1, 0, 1], np.float32)  # In the order of `sampling.Filters`.


class RowRule(NamedTuple):
    """A method's rule, with what its job adds."""

    rule: Rule
    banned: frozenset[int] = frozenset()
    proxy_strength: float = 0.0
    mix: tuple[float, ...] | None = None
    """The weights of the critic's parts, if not those that it was trained with."""


class Candidates(NamedTuple):
    """Tables [N, K]. A candidate that cannot be drawn has minus infinity."""

    tokens: Tensor | None
    """None where the candidates are the whole vocabulary."""
    own: Tensor
    """The model's own logits."""
    logits: Tensor
    """Steered and filtered."""
    terms: steering.Terms
    outlook: steering.Outlook | None = None


class Shortlister:
    """Finds the candidates of N rows that share a proxy and a critic, each by its own rule.

    Either all of the rows draw from the whole vocabulary, or none does.
    """

    def __init__(
        self,
        rows: Sequence[RowRule],
        device: torch.device,
        proxy: Proxy | None = None,
        critic: Critic | None = None,
    ) -> None:
        if critic:
            require_token_head(critic)
        self._device = device
        self._proxy = proxy
        self._critic = critic
        numbers = {row: number for number, row in enumerate(dict.fromkeys(rows))}
        self._kinds = list(numbers)
        self._kind_of = np.array([numbers[row] for row in rows])
        self._widths = [kind.rule.width(proxy is not None) for kind in self._kinds]
        self._bans: dict[int, Tensor] = {}
        table = np.array(list(map(self._settings, self._kinds, self._widths)), np.float32)
        columns = upload(table[self._kind_of].T[:, :, None], device)
        in_use = (table[:, :5] != _NO_FILTER).any(0)
        pairs = zip(columns, in_use, strict=False)
        self.filters = sampling.Filters(*(column if used else None for column, used in pairs))
        self._width, self._proxy_strength, strength, tau = columns[5:9]
        self.push = steering.Push(strength, tau, columns[9:, :, 0].T) if critic else None

    def send_for(self, prefixes: Sequence[Prefix], base: Policy) -> None:
        """Have a server begin, so that the small models run while it works."""
        if is_far(base):
            base.send_for(prefixes, self._queries())

    def of_policy(self, prefixes: Sequence[Prefix], base: Policy) -> Candidates:
        """Under the model `base`, here or on a server."""
        if is_open(base):
            return self.of_logits(prefixes, base.logits(prefixes, frozenset()))
        return self._steered(prefixes, *self._listed(prefixes, base))

    def of_logits(self, prefixes: Sequence[Prefix], logits: Tensor) -> Candidates:
        """Under a model that gave these logits [N, vocabulary], which are used up."""
        if any(kind.banned for kind in self._kinds):
            logits.view(-1).index_fill_(0, self._banned(logits.shape[1]), -inf)
        if not any(self._widths):
            steered = sampling.filtered(logits, self.filters)
            return Candidates(None, logits, steered, steering.Terms())
        own, tokens = sampling.best(logits, max(self._widths))
        if min(self._widths) < own.shape[1]:
            past_width = torch.arange(own.shape[1], device=self._device) >= self._width
            own = own.masked_fill(past_width, -inf)
        return self._steered(prefixes, tokens, own)

    def _steered(self, prefixes: Sequence[Prefix], tokens: Tensor, own: Tensor) -> Candidates:
        tokens = tokens.where(own > -inf, 0)  # A small model may be unable to read a banned token.
        contrast = self._proxy.contrast(prefixes, tokens) if self._proxy else None
        outlook = self._outlook(self._critic, prefixes, tokens) if self._critic else None
        terms = steering.terms(contrast, self._proxy_strength, outlook, self.push)
        logits = sampling.filtered(steering.tilt(own, terms), self.filters)
        return Candidates(tokens, own, logits, terms, outlook)

    def _outlook(
        self, critic: Critic, prefixes: Sequence[Prefix], tokens: Tensor
    ) -> steering.Outlook:
        if "goal" not in critic.abilities:
            return steering.Outlook(critic.advantages(prefixes, tokens).to(self._device))
        goal_logits, changes = critic.goal_logits(prefixes, tokens)
        return steering.Outlook(changes.to(self._device), goal_logits[:, None].to(self._device))

    def _settings(self, row: RowRule, width: int) -> list[float]:
        rule = row.rule
        top_k = rule.top_k if 0 < rule.top_k < width else inf  # Or the shortlist has seen to it.
        filters = [rule.temperature, top_k, rule.top_p, rule.min_p, rule.typical_p]
        tau = log(rule.confidence / (1 - rule.confidence))
        mix = list(row.mix or self._critic.weights) if self._critic else []
        if self._critic and "goal" in self._critic.abilities:
            mix[0] /= self._critic.weights[0]
        return [*filters, width, row.proxy_strength, rule.strength or 0, tau, *mix]

    def _banned(self, vocabulary: int) -> Tensor:
        """Their places in the flattened logits."""
        if vocabulary not in self._bans:
            places = []
            for number, kind in enumerate(self._kinds):
                starts = vocabulary * np.flatnonzero(self._kind_of == number)
                places.append((starts[:, None] + _below(kind.banned, vocabulary)).ravel())
            self._bans[vocabulary] = upload(np.concatenate(places), self._device)
        return self._bans[vocabulary]

    def _queries(self) -> list[OptionsQuery]:
        pairs = zip(self._widths, self._kinds, strict=True)
        queries = [OptionsQuery(width, 1.0, kind.banned) for width, kind in pairs]
        return [queries[kind] for kind in self._kind_of]

    def _listed(self, prefixes: Sequence[Prefix], base: Policy) -> tuple[Tensor, Tensor]:
        """A server's likeliest tokens and their log-probabilities, which a block may have left."""
        asked = list(zip(prefixes, self._queries(), strict=True))
        new = [(prefix, query) for prefix, query in asked if query not in prefix.answers]
        found = base.options([prefix for prefix, _ in new], [query for _, query in new])
        for (prefix, query), options in zip(new, found, strict=True):
            prefix.answers[query] = options
        listed = [prefix.answers[query] for prefix, query in asked]
        tokens = as_table([options.tokens for options in listed], 0, np.int64)
        logprobs = as_table([options.logprobs for options in listed], -inf, np.float32)
        return upload(tokens, self._device), upload(logprobs, self._device)


@lru_cache(maxsize=16)
def _below(tokens: frozenset[int], limit: int) -> np.ndarray:
    return np.array([token for token in tokens if token < limit], np.int64)


def as_table(
    rows: Sequence[Sequence[float] | np.ndarray], fill: float, dtype: type, width: int = 0
) -> np.ndarray:
    """Rows of any lengths, padded on the right to the longest or to `width`."""
    table: np.ndarray = np.full((len(rows), width or max(map(len, rows))), fill, dtype)
    for place, row in zip(table, rows, strict=True):
        place[: len(row)] = row
    return table
