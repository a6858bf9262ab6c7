"""Copies any table that a user may hold into a list of rows of built-in types.

`copied_rows` accepts the forms of a table, and `column_names` decides what its columns are called.
`CellCopier` copies single cells, also for summaries and captions. The worker later masks the copies and cuts
them to size, by `_model/cells.py`.
"""

from __future__ import annotations

import datetime
import enum
import math
import numbers
import os
import reprlib
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from ranktrack._model.cells import MAX_CELL_LENGTH
from ranktrack._model.records import TrackerError
from ranktrack._model.text import checked_key
from ranktrack._worker import checks, device
from ranktrack._worker.device import ArraySnapshot

MAX_COLUMNS = 1000
"""A table with more columns is almost certainly transposed by mistake."""
_IMMUTABLE = frozenset((str, int, float, bool, type(None)))  # Cells of these types need no copy.
_RESERVED_COLUMNS = "step", "rank"  # ranktrack adds these to every row.
_ACCEPTED_FORMS = "pass a list of mappings, a mapping of columns or a DataFrame"

TableRow = dict[Any, Any]


def copied_rows(table: Any, key: str, cells: CellCopier) -> list[TableRow]:
    """Copy a list of mappings, a mapping of columns or a data frame, without importing its library."""
    if hasattr(table, "to_dicts"):  # Polars
        table = table.to_dicts()
    elif hasattr(table, "to_pylist"):  # Arrow
        table = table.to_pylist()
    elif hasattr(table, "columns") and hasattr(table, "reset_index"):  # pandas
        table = _columns_of_frame(table, key)
    if isinstance(table, Mapping):
        return _rows_of_columns(table, key, cells)
    if not isinstance(table, Iterable) or isinstance(table, str | bytes):
        raise TrackerError(
            f"the table {key!r} is the {type(table).__name__} {reprlib.repr(table)}: {_ACCEPTED_FORMS}"
        )
    copies = []
    for row in table:
        if type(row) is not dict and not isinstance(row, Mapping):  # The first test is the quicker.
            raise TrackerError(f"a row of the table {key!r} is a {type(row).__name__}: {_ACCEPTED_FORMS}")
        if _IMMUTABLE.issuperset(map(type, row.values())):
            copies.append(dict(row))
        else:
            copies.append({name: cells.copy(row[name], name) for name in row})
    return copies


def column_names(rows: Sequence[TableRow], key: str) -> dict[Any, str]:
    """Return the name under which each column is stored.

    A reserved name gets an underscore, so `step` becomes `step_`. Likewise `step_` becomes `step__`, even in
    a call that has no `step`, so that a column has the same name in every call.
    """
    given: TableRow = {}
    for row in rows:
        given.update(row)
    if len(given) > MAX_COLUMNS:
        raise TrackerError(
            f"the table {key!r} has {len(given):,} columns, and the limit is {MAX_COLUMNS:,}: "
            "put them in a list, or make rows of them"
        )
    names = {}
    taken: set[str] = set()
    # Text comes first, so that of the columns "1" and 1, the former keeps its name.
    for column in sorted(given, key=lambda column: not isinstance(column, str)):
        name = checked_key(str(column), f"column name in the table {key!r}")
        if name.rstrip("_") in _RESERVED_COLUMNS:
            name += "_"
        while name in taken:
            name += "_"
        names[column] = name
        taken.add(name)
    return names


def is_column(value: Any) -> bool:
    """Return whether `value` holds a cell for each row, and is not one cell."""
    if hasattr(value, "shape"):
        return len(value.shape) > 0
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | bytearray | Mapping)


def _columns_of_frame(frame: Any, key: str) -> dict[Any, Any]:
    if not frame.columns.is_unique:
        raise TrackerError(f"the table {key!r} has two columns of one name: rename one of them")
    # An index with a name is data, as after groupby.
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    return dict(frame.items())


def _rows_of_columns(columns: Mapping[Any, Any], key: str, cells: CellCopier) -> list[TableRow]:
    """Transpose columns. A single value is repeated in every row, and single values alone make one row."""
    long = {name: cells.copy_column(values, name) for name, values in columns.items() if is_column(values)}
    lengths = {len(values): name for name, values in long.items()}
    if len(lengths) > 1:
        found = " and ".join(f"{name!r} has {length}" for length, name in list(lengths.items())[:2])
        raise TrackerError(f"the columns of the table {key!r} must be equally long, but {found} values")
    length = next(iter(lengths), 1)
    full = [long[name] if name in long else [cells.copy(columns[name], name)] * length for name in columns]
    return [dict(zip(columns, row, strict=True)) for row in zip(*full, strict=True)]


class _TensorInTransit(NamedTuple):
    """Stands in a copied cell for a GPU tensor, or for one row of it, until the values have arrived."""

    number: int
    row: int | None = None


class CellCopier:
    """Copies the cells of one call, and owns the copies of its GPU tensors while they are under way.

    The thread that logs calls `copy` or `copy_column` for each cell, and then `start`. The worker's thread
    calls `read` until it returns True, and then `filled` for each copied cell.
    """

    def __init__(self, owner: str) -> None:
        """`owner` says in errors what the cells belong to, as in "the table 'samples'"."""
        self.device_bytes = 0
        """An estimate of what the GPU tensors will take on the host."""
        self._owner = owner
        # A GPU tensor is known by its number, and moves through these three in turn.
        self._tensors: list[Any] = []
        self._snapshots: list[tuple[ArraySnapshot, list[tuple[int, tuple[int, ...]]]]] = []
        self._arrays: dict[int, Any] = {}

    def copy(self, value: Any, name: str, depth: int = 0) -> Any:
        """Copy a cell of the column `name` into built-in types that share nothing with `value`."""
        if type(value) in _IMMUTABLE:
            return value
        if depth > checks.MAX_DEPTH:
            raise TrackerError(f"{self._describe(name)} is nested over {checks.MAX_DEPTH} deep: flatten it")
        if isinstance(value, enum.Enum):
            return value.value if type(value.value) is str else value.name
        if isinstance(value, str):
            return str.__str__(value)  # This gives a plain `str`, whatever a subclass overrides.
        if isinstance(value, Mapping):
            return {str(key): self.copy(item, name, depth + 1) for key, item in value.items()}
        if isinstance(value, Sequence | Set) and not isinstance(value, bytes | bytearray):
            self._check_length(len(value), name)
            if _IMMUTABLE.issuperset(map(type, value)):
                return list(value)
            return [self.copy(item, name, depth + 1) for item in value]
        if isinstance(value, np.datetime64 | np.timedelta64):
            return None if np.isnat(value) else str(value)
        if _is_array(value):
            count = math.prod(value.shape)
            self._check_length(count, name)
            value = self._local_part(value, name)
            if device.is_device_tensor(value):
                return self._add_tensor(value, name)
            return self.copy(_only_item(value) if count == 1 else _to_list(value), name, depth + 1)
        return self._copy_scalar(value, name)

    def copy_column(self, values: Any, name: str) -> list[Any]:
        """Copy a cell for each row. An array is converted in one go, and a GPU tensor is copied once."""
        if _is_array(values):
            values = self._local_part(values, name)
            cell_length = math.prod(values.shape[1:])
            if device.is_device_tensor(values):
                self._check_length(cell_length, name)
                pending = self._add_tensor(values, name)
                return [pending._replace(row=row) for row in range(len(values))]
            if cell_length == 1 and len(values.shape) > 1:
                values = values.reshape(-1)
            values = _to_list(values)
        return [value if type(value) in _IMMUTABLE else self.copy(value, name) for value in values]

    def start(self) -> None:
        """Queue one copy to the host for each device and dtype. It may raise `GraphIsCapturing`."""
        tensors = self._tensors
        self._tensors = []
        groups = defaultdict(list)
        for number, tensor in enumerate(tensors):
            groups[tensor.device, tensor.dtype].append(number)
        for group in groups.values():
            shapes = [(number, tuple(tensors[number].shape)) for number in group]
            self._snapshots.append((ArraySnapshot([tensors[number] for number in group]), shapes))

    def read(self) -> bool:
        """Return whether the values of all GPU tensors have arrived. It makes no CUDA call."""
        while self._snapshots:
            snapshot, shapes = self._snapshots[-1]
            rest = snapshot.read()
            if rest is None:
                return False
            for number, shape in shapes:
                flat, rest = np.split(rest, [math.prod(shape)])
                self._arrays[number] = flat.reshape(shape)
            self._snapshots.pop()
        return True

    def filled(self, cell: Any) -> Any:
        """Return a copied cell with the values of its GPU tensors in it. `read` must have returned True."""
        if not self._arrays:
            return cell
        if isinstance(cell, _TensorInTransit):
            array = self._arrays[cell.number]
            if cell.row is not None:
                array = array[cell.row]
            return array.item() if array.size == 1 else array.tolist()
        if isinstance(cell, dict):
            return {key: self.filled(item) for key, item in cell.items()}
        return list(map(self.filled, cell)) if isinstance(cell, list) else cell

    def _add_tensor(self, tensor: Any, name: str) -> _TensorInTransit:
        if tensor.is_complex() or tensor.is_sparse:
            raise TrackerError(
                f"{self._describe(name)} is a complex or sparse tensor: pass a real, dense one"
            )
        self._tensors.append(tensor)
        self.device_bytes += 8 * tensor.numel()  # No real dtype has more than eight bytes.
        return _TensorInTransit(len(self._tensors) - 1)

    def _local_part(self, value: Any, name: str) -> Any:
        return checks.local_part(value, self._describe(name)) if checks.is_dtensor(value) else value

    def _copy_scalar(self, value: Any, name: str) -> Any:
        if type(value).__name__ in ("NAType", "NaTType"):  # These are pandas' missing values.
            return None
        if isinstance(value, numbers.Integral):
            return int(value)
        if isinstance(value, numbers.Number) and hasattr(value, "__float__"):
            return float(value)
        if isinstance(value, datetime.date | datetime.time | datetime.timedelta | os.PathLike | uuid.UUID):
            return str(value)
        raise TrackerError(
            f"{self._describe(name)} is the {type(value).__name__} {reprlib.repr(value)}: pass a number, "
            "text, list or tensor. Pictures go to log_image"
        )

    def _check_length(self, count: int, name: str) -> None:
        if count > MAX_CELL_LENGTH:
            raise TrackerError(
                f"{self._describe(name)} has {count:,} items, and the limit is {MAX_CELL_LENGTH:,}: "
                "use log_histogram or log_artifact"
            )

    def _describe(self, name: str) -> str:
        return f"{name!r} in {self._owner}"


def _is_array(value: Any) -> bool:
    """Recognise the arrays, tensors and series of any library."""
    return hasattr(value, "tolist") and hasattr(value, "shape")


def _holds_times(array: Any) -> bool:
    """Recognise dates and durations, which NumPy's `tolist` and `item` would turn into bare nanoseconds."""
    return isinstance(array, np.ndarray) and array.dtype.kind in "mM"


def _to_list(array: Any) -> Any:
    return list(array) if _holds_times(array) else array.tolist()


def _only_item(array: Any) -> Any:
    return array.flat[0] if _holds_times(array) else array.item()
