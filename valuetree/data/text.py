"""From a file's bytes to its lines."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO
from zipfile import ZipFile, is_zipfile

import chardet
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from valuetree.errors import ValuetreeError, brief
from valuetree.runtime.console import warn

_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_CODE_PAGES = ["cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp932", "cp949", "gb18030"]
_SURROGATE = re.compile("[\ud800-\udfff]")


def open_unpacked(path: Path) -> BinaryIO:
    """A file's bytes, decompressed if its suffix says that they are compressed."""
    return LocalFileSystem().open(str(path), compression="infer")


def content_suffix(path: Path) -> str:
    """The suffix of what a file holds: `.jsonl` for `a.jsonl.gz` too."""
    if path.suffix.lower() == ".zip" and is_zipfile(path):
        with ZipFile(path) as archive:
            names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
        if len(names) != 1:
            raise ValuetreeError(f"{path} holds {len(names)} entries: unpack it and name one file")
        return Path(names[0]).suffix.lower()
    return (path.with_suffix("") if infer_compression(path.name) else path).suffix.lower()


def read_lines(path: Path, encoding: str | None = None, lossy: bool = False) -> Iterator[str]:
    """A file's lines with Unix ends, read as needed. `lossy` is for when only its ASCII matters."""
    try:
        encoding = encoding or _encoding_of(path, lossy)
        errors = "replace" if lossy else "strict"
        with io.TextIOWrapper(open_unpacked(path), encoding, errors) as lines:
            for line in lines:
                line = line.lstrip("\ufeff").rstrip("\x1a\x00")
                if "\x00" in line:
                    raise ValuetreeError(f"{path} holds NUL bytes, so it is not text")
                yield line
    except ValuetreeError:
        raise
    except LookupError:
        raise ValuetreeError(f"--encoding {encoding} is unknown: try one such as cp1251") from None
    except UnicodeError as error:
        raise ValuetreeError(
            f"{path} is not {encoding} ({error}): save it as UTF-8, or name it with --encoding"
        ) from None
    except Exception as error:  # Each decompressor has errors of its own.
        raise ValuetreeError(f"cannot read {path} ({brief(error)})") from error


def _encoding_of(path: Path, lossy: bool) -> str:
    with open_unpacked(path) as file:
        head = file.read(chardet.DEFAULT_MAX_BYTES + 1)
    known = _UNICODE + _CODE_PAGES
    found = chardet.detect(head, include_encodings=known, no_match_encoding="utf-8")["encoding"]
    if found is None:
        raise ValuetreeError(f"{path} is not text: unpack an archive, or save it as CSV")
    if lossy or found.lower() in _UNICODE:
        return "utf-8" if found == "ascii" else found
    # Code pages cannot be told apart for certain, so only the commonest goes without being named.
    if head.decode(found, "replace") != head.decode("cp1252", "replace"):
        raise ValuetreeError(
            f"{path} is not UTF-8, and may be {found}: save it as UTF-8, or name it with --encoding"
        )
    warn(f"{path} is not UTF-8, so it was read as Windows-1252; --encoding names another code page")
    return "cp1252"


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
