"""Writes that survive a kill, and locks that keep two jobs apart."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from valuetree.errors import ValuetreeError, brief


def sync(path: Path) -> None:
    """Push a file, or a folder's list of names, to the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_atomically(path: Path, pieces: Iterable[str], encoding: str = "utf-8") -> None:
    """Afterwards `path` holds either all of the text or what it held before."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.tmp")
    try:
        with temporary.open("w", encoding=encoding, newline="") as file:
            file.writelines(pieces)
        sync(temporary)
        temporary.replace(path)
        sync(path.parent)
    except OSError as error:
        raise ValuetreeError(f"cannot write {path}: {error.strerror}") from error
    finally:
        temporary.unlink(missing_ok=True)


def discard(folder: Path) -> None:
    """Delete a folder so that a kill never leaves half of it under its own name."""
    doomed = folder.with_name(f".{folder.name}.deleting")
    shutil.rmtree(doomed, ignore_errors=True)
    folder.rename(doomed)
    shutil.rmtree(doomed)


def json_line(row: Any) -> str:
    return json.dumps(row, default=str) + "\n"  # A table's columns can hold dates and decimals.


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    write_atomically(path, [json.dumps(value, indent=indent), "\n"])


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ValuetreeError(f"cannot read {path} ({brief(error)})") from error
    if not isinstance(value, dict):
        raise ValuetreeError(f"{path} should hold a JSON object")
    return value


def append_line(path: Path, row: Any) -> None:
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(json_line(row))
    except OSError as error:
        raise ValuetreeError(f"cannot write {path}: {error.strerror}") from error


def appended_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The rows that `append_line` wrote whole. A kill or a full disk can tear the last one."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                yield json.loads(line)
            except ValueError:
                return


def check_format(stored: dict[str, Any], supported: int, path: Path) -> None:
    version = stored.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise ValuetreeError(f"{path} has no valid format_version, so valuetree did not write it")
    if version > supported:
        raise ValuetreeError(
            f"{path} has format {version}, and this release reads up to {supported}: upgrade valuetree"
        )


@contextmanager
def locked(lock: Path, what: Path) -> Iterator[None]:
    """Hold `lock` while writing `what`. The system releases it when the process dies, so it is never stale."""
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(lock).acquire(blocking=False)
    except Timeout:
        raise ValuetreeError(f"another job is writing {what}: wait for it, or choose another place") from None
    except OSError as error:
        raise ValuetreeError(f"cannot write {what}: {error.strerror} ({error.filename})") from error
    with held:
        yield


def refuse_existing(paths: Iterable[Path], overwrite: bool) -> None:
    for path in paths:
        if path.exists() and not overwrite:
            raise ValuetreeError(f"{path} exists: choose another place, or pass --overwrite")


def refuse_missing_folder(model: str) -> None:
    """Any other name may be on the hub."""
    if model.startswith((".", "/", "~")) and not Path(model).is_dir():
        raise ValuetreeError(f"the model folder {model} does not exist")
