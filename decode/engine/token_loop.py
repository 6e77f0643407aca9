"""Runs of tokens: one step draws the next token of every run that a model has.

A pass's slots and positions do not depend on its tokens. So on an accelerator the next pass is
queued while those tokens are still on the device, and the host reads them one step late. A run that
turns out to have stopped has then cost one row too many.
"""

from collections import defaultdict
from collections.abc import Sequence, Set
from math import isnan
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from valuetree.decode import sampling
from valuetree.decode.candidates import RowRule, Shortlister
from valuetree.decode.critics.base import Critic
from valuetree.decode.draw_rule import Choice, Rule
from valuetree.decode.engine.jobs import JobSettings
from valuetree.decode.policies.base import Policy
from valuetree.decode.policies.local import LocalPolicy
from valuetree.decode.proxy_kinds import AnyProxy, read_together, rereadings
from valuetree.decode.requests import Run, RunsRequest
from valuetree.decode.tree import Prefix
from valuetree.runtime.batching import logit_slices
from valuetree.runtime.transfers import Download, upload

_USUAL_WIDTH = 64


class _Kind(NamedTuple):
    """What rows must have in common to share tensors."""

    proxies: tuple[AnyProxy, ...]
    critic: Critic | None
    width: int
    """0 for the whole vocabulary, or else a power of two: one wide row must not widen all."""


class _Group:
    """Runs of one kind, few enough to hold their logits."""

    def __init__(
        self, kind: _Kind, runs: list[Run], rules: list[RowRule], base: Policy, device: torch.device
    ) -> None:
        self.kind = kind
        self.runs = runs
        self.shortlister = Shortlister(rules, device, kind.proxies, kind.critic)
        self.seeds = np.array([run.seed for run in runs])
        models = list(filter(None, [base, *kind.proxies, kind.critic]))
        self.caches = [cache for model in models for cache in model.caches.values()]
        self.caches += rereadings(base, kind.proxies)
        self.is_constrained = any(run.node.prefix.task.constraint for run in runs)
        is_steered = len(models) > 1
        self.notes_choices = is_steered and any(run.choices is not None for run in runs)


class _Drawn(NamedTuple):
    """A step's tokens, which the host has yet to read."""

    groups: list[_Group]
    tokens: Tensor
    download: Download


class TokenLoop:
    """The runs of one model. They may join and leave at any step."""

    def __init__(self, base: Policy) -> None:
        self._base = base
        self._runs: list[Run] = []
        self._groups: list[_Group] = []
        self._unread: _Drawn | None = None

    @torch.inference_mode()
    def advance(self, asked: Sequence[tuple[RunsRequest, JobSettings]]) -> Set[RunsRequest]:
        """Draw a token for each run that needs one. Returns the requests whose runs have ended."""
        self._regroup(asked)
        abilities = {cache.runs_ahead for group in self._groups for cache in group.caches}
        runs_ahead = isinstance(self._base, LocalPolicy) and abilities == {True}
        runs_ahead &= not any(group.is_constrained for group in self._groups)
        if self._unread and not runs_ahead:
            self._read_tokens()
            self._regroup(asked)
        drawn = self._draw(asked[0][1].roles.device) if self._groups else None
        self._read_tokens()  # The last step's, while the device works on this one.
        self._unread = drawn
        if not (runs_ahead and self._go_ahead()):
            self._read_tokens()
        going_on = {request for request, _ in asked for run in request.runs if not run.stopped}
        return {request for request, _ in asked} - going_on

    def _regroup(self, asked: Sequence[tuple[RunsRequest, JobSettings]]) -> None:
        runs = [run for request, _ in asked for run in request.runs if not run.stopped]
        if self._unread:
            runs = list(filter(_needs_token, runs))
        if runs == self._runs:
            return
        known: dict[tuple[JobSettings, Rule], tuple[list[Run], list[RowRule], RowRule]] = {}
        by_kind: defaultdict[_Kind, tuple[list[Run], list[RowRule]]] = defaultdict(lambda: ([], []))
        for request, settings in asked:
            for run in filter(_needs_token, request.runs):
                key = settings, run.rule
                if key not in known:
                    known[key] = *by_kind[_kind_of(*key)], settings.row_rule(run.rule)
                own, rules, rule = known[key]
                own.append(run)
                rules.append(rule)
        device = asked[0][1].roles.device
        sizes = [cache.vocabulary for cache in self._base.caches.values()]
        self._groups = [
            _Group(kind, own[part], rules[part], self._base, device)
            for kind, (own, rules) in by_kind.items()
            for part in logit_slices(len(own), device, *sizes)
        ]
        self._runs = runs

    def _draw(self, device: torch.device) -> _Drawn:
        tips = [[run.ahead or run.node.prefix for run in group.runs] for group in self._groups]
        readings = []
        for group, prefixes in zip(self._groups, tips, strict=True):
            group.shortlister.send_for(prefixes, self._base)
            readings.append((prefixes, self._base, group.kind.proxies, group.kind.critic))
        read_together(readings, self._unread.tokens if self._unread else None)

        drawn = []
        wanted: list[Tensor] = []
        for group, prefixes in zip(self._groups, tips, strict=True):
            candidates = group.shortlister.of_policy(prefixes, self._base)
            positions = np.array([prefix.depth for prefix in prefixes])
            keys = upload(sampling.noise_keys(group.seeds, positions), device)
            tokens, logprobs = sampling.draw(candidates.logits, candidates.tokens, keys)
            drawn.append(tokens)
            wanted += tokens, logprobs
            if group.notes_choices and candidates.tokens is not None:
                wanted += candidates.tokens, candidates.own, candidates.logits
        return _Drawn(self._groups, torch.cat(drawn), Download(wanted))

    def _go_ahead(self) -> bool:
        """Give each run the position of its unread token, if any run will need a pass on it."""
        runs = [run for group in self._groups for run in group.runs]
        if all(run.stopped or run.node.prefix.depth + 1 == run.last for run in runs):
            return False
        for place, run in enumerate(runs, -len(runs)):
            if not run.stopped:
                parent = run.node.prefix
                run.ahead = Prefix(parent.task, parent, place, parent.depth + 1)
        return True

    def _read_tokens(self) -> None:
        unread, self._unread = self._unread, None
        if unread is None:
            return
        arrays = iter(unread.download.arrays())
        for group in unread.groups:
            tokens = next(arrays).ravel().tolist()
            logprobs = next(arrays).ravel().tolist()
            if group.notes_choices:
                choices = map(Choice, next(arrays), next(arrays), next(arrays))
                for run, choice in zip(group.runs, choices, strict=True):
                    if run.choices is not None and not run.stopped:
                        run.choices.append(choice)
            wasted = sum(map(_take, group.runs, tokens, logprobs))
            for cache in group.caches:
                cache.counters.speculative += wasted


def _needs_token(run: Run) -> bool:
    return not run.stopped and (run.ahead is None or run.ahead.depth < run.last)


def _take(run: Run, token: int, logprob: float) -> bool:
    """Add a token to a run. Returns whether the models have read it for nothing."""
    if run.stopped:
        return False
    ahead, run.ahead = run.ahead, None
    if isnan(logprob):
        run.stopped = run.met_nan = True
        return False
    was_read = ahead is not None and bool(ahead.slots)
    node = run.node = run.node.adopt(ahead, token) if ahead and was_read else run.node.child(token)
    if run.logprobs is not None:
        run.logprobs.append(logprob)
    depth = node.prefix.depth
    if node.done or depth == run.last or (run.pause and run.pause(node, depth - run.first)):
        run.stopped = True
    return run.stopped and was_read


def _kind_of(settings: JobSettings, rule: Rule) -> _Kind:
    proxies, critic = settings.roles.steering(rule)
    width = rule.width(bool(proxies))
    if width > 1:
        width = 2 ** (max(width, _USUAL_WIDTH) - 1).bit_length()
    return _Kind(proxies, critic, width)
