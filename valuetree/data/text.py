"""From a file's bytes to its lines."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import chardet

from valuetree.errors import ValuetreeError, brief
from valuetree.runtime.console import warn

# On short texts chardet mistakes Western accents for other code pages, so those must be named.
_DETECTED = ["ascii", "cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_LEAST_CONFIDENCE = 0.005
_DETECTED_FROM_BYTES = 2**24
_SURROGATE = re.compile("[\ud800-\udfff]")
_ARCHIVES_AND_WORKBOOKS = (b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")


def _open_with_arrow(path: Path) -> Any:
    import pyarrow

    codec = "lz4" if path.suffix.lower() == ".lz4" else "zstd"
    return io.BufferedReader(pyarrow.input_stream(path, compression=codec))


def _open_only_member(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        return archive.open(_only_member(archive))


def _only_member(archive: zipfile.ZipFile) -> str:
    names = [name for name in archive.namelist() if not name.endswith("/")]
    names = [name for name in names if not name.startswith("__MACOSX/")]
    if len(names) != 1:
        raise ValuetreeError(f"{archive.filename} holds {len(names)} files: unpack it and name one")
    return names[0]


_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_with_arrow,
    ".zstd": _open_with_arrow,
    ".lz4": _open_with_arrow,
    ".zip": _open_only_member,
}


def open_unpacked(path: Path) -> BinaryIO:
    """A file's bytes, decompressed if its suffix says that they are compressed."""
    opener = _OPENERS.get(path.suffix.lower())
    return opener(path) if opener else path.open("rb")


def content_suffix(path: Path) -> str:
    """The suffix of what a file holds: `.jsonl` for `a.jsonl.gz` too."""
    if path.suffix.lower() == ".zip" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            path = Path(_only_member(archive))
    elif path.suffix.lower() in _OPENERS:
        path = path.with_suffix("")
    return path.suffix.lower()


def read_lines(path: Path, encoding: str | None = None, lossy: bool = False) -> Iterator[str]:
    """A file's lines with Unix ends, read as needed. `lossy` is for when only its ASCII matters."""
    try:
        with open_unpacked(path) as file:
            head = file.read(_DETECTED_FROM_BYTES)
        if head.startswith(_ARCHIVES_AND_WORKBOOKS):
            raise ValuetreeError(
                f"{path} is an archive or a workbook: unpack it, or save it as CSV"
            )
        chosen = encoding or _detect(head)
        if not encoding and not lossy and not chosen.startswith("utf"):
            warn(
                f"{path} is not UTF-8, so it was read as Windows-1252; "
                "--encoding names another code page"
            )
        errors = "replace" if lossy else "strict"
        with open_unpacked(path) as file, io.TextIOWrapper(file, chosen, errors) as lines:
            for line in lines:
                line = line.lstrip("\ufeff").rstrip("\x1a\x00")
                if "\x00" in line:
                    raise ValuetreeError(
                        f"{path} holds NUL bytes, so it is not text: save it as UTF-8"
                    )
                yield line
    except LookupError:
        raise ValuetreeError(
            f"--encoding {encoding} is not an encoding: try a name such as cp1251"
        ) from None
    except UnicodeError as error:
        raise ValuetreeError(
            f"{path} is not {chosen} ({error}): save it as UTF-8, or name it with --encoding"
        ) from None
    except OSError as error:
        raise ValuetreeError(f"cannot read {path}: {error.strerror or brief(error)}") from error
    except (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError) as error:
        raise ValuetreeError(f"cannot read {path}: unpacking failed ({brief(error)})") from error


def refuse_half_characters(value: object, where: str) -> None:
    """Refuse a text, or a list or dict of texts, with a lone surrogate: no tokenizer takes one."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for each in value:
            refuse_half_characters(each, where)
    elif isinstance(value, str) and _SURROGATE.search(value):
        raise ValuetreeError(
            f"{where}: the text holds half of a Unicode character; repair or remove it"
        )


def _detect(head: bytes) -> str:
    found = chardet.detect(
        head, max_bytes=_DETECTED_FROM_BYTES, include_encodings=_DETECTED, no_match_encoding=None
    )
    name = found["encoding"] if found["confidence"] >= _LEAST_CONFIDENCE else None
    return name.lower() if name and name != "ascii" else "utf-8"
