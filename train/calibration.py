"""Calibration: what the episodes of the initial policy fix, and what they say of a training."""

from collections.abc import Sequence

from valuetree.decode.engine.jobs import Roles
from valuetree.decode.text.cut_off_warning import warn_if_cut_off
from valuetree.rewards.reward import Score
from valuetree.rewards.weighted_sum import Scale
from valuetree.runtime.console import say, warn
from valuetree.train.stages.base import Stage
from valuetree.train.stages.goal import goal_label

_FEWEST_EPISODES = 32
_RARE = 0.03


def calibrate(stage: Stage) -> None:
    """Fix the reward's scale and the heads' statistics. The critic knows nothing to steer by."""
    settings = stage.settings
    environment = stage.environment
    reward = environment.reward
    say(f"calibrating on {settings.calibration_episodes} episodes")
    reward.set_step(0, settings.last_step)
    tasks = environment.tasks_of(1, settings.calibration_episodes)
    method = stage.sampling.plain()
    episodes = environment.play(tasks, method, Roles(stage.actor()), "step 0", label="calibrating")
    scores = [episode.score for episode in episodes]
    environment.scale = stage.models.inputs.scale or Scale.fit(reward, scores)
    stage.models.critic.standardise(episodes)
    if settings.critic_target == "goal":
        for score in scores:  # A reward that gives no labels is refused now, and not after PPO.
            goal_label(score, reward, settings.goal_threshold)
    warn_of_goal_rate(scores, settings.goal_threshold, is_subtracted=reward.weights[0] < 0)
    if not settings.ban_eos:
        endings = zip(tasks, (episode.reason for episode in episodes), strict=True)
        warn_if_cut_off(endings, " in calibration, so the reward scores unfinished answers")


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
