"""Summaries as a table with its notes, and as CSV, Markdown and LaTeX."""

import csv
import io
import re
from collections.abc import Sequence

from valuetree.report.columns import (
    ABSENT,
    AT_MOST,
    Cell,
    Line,
    Result,
    Rows,
    has,
    name_of,
    table_cells,
)
from valuetree.report.latex import latex_lines
from valuetree.runtime.console import printable

_MARKDOWN_SPECIALS = re.compile(r"[\\|*_`<&$]|(?<=])\(")
_MARKDOWN_BLOCK_START = re.compile(r"^\s*(\d*)([#>+.)~[-])")
_KL_NOTE = (
    "kl is nats a completion from the untrained model, over that many candidate tokens; "
    f"{AT_MOST} marks an upper bound, and a dash a row without the figure"
)


def table_rows(results: Sequence[Result]) -> list[dict[str, str]]:
    """Each cell's text, by heading."""
    rows = table_cells(results)
    return [{column.heading: cell.text for column, cell in row.items()} for row in rows]


def spreadsheet(results: Sequence[Result], delimiter: str = ",") -> str:
    """Numbers stand alone, with their intervals beside them. No text can pass for a formula."""
    rows = table_cells(results)
    fields: dict[str, Sequence[object]] = {}
    for column in rows[0]:
        cells = [row[column] for row in rows]
        fields[column.heading] = [_field(cell) for cell in cells]
        if any(cell.interval for cell in cells):
            for side, name in enumerate(("low", "high")):
                ends = [round(cell.interval[side], 4) if cell.interval else "" for cell in cells]
                fields[f"{column.heading} {name}"] = ends
        if any(cell.is_bound for cell in cells):
            fields[f"{column.heading} is a bound"] = ["yes" * cell.is_bound for cell in cells]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerows([list(fields), *zip(*fields.values(), strict=True)])
    return text.getvalue().removesuffix("\n")


def _field(cell: Cell) -> str | float:
    if cell.value is not None:
        return round(cell.value, 4)
    if cell.text == ABSENT:  # A dash would turn a column of numbers into one of text.
        return ""
    return re.sub(r"^(?=\s*[=+@-])", "'", printable(cell.text))


def markdown_table(rows: Rows) -> str:
    """The rows under their headings, with nothing in them that Markdown would obey."""
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    lines = [[_for_markdown(cell) for cell in line] for line in lines]
    lines.insert(1, ["---"] * len(rows[0]))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _for_markdown(text: str) -> str:
    return _MARKDOWN_SPECIALS.sub(r"\\\g<0>", printable(text))


def _numbered(table: str, heading_lines: int) -> list[Line]:
    lines = enumerate(table.split("\n"), -heading_lines)
    return [Line(text, number if number >= 0 else None) for number, text in lines]


def written_forms(results: Sequence[Result]) -> dict[str, list[Line]]:
    """The table for pasting into a spreadsheet, and with its notes as Markdown and as LaTeX."""
    rows = table_rows(results)
    notes = table_notes(results)
    items = [_MARKDOWN_BLOCK_START.sub(r"\1\\\2", _for_markdown(note)) for note in notes]
    markdown_notes = [Line(""), *(Line(f"- {item}") for item in items)]
    return {
        "sheet": _numbered(spreadsheet(results, "\t"), 1),
        "markdown": _numbered(markdown_table(rows), 2) + markdown_notes,
        "latex": latex_lines(rows, notes),
    }


def table_notes(results: Sequence[Result]) -> list[str]:
    """Each note once, with the rows that it concerns unless that is all of them."""
    concerned: dict[str, list[str]] = {}
    for result in results:
        size = f"{result['prompts']} prompts; brackets are 95% intervals, bootstrapped over prompts"
        own = [size, *result.get("notes", [])]
        if "versus" in result:
            own.append(f"gains are paired differences from {result['versus']['baseline']}")
        for note in own:
            concerned.setdefault(note, []).append(name_of(result))
    with_gains = sum("versus" in result for result in results)
    notes = []
    for note, names in concerned.items():
        everyone = with_gains if note.startswith("gains") else len(results)
        notes.append(note if len(names) == everyone else f"{'; '.join(names)}: {note}")
    return [*notes, _KL_NOTE] if has(results, "kl") else notes
