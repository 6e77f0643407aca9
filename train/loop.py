"""The training loop: resume or calibrate, then take each stage's steps in turn."""

import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from typing import Any

from valuetree.runtime.console import progress, say
from valuetree.runtime.signals import Stopped, deferred_stop
from valuetree.storage.checkpoints import (
    BEST,
    TRAINER_STATE,
    Checkpoint,
    best_checkpoints,
    checkpoints_in,
    recent_explained_variance,
)
from valuetree.train import held_out, resuming
from valuetree.train.checkpointer import Checkpointer
from valuetree.train.rollouts import logged_samples
from valuetree.train.run_directory import Row, RunDirectory
from valuetree.train.settings import CriticSettings, FitSettings, PpoSettings
from valuetree.train.stage import Stage
from valuetree.train.stages import critic_stages, ppo_stages
from valuetree.train.trainer import Trainer

STAGES: dict[type[FitSettings], Callable[[Trainer, Any], list[Stage]]] = {
    PpoSettings: ppo_stages,
    CriticSettings: critic_stages,
}
"""For each command's settings, the function that lists its stages."""
_SHOWN = ("reward", "goal_rate", "kl", "explained_variance", "eval/reward", "eval/goal_rate")


def train(trainer: Trainer) -> None:
    """Run to the last step of the last stage."""
    settings = trainer.settings
    world = trainer.world
    stages = STAGES[type(settings)](trainer, settings)
    run = RunDirectory(trainer)
    latest, history = world.on_main(run.read)
    unevaluated = _unevaluated_stage(stages, latest, history)
    if latest:
        if resuming.is_finished(latest.manifest, settings) and not unevaluated:
            say(f"{run.path} has already trained {latest.manifest.step} steps")
            return
        world.on_main(lambda: resuming.check_resumable(latest, trainer))
    checkpointer = Checkpointer(run, latest, history)
    with closing(run):
        world.on_main(lambda: run.begin(history))
        if latest:
            _resume(stages, latest, checkpointer, unevaluated)
        else:
            say(f"calibrating on {settings.calibration_episodes} episodes")
            stages[0].calibrate()
        _run_steps(stages, checkpointer)
    _report(run.path, history)


def _unevaluated_stage(
    stages: Sequence[Stage], latest: Checkpoint | None, history: Sequence[Row]
) -> Stage | None:
    """The stage of the last saved step, if that step was saved before its evaluation was done."""
    if not latest or not history or not (latest.path / TRAINER_STATE).exists():
        return None
    step = latest.manifest.step
    stage = next((stage for stage in stages if step in stage.steps), None)
    was_in_first_stage = latest.manifest.policy_steps is None
    if stage is None or (stage is stages[0]) != was_in_first_stage:
        return None  # --steps has changed, and the step now belongs to another stage or to none.
    return stage if _evaluates(stage, step) and "eval/samples" not in history[-1] else None


def _resume(
    stages: Sequence[Stage],
    latest: Checkpoint,
    checkpointer: Checkpointer,
    unevaluated: Stage | None,
) -> None:
    trainer = checkpointer.trainer
    step = latest.manifest.step
    say(f"resuming {checkpointer.run.path} after step {step}")
    trainer.restore(latest)
    for stage in stages:
        stage.resume(latest.manifest)
    if unevaluated:
        say(f"evaluating step {step}")
        trainer.begin_step(step)
        checkpointer.add_evaluation(unevaluated, held_out.evaluate(unevaluated))
        checkpointer.amend(latest)


def _run_steps(stages: Sequence[Stage], checkpointer: Checkpointer) -> None:
    trainer = checkpointer.trainer
    done = checkpointer.saved_step
    steps = [(stage, step) for stage in stages for step in stage.steps if step > done]
    with (
        deferred_stop() as received_signal,
        progress("training", len(steps)) as advance,
        checkpointer.saving_on_error(),
    ):
        eval_seconds = _evaluate_the_start(stages[0]) if trainer.held_out and not done else 0.0
        for stage, step in steps:
            row = _take_step(stage, step, checkpointer)
            advance(1, _summary(row))
            if step == done + 1 and len(steps) > 1:
                _forecast(steps, row["seconds"], eval_seconds)
            number = max(trainer.world.gather(received_signal()))
            if number:
                raise Stopped(signal.Signals(number))


def _take_step(stage: Stage, step: int, checkpointer: Checkpointer) -> Row:
    started = time.monotonic()
    rollout = stage.rollout(step)
    stage.trainer.optimizer.set_rates(stage.rate(step))
    checkpointer.begin_update()
    row = {"step": step, **stage.update(step, rollout)}
    row["seconds"] = time.monotonic() - started
    row["samples"] = logged_samples(rollout.episodes)
    with checkpointer.finished(stage, row):
        if _evaluates(stage, step):
            checkpointer.add_evaluation(stage, held_out.evaluate(stage))
    checkpointer.save_if_due()
    return row


def _evaluates(stage: Stage, step: int) -> bool:
    is_due = step % stage.trainer.settings.eval_steps == 0 or step == stage.steps[-1]
    return is_due and bool(stage.trainer.held_out)


def _evaluate_the_start(stage: Stage) -> float:
    """Returns the seconds that it took."""
    started = time.monotonic()
    say(f"before training: {_summary(held_out.evaluate(stage).figures)}")
    return time.monotonic() - started


def _summary(figures: Mapping[str, Any]) -> str:
    return " ".join(f"{key} {figures[key]:.2f}" for key in _SHOWN if key in figures)


def _forecast(steps: Sequence[tuple[Stage, int]], seconds: float, eval_seconds: float) -> None:
    """`seconds` is what the first of these steps took."""
    first_stage, first_step = steps[0]
    work = sum(stage.relative_time for stage, _ in steps) / first_stage.relative_time
    evaluations = sum(_evaluates(stage, step) for stage, step in steps)
    total = timedelta(seconds=round(seconds * work + eval_seconds * evaluations))
    say(f"step {first_step} took {seconds:.1f} s, so the run should take about {total}")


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
