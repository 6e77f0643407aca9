"""CSV and TSV files as spreadsheets, scripts and chat programs write them."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise, product
from pathlib import Path
from typing import NamedTuple

from valuetree.data.columns import Record, plain_name
from valuetree.errors import ValuetreeError
from valuetree.runtime.console import warn

_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum:?|average:?", re.IGNORECASE)
_FIGURE = re.compile(r"[\W\d]*|=.*")
_LIST = re.compile(r"""\[\s*(\{\s*)?["'].*\]""", re.DOTALL)

_Cells = tuple[str, list[str]]
"""Where a row stands, and its cells."""


class Header(NamedTuple):
    """Where a table starts, counting lines from 0, and what separates its cells."""

    line: int
    delimiter: str


def find_header(
    path: Path, head: list[str], wanted: Sequence[str], delimiters: str
) -> Header | None:
    """The first line with a wanted name, unless that is only a title, such as 'Prompts'."""
    found = None
    for number, delimiter in product(range(len(head)), delimiters):
        starts = [line[:10_000] for line in head[number:]]
        cells, *below = csv.reader(starts, delimiter=delimiter, skipinitialspace=True)
        if not any(plain_name(cell) in wanted for cell in cells):
            continue
        if found and found.line == number and len(cells) == 1:
            continue
        is_wide = _filled(cells) > 1
        if found and found.line != number:
            widths = {len(row) for row in below if row}
            if head[number] == head[found.line] or not widths:
                continue
            between = head[found.line + 1 : number]
            has_rows_between = any(line.strip(f" \n{delimiters}") for line in between)
            if has_rows_between and not (is_wide and min(widths) > 1):
                continue
            warn(f"{path}: line {number + 1} is read as the header, and all above it as a title")
        found = Header(number, delimiter)
        if is_wide:
            break
    return found


def read_table(
    path: Path, lines: Iterable[str], header: Header, wanted: Sequence[str]
) -> Iterator[Record]:
    """The rows under the header, without blank rows, repeated headers and a row of totals."""
    rows = _rows(path, lines, header)
    where, names = next(rows)
    names = [name.strip() for name in names]
    if len(set(filter(None, names))) < _filled(names):
        raise ValuetreeError(f"{where}: two columns have the same name")
    texts = {"prompt", *wanted} - {"messages", "conversations"}
    for (where, cells), (_, following) in pairwise(chain(rows, [("the end", [])])):
        if _filled(cells[len(names) :]):
            raise ValuetreeError(
                f"{where}: {len(cells)} cells under a header of {len(names)}; "
                f"quote text that has {header.delimiter!r}"
            )
        if [cell.strip() for cell in cells] == names:
            warn(f"{where} repeats the header, and is skipped")
            continue
        if not following and _is_footer(where, cells, names):
            return
        row = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        for name, cell in row.items():
            if plain_name(name) in texts and _LIST.fullmatch(cell):
                warn(f"{where}: {name} looks like a list, but is read as text: save it as .jsonl")
                texts.remove(plain_name(name))  # Once is enough.
        yield where, row


def _rows(path: Path, lines: Iterable[str], header: Header) -> Iterator[_Cells]:
    """From the header on, each row that holds anything."""
    lines = islice(lines, header.line, None)
    first = next(lines)
    # A space after each delimiter is padding if the header has it too. Otherwise it is text.
    padded = f"{header.delimiter} " in first
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(
        chain([first], lines), delimiter=header.delimiter, skipinitialspace=padded, strict=True
    )
    line = header.line + 1
    try:
        for cells in reader:
            where = f"{path}, line {line}"
            line = header.line + reader.line_num + 1
            if _filled(cells) == 1 and cells[0].strip() == "```":
                warn(f"{where} closes a Markdown block, so the table is read no further")
                return
            if _filled(cells):
                yield where, cells
    except csv.Error as error:
        raise ValuetreeError(
            f'{path}, line {line}: unbalanced quotes ({error}); write a quote in a cell as ""'
        ) from None


def _is_footer(where: str, cells: list[str], names: list[str]) -> bool:
    """Whether a table's last row is its totals. A row that may be either draws a warning."""
    label, *others = [cell.strip() for cell in cells if cell.strip()]
    is_total = bool(_TOTAL.fullmatch(label))
    is_wide = _filled(names) > 1
    if is_total and is_wide and all(map(_FIGURE.fullmatch, others)):
        warn(f"{where} is a row of totals, and is skipped")
        return True
    if is_total or (is_wide and len(cells) == 1):
        warn(f"{where} may be a note under the table, but is read as a row: delete it if so")
    return False


def _filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
