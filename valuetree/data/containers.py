"""Rows from Python's usual containers. They are known by their methods, so none is imported."""

from collections.abc import Iterable, Mapping
from typing import Any

from valuetree.data.columns import rows_of_columns
from valuetree.errors import ValuetreeError


def listed(items: Any) -> list[Any]:
    """The items of a list, array or Series, or the rows of a table, as plain Python values.

    A table is a data set, a dict of columns, a pandas or Polars DataFrame, or an Arrow table. A
    single text, or a dict that is a single row, is a list of one.
    """
    if isinstance(items, str):
        return [items]
    if isinstance(items, Mapping):
        return _rows_of_mapping(items)
    if hasattr(items, "notna"):  # pandas has several markers for a missing value.
        items = items.astype(object).where(items.notna(), None)
    if hasattr(items, "iterrows"):
        if not items.columns.is_unique:
            raise ValuetreeError("two columns of the DataFrame have the same name: rename one")
        items = items.to_dict("records")
    elif hasattr(items, "to_dicts"):
        items = items.to_dicts()
    elif hasattr(items, "to_pylist"):
        items = items.to_pylist()
    if isinstance(items, bytes) or not _iterates(items):
        raise ValuetreeError(f"expected a list, a table or a path, and got {items!r:.60}")
    return [_plain(item) for item in items]


def _iterates(items: Any) -> bool:
    return isinstance(items, Iterable) or hasattr(items, "__getitem__")


def _rows_of_mapping(table: Mapping[Any, Any]) -> list[Any]:
    if table and all(hasattr(each, "column_names") for each in table.values()):
        splits = ", ".join(map(repr, table))
        raise ValuetreeError(f"the data set has the splits {splits}: pass one of them")
    columns = {
        name: listed(value) if _is_column(value) else _plain(value) for name, value in table.items()
    }
    rows = rows_of_columns(columns)
    return [columns] if rows is None else rows


def _is_column(value: Any) -> bool:
    is_cell = isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", None) == 0
    return isinstance(value, Iterable) and not is_cell


def _plain(value: Any) -> Any:
    """Arrays, numpy's scalars and other mappings become lists, numbers and dicts, at any depth."""
    if hasattr(value, "iloc") and not hasattr(value, "iterrows"):  # A DataFrame's row.
        value = value.to_dict()
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    return [_plain(each) for each in value] if isinstance(value, list) else value
