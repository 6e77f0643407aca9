"""Summaries as a table: for the terminal, the report and wandb, and as CSV, Markdown and LaTeX."""

import csv
import io
import re
from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from valuetree.report.columns import (
    ABSENT,
    AT_MOST,
    KL,
    KL_CANDIDATES,
    METHOD,
    Cell,
    Result,
    has,
    name_of,
    table_cells,
)
from valuetree.runtime.console import printable

Rows = Sequence[Mapping[str, str]]
_MARKDOWN_SPECIALS = re.compile(r"[\\|*_`<&$]|(?<=])\(")
_LATEX = str.maketrans(
    {
        **{special: f"\\{special}" for special in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "|": r"\textbar{}",
        "<": "$<$",
        ">": "$>$",
        AT_MOST: r"$\leq$",
        ABSENT: "--",
    }
)
_KL_NOTE = (
    "kl is nats a completion from the untrained model, over that many candidate tokens; "
    f"{AT_MOST} marks an upper bound, and a dash a row without the figure"
)
_LEAST_WIDTH_IN_A_PIPE = 120
_COLUMN_GAP = 3


def table_rows(results: Sequence[Result]) -> list[dict[str, str]]:
    """Each cell's text, by heading."""
    rows = table_cells(results)
    return [{column.heading: cell.text for column, cell in row.items()} for row in rows]


def spreadsheet(results: Sequence[Result], delimiter: str = ",") -> str:
    """Numbers stand alone, with their intervals beside them. No text can pass for a formula."""
    rows = table_cells(results)
    fields: list[tuple[str, list[str | float]]] = []
    for column in rows[0]:
        cells = [row[column] for row in rows]
        fields.append((column.heading, [_field(cell) for cell in cells]))
        if any(cell.interval for cell in cells):
            fields.append((f"{column.heading} low", [_bound(cell, 0) for cell in cells]))
            fields.append((f"{column.heading} high", [_bound(cell, 1) for cell in cells]))
        if any(cell.is_bound for cell in cells):
            marks: list[str | float] = ["yes" if cell.is_bound else "" for cell in cells]
            fields.append((f"{column.heading} is a bound", marks))
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerows(zip(*([heading, *values] for heading, values in fields), strict=True))
    return text.getvalue().removesuffix("\n")


def _field(cell: Cell) -> str | float:
    if cell.value is not None:
        return round(cell.value, 4)
    if cell.text == ABSENT:  # A dash would turn a column of numbers into one of text.
        return ""
    return re.sub(r"^(?=\s*[=+@-])", "'", printable(cell.text))


def _bound(cell: Cell, side: int) -> str | float:
    return round(cell.interval[side], 4) if cell.interval else ""


def markdown_table(rows: Rows) -> str:
    """The rows under their headings, with nothing in them that Markdown would obey."""

    def escaped(text: str) -> str:
        return _MARKDOWN_SPECIALS.sub(r"\\\g<0>", printable(text))

    lines = [[escaped(cell) for cell in line] for line in _lines(rows)]
    lines.insert(1, ["---"] * len(rows[0]))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def latex_table(rows: Rows) -> str:
    """The rows as a `tabular` that needs no package."""

    def escaped(text: str) -> str:
        text = printable(text).translate(_LATEX)
        # The line break before a row would take a leading [ or * as its own argument.
        return "{}" + text if text.startswith(("[", "*")) else text

    head, *body = (" & ".join(map(escaped, line)) + r" \\" for line in _lines(rows))
    alignment = "l" + "r" * (len(rows[0]) - 1)
    begin = r"\begin{tabular}{" + alignment + "}"
    return "\n".join([begin, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"])


def _lines(rows: Rows) -> list[list[str]]:
    return [list(rows[0]), *(list(row.values()) for row in rows)]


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


def print_table(results: Sequence[Result], form: str = "text") -> None:
    """Print to standard output, as text, csv, markdown or latex."""
    if form == "text":
        _print_text(results)
    elif form == "csv":
        print(spreadsheet(results))
    elif form == "markdown":
        print(markdown_table(table_rows(results)))
    else:
        print(latex_table(table_rows(results)))


def _print_text(results: Sequence[Result]) -> None:
    """As several tables, one under another, where one would be too wide."""
    console = Console()
    limit = console.width if console.is_terminal else max(console.width, _LEAST_WIDTH_IN_A_PIPE)
    rows = [{key: printable(text) for key, text in row.items()} for row in table_rows(results)]
    widths = {
        heading: _COLUMN_GAP + max(len(heading), *(len(row[heading]) for row in rows))
        for heading in rows[0]
    }
    for headings in _split(widths, limit):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for heading in headings:
            table.add_column(Text(printable(heading)))
        for row in rows:
            table.add_row(*(Text(row[heading]) for heading in headings))
        width = max(limit, sum(widths[heading] for heading in headings))
        Console(highlight=False, width=width).print(table, "")
    for note in table_notes(results):
        print(f"* {printable(note)}")


def _split(widths: Mapping[str, int], limit: int) -> list[list[str]]:
    """The headings of each table. `kl` is never parted from the goal rate."""
    tables: list[list[str]] = []
    for heading in list(widths)[1:]:
        fits = tables and sum(widths[each] for each in [*tables[-1], heading]) < limit
        must_stay = tables and heading in (KL.heading, KL_CANDIDATES.heading)
        if not fits and not must_stay:
            tables.append([METHOD.heading])
        tables[-1].append(heading)
    return tables
