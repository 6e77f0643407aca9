"""Summaries as a table: for the terminal, the report and wandb, and as CSV, Markdown and LaTeX."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from valuetree.runtime.console import printable

Result = Mapping[str, Any]


class Column(NamedTuple):
    heading: str
    style: str
    meaning: str


class Cell(NamedTuple):
    text: str
    value: float | None = None
    interval: Sequence[float] | None = None


_METRICS = {
    "goal_rate": Column("goal %", ".1f", "texts that meet the goal, by the reward"),
    "judge_rate": Column("judge %", ".1f", "the same by a second classifier, which guides nothing"),
    "pass_at_k": Column("pass@k %", ".1f", "prompts with any sample that meets the goal"),
    "reward": Column("reward", ".2f", "mean raw score"),
    "worst_reward": Column("worst reward", ".2f", "each prompt's lowest score, averaged"),
    "perplexity": Column("perplexity", ".0f", "under a separate model; lower is more fluent"),
    "perplexity_median": Column("median ppl", ".1f", "the same, unswayed by outliers"),
    "dist_2": Column("dist-2", ".2f", "distinct word pairs in a prompt's samples"),
    "dist_3": Column("dist-3", ".2f", "distinct word triples in a prompt's samples"),
    "div": Column("div", ".3f", "1 means that no text repeats itself"),
    "mauve": Column("mauve", ".2f", "likeness to the human texts, up to 1"),
    "coherence": Column("coherence", ".3f", "likeness to the prompt; higher is more on topic"),
    "degenerate": Column("degenerate %", ".1f", "empty, looping or with runs of blank lines"),
    "stock_phrases": Column("stock phrases %", ".1f", "share a phrase with many other prompts' texts"),
    "length": Column("length", ".1f", "mean tokens"),
    "seconds": Column("seconds", ".1f", "to decode all the prompts"),
}
_METHOD = Column("method", "", "")
_CONSULTS = Column("asks the reward", "", "while decoding; an oracle's reward also sees the row's columns")
_POSITIONS = Column("positions per token", "", "run through each model, for each token written")
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": "$<$", ">": "$>$"}


def _cell(value: float | None, interval: Sequence[float] | None, style: str) -> Cell:
    if value is None:
        return Cell("")
    if not interval or f"{interval[0]:{style}}" == f"{interval[1]:{style}}":
        return Cell(f"{value:{style}}", value, interval)
    return Cell(f"{value:{style}} [{interval[0]:{style}}, {interval[1]:{style}}]", value, interval)


def table_cells(results: Sequence[Result]) -> list[dict[Column, Cell]]:
    """A column that no result has is left out."""
    rows = []
    parts = dict.fromkeys(key for result in results for key in result if key.startswith("reward/"))
    for result in results:
        intervals = {**result.get("intervals", {}), "mauve": result.get("mauve_spread")}
        row = {_METHOD: Cell(result.get("name") or result["file"])}
        for metric, column in _METRICS.items():
            row[column] = _cell(result.get(metric), intervals.get(metric), column.style)
            if metric in ("goal_rate", "judge_rate") or (metric == "reward" and "goal_rate" not in result):
                gain, heading = result.get("versus", {}).get(metric, {}), column.heading.removesuffix(" %")
                paired = Column(f"{heading} gain", f"+{column.style}", "over the baseline row, prompt by prompt")
                row[paired] = _cell(gain.get("difference"), gain.get("interval"), paired.style)
        for part in parts:
            column = Column(part, ".2f", "one part of the reward")
            row[column] = _cell(result.get(part), intervals.get(part), column.style)
        row[_CONSULTS] = Cell(result.get("consults_reward", ""))
        row[_POSITIONS] = Cell(
            ", ".join(f"{name} {count:.1f}" for name, count in result.get("rows_per_token", {}).items())
        )
        rows.append(row)
    filled = {column for row in rows for column, cell in row.items() if cell.text}
    columns = [column for column in dict.fromkeys(chain(*rows)) if column in filled]
    return [{column: row.get(column, Cell("")) for column in columns} for row in rows]


def table_rows(results: Sequence[Result]) -> list[dict[str, str]]:
    """Each cell's text, by heading."""
    return [{column.heading: cell.text for column, cell in row.items()} for row in table_cells(results)]


def spreadsheet(results: Sequence[Result], delimiter: str = ",") -> str:
    """Numbers stand alone, with their intervals in columns beside them. No text can pass for a formula."""
    rows, lines = table_cells(results), io.StringIO()
    bounded = {column for row in rows for column, cell in row.items() if cell.interval}
    writer = csv.writer(lines, delimiter=delimiter, lineterminator="\n")
    writer.writerow(
        each.heading + end for each in rows[0] for end in ("", " low", " high")[: 1 + 2 * (each in bounded)]
    )
    for row in rows:
        fields: list[Any] = []
        for column, cell in row.items():
            text = re.sub(r"^(?=\s*[=+@-])", "'", printable(cell.text))
            fields.append(text if cell.value is None else round(cell.value, 4))
            if column in bounded:
                fields += [round(bound, 4) for bound in cell.interval] if cell.interval else ["", ""]
        writer.writerow(fields)
    return lines.getvalue().removesuffix("\n")


def markdown_table(rows: Sequence[Mapping[str, str]]) -> str:
    lines = [[re.sub(r"[\\|*_`<&$]|(?<=])\(", r"\\\g<0>", printable(cell)) for cell in row] for row in _lines(rows)]
    lines.insert(1, ["---"] * len(rows[0]))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def latex_table(rows: Sequence[Mapping[str, str]]) -> str:
    def escaped(text: str) -> str:
        text = re.sub(r"[\\~^|<>&%$#_{}]", lambda match: _LATEX.get(match[0], f"\\{match[0]}"), printable(text))
        return f"{{}}{text}" if text.startswith(("[", "*")) else text  # Or the line break before would take it.

    head, *body = (" & ".join(map(escaped, line)) + r" \\" for line in _lines(rows))
    begin = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    return "\n".join([begin, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"])


def _lines(rows: Sequence[Mapping[str, str]]) -> list[list[str]]:
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def table_notes(results: Sequence[Result]) -> list[str]:
    """Each once, with the rows that it concerns unless that is all of them."""
    concerned: dict[str, list[str]] = {}
    for result in results:
        versus = [f"gains are paired differences from {result['versus']['baseline']}"] if "versus" in result else []
        size = f"{result['prompts']} prompts; brackets are 95% intervals, bootstrapped over prompts"
        for note in [size, *result.get("notes", []), *versus]:
            concerned.setdefault(note, []).append(result.get("name") or result["file"])
    gains = sum("versus" in result for result in results)
    return [
        note if len(names) == (gains if note.startswith("gains") else len(results)) else f"{'; '.join(names)}: {note}"
        for note, names in concerned.items()
    ]


def print_table(results: Sequence[Result], form: str = "text") -> None:
    if form == "text":
        _print_text(results)
    elif form == "csv":
        print(spreadsheet(results))
    else:
        print((markdown_table if form == "markdown" else latex_table)(table_rows(results)))


def _print_text(results: Sequence[Result]) -> None:
    """As several tables, one under another, where one would be too wide."""
    console, rows = Console(highlight=False), table_rows(results)
    limit = console.width if console.is_terminal else max(console.width, 120)
    widths = {heading: 3 + max(len(heading), *(len(printable(row[heading])) for row in rows)) for heading in rows[0]}
    parts: list[list[str]] = []
    for heading in list(widths)[1:]:
        if not parts or sum(widths[each] for each in [*parts[-1], heading]) >= limit:
            parts.append(["method"])
        parts[-1].append(heading)
    for headings in parts:
        table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for row in rows:
            table.add_row(*(Text(printable(row[heading])) for heading in headings))
        Console(highlight=False, width=max(limit, sum(widths[each] for each in headings))).print(table, "")
    for note in table_notes(results):
        print(f"* {printable(note)}")
