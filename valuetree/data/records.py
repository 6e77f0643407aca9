"""Rows of data from files as people save them: text, JSON, JSON Lines, CSV, TSV, Parquet, or a data set."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

from valuetree.data.text import read_lines
from valuetree.errors import ValuetreeError, brief
from valuetree.runtime.console import warn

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
    lines = read_lines(path, encoding, lossy)
    head = list(islice(lines, _ROWS_ABOVE_HEADER))
    lines, is_table = chain(head, lines), suffix in (".csv", ".tsv", ".tab")
    if not is_table and (suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', "".join(head))):
        return _json(path, lines, wanted[0])
    header = _find_header(path, head, wanted, ",;\t|" if suffix == ".csv" else "\t,;|" if is_table else "\t")
    if header and (is_table or "\t" in head[header[0]]):
        return _table(path, islice(lines, header[0], None), header[0], header[1], f"{header[1]} " in head[header[0]])
    if is_table or (len(wanted) == 1 and "\t" in "".join(head)):
        raise ValuetreeError(
            f"{path} has no header with a column named {' or '.join(wanted[:3])}: add one, or name the column"
        )
    return _text(path, lines, wanted)


def _text(path: Path, lines: Iterable[str], wanted: Sequence[str]) -> Iterator[Record]:
    rows = ((f"{path}, line {number}", line.rstrip()) for number, line in enumerate(lines, 1) if line.strip())
    for index, (where, line) in enumerate(rows):
        if index == 0 and (plain_name(line) in wanted or "\t" in line.strip()):
            warn(f"{where} may be a table's, but each line is read as a prompt: add a header and save as .tsv if so")
        yield where, {wanted[0]: line}


def _json_values(path: Path, lines: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """Each value with its line. They are read a line at a time, until one spans several."""
    decoder, between = json.JSONDecoder(), re.compile(r"[^\s,]")
    for number, text in enumerate(lines, 1):
        start = end = 0
        while found := between.search(text, end):
            number, start = number + text.count("\n", start, found.start()), found.start()
            try:
                value, end = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                rest = "".join(lines)
                if not rest:
                    raise ValuetreeError(f"{path}, line {number}: not valid JSON ({error})") from None
                text, end = text + rest, start
            else:
                yield number, value


def _json(path: Path, lines: Iterator[str], name: str) -> Iterator[Record]:
    """JSON and JSON Lines are both a run of values, so a file with the other's suffix reads too."""
    values = _json_values(path, lines)
    first = list(islice(values, 2))
    rows = ((f"{path}, line {number}", value) for number, value in chain(first, values))
    whole = first[0][1] if len(first) == 1 else None
    if isinstance(whole, dict) and len(whole) == 1 and plain_name(*whole) not in ("messages", "turns"):
        [whole] = whole.values()  # {"prompts": [...]}
    if isinstance(whole, list) and not _is_chat(whole):
        rows = ((f"{path}, item {number}", item) for number, item in enumerate(whole, 1))
    return ((where, row if isinstance(row, dict) else {name: row}) for where, row in rows)


def _is_chat(items: list[Any]) -> bool:
    keys = items[0].keys() if items and isinstance(items[0], dict) else set()
    return {"role", "content"} <= keys or {"from", "value"} <= keys


def _find_header(path: Path, head: list[str], wanted: Sequence[str], delimiters: str) -> tuple[int, str] | None:
    """The header's line and the delimiter: the first line with a wanted name, unless that is a title like 'Prompts'."""
    found = None
    for number, delimiter in product(range(len(head)), delimiters):
        cells, *below = csv.reader(
            [line[:10_000] for line in head[number:]], delimiter=delimiter, skipinitialspace=True
        )
        if not any(plain_name(cell) in wanted for cell in cells) or (found and found[0] == number and len(cells) == 1):
            continue
        is_wide = sum(bool(cell.strip()) for cell in cells) > 1
        if found and found[0] != number:
            between = [line for line in head[found[0] + 1 : number] if line.strip(f" \n{delimiters}")]
            widths = {len(row) for row in below if row}
            if head[number] == head[found[0]] or not widths or (between and not (is_wide and min(widths) > 1)):
                continue
            warn(f"{path}: line {number + 1} is read as the header, and all above it as a title")
        found = number, delimiter
        if is_wide:
            break
    return found


def _table(path: Path, lines: Iterable[str], start: int, delimiter: str, padded: bool) -> Iterator[Record]:
    """A space after each delimiter is padding if the header has it too; otherwise it belongs to the text."""
    csv.field_size_limit(2**31 - 1)
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True), start + 1
    try:
        header = [cell.strip() for cell in next(reader)]
        if len(set(filter(None, header))) < len(list(filter(None, header))):
            raise ValuetreeError(f"{path}, line {line}: two columns have the same name")
        line = start + reader.line_num + 1
        for cells in reader:
            where, line = f"{path}, line {line}", start + reader.line_num + 1
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ValuetreeError(
                    f"{where}: {len(cells)} cells under a header of {len(header)}; quote text that has {delimiter!r}"
                )
            if [cell.strip() for cell in cells] == header:
                warn(f"{where} repeats the header, and is skipped")
            elif any(cell.strip() for cell in cells):
                yield where, {name: cell for name, cell in zip(header, cells, strict=False) if name}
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
