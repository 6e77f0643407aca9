"""Rows from files as people save them: text, JSON, JSON Lines, CSV, TSV, Parquet or a data set."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from valuetree.data.chats import is_chat
from valuetree.data.columns import Record, plain_name, rows_of_columns
from valuetree.data.tables import find_header, read_table
from valuetree.data.text import content_suffix, open_unpacked, read_lines
from valuetree.errors import ValuetreeError, brief
from valuetree.runtime.console import warn
from valuetree.runtime.settings import PromptSelection

_ROWS_ABOVE_HEADER = 20
_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|", ".tab": "\t,;|"}
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_OPENS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_JSON_CAUSES = {
    "```": "remove the Markdown fence",
    r"#|//|/\*": "remove the comment",
    r",?\s*[]}]": "remove the comma before the closing bracket, or add the missing value",
    "['“”]": 'use "straight double quotes"',
}


def read_records(
    source: str, wanted: Sequence[str], encoding: str | None = None, lossy: bool = False
) -> Iterator[Record]:
    """The rows of a file or data set. A table's header is its first row with a `wanted` name."""
    path = Path(source).expanduser()
    if source.startswith("hf:"):
        return _dataset(source)
    if _is_saved_dataset(path):
        return _dataset(str(path))
    if not path.is_file():
        reason = "is a folder" if path.is_dir() else "does not exist"
        raise ValuetreeError(
            f"{source} {reason}: give a file, or hf:NAME for a Hugging Face data set"
        )
    suffix = content_suffix(path)
    if suffix in (".parquet", ".pq"):
        return _parquet(path)
    rest = read_lines(path, encoding, lossy)
    head = list(islice(rest, _ROWS_ABOVE_HEADER))
    lines = chain(head, rest)
    is_table = suffix in _DELIMITERS
    if not is_table and (suffix in _JSON_SUFFIXES or _OPENS_AS_JSON.match("".join(head))):
        return _json(path, lines, wanted[0])
    header = find_header(path, head, wanted, _DELIMITERS.get(suffix, "\t"))
    if header and (is_table or "\t" in head[header.line]):
        return read_table(path, lines, header, wanted)
    if is_table or (len(wanted) == 1 and "\t" in "".join(head)):
        raise ValuetreeError(
            f"{path} has no header with a column named {' or '.join(wanted[:3])}: "
            "add one, or name the column"
        )
    return _text(path, lines, wanted)


def selected(records: Iterable[Record], selection: PromptSelection, source: str) -> list[Record]:
    """The rows that --offset and --limit leave, of which there must be some."""
    end = None if selection.limit is None else selection.offset + selection.limit
    rows = list(islice(records, selection.offset, end))
    if not rows:
        raise ValuetreeError(f"{source} holds no rows{' past --offset' * bool(selection.offset)}")
    return rows


def _text(path: Path, lines: Iterable[str], wanted: Sequence[str]) -> Iterator[Record]:
    numbered = ((number, line.rstrip()) for number, line in enumerate(lines, 1) if line.strip())
    for index, (number, line) in enumerate(numbered):
        where = f"{path}, line {number}"
        if index == 0 and _may_be_header(line, wanted):
            warn(
                f"{where} may be a table's, but each line is read as a prompt: "
                "add a header and save as .csv or .tsv if so"
            )
        if re.fullmatch(r"```\w*", line):
            warn(f"{where} is a Markdown fence, but is read as a prompt: delete it if it is none")
        yield where, {wanted[0]: line}


def _may_be_header(line: str, wanted: Sequence[str]) -> bool:
    cells = re.split("[,;|]", line.replace('"', ""))
    return "\t" in line.strip() or any(plain_name(cell) in wanted for cell in cells)


def _json_values(path: Path, lines: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """Each value with its line. They are read a line at a time, until one spans several."""
    decoder = json.JSONDecoder()
    next_value = re.compile(r"[^\s,]")
    for number, text in enumerate(lines, 1):
        start = end = 0
        while found := next_value.search(text, end):
            number += text.count("\n", start, found.start())
            start = found.start()
            try:
                value, end = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                rest = "".join(lines)
                if not rest:
                    raise _invalid_json(path, number, text, start, error) from None
                text += rest
                end = start
            else:
                yield number, value


def _invalid_json(path: Path, line: int, text: str, start: int, error: Exception) -> ValuetreeError:
    """The error for the value at `start` of `text`, which is on that line of the file."""
    place = getattr(error, "pos", start)
    causes = (cause for pattern, cause in _JSON_CAUSES.items() if re.match(pattern, text[place:]))
    line += text.rstrip().count("\n", start, place)
    cause = next(causes, getattr(error, "msg", error))
    return ValuetreeError(f"{path}, line {line}: not valid JSON ({cause})")


def _json(path: Path, lines: Iterator[str], name: str) -> Iterator[Record]:
    """JSON and JSON Lines are both a run of values, so a file with the other's suffix reads too."""
    values = _json_values(path, lines)
    first = list(islice(values, 2))
    items = _items_of(first[0][1]) if len(first) == 1 else None
    if items is None:
        rows = ((f"{path}, line {number}", value) for number, value in chain(first, values))
    else:
        rows = ((f"{path}, item {number}", item) for number, item in enumerate(items, 1))
    return ((where, row if isinstance(row, dict) else {name: row}) for where, row in rows)


def _items_of(whole: Any) -> list[Any] | None:
    """The rows in a file's only value, or None if that value is itself one row."""
    if isinstance(whole, dict) and len(whole) == 1:
        [(name, inner)] = whole.items()  # {"prompts": [...]}
        if isinstance(inner, list) and plain_name(name) not in ("messages", "turns"):
            whole = inner
    if isinstance(whole, dict):
        return rows_of_columns(whole)
    return whole if isinstance(whole, list) and not is_chat(whole) else None


def _parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_unpacked(path) as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(1024)
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", row
    except (pyarrow.ArrowException, OSError, EOFError) as error:
        raise ValuetreeError(f"{path} is not a readable Parquet file ({brief(error)})") from error


def _is_saved_dataset(path: Path) -> bool:
    return (path / "state.json").exists() or (path / "dataset_dict.json").exists()


def _dataset(source: str) -> Iterator[Record]:
    """`hf:NAME[:CONFIG][@SPLIT]`, or a folder written by `save_to_disk`."""
    import datasets

    name, _, split = source.removeprefix("hf:").partition("@")
    if _is_saved_dataset(Path(source)):  # An @ in its path names no split.
        name, split = source, ""
    try:
        if _is_saved_dataset(Path(name)):
            rows = datasets.load_from_disk(name)
            if isinstance(rows, datasets.DatasetDict):
                rows = rows[split or "train"]
        else:
            rows = datasets.load_dataset(*name.split(":", 1), split=split or "train")
    except Exception as error:
        raise ValuetreeError(f"cannot load the data set {source} ({brief(error)})") from error
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))
