"""The training loop: resume or calibrate, step, save, and stop on a signal."""

import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from datetime import timedelta
from functools import partial
from typing import Any

from valuetree.errors import ValuetreeError
from valuetree.runtime.console import progress, say
from valuetree.runtime.signals import Stopped, deferred_stop
from valuetree.storage.checkpoints import BEST, Checkpoint, best_checkpoint, checkpoints_in, recent_explained_variance
from valuetree.train import fit_critic, held_out, ppo
from valuetree.train.optimization import Schedule
from valuetree.train.run_directory import RunDirectory
from valuetree.train.settings import FitSettings
from valuetree.train.trainer import Trainer

_SHOWN = ("reward", "kl", "explained_variance", "eval/reward", "eval/goal_rate")
_CRITIC_STEP = 0.65  # Of a PPO step's time: it neither reads the reference nor updates the policy.


def train(trainer: Trainer) -> None:
    """Run to the last step."""
    run = RunDirectory(trainer)
    latest = trainer.world.on_main(run.open)
    done = latest.manifest.step if latest else 0
    if done >= trainer.settings.last_step:
        say(f"{run.path} has already trained {done} steps")
        return
    with closing(run):
        if latest:
            say(f"resuming {run.path} after step {done}")
            trainer.restore(latest)
        else:
            say(f"calibrating on {trainer.settings.calibration_episodes} episodes")
            trainer.calibrate()
        _run_steps(trainer, run, latest)
    _report_critic(run.history)
    say(f"saved {checkpoints_in(run.path)[-1]}")
    best = best_checkpoint(run.path)
    if best:
        say(f"{run.path / BEST} opens {best[0].name}, whose held-out reward is {best[1]:.2f}")


def _run_steps(trainer: Trainer, run: RunDirectory, latest: Checkpoint | None) -> None:
    settings, world = trainer.settings, trainer.world
    first = latest.manifest.step + 1 if latest else 1
    saved = whole = first - 1  # `whole` is the step that the weights stand at, if any.
    with deferred_stop() as asked, progress("training", settings.last_step - saved) as advance:
        try:
            eval_seconds = _evaluate_the_start(trainer) if trainer.held_out and not latest else 0.0
            for step in range(first, settings.last_step + 1):
                stage: Any = ppo if _trains_policy(trainer, step) else fit_critic
                started, schedule = time.monotonic(), _schedule(settings, step, latest)
                rollout = stage.rollout(trainer, step)
                trainer.optimizer.set_rates(schedule.at(step) if settings.lr_schedule == "linear" else 1)
                whole = 0
                row = {"step": step, **stage.update(trainer, step, rollout), "seconds": time.monotonic() - started}
                whole, evaluates = step, _evaluates(trainer, step)
                try:
                    row |= held_out.evaluate(trainer) if evaluates else {}
                finally:  # The step is finished, whatever becomes of its evaluation.
                    world.on_main(partial(run.record, row, rollout.episodes if stage is ppo else rollout))
                is_due = step % settings.save_steps == 0 or step == settings.last_step
                if is_due or (evaluates and world.on_main(run.is_best)):
                    whole = 0  # A save that fails is not tried again.
                    world.each(partial(run.save, schedule))
                    saved = step
                advance(1, " ".join(f"{key} {row[key]:.2f}" for key in _SHOWN if key in row))
                if step == first < settings.last_step:
                    _forecast(trainer, step, row["seconds"], eval_seconds)
                stop = max(world.gather(asked()))
                if stop:
                    raise Stopped(signal.Signals(stop))
        except BaseException as error:
            # Gathering shards takes every process, and only these two errors reach them all.
            can_gather = not world.fsdp or (isinstance(error, ValuetreeError | Stopped) and not world.broken)
            recorded = not world.is_main or [row["step"] for row in run.history[-1:]] == [whole]
            if whole > saved and can_gather and recorded:
                run.save(_schedule(settings, whole, latest))
                saved = whole
            if saved:
                say(f"{run.path} is saved at step {saved}; --resume continues it")
            raise


def _trains_policy(trainer: Trainer, step: int) -> bool:
    return trainer.policy is not None and step <= trainer.settings.steps


def _evaluates(trainer: Trainer, step: int) -> bool:
    settings = trainer.settings
    return bool(trainer.held_out) and (step % settings.eval_steps == 0 or step in (settings.steps, settings.last_step))


def _evaluate_the_start(trainer: Trainer) -> float:
    """Returns the seconds that it took."""
    started = time.monotonic()
    figures = held_out.evaluate(trainer)
    say("before training: " + " ".join(f"{key} {figures[key]:.2f}" for key in _SHOWN if key in figures))
    return time.monotonic() - started


def _forecast(trainer: Trainer, step: int, seconds: float, eval_seconds: float) -> None:
    steps = range(step, trainer.settings.last_step + 1)
    work = [1 if _trains_policy(trainer, each) else _CRITIC_STEP for each in steps]
    total = seconds * sum(work) / work[0] + eval_seconds * sum(_evaluates(trainer, each) for each in steps)
    say(f"step {step} took {seconds:.1f} s, so the run should take about {timedelta(seconds=round(total))}")


def _schedule(settings: FitSettings, step: int, latest: Checkpoint | None) -> Schedule:
    """PPO's steps have one, and the critic steps after them another."""
    fresh = Schedule(1, settings.steps) if step <= settings.steps else Schedule(settings.steps + 1, settings.last_step)
    if latest and latest.manifest.schedule and latest.manifest.step >= fresh.first:
        return Schedule(*latest.manifest.schedule).moved(latest.manifest.step, fresh.last)
    return fresh


def _report_critic(history: Sequence[Mapping[str, Any]]) -> None:
    by_position = recent_explained_variance(history)
    if by_position:
        positions = dict.fromkeys(quarter * (len(by_position) - 1) // 4 for quarter in range(5))
        figures = ", ".join(f"{by_position[position]:.2f} after {position} tokens" for position in positions)
        say(f"the critic's explained variance on held-out episodes: {figures}")
