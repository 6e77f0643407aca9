"""From a file's bytes to its lines."""

from collections.abc import Iterator
from pathlib import Path

import chardet

from valuetree.errors import ValuetreeError
from valuetree.runtime.console import warn

# On short texts chardet mistakes Western accents for other code pages, so those must be named.
_DETECTED = ["ascii", "cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_LEAST_CONFIDENCE = 0.005
_DETECTED_FROM_BYTES = 2**24


def read_lines(path: Path, encoding: str | None = None, lossy: bool = False) -> Iterator[str]:
    """A file's lines with Unix ends, read as they are needed. `lossy` is for when only its ASCII matters."""
    try:
        with path.open("rb") as file:
            head = file.read(_DETECTED_FROM_BYTES)
        if head.startswith((b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")):
            raise ValuetreeError(f"{path} is an archive or a workbook: unpack it, or save it as CSV")
        chosen = encoding or _detect(head)
        if not encoding and not lossy and not chosen.startswith("utf"):
            warn(f"{path} is not UTF-8, so it was read as Windows-1252; --encoding names another code page")
        with path.open(encoding=chosen, errors="replace" if lossy else "strict") as lines:
            for line in lines:
                line = line.lstrip("\ufeff").rstrip("\x1a\x00")
                if "\x00" in line:
                    raise ValuetreeError(f"{path} holds NUL bytes, so it is not text: save it as UTF-8")
                yield line
    except LookupError:
        raise ValuetreeError(f"--encoding {encoding} is not an encoding: try a name such as cp1251") from None
    except UnicodeError as error:
        raise ValuetreeError(
            f"{path} is not {chosen} ({error}): save it as UTF-8, or name it with --encoding"
        ) from None
    except OSError as error:
        raise ValuetreeError(f"cannot read {path}: {error.strerror}") from error


def _detect(head: bytes) -> str:
    found = chardet.detect(head, max_bytes=_DETECTED_FROM_BYTES, include_encodings=_DETECTED, no_match_encoding=None)
    name = found["encoding"] if found["confidence"] >= _LEAST_CONFIDENCE else None
    return name.lower() if name and name != "ascii" else "utf-8"
