"""Finding and opening checkpoints. docs/formats.md describes them."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from pydantic import ValidationError

from valuetree.errors import ValuetreeError, brief
from valuetree.runtime.files import read_json
from valuetree.storage import hub, upgrade
from valuetree.storage.manifest import Manifest
from valuetree.storage.ratings import Rating, merits

REFIT = "refit"
"""Where in a run `fit-critic` puts its own."""
BEST = "best"
"""RUN/best is no folder: it names the checkpoint that did best on held-out prompts."""
COPY_MARK = ".copied-by-valuetree"
"""In a run's own copy of a model."""
TRAINER_STATE = "trainer.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    """One step of a run, or an export of one."""

    path: Path
    manifest: Manifest

    @property
    def run(self) -> Path:
        """The run directory. An export is its own."""
        return self.path if self.manifest.exported else self.path.parent.parent

    @property
    def tokenizer(self) -> str:
        """The folder to load the tokenizer from."""
        return str(self.path if self.manifest.exported else self.path / "tokenizer")

    @property
    def critic_base(self) -> str:
        """The whole model under the critic's adapter."""
        return self.resolve(self.manifest.critic_base_model or self.manifest.base_model)

    @property
    def stored_policy(self) -> Path | None:
        """A critic fitted to an untrained model is stored without a copy of that model."""
        folder = self.path if self.manifest.exported else self.path / "policy"
        return folder if any(folder.glob("*.safetensors")) else None

    @property
    def policy(self) -> str:
        """The name to load the policy by."""
        return str(self.stored_policy or self.resolve(self.manifest.reference_model))

    def resolve(self, model: str) -> str:
        """From the manifest's name for a model to one that loads from anywhere."""
        return str((self.path / model).resolve()) if model.startswith(".") else model


def checkpoints_in(run: Path) -> list[Path]:
    """The folders of a run's checkpoints, oldest first."""
    found = [path for path in run.glob("checkpoints/step-*") if is_checkpoint(path)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def is_checkpoint(path: Path) -> bool:
    """Whether this is a place where a run keeps a checkpoint, even one that is now pruned."""
    return path.parent.name == "checkpoints" and bool(re.fullmatch(r"step-\d+", path.name))


def is_run(path: Path) -> bool:
    """Whether `open_checkpoint` is the way to read this folder."""
    path = Path(os.path.expanduser(path))
    if path.name == BEST and checkpoints_in(path.parent):
        return True
    if checkpoints_in(path) or (path / "manifest.json").exists():
        return True
    return hub.is_export(path.as_posix())


def ratings_in(run: Path) -> dict[Path, Rating]:
    """The held-out ratings of those checkpoints that have one, oldest first."""
    ratings = {}
    for path in checkpoints_in(run):
        with suppress(ValuetreeError):
            rating = _read_manifest(path).rating
            if rating:
                ratings[path] = rating
    return ratings


def best_checkpoints(run: Path) -> dict[Path, Rating]:
    """The best checkpoint by each measure that the run has used, with the latest measure first.

    Of equals, the latest is the best.
    """
    by_measure: dict[str | None, dict[Path, Rating]] = defaultdict(dict)
    for path, rating in reversed(ratings_in(run).items()):
        by_measure[rating.identity][path] = rating
    best = {}
    for rivals in by_measure.values():
        merit = dict(zip(rivals, merits(list(rivals.values())), strict=True))
        winner = max(merit, key=merit.__getitem__)
        best[winner] = rivals[winner]
    return best


def open_checkpoint(location: str | Path) -> Checkpoint:
    """A checkpoint's folder, a run's latest or best checkpoint, or an export here or on the hub."""
    path = _find(location)
    found = checkpoints_in(path)
    if found:
        path = found[-1]
    elif not (path / "manifest.json").exists():
        raise ValuetreeError(
            f"{location} holds no checkpoint; a plain model's folder goes with --model"
        )
    remedy = f"; delete it to fall back on {found[-2].name}" if len(found) > 1 else ""
    manifest = _read_manifest(path, remedy)
    _check_files(path, manifest, remedy)
    return Checkpoint(path, manifest)


def _find(location: str | Path) -> Path:
    path = Path(location).expanduser().absolute()
    if path.is_dir():
        return path
    if path.name == BEST and checkpoints_in(path.parent):
        best = list(best_checkpoints(path.parent))
        if not best:
            raise ValuetreeError(
                f"{path.parent} has no best checkpoint: that takes PPO with --eval_prompts"
            )
        return best[0]
    if hub.is_export(Path(location).as_posix()):
        return hub.download(Path(location).as_posix())
    raise ValuetreeError(
        f"the checkpoint {location} does not exist: train first, or give a hub model with --model"
    )


def _read_manifest(path: Path, remedy: str = "") -> Manifest:
    try:
        stored = read_json(path / "manifest.json")
    except ValuetreeError as error:
        raise ValuetreeError(f"the checkpoint {path} is damaged: {error}{remedy}") from error
    try:
        return Manifest.model_validate(upgrade.manifest(stored, path))
    except (ValidationError, KeyError, TypeError) as error:
        raise ValuetreeError(
            f"the checkpoint {path} has a damaged manifest ({brief(error)}){remedy}"
        ) from error


def _check_files(path: Path, manifest: Manifest, remedy: str) -> None:
    """The optimiser's state may be deleted to save space, and text files may be edited."""
    for name, size in manifest.files.items():
        file = path / name
        if not file.exists() and name != TRAINER_STATE:
            problem = "is missing"
        elif file.exists() and file.suffix == ".safetensors" and file.stat().st_size != size:
            problem = f"has {file.stat().st_size} bytes instead of {size}"
        else:
            continue
        raise ValuetreeError(f"the checkpoint {path} is damaged: {name} {problem}{remedy}")


def recent_explained_variance(rows: Sequence[Mapping[str, Any]]) -> list[float]:
    """By position, the median over a log's last few steps: one step has too few episodes."""
    count = min(len(rows) // 4 + 1, 8)
    recent = [row.get("held_out_explained_variance", []) for row in rows[-count:]]
    longest = max(map(len, recent), default=0)
    return [
        median(figures[position] for figures in recent if position < len(figures))
        for position in range(longest)
    ]
