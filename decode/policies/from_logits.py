"""Options and samples from a table of logits [rows, candidates], with a query for each row."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import inf, isnan
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from valuetree.decode import sampler
from valuetree.decode.queries import Drawn, Options, OptionsQuery, SampleQuery
from valuetree.errors import ValuetreeError

Key = TypeVar("Key", OptionsQuery, SampleQuery)


def refuse_nan(numbers: Sequence[float]) -> None:
    """NaN ends a job, which would otherwise go on at random."""
    if isnan(sum(numbers)):
        raise ValuetreeError(
            "a model returned NaN: check its weights, or try --dtype float32 or bfloat16"
        )


def count_possible(scores: list[float]) -> int:
    """How many scores are above minus infinity."""
    refuse_nan(scores)
    return len(scores) - scores.count(-inf)


def without(logits: Tensor, banned: frozenset[int]) -> Tensor:
    """The same tensor, with the banned tokens ruled out."""
    if not banned:
        return logits
    return logits.index_fill_(1, _indices(banned, logits.shape[1], logits.device), -inf)


@lru_cache(maxsize=16)
def _indices(tokens: frozenset[int], width: int, device: torch.device) -> Tensor:
    inside = [token for token in tokens if token < width]
    return torch.tensor(inside, dtype=torch.long, device=device)


def _alike(logits: Tensor, queries: Sequence[Key]) -> Iterator[tuple[Key, list[int], Tensor]]:
    """Each distinct query, with its rows' numbers and their logits."""
    groups: defaultdict[int, list[int]] = defaultdict(list)
    for row, query in enumerate(queries):
        groups[queries.index(query)].append(row)  # Not by hash: a method's settings may lack one.
    for first, rows in groups.items():
        yield queries[first], rows, logits if len(groups) == 1 else logits[rows]


def best(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k highest scores of each row, and their tokens."""
    # Unlike topk, max breaks ties towards the lowest id, as transformers' greedy search does.
    return scores.max(1, keepdim=True) if k == 1 else sampler.top_k(scores, k)


def options(logits: Tensor, queries: Sequence[OptionsQuery]) -> list[Options]:
    """Each row's likeliest tokens. The logits are used up."""
    found: dict[int, Options] = {}
    for query, rows, own in _alike(logits, queries):
        own = without(own, query.banned)
        top, tokens = best(own, query.k)
        probabilities = own.softmax(1).gather(1, tokens)
        # The likeliest token's probability never underflows, so the others' logs come from it.
        logprobs = top - top[:, :1] + probabilities[:, :1].log()
        if query.temperature != 1:
            probabilities = own.div_(query.temperature).softmax(1).gather(1, tokens)
        table = torch.stack([tokens.float(), probabilities, logprobs]).cpu()  # One transfer.
        columns = zip(table[0].long().tolist(), *table[1:].tolist(), strict=True)
        for row, (ids, chances, logs) in zip(rows, columns, strict=True):
            count = count_possible(logs)
            found[row] = Options(ids[:count], chances[:count], logs[:count])
    return [found[row] for row in range(len(queries))]


def sample(logits: Tensor, queries: Sequence[SampleQuery], seeds: Sequence[int]) -> list[Drawn]:
    """A column for each row. The logits are used up."""
    found: dict[int, Drawn] = {}
    for query, rows, own in _alike(logits, queries):
        own = without(own, query.banned)
        own_seeds = np.array([seeds[row] for row in rows], np.uint64)
        tokens = sampler.sample(own, own_seeds, query.params)
        if query.keep_logprob:
            own = own.div_(query.params.temperature).log_softmax(1)
        scores = own.gather(1, tokens[:, None])[:, 0]
        ids, scores = torch.stack([tokens.float(), scores]).tolist()
        refuse_nan(scores)
        for row, token, score in zip(rows, ids, scores, strict=True):
            found[row] = Drawn(int(token), score if query.keep_logprob else 0.0)
    return [found[row] for row in range(len(queries))]
