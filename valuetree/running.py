"""`valuetree run`: a config's trainings, then its comparison."""

import shutil
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from valuetree.config import KEYS, complete, filled, layered, needs_prompts, values_for
from valuetree.core.checkpoints import REFIT, checkpoints_in
from valuetree.core.console import say
from valuetree.core.errors import ValuetreeError
from valuetree.core.files import read_json, write_json
from valuetree.core.prompts import read_prompts
from valuetree.core.settings import Settings
from valuetree.settings import RunSettings
from valuetree.sweeps import Comparison, plan_comparison
from valuetree.train.settings import PpoSettings
from valuetree.training import critic_settings, run_training


@dataclass(frozen=True)
class Training:
    settings: PpoSettings
    continues: Path | None
    """A shorter run of the same training, whose steps need not be repeated."""
    refit: dict[str, Any] | None


def plan_run(config: Mapping[str, Any], flags: Mapping[str, Any]) -> tuple[list[Training], Comparison]:
    """Checks every stage's settings and prompts, so that a mistake does not wait for hours of training."""
    settings = RunSettings.parse(layered(values_for("run", config), flags))
    folder = Path(settings.output_dir)

    def stage(command: str, changes: Mapping[str, Any]) -> dict[str, Any]:
        values = layered(values_for(command, config), changes)
        # The comparison's prompts are a test set: --prompts and --limit must not reach the training.
        private = {
            "output_dir",
            "limit",
            *([] if needs_prompts(values) and values["prompts"] != "{prompts}" else ["prompts"]),
        }
        values = layered(values, {key: flags[key] for key in flags.keys() & KEYS[command] - private})
        if needs_prompts(values) and "prompts" in flags:
            raise ValuetreeError("this config trains and compares on separate --prompts: use train, then compare")
        return complete({**values, "resume": not settings.overwrite})

    trainings: dict[str, Training] = {}
    for name, changes in (settings.trainings or {"ppo": {"refit": "fit-critic" in config}}).items():
        Settings.refuse_unknown(changes, {*KEYS["train"], "continues", "refit"}, f"under trainings, {name}: ")
        own = {key: value for key, value in changes.items() if key in KEYS["train"]}
        inherited: dict[str, Any] = {}
        if earlier := changes.get("continues"):
            if earlier not in trainings or trainings[earlier].settings.lr_schedule != "constant":
                raise ValuetreeError(
                    f"{name} can only continue a training listed above it, with a constant lr_schedule"
                )
            inherited = trainings[earlier].settings.model_dump()
        ppo = PpoSettings.parse({**(inherited | own if earlier else stage("train", own)), "output_dir": folder / name})
        for source in ppo.prompts:
            read_prompts(source, ppo)
        refit = stage("fit-critic", {"checkpoint": ppo.output_dir}) if changes.get("refit") else None
        trainings[name] = Training(ppo, folder / earlier if earlier else None, refit)

    values = layered(values_for("compare", config), {"checkpoint": next(iter(trainings.values())).settings.output_dir})
    if isinstance(values.get("methods"), list):
        rows = [row for row in values["methods"] if isinstance(row, dict)]
        values["methods"] = [
            {key: filled(value, "{output_dir}", str(folder)) for key, value in row.items()} for row in rows
        ]
    shared = {key: flags[key] for key in flags.keys() & KEYS["compare"]}
    comparison = plan_comparison(values, {**shared, "output_dir": folder / "results"})
    for entry in comparison.entries:
        if entry.decode.prompts:
            read_prompts(entry.decode.prompts, entry.decode)
    return list(trainings.values()), comparison


def run_trainings(trainings: list[Training]) -> None:
    from valuetree.core.processes import World

    for number, training in enumerate(trainings, 1):
        settings = training.settings
        say(f"training {number}/{len(trainings)}: {settings.output_dir}")
        if training.continues:
            World(settings.device).on_main(lambda: _branch(training))  # noqa: B023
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
