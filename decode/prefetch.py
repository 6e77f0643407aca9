"""Filling a small batch with the nodes that its searches are likely to ask about next. It changes no result."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from valuetree.decode.prefix import Node, Prefix
from valuetree.decode.queries import NO_OPTIONS, OptionsQuery, Query, Search
from valuetree.runtime.batching import sizes_for

_SHARED_TOKENS_PER_ROW = 160


def upcoming(search: Search, wanted: Query) -> Iterator[Node]:
    """The nodes of a search's next `wanted` queries, found by running its remaining work on guessed answers."""
    if search.remaining is None:
        return
    steps, answer = search.remaining(Search(search.rng)), None
    with suppress(StopIteration):
        while True:
            query, [node], _ = steps.send(answer)
            if query == wanted and query not in node.prefix.prefetched:
                yield node
            answer = [_guess(query, node.prefix)]


def _guess(query: Query, prefix: Prefix | None) -> Any:
    """A node that has not been expanded leads nowhere, and one that has no value has its nearest ancestor's."""
    if prefix is not None and isinstance(query, OptionsQuery):
        return prefix.prefetched.get(query, NO_OPTIONS)
    while prefix is not None:
        value = prefix.answers.get(query, prefix.prefetched.get(query))
        if value is not None:
            return value
        prefix = prefix.parent
    return 0.0


def choose(query: Query, asked: Mapping[Node, Search], device: torch.device) -> list[Node]:
    """Nodes for the idle rows of a batch, taken from each of its searches in turn."""
    # A long prompt's KV is read once a pass, and that can cost more than a row: a guess may save a whole pass.
    long_prompts = {node.prefix.task for node in asked if node.prefix.task.shared}
    worthwhile = sum(min(task.shared // _SHARED_TOKENS_PER_ROW, 4) + 1 for task in long_prompts)
    idle = max(sizes_for(device).free_rows, worthwhile) - len(asked)
    chosen: dict[Node, None] = {}
    turns = deque(upcoming(search, query) for search in asked.values() if search.remaining)
    while turns and len(chosen) < idle:
        guesses = turns.popleft()
        guess = next((node for node in guesses if node not in asked and node not in chosen), None)
        if guess is not None:
            chosen[guess] = None
            turns.append(guesses)
    return list(chosen)
