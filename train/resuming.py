"""What must be the same, and what must be there, for a run to be resumed."""

import hashlib
from collections.abc import Mapping
from typing import Any

from valuetree.errors import ValuetreeError
from valuetree.models.structure import digest
from valuetree.rewards.reward import without_folders
from valuetree.runtime.console import warn
from valuetree.storage.checkpoints import TRAINER_STATE, Checkpoint
from valuetree.storage.manifest import Manifest
from valuetree.storage.upgrade import differences
from valuetree.train.settings import FREE_ON_RESUME, FitSettings
from valuetree.train.trainer import Trainer

_DIGESTS = ("prompts", "model", "critic", "proxy_for")


def identity(trainer: Trainer) -> dict[str, Any]:
    """The settings that decide the steps, with digests in place of the prompts and the models."""
    inputs = trainer.inputs
    undated = inputs.tokenization.undated
    prompts = [(undated(task.prompt, task.ids), task.prompt.columns) for task in trainer.tasks]
    named_critic = inputs.critic if trainer.settings.critic_run else None
    left_out = {*FREE_ON_RESUME, "checkpoint", "start_from"}
    settings = {key: value for key, value in trainer.settings.flat().items() if key not in left_out}
    return settings | {
        "proxy_for": inputs.large_digest,
        "critic": digest(named_critic.model) if named_critic else None,
        "prompts": hashlib.sha256(repr(prompts).encode()).hexdigest()[:16],
        "model": digest(inputs.model),
        "reward": without_folders(inputs.reward.name),
    }


def refuse_changes(stored: Mapping[str, Any], manifest: Manifest, trainer: Trainer) -> None:
    """Compare a run's stored identity with the training that is to resume it."""
    current = identity(trainer)
    options = trainer.settings.options()
    defaults = {key: options[key].default for key in current if key in options}
    was = {**defaults, **stored}
    changed = [
        key if key in _DIGESTS else f"{key} (was {was.get(key)})"
        for key in differences(stored, current, defaults)
        if key != "reward"  # Its name has rounded weights, so its parts are compared.
    ]
    if not trainer.inputs.reward.has_parts(manifest.reward_parts):
        changed.append(f"reward (was {without_folders(manifest.reward)})")
    if changed:
        raise ValuetreeError(
            f"{trainer.settings.output_dir} was trained with a different {', '.join(changed)}: "
            "restore that, or use another --output_dir"
        )


def is_finished(manifest: Manifest, settings: FitSettings) -> bool:
    """Whether a checkpoint has had all the steps asked for, of each kind."""
    first_stage = manifest.policy_steps or manifest.step
    later_stages = manifest.step - first_stage
    return first_stage >= settings.steps and later_stages >= settings.last_step - settings.steps


def check_resumable(latest: Checkpoint, trainer: Trainer) -> None:
    """Refuse a checkpoint from which the steps asked for cannot follow."""
    manifest = latest.manifest
    settings = trainer.settings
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
    if manifest.reward_signature not in (None, trainer.inputs.reward.signature):
        warn(
            f"the reward {manifest.reward} has changed since step {manifest.step}. It goes on with "
            "the earlier scale and critic, which suits only a mended fault: for a new reward, "
            "start a new run"
        )
