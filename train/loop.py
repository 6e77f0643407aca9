"""The training loop: resume or calibrate, then take each stage's steps in turn."""

import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from valuetree.runtime.console import progress, say, warn
from valuetree.runtime.signals import Stopped, deferred_stop
from valuetree.storage.checkpoints import (
    BEST,
    TRAINER_STATE,
    best_checkpoints,
    checkpoints_in,
    recent_explained_variance,
)
from valuetree.train.calibration import calibrate
from valuetree.train.held_out import evaluate
from valuetree.train.run import resume
from valuetree.train.run.checkpoints import Checkpointer, Row
from valuetree.train.stages.base import Stage

_SHOWN = ("reward", "goal_rate", "kl", "explained_variance", "eval/reward", "eval/goal_rate")


def train(stages: Sequence[Stage]) -> None:
    """Run to the last step of the last stage."""
    run = Checkpointer(stages[0])
    latest = run.latest
    unevaluated = _unevaluated_stage(stages, run)
    if latest:
        if resume.is_finished(latest.manifest, run.settings) and not unevaluated:
            say(f"{run.path} has already trained {run.saved_step} steps")
            return
        stages[0].environment.world.on_main(lambda: resume.check_resumable(latest, stages[0]))
    with run.opened():
        if latest:
            say(f"resuming {run.path} after step {run.saved_step}")
            resume.restore(stages, latest)
        else:
            calibrate(stages[0])
        if unevaluated:
            say(f"evaluating step {run.saved_step}")
            run.add_evaluation(unevaluated, *evaluate(unevaluated, run.saved_step))
            run.track()
        _run_steps(stages, run)
    _report(run.path, run.history)


def _unevaluated_stage(stages: Sequence[Stage], run: Checkpointer) -> Stage | None:
    """The stage of the last saved step, if that step was saved before its evaluation was done."""
    if not run.latest or not run.history or not (run.latest.path / TRAINER_STATE).exists():
        return None
    step = run.saved_step
    stage = next((stage for stage in stages if step in stage.steps), None)
    was_in_first_stage = run.latest.manifest.policy_steps is None
    if stage is None or (stage is stages[0]) != was_in_first_stage:
        return None  # --steps has changed, and the step now belongs to another stage or to none.
    return stage if _evaluates(stage, step) and "eval/samples" not in run.history[-1] else None


def _run_steps(stages: Sequence[Stage], run: Checkpointer) -> None:
    environment = stages[0].environment
    done = run.saved_step
    steps = [(stage, step) for stage in stages for step in stage.steps if step > done]
    with (
        deferred_stop() as received_signal,
        progress("training", len(steps)) as advance,
        run.saving_on_error(),
    ):
        if environment.held_out and not done:
            say(f"before training: {_summary(evaluate(stages[0], 1)[0])}")
        for stage, step in steps:
            run.add(stage, take_step(stage, step))
            try:
                if _evaluates(stage, step):
                    run.add_evaluation(stage, *evaluate(stage, step))
            finally:
                run.track()
            _warn_of_collapse(run.history)
            advance(1, _summary(run.history[-1]))
            number = max(environment.world.gather(received_signal()))
            if number:
                raise Stopped(signal.Signals(number))


def take_step(stage: Stage, step: int) -> Row:
    """Sample, score and learn."""
    started = time.monotonic()
    episodes = stage.rollout(step)
    seconds = {"seconds/rollout": time.monotonic() - started}
    is_linear = stage.settings.lr_schedule == "linear"
    stage.models.optimizer.set_rates(stage.schedule.at(step) if is_linear else 1.0)
    figures = stage.environment.describe(episodes) | stage.update(step, episodes)
    return {"step": step, **figures, **seconds, "seconds": time.monotonic() - started}


def _evaluates(stage: Stage, step: int) -> bool:
    is_due = step % stage.settings.eval_steps == 0 or step == stage.steps[-1]
    return is_due and bool(stage.environment.held_out)


def _warn_of_collapse(history: Sequence[Row]) -> None:
    """Once, on the step that crosses the line."""
    collapsed = [row["empty_or_looping"] >= 50 for row in history]
    if collapsed[-1] and not any(collapsed[:-1]):
        row = history[-1]
        warn(
            f"at step {row['step']}, {row['empty_or_looping']:.0f}% of completions are empty or "
            "repeat themselves. The reward may favour that: read the samples, and raise --kl_coef "
            "or use --ban_eos"
        )


def _summary(figures: Mapping[str, Any]) -> str:
    return " ".join(f"{key} {figures[key]:.2f}" for key in _SHOWN if key in figures)


def _report(run: Path, history: Sequence[Row]) -> None:
    by_position = recent_explained_variance(history)
    if by_position:
        positions = dict.fromkeys(quarter * (len(by_position) - 1) // 4 for quarter in range(5))
        figures = ", ".join(f"{by_position[at]:.2f} after {at} tokens" for at in positions)
        say(f"the critic's explained variance on held-out episodes: {figures}")
    say(f"saved {checkpoints_in(run)[-1]}")
    for rank, (path, rating) in enumerate(best_checkpoints(run).items()):
        if rank == 0:
            say(f"{run / BEST} opens {path.name}, whose held-out reward is {rating.reward:.2f}")
        else:
            say(f"{path.name} is kept too: it was the best when the run was measured another way")
