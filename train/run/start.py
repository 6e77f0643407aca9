"""What a training takes over from other runs: models, a critic and its scale."""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open

from valuetree.errors import ValuetreeError
from valuetree.models.adapters import merged
from valuetree.rewards.reward import without_folders
from valuetree.rewards.weighted_sum import Scale, WeightedSum
from valuetree.runtime.console import warn
from valuetree.runtime.processes import World
from valuetree.storage.checkpoints import COPY_MARK, TRAINER_STATE, Checkpoint
from valuetree.storage.exports import copy_model
from valuetree.storage.manifest import MODEL_KEYS, PartScale
from valuetree.storage.runs import is_borrowed, lasting_name, located, new_copy, point_at_base


class Inheritance(NamedTuple):
    """Whether a training goes on from an earlier critic, and the scale if that holds too."""

    critic: bool
    scale: Scale | None = None


def inherit(earlier: Checkpoint, reward: WeightedSum, is_named: bool) -> Inheritance:
    """What an earlier critic is good for under this reward. `is_named` says that --critic gave it.

    Each part has its own head and scale, so other weights on the same parts keep both.
    """
    manifest = earlier.manifest
    stored = manifest.reward_parts
    parts = Scale.fit(reward).parts
    same_parts = len(stored) == len(parts) and all(
        new.name in (old.name, without_folders(old.name)) and (old.weight > 0) == (new.weight > 0)
        for old, new in zip(stored, parts, strict=True)
    )
    same_code = manifest.reward_signature in (None, reward.signature)
    if same_parts and same_code:
        reweighted = [
            new.model_copy(update={"mean": old.mean, "std": old.std})
            for old, new in zip(stored, parts, strict=True)
        ]
        return Inheritance(True, Scale(reweighted))
    # `soft:` in place of `logit:` changes the scale, but not the chance of the goal.
    is_goal = manifest.critic.target == "goal"
    if is_goal and same_code and _aims(stored) == _aims(parts):
        return Inheritance(True)
    if is_named:
        raise ValuetreeError(
            f"--critic was fitted to another reward, or another version of it: {manifest.reward}"
        )
    if same_parts:
        warn(
            f"the reward {manifest.reward} has changed since the run's critic was fitted. "
            "The new critic goes on from that one, on a scale that is calibrated afresh"
        )
    else:
        warn(
            f"the run's critic was fitted to another reward, {manifest.reward}, "
            "so the new critic starts from nothing"
        )
    return Inheritance(same_parts)


def _aims(parts: Sequence[PartScale]) -> list[tuple[str, bool]]:
    return [(re.sub("(logit|soft):", "", part.name), part.weight > 0) for part in parts]


def began_afresh(latest: Checkpoint) -> bool:
    """Whether a run's critic began with no earlier one. It must then be resumed without one."""
    if not (latest.path / TRAINER_STATE).exists():
        return False
    with safe_open(latest.path / TRAINER_STATE, "pt") as state:
        return not state.get_tensor("head.start").any()


def store_model(model: Any, tokenizer: Any, run: Path, latest: Checkpoint | None) -> str:
    """The run's own copy of a model in memory, which may differ from what it was loaded from."""
    if latest:
        return latest.resolve(latest.manifest.reference_model)

    def fill(folder: Path) -> None:
        merged(model).save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    return str(new_copy(run, fill))


def surviving_model(model: str, run: Path, latest: Checkpoint | None) -> str:
    """`model`, or the resumed run's own copy of it if its checkpoint has since been pruned."""
    path = Path(model).expanduser().resolve()
    if latest is None or path.exists() or not is_borrowed(str(path), run):
        return model
    own = latest.resolve(latest.manifest.reference_model)
    return own if Path(own, COPY_MARK).exists() else model


def manifest_names(
    models: Sequence[str | None], run: Path, latest: Checkpoint | None
) -> dict[str, str | None]:
    """The manifest's `base_model`, `reference_model` and `critic_base_model`, from those loaded."""
    names: dict[str, str] = {}
    if latest:  # A resumed run keeps the copies that it has.
        for model, key in zip(models, MODEL_KEYS, strict=True):
            name = getattr(latest.manifest, key)
            if model and name and is_borrowed(model, run):
                names[model] = name if name.startswith(".") else model
    for model in models:
        if model and model not in names:
            names[model] = lasting_name(model, run)
    base, reference, critic_base = (names[model] if model else None for model in models)
    if base and reference and (located(reference, run) / COPY_MARK).exists():
        point_at_base(located(reference, run), base, run)
    return dict(zip(MODEL_KEYS, (base, reference, critic_base), strict=True))


@contextmanager
def held_policy(source: Checkpoint | None, run: Path, world: World) -> Iterator[Path | None]:
    """A copy of a checkpoint's policy for as long as the block runs, since its run may prune it."""
    policy = source.stored_policy if source else None
    if policy is None:
        yield None
        return
    folder = run / ".policy"

    def copy() -> None:
        shutil.rmtree(folder, ignore_errors=True)  # A kill may have left one.
        copy_model(policy, folder)

    try:
        world.on_main(copy)
        yield folder
    finally:
        if world.is_main:
            shutil.rmtree(folder, ignore_errors=True)
