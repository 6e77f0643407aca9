"""Answering a batch of requests with the models that their jobs name."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from operator import sub
from typing import Any, NamedTuple, cast

import torch

from valuetree.decode import divergence, prefetch
from valuetree.decode.critics.base import Critic
from valuetree.decode.critics.mixing import mixed_values, outlooks
from valuetree.decode.jobs import JobSettings, Roles
from valuetree.decode.policies import from_logits
from valuetree.decode.policies.base import BlockPolicy, OpenPolicy, Policy
from valuetree.decode.prefix import Prefix
from valuetree.decode.queries import (
    AdvantagesQuery,
    Block,
    BlockQuery,
    DivergenceQuery,
    Drawn,
    LikenessQuery,
    Options,
    OptionsQuery,
    Outlook,
    Query,
    Role,
    SampleQuery,
    SamplingParams,
    ScoredQuery,
    ValueQuery,
)
from valuetree.decode.samples import RunningSample
from valuetree.errors import ValuetreeError
from valuetree.runtime.batching import logit_slices, padded


class Row(NamedTuple):
    """One prefix of a request."""

    prefix: Prefix
    query: Any
    settings: JobSettings
    detail: Any = None


def answerer(roles: Roles, role: Role) -> Hashable:
    """The model that answers for a role. Requests to one model share a batch."""
    model: Any = roles.policy if role == "divergence" else getattr(roles, role)
    if model is None:
        raise _undeclared(role)
    return role, model.base if role in ("policy", "divergence") else model


def _undeclared(need: str) -> ValuetreeError:
    return ValuetreeError(f'the method asks the {need}, so its needs() must hold "{need}"')


@torch.inference_mode()
def answer(batch: Sequence[RunningSample]) -> list[Sequence[Any]]:
    """The answers to each sample's request. All of the requests are to one model."""
    role = batch[0].request.role
    roles = batch[0].settings.roles
    guesses = prefetch.choose(batch, roles.device) if role in ("policy", "critic") else {}

    # Options and values depend on the prefix alone, so each is computed once and kept on it.
    kept: dict[tuple[Prefix, Query], Row] = {}
    others: list[Row] = []
    for running in batch:
        _, query, prefixes, details = running.request
        if type(query) in (OptionsQuery, ValueQuery):
            for prefix in prefixes:
                kept[prefix, query] = Row(prefix, query, running.settings)
        else:
            for prefix, detail in zip(prefixes, details or [None] * len(prefixes), strict=True):
                others.append(Row(prefix, query, running.settings, detail))
    guessed = [Row(prefix, each.request.query, each.settings) for prefix, each in guesses.items()]

    found = iter(_answer_rows(role, [*kept.values(), *guessed, *others]))
    for prefix, query in kept:
        prefix.answers[query] = next(found)
    for row in guessed:
        row.prefix.prefetched[row.query] = next(found)
        row.settings.roles.count_guesses(role, 1)
    answers: list[Sequence[Any]] = []
    for running in batch:
        _, query, prefixes, _ = running.request
        if type(query) in (OptionsQuery, ValueQuery):
            answers.append([prefix.answers[query] for prefix in prefixes])
        else:
            answers.append([next(found) for _ in prefixes])
    return answers


def _answer_rows(role: Role, rows: Sequence[Row]) -> list[Any]:
    groups: defaultdict[object, list[int]] = defaultdict(list)
    for number, row in enumerate(rows):
        groups[_group_of(role, row)].append(number)
    if role == "policy" and len(groups) > 1:
        _policy(rows).base.read(_prefixes(rows))  # One pass serves every group.
    found: list[Any] = [None] * len(rows)
    for numbers in groups.values():
        own = [rows[number] for number in numbers]
        for number, each in zip(numbers, _ANSWERS[type(own[0].query)](own), strict=True):
            found[number] = each
    return found


def _group_of(role: Role, row: Row) -> object:
    """Rows of a group are computed in one call, each by its own query and mix."""
    kind = type(row.query)
    if kind in (ScoredQuery, DivergenceQuery):
        return kind, row.settings  # These follow from the method.
    if role == "policy":
        roles = row.settings.roles
        return kind, row.settings if roles.reference else roles.policy
    return row.query


def _prefixes(rows: Sequence[Row]) -> list[Prefix]:
    return [row.prefix for row in rows]


def _policy(rows: Sequence[Row]) -> Policy:
    return cast(Policy, rows[0].settings.roles.policy)


def _open_policy(rows: Sequence[Row]) -> OpenPolicy:
    if "logits" not in _policy(rows).abilities:
        raise _undeclared("logits")
    return cast(OpenPolicy, _policy(rows))


def _options(rows: Sequence[Row]) -> list[Options]:
    queries = [row.query for row in rows]
    if "blocks" in _policy(rows).base.abilities:
        cast(BlockPolicy, _policy(rows)).send_for(_prefixes(rows), queries)
        _read_ahead(rows)
    found = _policy(rows).options(_prefixes(rows), queries)
    roles = rows[0].settings.roles
    if roles.reference is None:
        return found
    roles.reference.read(_prefixes(rows))
    theirs = []
    for part in logit_slices(len(rows), roles.device):
        logits = roles.reference.logits(_prefixes(rows[part]), rows[0].settings.banned)
        tokens = padded([each.tokens for each in found[part]], logits.device)["input_ids"]
        theirs += logits.log_softmax(1).gather(1, tokens).tolist()
    return [
        options._replace(log_ratios=list(map(sub, options.logprobs, reference)))
        for options, reference in zip(found, theirs, strict=True)
    ]


def _read_ahead(rows: Sequence[Row]) -> None:
    """While a server works, run the critics that will be asked about these same prefixes."""
    unread: defaultdict[Critic, list[Prefix]] = defaultdict(list)
    for row in rows:
        critic = row.settings.roles.critic
        if critic and "token head" in row.settings.method.needs():
            unread[critic].append(row.prefix)
    for critic, prefixes in unread.items():
        critic.values(prefixes)


def _blocks(rows: Sequence[Row]) -> list[Block]:
    policy = cast(BlockPolicy, _policy(rows))
    queries = [row.query for row in rows]
    return policy.extend(_prefixes(rows), queries, [row.detail for row in rows])


def _sample(rows: Sequence[Row]) -> list[Drawn]:
    queries = [row.query for row in rows]
    return _policy(rows).sample(_prefixes(rows), queries, [row.detail for row in rows])


def _scored(rows: Sequence[Row]) -> list[Any]:
    settings = rows[0].settings
    scorer, k = rows[0].query
    roles = settings.roles
    models = {"policy": _open_policy(rows), "reference": roles.reference, "amateur": roles.amateur}
    for model in filter(None, models.values()):
        model.read(_prefixes(rows))

    found: list[Any] = []
    for part in logit_slices(len(rows), roles.device):

        def logits(role: str, own: Sequence[Row] = rows[part]) -> torch.Tensor:
            model = models[role]
            if model is None:
                raise _undeclared(role)
            return model.logits(_prefixes(own), settings.banned)

        scores = scorer(logits)
        if k == 0:
            queries = [SampleQuery(SamplingParams())] * len(scores)
            found += from_logits.sample(scores, queries, [row.detail for row in rows[part]])
            continue
        best, tokens = from_logits.best(scores, k)
        for ids, values in torch.stack([tokens.float(), best], 1).tolist():
            possible = values[: from_logits.count_possible(values)]
            found.append(dict(zip(map(int, ids), possible, strict=False)))
    return found


def _likeness(rows: Sequence[Row]) -> list[float]:
    return _open_policy(rows).likeness(_prefixes(rows))


def _values(rows: Sequence[Row]) -> Sequence[float]:
    role = rows[0].query.role
    model = getattr(rows[0].settings.roles, role)
    if role != "critic":
        return model(_prefixes(rows))
    return mixed_values(model, _prefixes(rows), [row.settings.mix for row in rows])


def _advantages(rows: Sequence[Row]) -> list[Outlook]:
    roles = rows[0].settings.roles
    tokens = [row.detail for row in rows]
    mixes = [row.settings.mix for row in rows]
    return outlooks(cast(Critic, roles.critic), _prefixes(rows), tokens, mixes, *rows[0].query)


def _divergence(rows: Sequence[Row]) -> list[float]:
    roles = rows[0].settings.roles
    sampling = rows[0].query.sampling
    if sampling is None:
        return divergence.of_choices(roles, _prefixes(rows), [row.detail for row in rows])
    return divergence.of_sampling(roles, _prefixes(rows), sampling)


_ANSWERS: dict[type, Callable[[Sequence[Row]], Sequence[Any]]] = {
    OptionsQuery: _options,
    SampleQuery: _sample,
    BlockQuery: _blocks,
    ScoredQuery: _scored,
    LikenessQuery: _likeness,
    ValueQuery: _values,
    AdvantagesQuery: _advantages,
    DivergenceQuery: _divergence,
}
