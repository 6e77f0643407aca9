"""Rows, and the names of their columns."""

from collections.abc import Iterable, Mapping
from typing import Any

from valuetree.data.chats import is_chat
from valuetree.errors import ValuetreeError

Record = tuple[str, dict[str, Any]]
"""Where a row stands, for messages, and its fields."""


def plain_name(name: object) -> str:
    """`Prompt ` and `prompt` are one column."""
    return "_".join(str(name).lower().replace("-", " ").split())


def by_plain_name(row: Mapping[Any, Any]) -> dict[str, Any]:
    """A row's fields, to be looked up however their names are spelt."""
    return {plain_name(key): value for key, value in row.items()}


def cell(record: Record, name: str) -> Any:
    """What a row holds under a plain name, or None if that is missing or blank."""
    where, row = record
    values = [value for key, value in row.items() if plain_name(key) == name] or [None]
    if len(values) > 1:
        raise ValuetreeError(f"{where}: two columns are named {name}; rename one")
    return values[0] if values[0] == values[0] else None  # pandas writes a blank as NaN.


def with_nested(row: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """The row, with a column for each name like `doc.choices.0.text` that leads to a value."""
    fields = by_plain_name(row)
    paths = [name for name in names if "." in name and name not in fields]
    found = {path: _follow(row, path) for path in paths}
    return row | {path: value for path, value in found.items() if value is not None}


def _follow(value: Any, path: str) -> Any:
    for step in path.split("."):
        if isinstance(value, list):
            value = dict(enumerate(value))
        if not isinstance(value, dict):
            return None
        value = by_plain_name(value).get(step)
    return value


def rows_of_columns(table: Mapping[Any, Any]) -> list[dict[str, Any]] | None:
    """The rows of a dict of equally long columns, or None if the dict is not that.

    A column is a list, or a dict from row numbers to cells, as pandas writes it.
    """
    values = list(table.values())
    if all(_is_numbered(each) and each.keys() == values[0].keys() for each in values):
        values = [[each[number] for number in values[0]] for each in values]
    if not values or not all(isinstance(each, list) and not is_chat(each) for each in values):
        return None
    turns = by_plain_name(table).get("turns")
    is_mt_bench_row = isinstance(turns, list) and any(isinstance(turn, str) for turn in turns)
    if is_mt_bench_row or len(set(map(len, values))) > 1:
        return None
    return [dict(zip(table, cells, strict=True)) for cells in zip(*values, strict=True)]


def _is_numbered(column: Any) -> bool:
    return isinstance(column, dict) and all(str(key).isdigit() for key in column)
