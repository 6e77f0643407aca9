"""The training loop, and its run directory: logging, saving, stopping and resuming."""

import hashlib
import re
import signal
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from safetensors.torch import load_file, save_file

from valuetree.core.checkpoints import (
    REFIT,
    Checkpoint,
    Manifest,
    checkpoints_in,
    open_checkpoint,
    refuse_to_clobber,
    write_checkpoint,
)
from valuetree.core.console import progress, say, warn
from valuetree.core.errors import ValuetreeError
from valuetree.core.files import (
    append_line,
    appended_lines,
    discard,
    json_line,
    read_json,
    sync,
    write_atomically,
    write_json,
)
from valuetree.core.models import digest
from valuetree.core.signals import Stopped, deferred_stop
from valuetree.core.tracking import Tracker
from valuetree.rewards.reward import Scale
from valuetree.train.critic import CriticTrainer
from valuetree.train.settings import FREE_ON_RESUME

_SAMPLES_LOGGED = 4


def train(trainer: CriticTrainer, base_model: str, reference_model: str) -> None:
    """Run to the last step."""
    settings, world, run = trainer.settings, trainer.world, Path(trainer.settings.output_dir)
    latest, run_id, history = world.on_main(lambda: _open_run(trainer))
    done, seconds = (latest.manifest.step, latest.manifest.train_seconds) if latest else (0, 0.0)
    if done >= settings.steps:
        say(f"{run} has already trained {done} steps")
        return
    if latest:
        say(f"resuming {run} after step {done}")
        trainer.restore(load_file(latest.path / "trainer.safetensors"))
        trainer.scale = Scale(latest.manifest.reward_mean, latest.manifest.reward_std)
    else:
        say(f"calibrating on {settings.calibration_episodes} episodes")
        trainer.calibrate()

    def save() -> None:
        def fill(folder: Path) -> None:
            trainer.export(folder)
            save_file(trainer.state(), folder / "trainer.safetensors")

        manifest = Manifest(
            step=done,
            base_model=base_model,
            reference_model=reference_model,
            reward=trainer.start.reward.name,
            reward_mean=trainer.scale.mean,
            reward_std=trainer.scale.std,
            kl_coef=trainer.kl_coef,
            gamma=trainer.gamma,
            ban_eos=settings.ban_eos,
            max_new_tokens=settings.max_new_tokens,
            train_seconds=round(seconds, 1),
        )
        sync(run / "metrics.jsonl")  # A checkpoint never stands without its rows.
        write_checkpoint(run, manifest, fill, settings.keep_checkpoints)

    def record(row: dict[str, Any]) -> None:
        append_line(run / "metrics.jsonl", row)
        history.append(row)
        _warn_of_collapse(history)
        if tracker:
            tracker.log({key: value for key, value in row.items() if key != "samples"}, samples=row["samples"])

    tracker = Tracker(run, settings.wandb_project, "train", settings.model_dump(), run_id) if world.is_main else None
    saved, stop = done, 0
    try:
        with deferred_stop() as asked, progress("training", settings.steps - done) as advance:
            while done < settings.steps and not stop:
                started = time.monotonic()
                episodes = trainer.collect(done + 1)
                # Rollouts change nothing, so a stop need not wait for the update.
                if not (stop := max(world.gather(asked()))):
                    row = {
                        "step": done + 1,
                        **trainer.update(done + 1, episodes),
                        "seconds": time.monotonic() - started,
                    }
                    done, seconds = done + 1, seconds + row["seconds"]
                    samples = [
                        {"prompt": each.prompt, "completion": each.completion, "reward": each.score.value}
                        for each in episodes[:_SAMPLES_LOGGED]
                    ]
                    world.on_main(lambda: record({**row, "samples": samples}))  # noqa: B023
                    advance(
                        1,
                        " ".join(
                            f"{key} {row[key]:.2f}" for key in ("reward", "kl", "explained_variance") if key in row
                        ),
                    )
                    stop = max(world.gather(asked()))
                if done > saved and (stop or done % settings.save_steps == 0 or done == settings.steps):
                    world.on_main(save)
                    saved = done
    finally:
        if tracker:
            tracker.close()
    if stop:
        raise Stopped(signal.Signals(stop), f"{run} is saved at step {saved}; --resume continues it")
    say(f"saved {checkpoints_in(run)[-1]}")


def _open_run(trainer: CriticTrainer) -> tuple[Checkpoint | None, str, list[dict[str, Any]]]:
    """Bring the directory to the state of its latest checkpoint. Returns that, wandb's id, and the rows so far."""
    settings, start, run = trainer.settings, trainer.start, Path(trainer.settings.output_dir)
    refuse_to_clobber(run, settings.resume, settings.overwrite)
    prompts = hashlib.sha256(repr([(task.ids, task.prompt.columns) for task in trainer.tasks]).encode()).hexdigest()[
        :16
    ]
    identity = settings.model_dump(exclude={*FREE_ON_RESUME, "model", "checkpoint", "reward"})
    reward = re.sub("/[^:]*/", "", start.reward.name)  # Without its folder, which may have moved.
    identity |= {"prompts": prompts, "model": digest(start.model), "reward": reward}
    if settings.overwrite and checkpoints_in(run):
        discard(run / "checkpoints")
        if checkpoints_in(run / REFIT):  # It was fitted to the policy that has just gone.
            discard(run / REFIT)
    latest = open_checkpoint(run) if checkpoints_in(run) else None
    run_id = uuid.uuid4().hex[:12]
    if latest:
        stored = read_json(run / "run.json")
        run_id = stored["wandb_id"]
        if changed := [key for key, value in stored["identity"].items() if identity.get(key) != value]:
            was = ", ".join(
                key if key in ("prompts", "model") else f"{key} (was {stored['identity'][key]})" for key in changed
            )
            raise ValuetreeError(f"{run} was trained with a different {was}: restore that, or use another --output_dir")
        if latest.manifest.step >= settings.steps:
            return latest, run_id, []
        if not (latest.path / "trainer.safetensors").exists():
            raise ValuetreeError(f"{latest.path} has no trainer.safetensors, so it can decode but not resume")
    step = latest.manifest.step if latest else 0
    history = [row for row in appended_lines(run / "metrics.jsonl") if row["step"] <= step]
    write_json(run / "run.json", {"wandb_id": run_id, "identity": identity})
    write_atomically(run / "config.yaml", [yaml.safe_dump(settings.model_dump(exclude={"resume", "overwrite"}))])
    write_atomically(run / "metrics.jsonl", map(json_line, history))
    return latest, run_id, history


def _warn_of_collapse(history: Sequence[dict[str, Any]]) -> None:
    """Once, on the step that crosses the line."""
    collapsed = [row["empty_or_looping"] >= 50 for row in history]
    if collapsed[-1] and not any(collapsed[:-1]):
        warn(
            f"at step {history[-1]['step']}, {history[-1]['empty_or_looping']:.0f}% of completions are empty or "
            "repeat themselves. The reward may favour that: read the samples, and raise --kl_coef or use --ban_eos"
        )
