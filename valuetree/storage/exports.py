"""The files of an export: which may go in, and how they replace an earlier export's."""

import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from valuetree.errors import ValuetreeError, brief
from valuetree.runtime.files import read_json, sync, write_json
from valuetree.runtime.signals import deferred_stop

MANIFEST = "manifest.json"
CARD = "README.md"
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
    "tiktoken.model",
    "*.tiktoken",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
_CONFIG_FILES = ("config.json", "generation_config.json", "adapter_config.json")
_LICENCE_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt", "USE_POLICY.md")
# Of each kind of weights, the first form that a folder has is the one that is loaded.
_WEIGHTS = (
    ("model.safetensors", "pytorch_model.bin"),
    ("adapter_model.safetensors", "adapter_model.bin"),
    ("heads.safetensors",),
)
_PATH_KEY = re.compile(r"(path|file|dir|_name)$")
_LOCAL_PATH = re.compile(r"[~.]{0,2}/|[A-Za-z]:\\")


def _weights(folder: Path) -> Iterator[str]:
    for forms in _WEIGHTS:
        for name in forms:
            index = folder / f"{name}.index.json"
            if (folder / name).is_file():
                yield name
                break
            if index.is_file():
                shards = read_json(index).get("weight_map", {}).values()
                yield from [index.name, *sorted({Path(shard).name for shard in shards})]
                break


def _code(folder: Path, config: str) -> set[str]:
    """The Python files that a config names for --trust_remote_code, and those that they import."""
    stored = read_json(folder / config) if (folder / config).is_file() else {}
    waiting = re.findall(r"'(\w+)\.\w+'", str(stored.get("auto_map")))
    found = set()
    while waiting:
        path = folder / f"{waiting.pop()}.py"
        if path.is_file() and path.name not in found:
            found.add(path.name)
            source = path.read_text("utf-8", errors="replace")
            waiting += re.findall(r"^\s*from\s+\.\s*(?:import\s+)?(\w+)", source, re.MULTILINE)
    return found


def _matching(folder: Path, patterns: Iterable[str]) -> set[str]:
    """The files that match, with the code that the configs among them name."""
    paths = [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]
    names = {path.relative_to(folder).as_posix() for path in paths}
    return names.union(*(_code(folder, name) for name in names if name.endswith("config.json")))


def tokenizer_files(folder: Path) -> set[str]:
    """The names of the files in a folder that a tokenizer is loaded from."""
    return _matching(folder, _TOKENIZER_FILES)


def copy_files(source: Path, names: Iterable[str], target: Path) -> None:
    """Copy files' contents, and not the links that a download's folder holds."""
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)


def copy_model(source: Path, target: Path) -> None:
    """Copy only a model's own files. Its folder may also hold data, logs and keys."""
    others = [*_CONFIG_FILES, *_TOKENIZER_FILES, *PROCESSOR_FILES, *_LICENCE_FILES]
    copy_files(source, {*_weights(source), *_matching(source, others)}, target)


def sizes_in(folder: Path) -> dict[str, int]:
    """The size of every file under a folder, by its name."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths}


def forget_local_paths(folder: Path) -> None:
    """Take out of the configs under a folder the places that they were once loaded from."""
    for path in folder.rglob("*config.json"):
        config = read_json(path)
        cleaned = _without_paths(config)
        if cleaned != config:
            write_json(path, cleaned, indent=2)


def _without_paths(config: dict[str, Any]) -> dict[str, Any]:
    cleaned = {}
    for key, value in config.items():
        is_path = isinstance(value, str) and _PATH_KEY.search(key) and _LOCAL_PATH.match(value)
        if not is_path and key != "_name_or_path":
            cleaned[key] = _without_paths(value) if isinstance(value, dict) else value
    return cleaned


def is_export(folder: Path) -> bool:
    """Whether `valuetree export` wrote this folder."""
    with suppress(ValuetreeError):
        return bool(read_json(folder / MANIFEST).get("exported"))
    return False


def exported_files(folder: Path) -> list[str]:
    """What an export consists of, whatever has been put beside it since. The manifest is last."""
    listed = read_json(folder / MANIFEST).get("files", {})
    inside = [
        name for name in listed if not Path(name).is_absolute() and ".." not in name.split("/")
    ]
    return list(dict.fromkeys([*inside, CARD, MANIFEST]))


def install(staging: Path, folder: Path) -> None:
    """Move a whole export into place. Of an earlier one only its own files go, and only on success.

    The old manifest leaves first and the new one comes last, so a mixture of the two never opens.
    """
    new = exported_files(staging)
    old = exported_files(folder) if (folder / MANIFEST).exists() else []
    for name in new:
        if name not in old and (folder / name).exists():
            raise ValuetreeError(f"the export would replace your {folder / name}: move it away")
        sync(staging / name)
    aside = staging.with_name(f".{folder.name}.replaced")
    moves = [(folder / name, aside / name) for name in reversed(old) if (folder / name).exists()]
    moves += [(staging / name, folder / name) for name in new]
    with deferred_stop():
        try:
            _move_all_or_none(moves)
        except OSError as error:
            left = f"; the earlier export's files are in {aside}" if sizes_in(aside) else ""
            raise ValuetreeError(f"cannot write {folder} ({brief(error)}){left}") from error
        shutil.rmtree(aside, ignore_errors=True)
        for parent in sorted({(folder / name).parent for name in old} - {folder}, reverse=True):
            with suppress(OSError):  # Only a folder that is now empty goes.
                parent.rmdir()


def _move_all_or_none(moves: Iterable[tuple[Path, Path]]) -> None:
    done = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.replace(source)
        raise
