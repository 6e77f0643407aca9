"""Bootstrapped intervals."""

import pytest

from valuetree.metrics.intervals import mean_with_interval, paired_difference


def test_intervals_resample_prompts_not_samples():
    values = [100.0 * (n % 2) for n in range(100)]
    mean, (low, high) = mean_with_interval(values, range(100))
    assert (mean, low, high) == pytest.approx((50, 40.2, 59.8), abs=1.3)
    copies = mean_with_interval(
        [value for value in values for _ in range(9)], [n // 9 for n in range(900)]
    )
    assert copies == (mean, [low, high])
    assert paired_difference([value + 1 for value in values], range(100), values, range(100)) == {
        "difference": 1,
        "interval": [1, 1],
    }
