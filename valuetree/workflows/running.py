"""`valuetree run`: a config's trainings, then its comparison."""

import shutil
import uuid
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from valuetree.config.pipeline import Training
from valuetree.config.sweeps import Comparison
from valuetree.rewards.specs import stored_reward
from valuetree.runtime.console import say
from valuetree.runtime.files import read_json, refuse_missing_folder, write_json
from valuetree.storage.checkpoints import (
    BEST,
    REFIT,
    RUN_FILES,
    Checkpoint,
    Manifest,
    checkpoints_in,
    open_checkpoint,
    remove_run,
)
from valuetree.train.settings import CriticSettings, FitSettings
from valuetree.workflows.preflight import check_results_folder, read_rows
from valuetree.workflows.training import critic_settings, run_training, training_inputs


def check_stages(trainings: Sequence[Training], comparison: Comparison) -> None:
    """Refuse now whatever a later stage would refuse before loading its models."""
    planned: dict[Path, Checkpoint] = {}
    for training in trainings:
        if training.settings.critic and Path(training.settings.critic).resolve() not in planned:
            open_checkpoint(training.settings.critic)
        stages: list[FitSettings] = [training.settings]
        if training.refit is not None:
            reward = training.refit.get("reward") or stored_reward(training.settings.reward)
            defaults = {"output_dir": Path(training.settings.output_dir, REFIT), "reward": reward}
            stages.append(CriticSettings.parse(defaults | training.refit))
        for stage in stages:
            training_inputs(stage)
            run = Path(stage.output_dir).resolve()
            planned[run] = Checkpoint(run / "checkpoints/planned", Manifest.model_construct(reward=stage.reward))  # type: ignore[call-arg,arg-type]
            if stage.eval_prompts:
                planned[run / BEST] = planned[run]
    check_results_folder(Path(comparison.settings.output_dir))
    comparison, _ = read_rows(comparison, planned)
    scorers = [comparison.scoring.fluency_model, comparison.scoring.coherence_model, comparison.scoring.mauve_model]
    for entry in comparison.entries:
        for name in (entry.decode.model, entry.decode.critic, getattr(entry.method, "amateur", None), *scorers):
            if name and not planned.keys() & {Path(name).resolve(), *Path(name).resolve().parents}:
                refuse_missing_folder(name)


def run_trainings(trainings: list[Training]) -> None:
    from valuetree.runtime.processes import World

    for number, training in enumerate(trainings, 1):
        settings = training.settings
        say(f"training {number}/{len(trainings)}: {settings.output_dir}")
        if training.continues:
            World(settings.device).on_main(partial(_branch, training))
            settings = settings.model_copy(update={"resume": True, "overwrite": False})
        run_training(settings)
        if training.refit is not None:
            run_training(critic_settings(training.refit))


def _branch(training: Training) -> None:
    run = Path(training.settings.output_dir)
    if checkpoints_in(run) and not training.settings.overwrite:
        return
    staging = run.with_name(f".{run.name}.copying")
    shutil.rmtree(staging, ignore_errors=True)
    shutil.copytree(str(training.continues), staging, ignore=shutil.ignore_patterns("wandb", REFIT, ".*"))
    write_json(staging / "run.json", read_json(staging / "run.json") | {"wandb_id": uuid.uuid4().hex[:12]})
    remove_run(run)
    (run / "checkpoints").mkdir(parents=True, exist_ok=True)
    for path in [*(staging / name for name in RUN_FILES), *checkpoints_in(staging)]:
        path.replace(run / path.relative_to(staging))
    shutil.rmtree(staging)
