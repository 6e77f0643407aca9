"""From tables on a device to the `Options` that methods read."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import inf

import numpy as np
from torch import Tensor

from valuetree.decode.next_tokens import Options, OptionsQuery
from valuetree.decode.tree import Prefix
from valuetree.errors import nan_error


def by_query(
    find: Callable[[Sequence[Prefix], OptionsQuery], list[Options]],
    prefixes: Sequence[Prefix],
    queries: Sequence[OptionsQuery],
) -> list[Options]:
    """Each prefix's options, from one call of `find` for each distinct query."""
    rows = defaultdict(list)
    for row, query in enumerate(queries):
        rows[query].append(row)
    found: dict[int, Options] = {}
    for query, own in rows.items():
        found.update(zip(own, find([prefixes[row] for row in own], query), strict=True))
    return [found[row] for row in range(len(prefixes))]


def as_options(table: Tensor) -> list[Options]:
    """From [the fields of `Options`, prefixes, k], in one transfer. Impossible tokens go."""
    tokens, *others = table.cpu().numpy()
    logprobs = others[1]
    if np.isnan(logprobs).any():
        raise nan_error()
    fields = [tokens.astype(np.int64).tolist(), *(each.tolist() for each in others)]
    counts = (logprobs > -inf).sum(1)
    for row in np.flatnonzero(counts < logprobs.shape[1]):
        for field in fields:
            del field[row][counts[row] :]
    return list(map(Options, *fields))
