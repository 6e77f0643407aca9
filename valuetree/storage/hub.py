"""Exports on the Hugging Face hub."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from valuetree.errors import ValuetreeError, brief
from valuetree.runtime.files import read_json


def is_export(name: str) -> bool:
    """Whether OWNER/NAME[@REVISION] is an export. What looks like a local run is never sought."""
    repository, _, revision = name.partition("@")
    owner = repository.partition("/")[0]
    is_local = owner == "runs" or Path(owner).exists()
    if is_local or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", repository):
        return False
    with suppress(Exception):  # Whatever it is, loading it as a model will say what is wrong.
        return _manifest(repository, revision or None)["exported"] is True
    return False


def _manifest(repository: str, revision: str | None = None) -> dict[str, Any]:
    from huggingface_hub import hf_hub_download

    return read_json(Path(hf_hub_download(repository, "manifest.json", revision=revision)))


def download(name: str) -> Path:
    """The cached folder of OWNER/NAME[@REVISION]."""
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")
    try:
        return Path(snapshot_download(repository, revision=revision or None))
    except Exception as error:
        raise ValuetreeError(f"cannot download {name} ({brief(error)})") from error


def push(
    folder: Path, names: Collection[str], repository: str, public: bool, overwrite: bool
) -> None:
    """Upload these files of a folder in one commit.

    With `overwrite` it also deletes an earlier export's files, which stay in the history.
    """
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api = HfApi()
    try:
        repository = api.create_repo(repository, private=not public, exist_ok=True).repo_id
        if api.repo_info(repository).private is False and not public:
            raise ValuetreeError("it is public, so pass --public or choose another")
        there = set(api.list_repo_files(repository)) - {".gitattributes"}
        earlier = _manifest(repository) if overwrite and "manifest.json" in there else {}
        if there and not earlier.get("exported"):
            raise ValuetreeError("it is not empty: choose another, or --overwrite an export")
        stale = there.intersection(earlier.get("files", ())).difference(names)
        additions = [CommitOperationAdd(name, folder / name) for name in names]
        deletions = [CommitOperationDelete(name) for name in sorted(stale)]
        message = "Export from valuetree"
        api.create_commit(repository, [*additions, *deletions], commit_message=message)
    except Exception as error:
        cause = str(error) if isinstance(error, ValuetreeError) else brief(error)
        raise ValuetreeError(
            f"cannot push to {repository} ({cause}); the export is whole in {folder}"
        ) from error
