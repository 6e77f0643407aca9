"""`valuetree run`: a config's trainings, then its comparison."""

import shutil
import uuid
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from valuetree.config.pipeline import Training
from valuetree.config.sweeps import Comparison
from valuetree.data.prompts import read_prompts
from valuetree.errors import ValuetreeError
from valuetree.runtime.console import say
from valuetree.runtime.files import read_json, write_json
from valuetree.storage.checkpoints import REFIT, checkpoints_in
from valuetree.workflows.training import critic_settings, run_training


def check_stages(trainings: Sequence[Training], comparison: Comparison) -> None:
    for settings in (training.settings for training in trainings):
        for source in settings.prompts:
            read_prompts(source, settings)
    for entry in comparison.entries:
        if entry.decode.prompts:
            read_prompts(entry.decode.prompts, entry.decode)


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
    if run.exists() and not training.settings.overwrite:
        raise ValuetreeError(f"{run} exists but holds no checkpoint: remove it, or pass --overwrite")
    staging = run.with_name(f".{run.name}.copying")
    for stale in (staging, run):
        shutil.rmtree(stale, ignore_errors=True)
    shutil.copytree(str(training.continues), staging, ignore=shutil.ignore_patterns("wandb", REFIT, ".*"))
    write_json(staging / "run.json", read_json(staging / "run.json") | {"wandb_id": uuid.uuid4().hex[:12]})
    staging.rename(run)
