"""What the calibration's episodes say about a training, before its first step."""

from collections.abc import Sequence

from valuetree.rewards.reward import Score
from valuetree.runtime.console import warn

_FEWEST_EPISODES = 32
_RARE = 0.03


def warn_of_goal_rate(
    scores: Sequence[Score], threshold: float | None, is_subtracted: bool
) -> None:
    """Training learns from how episodes differ, so it needs both successes and failures.

    `is_subtracted` says that the reward subtracts its first part.
    """
    outcomes = [score.meets(threshold) for score in scores]
    success = "meet the goal"
    if None in outcomes:  # There are no classes, but a rule that gives 0 or 1 is a goal too.
        values = [score.parts[0] for score in scores if score.parts[0] is not None]
        if not set(values) <= {0, 1}:
            return
        best = 0 if is_subtracted else 1
        outcomes = [value == best for value in values]
        success = f"score {best}"
    total = len(outcomes)
    if total < _FEWEST_EPISODES:
        return
    met = outcomes.count(True)
    found = f"{met} of {total} calibration episodes {success}"
    if met <= _RARE * total:
        warn(
            f"{found}, so training has almost no success to learn from: give partial credit in "
            "the reward, train on an easier goal first and go on with --start_from, or use "
            "prompts on which the model sometimes succeeds"
        )
    elif total - met <= _RARE * total:
        warn(
            f"{found} already, so training has almost no failure to learn from: use prompts on "
            "which the model often fails, or make the goal stricter"
        )
