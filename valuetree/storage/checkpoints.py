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
from valuetree.runtime.settings import ChatSettings
from valuetree.storage import hub

FORMAT_VERSION = 2
REFIT = "refit"
"""Where in a run `fit-critic` puts its own."""
BEST = "best"
"""RUN/best is no folder: it names the checkpoint with the highest held-out reward."""
RUN_FILES = ("run.json", "config.yaml", "metrics.jsonl")
COPY_MARK = ".copied-by-valuetree"
"""In a run's copy of a model that was in memory."""


class PartScale(BaseModel):
    """One part of the reward, with its normalisation."""

    name: str
    weight: float
    mean: float
    std: float


class CriticRecord(BaseModel):
    """What a critic predicts, and of which texts. Search reads this, and not the policy's run."""

    parts: list[PartScale]
    """The reward's parts, on whose normalised scale the values are."""
    includes_kl: bool
    """Whether the first part's values include the KL penalty still to come."""
    kl_coef: float
    """The price of a nat, at the parts' trained weights."""
    gamma: float
    sampling: dict[str, Any] = {}
    """How the texts that it was last fitted to were sampled, where that is known."""
    max_new_tokens: int
    ban_eos: bool
    chat: ChatSettings
    """The chat settings and stop texts."""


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
    turn: ChatSettings = ChatSettings()
    critic_base_model: str | None = None
    """Where the critic's adapter is on another model than the policy's."""
    goal_threshold: float | None = None
    eval_reward: float | None = None
    eval_identity: str | None = None
    """Of the held-out prompts and the reward."""
    exported: bool = False
    """An export has its policy and tokenizer at the top, where transformers looks for them."""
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
        return self.path if self.manifest.exported else self.path.parent.parent

    @property
    def tokenizer(self) -> str:
        return str(self.path if self.manifest.exported else self.path / "tokenizer")

    @property
    def critic_base(self) -> str:
        return self.resolve(self.manifest.critic_base_model or self.manifest.base_model)

    @property
    def critic_record(self) -> CriticRecord:
        """What this checkpoint's critic predicts."""
        manifest = self.manifest
        return CriticRecord(
            parts=manifest.reward_parts,
            includes_kl=manifest.policy_steps is None and self.stored_policy is not None,
            kl_coef=manifest.kl_coef,
            gamma=manifest.gamma,
            max_new_tokens=manifest.max_new_tokens,
            ban_eos=manifest.ban_eos,
            chat=manifest.turn,
        )

    @property
    def stored_policy(self) -> Path | None:
        """A critic fitted to an untrained model is stored without a copy of that model."""
        folder = self.path if self.manifest.exported else self.path / "policy"
        return folder if any(folder.glob("*.safetensors")) else None

    def resolve(self, model: str) -> str:
        return str((self.path / model).resolve()) if model.startswith(".") else model

    @property
    def policy(self) -> str:
        return str(self.stored_policy or self.resolve(self.manifest.reference_model))


def checkpoints_in(run: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in run.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def is_run(path: Path) -> bool:
    """Whether `open_checkpoint` is the way to read this folder."""
    if path.name == BEST and checkpoints_in(path.parent):
        return True
    return bool(checkpoints_in(path)) or (path / "manifest.json").exists() or hub.is_export(path.as_posix())


def best_checkpoint(run: Path, identity: str | None = None) -> tuple[Path, float] | None:
    """The latest of those with the highest held-out reward, and that reward. By default, on the latest prompts."""
    rated = []
    for path in checkpoints_in(run):
        with suppress(ValuetreeError):
            stored = read_json(path / "manifest.json")
            if stored.get("eval_reward") is not None:
                rated.append((path, stored["eval_reward"], stored["eval_identity"]))
    comparable = [(path, reward) for path, reward, own in reversed(rated) if own == (identity or rated[-1][2])]
    return max(comparable, key=lambda each: each[1], default=None)


def copy_model(source: Path, target: Path) -> None:
    """A model's own files, without the rest of an export."""
    ours = {"manifest.json", "README.md"}
    shutil.copytree(
        source,
        target,
        ignore=lambda folder, names: [name for name in names if name in ours or Path(folder, name).is_dir()],
        dirs_exist_ok=True,
    )


def _find(location: str | Path) -> Path:
    path = Path(location).expanduser().absolute()
    if path.is_dir():
        return path
    if path.name == BEST and checkpoints_in(path.parent):
        best = best_checkpoint(path.parent)
        if best is None:
            raise ValuetreeError(f"{path.parent} has no best checkpoint: that takes PPO with --eval_prompts")
        return best[0]
    if hub.is_export(Path(location).as_posix()):
        return hub.download(Path(location).as_posix())
    raise ValuetreeError(f"the checkpoint {location} does not exist: train first, or give a hub model with --model")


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
    """A checkpoint's folder, the latest or the best one of a run directory, or an export, here or on the hub."""
    path, earlier = _find(location), ""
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
    best = best_checkpoint(run)
    for old in checkpoints_in(run)[:-keep]:
        if not best or old != best[0]:
            discard(old)


def recent_explained_variance(rows: Sequence[Mapping[str, Any]]) -> list[float]:
    """By position, the median over a log's last few steps: one step has too few episodes."""
    recent = [row.get("held_out_explained_variance", []) for row in rows[-min(len(rows) // 4 + 1, 8) :]]
    return [median(own[at] for own in recent if at < len(own)) for at in range(max(map(len, recent), default=0))]
