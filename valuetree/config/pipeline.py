"""From a `run` config to its trainings and its comparison."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from valuetree.config.layers import complete, filled, keys_of, layered, needs_prompts, values_for
from valuetree.config.run import RunSettings
from valuetree.config.sweeps import Comparison, plan_comparison
from valuetree.errors import ValuetreeError
from valuetree.runtime.settings import Settings
from valuetree.train.settings import PpoSettings


@dataclass(frozen=True)
class Training:
    settings: PpoSettings
    continues: Path | None
    """A shorter run of the same training, whose steps need not be repeated."""
    refit: dict[str, Any] | None


def plan_run(config: Mapping[str, Any], flags: Mapping[str, Any]) -> tuple[list[Training], Comparison]:
    """Every stage's settings, so that a mistake does not wait for hours of training."""
    settings = RunSettings.parse(layered(values_for("run", config), flags))
    folder, stage = Path(settings.output_dir), partial(_stage, config, flags, not settings.overwrite)
    trainings: dict[str, Training] = {}
    for name, changes in (settings.trainings or {"ppo": {"refit": "fit-critic" in config}}).items():
        Settings.refuse_unknown(changes, {*keys_of("train"), "continues", "refit"}, f"under trainings, {name}: ")
        own = {key: value for key, value in _inside(folder, changes).items() if key in keys_of("train")}
        earlier = changes.get("continues")
        if earlier and (earlier not in trainings or trainings[earlier].settings.lr_schedule != "constant"):
            raise ValuetreeError(f"{name} can only continue a training listed above it, with a constant lr_schedule")
        values = trainings[earlier].settings.model_dump() | own if earlier else stage("train", own)
        ppo = PpoSettings.parse(values | {"output_dir": folder / name})
        refit = stage("fit-critic", {"checkpoint": ppo.output_dir}) if changes.get("refit") else None
        trainings[name] = Training(ppo, folder / earlier if earlier else None, refit)
    trains_from_a_folder = "{prompts}/" in str([values_for("train", config), settings.trainings])
    if trains_from_a_folder and "{prompts}" not in str(values_for("compare", config)):
        flags = {key: value for key, value in flags.items() if key != "prompts"}
    return list(trainings.values()), _comparison(config, flags, folder, folder / next(iter(trainings)))


def _inside(folder: Path, values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: filled(value, "{output_dir}", str(folder)) for key, value in values.items()}


def _stage(
    config: Mapping[str, Any], flags: Mapping[str, Any], resume: bool, command: str, changes: Mapping[str, Any]
) -> dict[str, Any]:
    """A training's values. The comparison's prompts are a test set, so --prompts and --limit do not reach it."""
    values = layered(values_for(command, config), changes)
    fills_a_folder = needs_prompts(values) and values["prompts"] != "{prompts}"
    private = {"output_dir", "limit"} if fills_a_folder else {"output_dir", "limit", "prompts"}
    values = layered(values, {key: flags[key] for key in flags.keys() & keys_of(command) - private})
    if needs_prompts(values) and "prompts" in flags:
        raise ValuetreeError("this config trains and compares on separate --prompts: use train, then compare")
    return complete(values | {"resume": resume})


def _comparison(config: Mapping[str, Any], flags: Mapping[str, Any], folder: Path, first_run: Path) -> Comparison:
    values = layered(values_for("compare", config), {"checkpoint": str(first_run)})
    if isinstance(values.get("methods"), list):
        values["methods"] = [_inside(folder, row) for row in values["methods"] if isinstance(row, dict)]
    shared = {key: flags[key] for key in flags.keys() & keys_of("compare")}
    return plan_comparison(values, shared | {"output_dir": folder / "results"})
