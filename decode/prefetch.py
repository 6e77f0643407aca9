"""Filling a small batch with what its searches are likely to ask next. It changes no result."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from valuetree.decode.prefix import Prefix
from valuetree.decode.queries import NO_OPTIONS, OptionsQuery, Query
from valuetree.decode.samples import RunningSample
from valuetree.decode.search import Search
from valuetree.runtime.batching import sizes_for

_SHARED_TOKENS_PER_ROW = 160


def upcoming(search: Search, wanted: Query) -> Iterator[Prefix]:
    """The prefixes of a search's next `wanted` queries, by running its work on guessed answers."""
    if search.remaining is None:
        return
    steps = search.remaining(Search(search.rng, search.banned))
    answer = None
    with suppress(StopIteration):
        while True:
            _, query, [prefix], _ = steps.send(answer)
            if query == wanted and query not in prefix.prefetched:
                yield prefix
            answer = [_guess(query, prefix)]


def _guess(query: Query, prefix: Prefix | None) -> Any:
    """An unexpanded node leads nowhere, and one with no value has its nearest ancestor's."""
    if prefix is not None and type(query) is OptionsQuery:
        return prefix.prefetched.get(query, NO_OPTIONS)
    while prefix is not None:
        value = prefix.answers.get(query, prefix.prefetched.get(query))
        if value is not None:
            return value
        prefix = prefix.parent
    return 0.0


def choose(batch: Sequence[RunningSample], device: torch.device) -> dict[Prefix, RunningSample]:
    """Prefixes for the idle rows of a batch, each with the sample that may ask about it."""
    guessers = [each for each in batch if each.search.remaining]
    # A fuller batch takes longer, which a sample with no patience would have to wait for.
    if not guessers or not all(each.settings.patience for each in batch):
        return {}
    asked = {prefix for each in batch for prefix in each.request.prefixes}
    # A long prompt's KV is read once a pass, which can cost more than a row does.
    long_prompts = {prefix.task for prefix in asked if prefix.task.shared}
    worthwhile = sum(min(task.shared // _SHARED_TOKENS_PER_ROW, 4) + 1 for task in long_prompts)
    idle = max(sizes_for(device).free_rows, worthwhile) - len(asked)

    chosen: dict[Prefix, RunningSample] = {}
    turns = deque((each, upcoming(each.search, each.request.query)) for each in guessers)
    while turns and len(chosen) < idle:
        running, guesses = turns.popleft()
        guess = next((each for each in guesses if each not in asked and each not in chosen), None)
        if guess is not None:
            chosen[guess] = running
            turns.append((running, guesses))
    return chosen
