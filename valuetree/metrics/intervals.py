"""95% intervals, bootstrapped over prompts: a prompt's samples are not independent."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_BATCHES = 20
_RESAMPLES_A_BATCH = 100


def _totals(values: Sequence[float | None], groups: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Each prompt's sum and count, leaving out None."""
    known = np.array([value is not None for value in values], dtype=float)
    sums = np.bincount(groups, [value or 0.0 for value in values])
    return sums, np.bincount(groups, known)


def mean_with_interval(
    values: Sequence[float | None], groups: Sequence[int], seed: int = 0
) -> tuple[float | None, list[float] | None]:
    """One prompt gives no interval, and no values no mean."""
    if not len(values):
        return None, None
    sums, counts = _totals(values, groups)
    sums, counts = sums[counts > 0], counts[counts > 0]
    if len(sums) < 2:
        return (float(sums[0] / counts[0]) if len(sums) else None), None
    rng = np.random.default_rng(abs(seed))
    picks = (rng.integers(len(sums), size=(_RESAMPLES_A_BATCH, len(sums))) for _ in range(_BATCHES))
    means = [sums[pick].sum(1) / counts[pick].sum(1) for pick in picks]
    return float(sums.sum() / counts.sum()), np.percentile(means, [2.5, 97.5]).tolist()


def paired_difference(
    values: Sequence[float | None],
    groups: Sequence[int],
    others: Sequence[float | None],
    other_groups: Sequence[int],
    seed: int = 0,
) -> dict[str, Any]:
    """The mean over prompts of (values - others). Pairing cancels how hard each prompt is."""
    with np.errstate(invalid="ignore"):  # A prompt that a reward never applied to is left out.
        means = np.divide(*_totals(values, groups))
        other_means = np.divide(*_totals(others, other_groups))
    differences = means - other_means
    differences = differences[~np.isnan(differences)]
    mean, interval = mean_with_interval(differences.tolist(), range(len(differences)), seed)
    return {"difference": mean, "interval": interval}
