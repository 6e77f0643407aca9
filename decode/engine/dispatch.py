"""Answering a batch of requests, all of one type and to one model, with their jobs' models."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from math import inf
from operator import sub
from typing import Any, TypeVar

import numpy as np
import torch

from valuetree.decode import sampling
from valuetree.decode.backends.runner import Runner
from valuetree.decode.critics.part_weights import mixed_advantages, mixed_values
from valuetree.decode.engine import divergence
from valuetree.decode.engine.explanations import records
from valuetree.decode.engine.jobs import JobSettings, undeclared
from valuetree.decode.next_tokens import Options, OptionsQuery
from valuetree.decode.policies.base import is_far
from valuetree.decode.policies.local import LocalPolicy
from valuetree.decode.requests import (
    AdvantagesRequest,
    BlocksRequest,
    DivergenceRequest,
    LikenessRequest,
    OptionsRequest,
    PromptRequest,
    RecordsRequest,
    Request,
    ScoredRequest,
    ValuesRequest,
)
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Prefix
from valuetree.errors import refuse_nan
from valuetree.runtime.batching import logit_slices, padded
from valuetree.runtime.transfers import upload

R = TypeVar("R", bound=Request)
T = TypeVar("T")
Asked = Sequence[tuple[R, JobSettings]]


@torch.inference_mode()
def answer(asked: Asked[Request]) -> None:
    """Leave each request's answer where its type says."""
    _ANSWERS[type(asked[0][0])](asked)


def _grouped(asked: Asked[R], key: Callable[[R, JobSettings], object]) -> Iterable[Asked[R]]:
    groups = defaultdict(list)
    for pair in asked:
        groups[key(*pair)].append(pair)
    return groups.values()


def _prefixes(asked: Asked[R]) -> list[Prefix]:
    return [prefix for request, _ in asked for prefix in request.prefixes]


def _shares(asked: Asked[R], found: Iterable[T]) -> Iterator[tuple[R, list[T]]]:
    """Each request, with the part of `found` that is about its prefixes."""
    rest = iter(found)
    return ((request, list(islice(rest, len(request.prefixes)))) for request, _ in asked)


def _local(settings: JobSettings, role: str = "policy") -> LocalPolicy:
    model = getattr(settings.roles, role)
    if not isinstance(model, LocalPolicy):
        raise undeclared("logits" if role == "policy" else role)
    return model


def _prompts(asked: Asked[PromptRequest]) -> None:
    tasks: defaultdict[tuple[Runner, int], list[Task]] = defaultdict(list)
    for request, settings in asked:
        for cache in settings.roles.readers:
            tasks[cache, request.length].append(request.prefixes[0].task)
    for (cache, length), own in tasks.items():
        cache.read_ahead(own, length)


def _options(asked: Asked[OptionsRequest]) -> None:
    groups = _grouped(asked, lambda _, settings: settings.roles.policy_key)
    if len(list(groups)) > 1:
        asked[0][1].roles.policy.base.read(_prefixes(asked))  # One pass serves every group.
    for group in groups:
        settings = group[0][1]
        wanted = {(request.prefixes[0], request.query): None for request, _ in group}
        prefixes = [prefix for prefix, _ in wanted]
        queries = [query for _, query in wanted]
        reference = settings.roles.reference
        if reference:
            reference.read(prefixes)
        found = settings.roles.policy.options(prefixes, queries)
        if reference:
            found = _with_log_ratios(found, prefixes, queries[0], reference, settings.roles.device)
        for prefix, query, options in zip(prefixes, queries, found, strict=True):
            prefix.answers[query] = options


def _with_log_ratios(
    found: Sequence[Options],
    prefixes: Sequence[Prefix],
    query: OptionsQuery,
    reference: LocalPolicy,
    device: torch.device,
) -> list[Options]:
    theirs = []
    for part in logit_slices(len(prefixes), device):
        logits = reference.logits(prefixes[part], query.banned)
        tokens = padded([each.tokens for each in found[part]], logits.device)["input_ids"]
        theirs += logits.log_softmax(1).gather(1, tokens).tolist()
    return [
        options._replace(log_ratios=list(map(sub, options.logprobs, own)))
        for options, own in zip(found, theirs, strict=True)
    ]


def _values(asked: Asked[ValuesRequest]) -> None:
    role = asked[0][0].role
    roles = asked[0][1].roles
    mixes = {prefix: settings.mix for request, settings in asked for prefix in request.prefixes}
    if role == "critic" and roles.critic:
        values = mixed_values(roles.critic, list(mixes), list(mixes.values()))
    else:
        values = getattr(roles, role)(list(mixes))
    for prefix, value in zip(mixes, values, strict=True):
        prefix.answers[role] = value


def _advantages(asked: Asked[AdvantagesRequest]) -> None:
    roles = asked[0][1].roles
    assert roles.critic is not None, "the request was queued for it"
    tokens = padded([request.tokens for request, _ in asked], roles.device)["input_ids"]
    mixes = [settings.mix for _, settings in asked]
    table = mixed_advantages(roles.critic, _prefixes(asked), tokens, mixes).tolist()
    for (request, _), row in zip(asked, table, strict=True):
        request.found = row[: len(request.tokens)]
        refuse_nan(request.found)


def _blocks(asked: Asked[BlocksRequest]) -> None:
    policy = asked[0][1].roles.policy
    assert is_far(policy), "only such a policy is asked for blocks"
    queries = [request.query for request, _ in asked for _ in request.seeds]
    seeds = [seed for request, _ in asked for seed in request.seeds]
    for request, blocks in _shares(asked, policy.extend(_prefixes(asked), queries, seeds)):
        request.found = blocks


def _scored(asked: Asked[ScoredRequest]) -> None:
    for group in _grouped(asked, lambda request, settings: (settings, request.k)):
        first, settings = group[0]
        roles = settings.roles
        prefixes = _prefixes(group)
        for model in filter(None, [roles.reference, roles.amateur, roles.policy]):
            model.read(prefixes)
        found = []
        for part in logit_slices(len(prefixes), roles.device):
            scores = first.scorer(partial(_logits, settings, prefixes[part]))
            if first.seed is None:
                top, tokens = sampling.best(scores, first.k)
            else:
                seeds = np.array([request.seed for request, _ in group[part]])
                keys = upload(sampling.noise_keys(seeds, np.zeros_like(seeds)), scores.device)
                tokens, top = sampling.draw(scores, None, keys)
            for ids, values in torch.stack([tokens.float(), top], 1).tolist():
                refuse_nan(values)
                pairs = zip(ids, values, strict=True)
                found.append({int(token): score for token, score in pairs if score > -inf})
        for request, own in _shares(group, found):
            request.found = own


def _logits(settings: JobSettings, prefixes: Sequence[Prefix], role: str) -> torch.Tensor:
    return _local(settings, role).logits(prefixes, settings.banned)


def _likeness(asked: Asked[LikenessRequest]) -> None:
    [policy] = {_local(settings) for _, settings in asked}
    for request, own in _shares(asked, policy.likeness(_prefixes(asked))):
        request.found = own


def _records(asked: Asked[RecordsRequest]) -> None:
    for request, settings in asked:
        request.found = []
        for part in logit_slices(len(request.prefixes), settings.roles.device):
            request.found += records(request.prefixes[part], request.rule, settings)


def _divergences(asked: Asked[DivergenceRequest]) -> None:
    for group in _grouped(
        asked, lambda each, settings: (settings, each.sampling, not each.choices)
    ):
        divergence.answer([request for request, _ in group], group[0][1])


_ANSWERS: dict[type[Request], Callable[[Any], None]] = {
    PromptRequest: _prompts,
    OptionsRequest: _options,
    ValuesRequest: _values,
    AdvantagesRequest: _advantages,
    BlocksRequest: _blocks,
    ScoredRequest: _scored,
    LikenessRequest: _likeness,
    RecordsRequest: _records,
    DivergenceRequest: _divergences,
}
