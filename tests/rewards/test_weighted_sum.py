"""Normalising a sum's parts."""

import pytest

from valuetree.rewards.reward import Score
from valuetree.rewards.specs import load_reward
from valuetree.rewards.weighted_sum import Scale
from valuetree.runtime.settings import Runtime


def fitted(values):
    scores = [Score(value, parts=(value,)) for value in values]
    return Scale.fit(load_reward(lambda completions: [], Runtime()), scores)


@pytest.mark.parametrize("successes", [0, 1])
def test_a_success_is_worth_the_same_whether_calibration_saw_none_or_one(successes, capsys):
    scale = fitted([1.0] * successes + [0.0] * (128 - successes))
    assert scale.total([1]) - scale.total([0]) == pytest.approx(128 / 127**0.5)
    assert "its scale is a guess" in capsys.readouterr().err


def test_a_text_with_no_score_ranks_below_any_other():
    scale = fitted([-5.0, -3.0])
    assert scale.merit([None]) < scale.merit([-100]) == scale.total([-100]) < scale.total([None])
