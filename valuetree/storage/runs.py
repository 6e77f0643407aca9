"""Writing to run directories, so that nothing is lost which is finished or still needed."""

import os
import shutil
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import gettempdir

from valuetree.errors import ValuetreeError, brief
from valuetree.runtime.console import warn
from valuetree.runtime.files import appended_lines, discard, locked, read_json, sync, write_json
from valuetree.storage.checkpoints import (
    COPY_MARK,
    REFIT,
    best_checkpoints,
    checkpoints_in,
    is_checkpoint,
    open_checkpoint,
)
from valuetree.storage.exports import MANIFEST, copy_model, is_export, sizes_in
from valuetree.storage.manifest import MODEL_KEYS, Manifest

RUN_FILES = ("run.json", "config.yaml", "metrics.jsonl")
LOCK = ".lock"


def new_run_id() -> str:
    """An id for wandb, which a run keeps when it is resumed."""
    return uuid.uuid4().hex[:12]


def refuse_to_clobber(run: Path, resume: bool, overwrite: bool) -> None:
    """--overwrite replaces a run of ours, and nothing else."""
    checkpoints = checkpoints_in(run)
    foreign = [path for path in checkpoints if overwrite and not (path / MANIFEST).exists()]
    if not (run / "run.json").exists() or b'"wandb_id"' not in (run / "run.json").read_bytes():
        foreign += [run / name for name in RUN_FILES if (run / name).exists()]
    if foreign:
        raise ValuetreeError(
            f"the run would replace your {foreign[0]}: choose another --output_dir"
        )
    has_steps = checkpoints or any(appended_lines(run / "metrics.jsonl"))
    if has_steps and not resume and not overwrite:
        raise ValuetreeError(
            f"{run} already holds a run: continue it with --resume, or discard it with --overwrite"
        )


def may_delete(run: Path, name: str | Path) -> bool:
    """Whether training into `run` may prune or replace this file or folder."""
    own = [*checkpoints_in(run), run / REFIT, *(run / file for file in RUN_FILES)]
    path = Path(name).expanduser().resolve()
    return any(path.is_relative_to(each.resolve()) for each in own)


def _refits(run: Path) -> list[Path]:
    """The run's refit, that one's own, and so on."""
    refit = run / REFIT
    return [refit, *_refits(refit)] if (refit / "run.json").exists() else []


@contextmanager
def refits_locked(run: Path) -> Iterator[None]:
    """Keep other jobs from the refits that would be removed with this run."""
    with ExitStack() as stack:
        for refit in _refits(run):
            stack.enter_context(locked(refit / LOCK, refit))
        yield


def remove_run(run: Path, keep: Collection[str] = ()) -> None:
    """Delete what training wrote, and the critics refitted to it.

    `keep` has a manifest's names for the models that the run's replacement needs.
    """
    needed = {located(name, run) for name in keep}
    for folder in reversed([run, *_refits(run)]):
        copies = _copies_in(folder) - needed
        for path in [*checkpoints_in(folder), *copies]:
            discard(path)
        for name in RUN_FILES:
            (folder / name).unlink(missing_ok=True)


def _copies_in(run: Path) -> set[Path]:
    """The copies of models that this run made for its checkpoints."""
    used = set()
    for path in checkpoints_in(run):
        with suppress(ValuetreeError):
            checkpoint = open_checkpoint(path)
            used |= {Path(checkpoint.resolve(name)) for name in checkpoint.manifest.models}
    return {path for path in used if path.parent == run.resolve() and (path / COPY_MARK).exists()}


def new_copy(run: Path, fill: Callable[[Path], None]) -> Path:
    """A new folder in the run, into which `fill` writes a model.

    A run that is being replaced keeps its own copies until the new one is safe.
    """
    names = ("base" if number == 1 else f"base-{number}" for number in count(1))
    folder = next(run / name for name in names if not (run / name).exists())
    fill(folder)
    (folder / COPY_MARK).touch()
    return folder


def is_borrowed(model: str, run: Path) -> bool:
    """Whether this model is in another run or an export, which may be pruned or overwritten."""
    path = Path(model)
    if not path.is_absolute():
        return False
    if any(map(is_checkpoint, path.parents)) or is_export(path) or is_export(path.parent):
        return True
    return (path / COPY_MARK).exists() and not path.is_relative_to(_outermost(run))


def lasting_name(model: str, run: Path) -> str:
    """What a new run's manifests call a model. The run takes a copy of one that is borrowed.

    A model inside the run is named relative to a checkpoint, so that the run can be moved.
    """
    if is_borrowed(model, run):
        source = Path(model)
        model = str(new_copy(run, lambda folder: copy_model(source, folder)).resolve())
    if not Path(model).is_relative_to(_outermost(run)):
        return model
    return Path(os.path.relpath(model, located(".", run))).as_posix()


def located(name: str, run: Path) -> Path:
    """Where a manifest's name for a local model leads, from any checkpoint of this run."""
    return (run.resolve() / "checkpoints/any" / name).resolve()


def point_at_base(adapter: Path, base: str, run: Path) -> None:
    """Have an adapter name the run's copy of its base, since stock peft reads no manifest."""
    config = adapter / "adapter_config.json"
    if base.startswith(".") and config.exists():
        write_json(config, read_json(config) | {"base_model_name_or_path": str(located(base, run))})


def _outermost(run: Path) -> Path:
    """A refit moves with the run that it lies in, and is removed with it."""
    run = run.resolve()
    while run.name == REFIT and (run.parent / "run.json").exists():
        run = run.parent
    return run


def write_checkpoint(
    run: Path,
    manifest: Manifest,
    fill: Callable[[Path], None],
    keep: int,
    make_way: Callable[[], None],
) -> None:
    """Add a checkpoint, and prune all but the best and the `keep` latest.

    `fill` writes into a hidden folder. Only once that is whole does `make_way` run.
    """
    folder = run / "checkpoints"
    staging = folder / ".writing"
    for leftover in [staging, *folder.glob(".*.deleting")]:
        shutil.rmtree(leftover, ignore_errors=True)
    place = folder / f"step-{manifest.step:06d}"
    try:
        _stage(staging, run, manifest, fill)
        make_way()
        staging.rename(place)
    except Exception as error:  # safetensors and tokenizers have their own types for a full disk.
        where = _rescue(staging, place, lambda spare: _stage(spare, run, manifest, fill))
        raise ValuetreeError(
            f"cannot save step {manifest.step} in {run} ({brief(error)}); {where}"
        ) from error
    prune(run, keep)


def prune(run: Path, keep: int) -> None:
    """Delete all checkpoints but the best and the `keep` latest."""
    try:
        sync(run / "checkpoints")
        best = best_checkpoints(run)
        for old in checkpoints_in(run)[:-keep]:
            if old not in best:
                discard(old)
    except OSError as error:
        warn(f"{run} is saved, but earlier checkpoints were not pruned ({brief(error)})")


def _rescue(staging: Path, place: Path, stage: Callable[[Path], None]) -> str:
    """Keep the weights of a save that failed where no later save clears them, and say where."""
    name = f"rescued-{place.name}-{new_run_id()}"
    with suppress(OSError):
        staging = staging.rename(staging.with_name(name))
    if not (staging / MANIFEST).exists():
        spare = Path(gettempdir(), name)  # It may be on a disk that has room.
        try:
            spare.mkdir(mode=0o700)
            stage(spare)
        except Exception:
            shutil.rmtree(spare, ignore_errors=True)
            if any(staging.rglob("*.safetensors")):
                return f"earlier checkpoints are intact, and some of the weights are in {staging}"
        shutil.rmtree(staging, ignore_errors=True)
        staging = spare
    if not staging.exists():
        return "earlier checkpoints are intact"
    return f"the checkpoint is whole in {staging}: move it to {place}"


def _stage(staging: Path, run: Path, manifest: Manifest, fill: Callable[[Path], None]) -> None:
    staging.mkdir(parents=True, exist_ok=True)
    fill(staging)
    point_at_base(staging / "policy", manifest.base_model, run)
    point_at_base(staging / "critic", manifest.critic_base_model or manifest.base_model, run)
    write_json(staging / MANIFEST, manifest.model_dump() | {"files": sizes_in(staging)})
    for path in staging.rglob("*"):
        sync(path)


def copy_run(source: Path, run: Path) -> None:
    """Make `run` a copy of `source` to train further. What it held goes once that is whole."""
    staging = run.with_name(f".{run.name}.copying")
    with locked(source / LOCK, source), locked(run / LOCK, run), refits_locked(run):
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        for path in checkpoints_in(source):
            shutil.copytree(path, staging / "checkpoints" / path.name)
        for name in RUN_FILES:
            shutil.copy(source / name, staging)
        identity = read_json(source / "run.json") | {"wandb_id": new_run_id()}
        write_json(staging / "run.json", identity)
        names = _copy_models(source, staging, run)
        remove_run(run, keep=names)
        (run / "checkpoints").mkdir(exist_ok=True)
        for path in [*(staging / name for name in RUN_FILES), *checkpoints_in(staging)]:
            path.replace(run / path.relative_to(staging))
        shutil.rmtree(staging)


def _copy_models(source: Path, staging: Path, run: Path) -> list[str]:
    """Give `run` the models that lie inside `source`, and name them in the staged manifests."""
    latest = open_checkpoint(source)
    inside = {name for name in latest.manifest.models if name.startswith(".")}
    renamed = {name: lasting_name(latest.resolve(name), run) for name in sorted(inside)}
    for path in staging.glob("checkpoints/*/manifest.json"):
        stored = read_json(path)
        for key in MODEL_KEYS:
            if stored.get(key) in renamed:
                stored[key] = renamed[stored[key]]
        write_json(path, stored)
    return list(renamed.values())
