"""A table as LaTeX that needs no package, and that fits the page of an `article`."""

import re
from collections.abc import Sequence

from valuetree.report.columns import ABSENT, AT_MOST, Line, Rows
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
_START = r"\begin{flushleft}\footnotesize\setlength{\tabcolsep}{0.3em}"
_COLUMNS = 4  # Beside the names. LaTeX wraps each cell to its column's share of the line.
_PAGE_LINES = 32
_CELL_CHARACTERS = 12
_UNBROKEN = re.compile(r"[a-z]{0,10}[/:_=-]|[a-z]{1,10}|.{1,5}")  # Each is narrower than a cell.


def latex_lines(rows: Rows, notes: Sequence[str]) -> list[Line]:
    """Several `tabular`s, one under another, if one would be too wide or long; then the notes."""
    name, *others = rows[0]
    lines = [Line(_START)]
    for left in range(0, len(others) or 1, _COLUMNS):
        headings = [name, *others[left : left + _COLUMNS]]
        body = [Line(_row([row[each] for each in headings]), n) for n, row in enumerate(rows)]
        # The report may put the rows in another order, so any of them may be the tallest.
        longest = max(len(row[heading]) for row in rows for heading in headings)
        count = _PAGE_LINES // (longest // _CELL_CHARACTERS + 1) or 1
        for top in range(0, len(rows), count):
            lines += _tabular(headings, body[top : top + count])
    lines += [Line(_escaped(note) + r"\par") for note in notes]
    return [*lines, Line(r"\end{flushleft}")]


def _tabular(headings: Sequence[str], body: Sequence[Line]) -> list[Line]:
    columns = r"p{0.23\linewidth}" + r"p{0.17\linewidth}" * (len(headings) - 1)
    start = Line(r"\begin{tabular}{" + columns + r"}\hline")
    end = Line(r"\hline\end{tabular}\par\medskip")
    return [start, Line(_row(headings) + r"\hline"), *body, end]


def _row(texts: Sequence[str]) -> str:
    return r"\raggedright " + r" & \raggedleft ".join(map(_escaped, texts)) + r" \tabularnewline"


def _escaped(text: str) -> str:
    """With places to break in any word that may be wider than a cell."""
    words = []
    for word in printable(text).split(" "):
        pieces = _UNBROKEN.findall(word) if len(word) > _CELL_CHARACTERS else [word]
        # Two hyphens, as in a flag, would be set as a dash.
        pieces = [piece.translate(_ESCAPES).replace("--", "-{}-") for piece in pieces]
        words.append(r"\allowbreak{}".join(pieces))
    return " ".join(words).replace(ABSENT, "--")
