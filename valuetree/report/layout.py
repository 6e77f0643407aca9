"""What the table's forms share: its rows and lines, and its division where it is too wide."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

Rows = Sequence[Mapping[str, str]]
"""Each cell's text, by heading."""


class Line(NamedTuple):
    """A line of a written table. The report copies the rows in the order that it shows them."""

    text: str
    row: int | None = None
    """The row whose cells it holds, if any."""


def joined(lines: Sequence[Line]) -> str:
    """The lines as one text."""
    return "\n".join(line.text for line in lines)


def split_columns(
    widths: Mapping[str, float], limit: float, attached: Collection[str] = ()
) -> list[list[str]]:
    """The headings of each table. All repeat the first, and none starts at an `attached` one."""
    first, *others = widths
    tables = [[first]]
    for heading in others:
        fits = sum(widths[each] for each in [*tables[-1], heading]) < limit
        if not fits and heading not in attached and len(tables[-1]) > 1:
            tables.append([first])
        tables[-1].append(heading)
    return tables
