"""What a training says before its first step."""

import pytest

from tests.support import training
from valuetree.rewards.reward import Score
from valuetree.runtime import console
from valuetree.train.calibration import warn_of_goal_rate

CHATS = [[{"role": "user", "content": text}] for text in ("hi", "why")]


def one_or_two(completion_ids):
    return [1 + ids[0] % 2 for ids in completion_ids]


@pytest.mark.parametrize(
    ("met", "total", "advice"),
    [
        (0, 128, "partial credit"),
        (3, 128, "partial credit"),
        (4, 128, None),
        (124, 128, None),
        (125, 128, "often fails"),
        (0, 31, None),
    ],
)
def test_a_goal_that_is_almost_never_or_always_met_draws_a_warning(capsys, met, total, advice):
    warn_of_goal_rate([Score(0.5, number < met) for number in range(total)], None, False)
    said = capsys.readouterr().err
    assert (advice in said and f"{met} of {total}" in said) if advice else not said


@pytest.mark.parametrize(
    ("value", "threshold", "is_subtracted", "expected"),
    [
        (0, None, False, "0 of 40 calibration episodes score 1,"),
        (0, None, True, "40 of 40 calibration episodes score 0 already"),
        (2, 3, False, "0 of 40 calibration episodes meet the goal,"),
        (2, None, False, None),
        (None, None, False, None),
    ],
)
def test_a_reward_with_no_classes_has_a_goal_by_a_threshold_or_as_a_rule(
    capsys, value, threshold, is_subtracted, expected
):
    warn_of_goal_rate([Score(0, parts=(value,))] * 40, threshold, is_subtracted)
    said = capsys.readouterr().err
    assert expected in said if expected else not said


def test_calibration_shows_progress_and_warns(capsys, monkeypatch):
    monkeypatch.setattr(console, "_LOG_EVERY_SECONDS", 0)
    settings = {"calibration_episodes": 32, "max_new_tokens": 2, "goal_threshold": 3}
    training.ppo(prompts=CHATS, reward=one_or_two, **settings)
    said = capsys.readouterr().err
    assert "calibrating 32/32" in said
    assert "0 of 32 calibration episodes meet the goal" in said
    assert "chat answers were cut off at 2 tokens" in said


@pytest.mark.parametrize(
    "changes",
    [{}, {"prompts": CHATS, "ban_eos": True}, {"prompts": CHATS, "stop": list("abcdefghijklmnop")}],
)
def test_plain_texts_and_answers_that_end_or_may_not_are_not_cut_off(capsys, changes):
    training.ppo(reward=one_or_two, **changes)
    assert "cut off" not in capsys.readouterr().err
