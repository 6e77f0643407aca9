"""Rows of data from files as people save them: text, JSON, JSON Lines, CSV, TSV, Parquet, or a data set."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from valuetree.data.text import read_lines
from valuetree.errors import ValuetreeError, brief

Record = tuple[str, dict[str, Any]]
"""Where a row stands, for messages, and its fields."""

_ROWS_ABOVE_HEADER = 20


def plain_name(name: object) -> str:
    """`Prompt ` and `prompt` are one column."""
    return "_".join(str(name).lower().replace("-", " ").split())


def read_records(
    source: str, wanted: Sequence[str], encoding: str | None = None, lossy: bool = False
) -> Iterator[Record]:
    """The rows of a file or data set. A table's header is the first row with one of the `wanted` names."""
    path = Path(source).expanduser()
    if source.startswith("hf:") or (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return _dataset(source)
    if not path.is_file():
        reason = "is a folder" if path.is_dir() else "does not exist"
        raise ValuetreeError(f"{source} {reason}: give a file, or hf:NAME for a Hugging Face data set")
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        return _parquet(path)
    text = "".join(read_lines(path, encoding, lossy))
    if suffix in (".csv", ".tsv", ".tab"):
        return _table(path, text, wanted)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _json(path, text, wanted[0])
    lines = enumerate(text.split("\n"), 1)
    return ((f"{path}, line {number}", {wanted[0]: line.rstrip()}) for number, line in lines if line.strip())


def _json(path: Path, text: str, name: str) -> Iterator[Record]:
    """JSON and JSON Lines are both a run of values, so a file with the other's suffix reads too."""
    decoder, between = json.JSONDecoder(), re.compile(r"[\s,]*")
    at, line = 0, 1
    while (gap := between.match(text, at)) and gap.end() < len(text):
        try:
            value, end = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            line += gap.group().count("\n")
            raise ValuetreeError(f"{path}, line {line}: not valid JSON ({error})") from None
        where = f"{path}, line {line + gap.group().count(chr(10))}"
        alone = at == 0 and not text[end:].strip()
        line, at = line + text.count("\n", at, end), end
        if alone and isinstance(value, dict) and len(value) == 1:
            [(key, inner)] = value.items()
            if isinstance(inner, list) and not _is_chat(inner) and plain_name(key) != "messages":
                value = inner  # {"prompts": [...]}
        if alone and isinstance(value, list) and not _is_chat(value):
            rows = [(f"{path}, item {number}", item) for number, item in enumerate(value, 1)]
        else:
            rows = [(where, value)]
        yield from ((place, row if isinstance(row, dict) else {name: row}) for place, row in rows)


def _is_chat(items: list[Any]) -> bool:
    return bool(items) and isinstance(items[0], dict) and "role" in items[0] and "content" in items[0]


def _find_header(path: Path, lines: list[str], wanted: Sequence[str]) -> tuple[int, str]:
    """The header's line and the delimiter. A title may itself read 'Prompt', so a wider header wins."""
    delimiters = "\t,;|" if path.suffix.lower() != ".csv" else ",;\t|"
    found = []
    for number, line in enumerate(lines[:_ROWS_ABOVE_HEADER]):
        for delimiter in delimiters:
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            if any(plain_name(cell) in wanted for cell in cells):
                found.append((sum(bool(cell.strip()) for cell in cells) == 1, number, delimiter))
    if not found:
        otherwise = ", or use --column" if "prompt" in wanted else ""  # Only prompt files have that flag.
        raise ValuetreeError(f"{path} has no header with a column named {' or '.join(wanted)}: add one{otherwise}")
    return min(found, key=lambda candidate: candidate[:2])[1:]


def _table(path: Path, text: str, wanted: Sequence[str]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = text.split("\n")
    start, delimiter = _find_header(path, lines, wanted)
    # A space after each delimiter is padding if the header has it too; otherwise it belongs to the text.
    padded = f"{delimiter} " in lines[start]
    reader = csv.reader(
        io.StringIO("\n".join(lines[start:])), delimiter=delimiter, skipinitialspace=padded, strict=True
    )
    line = start + 1
    try:
        header = [cell.strip() for cell in next(reader)]
        line = start + reader.line_num + 1
        for cells in reader:
            where, line = f"{path}, line {line}", start + reader.line_num + 1
            if not any(cell.strip() for cell in cells) or [cell.strip() for cell in cells] == header:
                continue
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ValuetreeError(
                    f"{where}: {len(cells)} cells under a header of {len(header)}; quote text that has {delimiter!r}"
                )
            named = [(name, cell) for name, cell in zip(header, cells, strict=False) if name]
            if len(dict(named)) < len(named):
                raise ValuetreeError(f"{path}, line {start + 1}: two columns have the same name")
            yield where, dict(named)
    except csv.Error as error:
        raise ValuetreeError(
            f'{path}, line {line}: unbalanced quotes ({error}); write a quote in a cell as ""'
        ) from None


def _parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        rows = (row for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1024) for row in batch.to_pylist())
        yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise ValuetreeError(f"{path} is not a readable Parquet file ({brief(error)})") from error


def _dataset(source: str) -> Iterator[Record]:
    """`hf:NAME[:CONFIG][@SPLIT]`, or a folder written by `save_to_disk`."""
    import datasets

    name, _, split = source.removeprefix("hf:").partition("@")
    try:
        if (Path(name) / "dataset_dict.json").exists():
            rows = datasets.load_from_disk(name)[split or "train"]
        elif (Path(name) / "state.json").exists():
            rows = datasets.load_from_disk(name)
        else:
            rows = datasets.load_dataset(*name.split(":", 1), split=split or "train")
    except Exception as error:
        raise ValuetreeError(f"cannot load the data set {source} ({brief(error)})") from error
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))
