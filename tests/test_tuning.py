"""The search for a level of steering."""

import pytest

from valuetree import ValuetreeError
from valuetree.commands.tune_search import Aim, Trial, choose, search


def tuned(aim, rate=lambda level: min(10 + 40 * level, 95), kl=lambda level: 10 * level):
    return choose(aim, search(aim, lambda level: Trial(level, rate(level), kl(level))))


@pytest.mark.parametrize(
    ("aim", "level"),
    [
        (Aim(5, None), 0),
        (Aim(54, None), 1.125),
        (Aim(None, 13), 1.25),
        (Aim(54, 13), 1.125),
        (Aim(None, 99), 3),
    ],
)
def test_the_gentlest_level_that_will_do_is_chosen(aim, level):
    assert tuned(aim).level == level


@pytest.mark.parametrize(
    ("aim", "curves", "why"),
    [
        (Aim(99, None), {}, "best gave 95%.*train the run further"),
        (Aim(80, 10), {}, "best gave 50%.*more than --kl_budget"),
        (Aim(None, 50), {"rate": lambda level: 10}, "did not help"),
        (Aim(None, 3), {"kl": lambda level: 5 + level}, "no steering at all the KL is 5.0"),
    ],
)
def test_if_none_will_do_the_reason_is_given(aim, curves, why):
    with pytest.raises(ValuetreeError, match=why):
        tuned(aim, **curves)
