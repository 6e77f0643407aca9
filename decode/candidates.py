"""From rows' rules to what their next tokens are drawn from: shortlist, tilt and filter.

The engine, the logits processor, the vLLM plug-in and training's samplers all come through here.
"""

from collections.abc import Mapping, Sequence
from math import inf, log
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from valuetree.decode import sampling, steering
from valuetree.decode.critics.base import Critic
from valuetree.decode.critics.part_weights import require_token_head
from valuetree.decode.draw_rule import Rule, Strengths
from valuetree.decode.next_tokens import OptionsQuery
from valuetree.decode.policies.base import Policy, is_far
from valuetree.decode.policies.local import LocalPolicy, tokens_below
from valuetree.decode.proxy_kinds import AnyProxy, Instruction, Proxy
from valuetree.decode.tree import Prefix
from valuetree.runtime.transfers import upload

_NO_FILTER = np.array([1, np.inf, 1, 0, 1], np.float32)  # In the order of `sampling.Filters`.
_PLAUSIBLE = 4.0
"""Under an instruction, a candidate is within this many nats of the instructed reading's best.

Without that, rare tokens would win on a ratio of two tiny numbers.
"""


class RowRule(NamedTuple):
    """A method's rule, with what its job adds."""

    rule: Rule
    banned: frozenset[int] = frozenset()
    strengths: tuple[Strengths, ...] = ()
    """One for each proxy."""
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
    terms: Mapping[str, steering.Terms] = {}
    """What was added, by each proxy's name. The job's critic and its proxy have no name."""
    outlook: steering.Outlook | None = None
    """That of the job's critic."""


class _Goal(NamedTuple):
    """A proxy, a critic, or a proxy that a critic eases off, with their settings by row."""

    name: str
    proxy: AnyProxy | None
    proxy_strength: Tensor
    critic: Critic | None
    push: steering.Push


class Shortlister:
    """Finds the candidates of N rows that share proxies and a critic, each by its own rule.

    Either all of the rows draw from the whole vocabulary, or none does.
    """

    def __init__(
        self,
        rows: Sequence[RowRule],
        device: torch.device,
        proxies: Sequence[AnyProxy] = (),
        critic: Critic | None = None,
    ) -> None:
        self._device = device
        self._instructions = [each for each in proxies if isinstance(each, Instruction)]
        numbers = {row: number for number, row in enumerate(dict.fromkeys(rows))}
        self._kinds = list(numbers)
        self._kind_of = np.array([numbers[row] for row in rows])
        self._widths = [kind.rule.width(bool(proxies)) for kind in self._kinds]
        self._bans: dict[int, Tensor] = {}

        table = np.array(list(map(_filters, self._kinds, self._widths)), np.float32)
        *filters, self._width = self._columns(table)
        in_use = zip(filters, (table[:, :-1] != _NO_FILTER).any(0), strict=True)
        self.filters = sampling.Filters(*(column if used else None for column, used in in_use))
        self._goals = [self._goal(proxy, place, critic) for place, proxy in enumerate(proxies)]
        if critic and all(proxy.name for proxy in proxies):
            self._goals.append(self._goal(None, 0, critic))

    def send_for(self, prefixes: Sequence[Prefix], base: Policy) -> None:
        """Have a server begin, so that the small models run while it works."""
        if is_far(base):
            base.send_for(prefixes, self._queries())

    def of_policy(
        self, prefixes: Sequence[Prefix], base: Policy, normalised: bool = False
    ) -> Candidates:
        """Under `base`, here or on a server. If `normalised`, `own` holds log-probabilities."""
        if not isinstance(base, LocalPolicy):
            return self._steered(prefixes, *self._listed(prefixes, base))
        instructed = [prefix for each in self._instructions for prefix in each.reading(prefixes)]
        return self.of_logits(
            prefixes, base.logits([*prefixes, *instructed], frozenset()), normalised
        )

    def of_logits(
        self, prefixes: Sequence[Prefix], logits: Tensor, normalised: bool = False
    ) -> Candidates:
        """From a model's logits, which are used up: N plain rows, and N for each instruction."""
        readings = logits.view(1 + len(self._instructions), -1, logits.shape[1])
        if any(kind.banned for kind in self._kinds):
            readings.flatten(1).index_fill_(1, self._banned(logits.shape[1]), -inf)
        if normalised or self._instructions:
            readings = readings.log_softmax(2)
        plain = readings[0]
        if not any(self._widths):
            return Candidates(None, plain, sampling.filtered(plain, self.filters))

        ranked = readings[1:].amax(0) if self._instructions else plain
        top, tokens = sampling.best(ranked, max(self._widths))
        if min(self._widths) < top.shape[1]:
            past_width = torch.arange(top.shape[1], device=self._device) >= self._width
            top = top.masked_fill(past_width, -inf)
        if not self._instructions:
            return self._steered(prefixes, tokens, top)
        own, *instructed = readings.gather(2, tokens.expand(len(readings), -1, -1))
        is_out = top < top[:, :1] - _PLAUSIBLE
        contrasts = [(each - own).masked_fill(is_out, 0) for each in instructed]
        return self._steered(prefixes, tokens, own.masked_fill(is_out, -inf), contrasts)

    def _steered(
        self,
        prefixes: Sequence[Prefix],
        tokens: Tensor,
        own: Tensor,
        instructed: Sequence[Tensor] = (),
    ) -> Candidates:
        tokens = tokens.where(own > -inf, 0)  # A small model may be unable to read a banned token.
        contrasts = dict(zip((each.name for each in self._instructions), instructed, strict=True))
        logits = own
        terms = {}
        outlooks = {}
        for name, proxy, proxy_strength, critic, push in self._goals:
            if isinstance(proxy, Proxy):
                contrasts[name] = proxy.contrast(prefixes, tokens)
            if critic:
                outlooks[name] = self._outlook(critic, prefixes, tokens)
            terms[name] = steering.terms(
                contrasts.get(name), proxy_strength, outlooks.get(name), push
            )
            logits = steering.tilt(logits, terms[name])
        logits = sampling.filtered(logits, self.filters)
        return Candidates(tokens, own, logits, terms, outlooks.get(""))

    def _outlook(
        self, critic: Critic, prefixes: Sequence[Prefix], tokens: Tensor
    ) -> steering.Outlook:
        if "goal" not in critic.abilities:
            return steering.Outlook(critic.advantages(prefixes, tokens).to(self._device))
        goal_logits, changes = critic.goal_logits(prefixes, tokens)
        return steering.Outlook(changes.to(self._device), goal_logits[:, None].to(self._device))

    def _goal(self, proxy: AnyProxy | None, place: int, critic: Critic | None) -> _Goal:
        """`critic` is the job's, if the rows ask one. `place` is the proxy's among the others."""
        name = proxy.name if proxy else ""
        if name and critic:
            critic = proxy.critic if isinstance(proxy, Proxy) else None
        table = []
        for row in self._kinds:
            own = row.strengths[place] if proxy else Strengths(0)
            if not name:
                own = Strengths(own.proxy, row.rule.strength or 0, row.rule.confidence, row.mix)
            tau = log(own.confidence / (1 - own.confidence))
            table.append(
                [own.proxy, own.critic, tau, *(_shares(critic, own.mix) if critic else ())]
            )
        columns = self._columns(np.array(table, np.float32))
        push = steering.Push(columns[1], columns[2], columns[3:, :, 0].T)
        return _Goal(name, proxy, columns[0], critic, push)

    def _columns(self, by_kind: np.ndarray) -> Tensor:
        """[settings, N, 1], on the device."""
        return upload(by_kind[self._kind_of].T[:, :, None], self._device)

    def _banned(self, vocabulary: int) -> Tensor:
        """Their places in the flattened logits."""
        if vocabulary not in self._bans:
            places = []
            for number, kind in enumerate(self._kinds):
                starts = vocabulary * np.flatnonzero(self._kind_of == number)
                places.append((starts[:, None] + tokens_below(kind.banned, vocabulary)).ravel())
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


def _filters(row: RowRule, width: int) -> list[float]:
    rule = row.rule
    top_k = rule.top_k if 0 < rule.top_k < width else inf  # Or the shortlist has seen to it.
    temperature = min(max(rule.temperature, 1e-20), 1e20)  # The logits must stay within float32.
    return [temperature, top_k, rule.top_p, rule.min_p, rule.typical_p, width]


def _shares(critic: Critic, mix: Sequence[float] | None) -> list[float]:
    """The weights of a critic's parts, as `steering.Push` takes them."""
    require_token_head(critic)
    first, *others = mix or critic.weights
    return [first / critic.weights[0] if "goal" in critic.abilities else first, *others]


def as_table(
    rows: Sequence[Sequence[float] | np.ndarray], fill: float, dtype: type, width: int = 0
) -> np.ndarray:
    """Rows of any lengths, padded on the right to the longest or to `width`."""
    table: np.ndarray = np.full((len(rows), width or max(map(len, rows))), fill, dtype)
    for place, row in zip(table, rows, strict=True):
        place[: len(row)] = row
    return table
