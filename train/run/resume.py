"""What must be the same, and what must be there, for a run to be resumed."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import yaml
from safetensors.torch import load_file

from valuetree.decode.text.task import Task
from valuetree.errors import ValuetreeError
from valuetree.models.structure import digest
from valuetree.rewards.reward import without_folders
from valuetree.rewards.weighted_sum import Scale
from valuetree.runtime.console import warn
from valuetree.storage.checkpoints import TRAINER_STATE, Checkpoint
from valuetree.storage.manifest import Manifest
from valuetree.storage.upgrade import differences
from valuetree.train.models.optimizer import Schedule
from valuetree.train.settings import FREE_ON_RESUME, FitSettings, PpoSettings
from valuetree.train.stages.base import Stage

_DIGESTS = ("prompts", "model", "critic", "proxy_for")


def identity(stage: Stage) -> dict[str, Any]:
    """The settings that decide the steps, with digests in place of the prompts and the models."""
    inputs = stage.models.inputs
    named_critic = inputs.critic if stage.settings.critic_run else None
    left_out = {*FREE_ON_RESUME, "checkpoint", "start_from"}
    settings = {key: value for key, value in stage.settings.flat().items() if key not in left_out}
    return settings | {
        "proxy_for": digest(inputs.large) if inputs.large else None,
        "critic": digest(named_critic.model) if named_critic else None,
        "prompts": fingerprint(undated(stage.environment.tasks, stage)),
        "model": digest(inputs.model),
        "reward": without_folders(inputs.reward.name),
    }


def undated(tasks: Sequence[Task], stage: Stage) -> list[Any]:
    """The prompts and their columns, without any date that a chat template wrote."""
    tokenization = stage.models.inputs.tokenization
    return [(tokenization.undated(task.prompt, task.ids), task.prompt.columns) for task in tasks]


def fingerprint(value: object) -> str:
    """A digest of its `repr`."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def as_config(settings: FitSettings) -> str:
    """A config with which the training can be resumed or repeated, on any device."""
    config: dict[str, Any] = settings.flat() | {"device": "auto"}
    del config["resume"], config["overwrite"]
    for key in ("critic", "proxy_strength"):  # At the top, decoding would take these too.
        if config.get(key) is not None:
            command = "train" if isinstance(settings, PpoSettings) else "fit-critic"
            config.setdefault(command, {})[key] = config.pop(key)
    return yaml.safe_dump(config)


def refuse_changes(stored: Mapping[str, Any], manifest: Manifest, stage: Stage) -> None:
    """Compare a run's stored identity with the training that is to resume it."""
    current = identity(stage)
    options = stage.settings.options()
    defaults = {key: options[key].default for key in current if key in options}
    was = {**defaults, **stored}
    changed = [
        key if key in _DIGESTS else f"{key} (was {was.get(key)})"
        for key in differences(stored, current, defaults)
        if key != "reward"  # Its name has rounded weights, so its parts are compared.
    ]
    if not stage.environment.reward.has_parts(manifest.reward_parts):
        changed.append(f"reward (was {without_folders(manifest.reward)})")
    if changed:
        raise ValuetreeError(
            f"{stage.settings.output_dir} was trained with a different {', '.join(changed)}: "
            "restore that, or use another --output_dir"
        )


def is_finished(manifest: Manifest, settings: FitSettings) -> bool:
    """Whether a checkpoint has had all the steps asked for, of each kind."""
    first_stage = manifest.policy_steps or manifest.step
    later_stages = manifest.step - first_stage
    return first_stage >= settings.steps and later_stages >= settings.last_step - settings.steps


def check_resumable(latest: Checkpoint, stage: Stage) -> None:
    """Refuse a checkpoint from which the steps asked for cannot follow."""
    manifest = latest.manifest
    settings = stage.settings
    if not (latest.path / TRAINER_STATE).exists():
        raise ValuetreeError(
            f"{latest.path} has no {TRAINER_STATE}, so it can decode but not resume"
        )
    trained = manifest.policy_steps or manifest.step
    is_frozen = manifest.policy_steps is not None
    if settings.steps < trained or (is_frozen and settings.steps > trained):
        raise ValuetreeError(
            f"the critic steps of {settings.output_dir} follow its policy's {trained} steps: "
            f"pass --steps {trained}, or train further in another run, with --model {latest.policy}"
        )
    if manifest.reward_signature not in (None, stage.environment.reward.signature):
        warn(
            f"the reward {manifest.reward} has changed since step {manifest.step}. It goes on with "
            "the earlier scale and critic, which suits only a mended fault: for a new reward, "
            "start a new run"
        )


def restore(stages: Sequence[Stage], latest: Checkpoint) -> None:
    """Take up a checkpoint's weights, optimiser state, scale and schedule."""
    manifest = latest.manifest
    stages[0].models.optimizer.restore(load_file(latest.path / TRAINER_STATE))
    stages[0].models.critic.standardise_token_head()
    stages[0].environment.scale = Scale(manifest.reward_parts)
    for stage in stages:
        if manifest.schedule and manifest.step in stage.steps:
            stage.schedule = Schedule(*manifest.schedule).moved(manifest.step, stage.steps[-1])
