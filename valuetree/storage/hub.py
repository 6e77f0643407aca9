"""Exports on the Hugging Face hub."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from valuetree.errors import ValuetreeError, brief


def is_export(name: str) -> bool:
    """Of OWNER/NAME[@REVISION]. What looks like a run of the user's own is never sought on the hub."""
    repository, _, revision = name.partition("@")
    owner = repository.partition("/")[0]
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", repository) or owner == "runs" or Path(owner).exists():
        return False
    from huggingface_hub import hf_hub_download

    with suppress(Exception):  # Whatever it is, loading it as a model will say what is wrong.
        manifest = Path(hf_hub_download(repository, "manifest.json", revision=revision or None))
        return json.loads(manifest.read_bytes())["exported"] is True
    return False


def download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")
    try:
        return Path(snapshot_download(repository, revision=revision or None))
    except Exception as error:
        raise ValuetreeError(f"cannot download {name} ({brief(error)})") from error


def push(folder: Path, repository: str, public: bool, overwrite: bool) -> None:
    """One commit. With `overwrite` it also deletes an earlier export's files, which stay in the history."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api, files = HfApi(), {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    try:
        repository = api.create_repo(repository, private=not public, exist_ok=True).repo_id
        there = set(api.list_repo_files(repository)) - {".gitattributes"}
        if there and not (overwrite and is_export(repository)):
            raise ValuetreeError(f"{repository} is not empty: choose another, or pass --overwrite if it is an export")
        earlier = json.loads(Path(api.hf_hub_download(repository, "manifest.json")).read_bytes()) if there else {}
        stale = (there & earlier.get("files", {}).keys()) - files.keys()
        operations: list[Any] = [*map(CommitOperationAdd, files, files.values()), *map(CommitOperationDelete, stale)]
        api.create_commit(repository, operations, commit_message="Export from valuetree")
    except ValuetreeError:
        raise
    except Exception as error:
        raise ValuetreeError(
            f"cannot push to {repository} ({brief(error)}); the export is whole in {folder}"
        ) from error
