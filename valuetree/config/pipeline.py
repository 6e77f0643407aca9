"""From a `run` config to its trainings and its comparison."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from valuetree.config.commands import RunSettings
from valuetree.config.layers import complete, filled, keys_of, layered, needs_prompts, values_for
from valuetree.config.sweeps import Comparison, plan_comparison
from valuetree.errors import ValuetreeError
from valuetree.runtime.settings import Settings
from valuetree.train.settings import PpoSettings


@dataclass(frozen=True)
class Training:
    """One of a config's trainings."""

    settings: PpoSettings
    continues: Path | None
    """A shorter run of the same training, whose steps need not be repeated."""
    refit: dict[str, Any] | None
    """The values for a `fit-critic` to follow. Its checkpoint will supply the rest."""


def plan_run(
    config: Mapping[str, Any], flags: Mapping[str, Any]
) -> tuple[list[Training], Comparison]:
    """All the settings at once, so that a mistake does not wait for hours of training."""
    settings = RunSettings.parse(layered(values_for("run", config), flags))
    folder = Path(settings.output_dir)
    trainings = _trainings(settings, config, flags)
    trains_from_a_folder = "{prompts}/" in str([values_for("train", config), settings.trainings])
    if trains_from_a_folder and "{prompts}" not in str(values_for("compare", config)):
        flags = {key: value for key, value in flags.items() if key != "prompts"}
    first_run = Path(trainings[0].settings.output_dir)
    return trainings, _comparison(config, flags, folder, first_run)


def _trainings(
    settings: RunSettings, config: Mapping[str, Any], flags: Mapping[str, Any]
) -> list[Training]:
    folder = Path(settings.output_dir)
    resume = {"resume": not settings.overwrite}
    train_keys = keys_of("train")
    listed = settings.trainings or {"ppo": {"refit": "fit-critic" in config}}
    trainings: dict[str, Training] = {}
    given: dict[str, dict[str, Any]] = {}
    for name, changes in listed.items():
        known = {*train_keys, "continues", "refit"}
        Settings.refuse_unknown(changes, known, f"under trainings, {name}: ")
        own = {key: value for key, value in _inside(folder, changes).items() if key in train_keys}
        earlier = changes.get("continues")
        if not earlier:
            values = _values("train", config, flags, own) | resume
        elif earlier in trainings and trainings[earlier].settings.lr_schedule == "constant":
            values = given[earlier] | own
        else:
            raise ValuetreeError(
                f"{name} can only continue a training listed above it, with a constant lr_schedule"
            )
        given[name] = values
        ppo = PpoSettings.parse(values | {"output_dir": folder / name})
        refit = None
        if changes.get("refit"):
            refit = _values("fit-critic", config, flags, {"checkpoint": ppo.output_dir}) | resume
        trainings[name] = Training(ppo, folder / earlier if earlier else None, refit)
    return list(trainings.values())


def _inside(folder: Path, values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: filled(value, "{output_dir}", str(folder)) for key, value in values.items()}


def _values(
    command: str, config: Mapping[str, Any], flags: Mapping[str, Any], changes: Mapping[str, Any]
) -> dict[str, Any]:
    """A training's values. --prompts and --limit choose the test set, so they do not reach it."""
    values = layered(values_for(command, config), changes)
    private = {"output_dir", "limit"}
    fills_a_folder = needs_prompts(values) and values["prompts"] != "{prompts}"
    if not fills_a_folder:
        private.add("prompts")
    shared = flags.keys() & (keys_of(command) - private)
    values = layered(values, {key: flags[key] for key in shared})
    if needs_prompts(values) and "prompts" in flags:
        raise ValuetreeError(
            "this config trains and compares on separate --prompts: use train, then compare"
        )
    return complete(values)


def _comparison(
    config: Mapping[str, Any], flags: Mapping[str, Any], folder: Path, first_run: Path
) -> Comparison:
    values = layered(values_for("compare", config), {"checkpoint": str(first_run)})
    if isinstance(values.get("methods"), list):
        rows = [row for row in values["methods"] if isinstance(row, dict)]
        values["methods"] = [_inside(folder, row) for row in rows]
    shared = {key: flags[key] for key in flags.keys() & keys_of("compare")}
    return plan_comparison(values, shared | {"output_dir": folder / "results"})
