"""Run directories and their checkpoints. docs/formats.md describes both."""

import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from pydantic import BaseModel, ValidationError, model_validator

from valuetree.errors import ValuetreeError, brief
from valuetree.runtime.files import appended_lines, check_format, discard, read_json, sync, write_json
from valuetree.runtime.settings import Chat

FORMAT_VERSION = 2
REFIT = "refit"
"""Where in a run `fit-critic` puts its own."""
RUN_FILES = ("run.json", "config.yaml", "metrics.jsonl")
COPY_MARK = ".copied-by-valuetree"
"""In a run's copy of a model that was in memory."""


class PartScale(BaseModel):
    """One part of the reward, with its normalisation."""

    name: str
    weight: float
    mean: float
    std: float


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    step: int
    base_model: str
    """The whole model under the adapters. A path that starts with a dot is relative to the checkpoint."""
    reference_model: str
    """What training started from: the base model, or an adapter on it."""
    reward: str
    reward_mean: float
    reward_std: float
    """These two are the first part's."""
    reward_parts: list[PartScale]
    reward_signature: str | None = None
    """Changes with the reward's code or weights."""
    policy_steps: int | None = None
    """Where the policy was frozen, if critic steps have followed."""
    schedule: tuple[int, int, float] | None = None
    """The steps over which a linear schedule falls, and the share of the peak rate that it starts from."""
    kl_coef: float
    gamma: float
    ban_eos: bool
    max_new_tokens: int
    chat: Chat = Chat()
    load_in_4bit: bool = False
    device: str | None = None
    dtype: str | None = None
    train_seconds: float = 0
    files: dict[str, int] = {}
    """Each file's size, which shows up a copy that was cut short."""

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """Its reward has one part."""
        if stored.get("format_version") != 1:
            return stored
        only = {"name": stored.get("reward"), "mean": stored.get("reward_mean"), "std": stored.get("reward_std")}
        return stored | {"reward_parts": [only | {"weight": 1}]}


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest

    @property
    def run(self) -> Path:
        return self.path.parent.parent

    def resolve(self, model: str) -> str:
        return str((self.path / model).resolve()) if model.startswith(".") else model

    @property
    def policy(self) -> str:
        """A critic fitted to an untrained model is stored without a copy of that model."""
        stored = self.path / "policy"
        return str(stored) if stored.exists() else self.resolve(self.manifest.reference_model)


def checkpoints_in(run: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in run.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def is_run(path: Path) -> bool:
    """Whether `open_checkpoint` is the way to read this folder."""
    return bool(checkpoints_in(path)) or (path / "manifest.json").exists()


def refuse_to_clobber(run: Path, resume: bool, overwrite: bool) -> None:
    """--overwrite replaces a run of ours, and nothing else."""
    foreign = [path for path in checkpoints_in(run) if not (path / "manifest.json").exists() and overwrite]
    if not (run / "run.json").exists() or b'"wandb_id"' not in (run / "run.json").read_bytes():
        foreign += [run / name for name in RUN_FILES if (run / name).exists()]
    if foreign:
        raise ValuetreeError(f"the run would replace your {foreign[0]}: choose another --output_dir")
    if not resume and not overwrite and (checkpoints_in(run) or any(appended_lines(run / "metrics.jsonl"))):
        raise ValuetreeError(f"{run} already holds a run: continue it with --resume, or discard it with --overwrite")


def remove_run(run: Path, keep: str = "") -> None:
    """Delete what training wrote, and the critic refitted to it. `keep` is a base model that is still needed."""
    for folder in [run / REFIT, run] if (run / REFIT / "run.json").exists() else [run]:
        for path in checkpoints_in(folder):
            with suppress(ValuetreeError):
                base = open_checkpoint(path).manifest.base_model
                if (path / base / COPY_MARK).exists() and base != keep and base.startswith("../../"):
                    discard((path / base).resolve())
            discard(path)
        for name in RUN_FILES:
            (folder / name).unlink(missing_ok=True)


def open_checkpoint(location: str | Path) -> Checkpoint:
    """A checkpoint's folder, or the latest one of a run directory."""
    path = Path(location).expanduser().absolute()
    if not path.is_dir():
        raise ValuetreeError(f"the checkpoint {location} does not exist: train first, or give a hub model with --model")
    earlier = ""
    if found := checkpoints_in(path):
        path = found[-1]
        earlier = f"; delete it to fall back on {found[-2].name}" if len(found) > 1 else ""
    elif not (path / "manifest.json").exists():
        raise ValuetreeError(f"{location} holds no checkpoint; a plain model's folder goes with --model")
    try:
        stored = read_json(path / "manifest.json")
    except ValuetreeError as error:
        raise ValuetreeError(f"the checkpoint {path} is damaged: {error}{earlier}") from error
    check_format(stored, FORMAT_VERSION, path)
    try:
        manifest = Manifest.model_validate(stored)
    except ValidationError as error:
        raise ValuetreeError(f"the checkpoint {path} has a damaged manifest ({brief(error)}){earlier}") from error
    for name, size in manifest.files.items():
        actual = (path / name).stat().st_size if (path / name).exists() else None
        # The optimiser's state may be deleted to save space, and text files edited.
        if (actual is None and name != "trainer.safetensors") or (
            name.endswith(".safetensors") and actual not in (size, None)
        ):
            problem = "is missing" if actual is None else f"has {actual} bytes instead of {size}"
            raise ValuetreeError(f"the checkpoint {path} is damaged: {name} {problem}{earlier}")
    return Checkpoint(path, manifest)


def write_checkpoint(
    run: Path, manifest: Manifest, fill: Callable[[Path], None], keep: int, make_way: Callable[[], None]
) -> None:
    """`fill` writes into a hidden folder. Once it is whole, `make_way` runs, it is renamed, and old ones are pruned."""
    folder = run / "checkpoints"
    staging = folder / ".writing"
    for leftover in [staging, *folder.glob(".*.deleting")]:
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        staging.mkdir(parents=True)
        fill(staging)
        sizes = {
            path.relative_to(staging).as_posix(): path.stat().st_size for path in staging.rglob("*") if path.is_file()
        }
        write_json(staging / "manifest.json", manifest.model_copy(update={"files": sizes}).model_dump())
        for path in staging.rglob("*"):
            sync(path)
    except Exception as error:  # safetensors and tokenizers report a full disk with types of their own.
        shutil.rmtree(staging, ignore_errors=True)
        raise ValuetreeError(
            f"cannot save step {manifest.step} in {run} ({brief(error)}); earlier checkpoints are intact"
        ) from error
    make_way()
    staging.rename(folder / f"step-{manifest.step:06d}")
    sync(folder)
    for old in checkpoints_in(run)[:-keep]:
        discard(old)


def recent_explained_variance(rows: Sequence[Mapping[str, Any]]) -> list[float]:
    """By position, the median over a log's last few steps: one step has too few episodes."""
    recent = [row.get("held_out_explained_variance", []) for row in rows[-min(len(rows) // 4 + 1, 8) :]]
    return [median(own[at] for own in recent if at < len(own)) for at in range(max(map(len, recent), default=0))]
