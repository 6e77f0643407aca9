"""Writes that survive a kill, and locks that keep two jobs apart."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from valuetree.errors import ValuetreeError, brief

# The folders of a path that starts at the root, at ~ or at a dot. A hub name or a URL has none.
_LOCAL_FOLDERS = re.compile(r"(?<![\w.~])(?<!:/)(?:~|\.\.?)?/(?:[^/:\s]+/|[^/:\n]*[^/:\s~.]/)+")


def sync(path: Path) -> None:
    """Push a file, or a folder's list of names, to the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_atomically(path: Path, pieces: Iterable[str]) -> None:
    """Afterwards `path` holds either all of the text or what it held before."""
    write_together({path: pieces})


def write_together(texts: Mapping[Path, Iterable[str]]) -> None:
    """Write files that belong together. None is replaced until all the new ones are whole."""
    temporaries: dict[Path, Path] = {}
    try:
        for path, pieces in texts.items():
            if path.is_dir():
                raise ValuetreeError(f"cannot write {path}: it is a folder, so name a file")
            path.parent.mkdir(parents=True, exist_ok=True)
            temporaries[path] = path.with_name(f".{path.name}.tmp")
            with temporaries[path].open("w", encoding="utf-8", newline="") as file:
                file.writelines(pieces)
            sync(temporaries[path])
        for path, temporary in temporaries.items():
            temporary.replace(path)
            sync(path.parent)
    except OSError as error:
        raise ValuetreeError(f"cannot write {path}: {error.strerror}") from error
    finally:
        for temporary in temporaries.values():
            with suppress(OSError):
                temporary.unlink()


def discard(folder: Path) -> None:
    """Delete a folder so that a kill never leaves half of it under its own name."""
    doomed = folder.with_name(f".{folder.name}.deleting")
    shutil.rmtree(doomed, ignore_errors=True)
    folder.rename(doomed)
    shutil.rmtree(doomed)


def json_line(row: Any) -> str:
    """One line of a JSON Lines file. The dates and decimals of a table's columns become text."""
    return json.dumps(row, default=str) + "\n"


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    """Replace `path` with the whole of `value`, or not at all."""
    write_atomically(path, [json.dumps(value, indent=indent), "\n"])


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file. Anything else there is a one-line error."""
    try:
        value = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ValuetreeError(f"cannot read {path} ({brief(error)})") from error
    if not isinstance(value, dict):
        raise ValuetreeError(f"{path} should hold a JSON object")
    return value


def append_line(path: Path, row: Any) -> None:
    """Add a row to a JSON Lines log."""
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


def stored_config(run: Path) -> dict[str, Any]:
    """A run's config.yaml, or nothing if that is lost or has been spoilt."""
    with suppress(OSError, yaml.YAMLError):
        stored = yaml.safe_load((run / "config.yaml").read_bytes())
        if isinstance(stored, dict):
            return stored
    return {}


@contextmanager
def locked(lock: Path, what: Path) -> Iterator[None]:
    """Hold `lock` while writing `what`. The system releases it if the process dies."""
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(lock).acquire(blocking=False)
    except Timeout:
        message = f"another job is writing {what}: wait for it, or choose another place"
        raise ValuetreeError(message) from None
    except OSError as error:
        raise ValuetreeError(f"cannot write {what}: {error.strerror} ({error.filename})") from error
    with held:
        yield


def refuse_existing(paths: Iterable[Path], overwrite: bool) -> None:
    """Raise if one of the paths exists, unless the user has asked to overwrite it."""
    for path in paths:
        if path.exists() and not overwrite:
            raise ValuetreeError(f"{path} exists: choose another place, or pass --overwrite")


def refuse_foreign(path: Path, mark: bytes, kind: str) -> None:
    """Even --overwrite replaces only a file of ours, which has `mark` near its start."""
    if path.exists() and mark not in path.read_bytes()[:1000]:
        raise ValuetreeError(f"your {path} is not a {kind} of ours: move it, or write elsewhere")


def refuse_missing_folder(model: str) -> None:
    """Any other name may be on the hub."""
    if model.startswith((".", "/", "~")) and not os.path.isdir(os.path.expanduser(model)):
        raise ValuetreeError(f"the model folder {model} does not exist")


def without_local_folders(value: Any) -> Any:
    """A text, or a list or dict of any, for others to read: each local path loses its folders."""
    if isinstance(value, dict):
        return {without_local_folders(key): without_local_folders(value[key]) for key in value}
    if isinstance(value, list):
        return [without_local_folders(each) for each in value]
    return _LOCAL_FOLDERS.sub("", value) if isinstance(value, str) else value
