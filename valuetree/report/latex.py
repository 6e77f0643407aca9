"""A table as LaTeX that needs no package, and that fits the page of an `article`.

Widths are in ems, and are upper bounds for Computer Modern.
"""

import re
from collections.abc import Sequence
from math import ceil

from valuetree.report.columns import ABSENT, AT_MOST
from valuetree.report.layout import Line, Rows, split_columns
from valuetree.runtime.console import printable

_ESCAPES = str.maketrans(
    {
        **{special: f"\\{special}" for special in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "|": r"\textbar{}",
        '"': "''",
        "<": "$<$",
        ">": "$>$",
        AT_MOST: r"$\leq$",
    }
)
_WIDTHS = {
    **dict.fromkeys("abdghknopquvxy", 0.56),
    **dict.fromkeys("0123456789cez/_", 0.5),
    **dict.fromkeys("fjrst()-", 0.4),
    **dict.fromkeys("il.,:;[] ", 0.34),
    **dict.fromkeys("mw%+=", 0.84),
}
_WIDEST_CHARACTER = 1.1
_PAGE_WIDTH = 38  # In \footnotesize, whether the article is set in 10, 11 or 12 points.
_PAGE_LINES = 40
_CELL_WIDTH = 11
_COLUMN_GAP = 1
_UNBROKEN = re.compile(r"[^/:_=]{0,8}[/:_=]|[^/:_=]{1,9}")  # Each is narrower than a cell.


def latex_lines(rows: Rows, notes: Sequence[str]) -> list[Line]:
    """Several `tabular`s, one under another, if one would be too wide or long; then the notes."""
    widths = {}
    for heading in rows[0]:
        widest = max(map(_width, [heading, *(row[heading] for row in rows)]))
        widths[heading] = _COLUMN_GAP + min(widest, _CELL_WIDTH)
    lines = [
        Line(r"\begin{flushleft}\footnotesize"),
        Line(r"\setlength{\tabcolsep}{" + f"{_COLUMN_GAP / 2}em}}"),
    ]
    for headings in split_columns(widths, _PAGE_WIDTH):
        # The report may put the rows in another order, so any of them may be the tallest.
        tallest = max(_height(row[heading]) for row in rows for heading in headings)
        count = max(1, (_PAGE_LINES - max(map(_height, headings))) // tallest)
        for first in range(0, len(rows), count):
            lines += _tabular(rows, range(len(rows))[first : first + count], headings)
    lines += [Line(_escaped(note, _PAGE_WIDTH) + r"\par") for note in notes]
    return [*lines, Line(r"\end{flushleft}")]


def _tabular(rows: Rows, numbers: range, headings: Sequence[str]) -> list[Line]:
    alignment = "l" + "r" * (len(headings) - 1)
    body = [Line(_row([rows[number][each] for each in headings]), number) for number in numbers]
    return [
        Line(r"\begin{tabular}{" + alignment + "}"),
        Line(r"\hline"),
        Line(_row(headings)),
        Line(r"\hline"),
        *body,
        Line(r"\hline"),
        Line(r"\end{tabular}\par\medskip"),
    ]


def _row(texts: Sequence[str]) -> str:
    cells = []
    for number, text in enumerate(texts):
        cell = _escaped(text, _CELL_WIDTH)
        if _width(text) > _CELL_WIDTH:
            ragged = r"\raggedleft" if number else r"\raggedright"
            cell = rf"\parbox[t]{{{_CELL_WIDTH}em}}{{{ragged} {cell}\strut}}"
        cells.append(cell)
    line = " & ".join(cells) + r" \\"
    # The line break before a row would take a leading [ or * as its own argument.
    return "{}" + line if line.startswith(("[", "*")) else line


def _width(text: str) -> float:
    return sum(_WIDTHS.get(character, _WIDEST_CHARACTER) for character in printable(text))


def _height(text: str) -> int:
    """The most lines that it can take in a cell. Any two of them hold more than a cell's width."""
    return 1 if _width(text) <= _CELL_WIDTH else ceil(2 * _width(text) / _CELL_WIDTH)


def _escaped(text: str, room: float) -> str:
    """With places to break in any word that is wider than the room."""
    words = []
    for word in printable(text).split(" "):
        pieces = _UNBROKEN.findall(word) if _width(word) > room else [word]
        # Two hyphens, as in a flag, would be set as a dash.
        pieces = [piece.translate(_ESCAPES).replace("--", "-{}-") for piece in pieces]
        words.append(r"\allowbreak{}".join(pieces))
    return " ".join(words).replace(ABSENT, "--")
