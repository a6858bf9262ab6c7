"""Any table that a user may hold, as a list of rows."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ranktrack._model.records import TrackerError
from ranktrack._model.text import checked_key
from ranktrack._worker.cells import PLAIN, Cells

MAX_COLUMNS = 1000
_ADDED = "step", "rank"
_FORMS = "pass a list of mappings, a mapping of columns or a DataFrame"

Row = dict[Any, Any]


def copied_rows(rows: Any, key: str, cells: Cells) -> list[Row]:
    if hasattr(rows, "to_dicts"):  # Polars
        rows = rows.to_dicts()
    elif hasattr(rows, "to_pylist"):  # Arrow
        rows = rows.to_pylist()
    elif hasattr(rows, "columns") and hasattr(rows, "reset_index"):  # pandas
        rows = _columns_of_frame(rows, key)
    if isinstance(rows, Mapping):
        return _of_columns(rows, key, cells)
    if not isinstance(rows, Iterable) or isinstance(rows, str | bytes):
        raise TrackerError(f"the table {key!r} is the {type(rows).__name__} {reprlib.repr(rows)}: {_FORMS}")
    copies = []
    for row in rows:
        if type(row) is not dict and not isinstance(row, Mapping):
            raise TrackerError(f"a row of the table {key!r} is a {type(row).__name__}: {_FORMS}")
        is_plain = PLAIN.issuperset(map(type, row.values()))
        copies.append(dict(row) if is_plain else {name: cells.copy(row[name], name) for name in row})
    return copies


def column_names(rows: Sequence[Row], key: str) -> dict[Any, str]:
    """What each column is stored as. `step` becomes `step_`, and so `step_` becomes `step__`, in any call."""
    given: Row = {}
    for row in rows:
        given.update(row)
    if len(given) > MAX_COLUMNS:
        raise TrackerError(
            f"the table {key!r} has {len(given):,} columns, and the limit is {MAX_COLUMNS:,}: "
            "put them in a list, or make rows of them"
        )
    names, taken = {}, set[str]()
    for column in sorted(given, key=lambda column: not isinstance(column, str)):  # "1" goes before 1
        name = checked_key(str(column), f"column name in the table {key!r}")
        name += "_" * (name.rstrip("_") in _ADDED)
        while name in taken:
            name += "_"
        names[column] = name
        taken.add(name)
    return names


def _columns_of_frame(frame: Any, key: str) -> Row:
    if not frame.columns.is_unique:
        raise TrackerError(f"the table {key!r} has two columns of one name: rename one of them")
    # An index with a name is data, as after groupby.
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    return dict(frame.items())


def _of_columns(columns: Mapping[Any, Any], key: str, cells: Cells) -> list[Row]:
    """A single value is repeated in every row, and single values alone are one row."""
    long = {name: cells.copy_column(values, name) for name, values in columns.items() if is_column(values)}
    lengths = {len(values): name for name, values in long.items()}
    if len(lengths) > 1:
        found = " and ".join(f"{name!r} has {length}" for length, name in list(lengths.items())[:2])
        raise TrackerError(f"the columns of the table {key!r} must be equally long, but {found} values")
    length = next(iter(lengths), 1)
    full = [long[name] if name in long else [cells.copy(columns[name], name)] * length for name in columns]
    return [dict(zip(columns, row, strict=True)) for row in zip(*full, strict=True)]


def is_column(value: Any) -> bool:
    if hasattr(value, "shape"):
        return len(value.shape) > 0
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | bytearray | Mapping)
