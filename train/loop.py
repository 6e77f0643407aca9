"""The training loop: resume or calibrate, step, save, and stop on a signal."""

import signal
import time
from contextlib import closing
from functools import partial
from typing import Any

from safetensors.torch import load_file

from valuetree.rewards.reward import Scale
from valuetree.runtime.console import progress, say
from valuetree.runtime.signals import Stopped, deferred_stop
from valuetree.storage.checkpoints import checkpoints_in
from valuetree.train import fit_critic, ppo
from valuetree.train.run_directory import RunDirectory
from valuetree.train.trainer import Trainer


def train(trainer: Trainer) -> None:
    """Run to the last step."""
    run = RunDirectory(trainer)
    latest = trainer.world.on_main(run.open)
    done = latest.manifest.step if latest else 0
    if done >= trainer.settings.steps:
        say(f"{run.path} has already trained {done} steps")
        return
    with closing(run):
        if latest:
            say(f"resuming {run.path} after step {done}")
            trainer.optimizer.restore(load_file(latest.path / "trainer.safetensors"))
            trainer.scale = Scale(latest.manifest.reward_mean, latest.manifest.reward_std)
        else:
            say(f"calibrating on {trainer.settings.calibration_episodes} episodes")
            trainer.calibrate()
        _run_steps(trainer, run, done)
    say(f"saved {checkpoints_in(run.path)[-1]}")


def _run_steps(trainer: Trainer, run: RunDirectory, done: int) -> None:
    settings, world, saved = trainer.settings, trainer.world, done
    stage: Any = fit_critic if trainer.policy is None else ppo
    with deferred_stop() as asked, progress("training", settings.steps - done) as advance:
        for step in range(done + 1, settings.steps + 1):
            started = time.monotonic()
            rollout = stage.rollout(trainer, step)
            if not max(world.gather(asked())):  # Rollouts change nothing, so a stop need not wait for the update.
                trainer.optimizer.schedule(step)
                row = {"step": step, **stage.update(trainer, step, rollout), "seconds": time.monotonic() - started}
                world.on_main(partial(run.record, row, rollout.episodes if stage is ppo else rollout))
                advance(
                    1, " ".join(f"{key} {row[key]:.2f}" for key in ("reward", "kl", "explained_variance") if key in row)
                )
                done = step
            stop = max(world.gather(asked()))
            if done > saved and (stop or done % settings.save_steps == 0 or done == settings.steps):
                world.on_main(run.save)
                saved = done
            if stop:
                raise Stopped(signal.Signals(stop), f"{run.path} is saved at step {saved}; --resume continues it")
