"""Checks the cells that a user gives, and copies them as they are now."""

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

PLAIN = frozenset((str, int, float, bool, type(None)))


class _PendingTensor(NamedTuple):
    """Stands for a GPU tensor, or for one row of it."""

    tensor: int
    row: int | None = None


class CellCopier:
    """Owns the GPU tensors among one call's cells.

    The thread that logs calls `copy`, `copy_column` and then `start`. The worker's calls `read` and `filled`.
    """

    def __init__(self, owner: str) -> None:
        """`owner` is as in "the table 'samples'"."""
        self._owner = owner
        self._tensors: list[Any] = []
        self._snapshots: list[tuple[ArraySnapshot, list[tuple[int, tuple[int, ...]]]]] = []
        self._arrays: dict[int, Any] = {}
        self.device_bytes = 0

    def copy(self, value: Any, name: str, depth: int = 0) -> Any:
        """As built-in types that share nothing with `value`."""
        if type(value) in PLAIN:
            return value
        if depth > checks.MAX_DEPTH:
            raise TrackerError(f"{self._what(name)} is nested over {checks.MAX_DEPTH} deep: flatten it")
        if isinstance(value, enum.Enum):
            return value.value if type(value.value) is str else value.name
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, Mapping):
            return {str(key): self.copy(item, name, depth + 1) for key, item in value.items()}
        if isinstance(value, Sequence | Set) and not isinstance(value, bytes | bytearray):
            self._check_length(len(value), name)
            if PLAIN.issuperset(map(type, value)):
                return list(value)
            return [self.copy(item, name, depth + 1) for item in value]
        if isinstance(value, np.datetime64 | np.timedelta64):
            return None if np.isnat(value) else str(value)
        if hasattr(value, "tolist") and hasattr(value, "shape"):
            self._check_length(count := math.prod(value.shape), name)
            value = self._local(value, name)
            if device.is_device_tensor(value):
                return self._owe(value, name)
            return self.copy(_only_item(value) if count == 1 else _listed(value), name, depth + 1)
        return self._scalar(value, name)

    def copy_column(self, values: Any, name: str) -> list[Any]:
        if hasattr(values, "tolist") and hasattr(values, "shape"):
            values = self._local(values, name)
            if device.is_device_tensor(values):
                self._check_length(math.prod(values.shape[1:]), name)
                owed = self._owe(values, name)
                return [owed._replace(row=row) for row in range(len(values))]
            is_narrow = math.prod(values.shape[1:]) == 1 and len(values.shape) > 1
            values = _listed(values.reshape(-1) if is_narrow else values)
        return [value if type(value) in PLAIN else self.copy(value, name) for value in values]

    def start(self) -> None:
        """Queues one copy for each device and dtype. Raises `Capturing` during a graph capture."""
        alike = defaultdict(list)
        tensors = self._tensors
        self._tensors = []
        for number, tensor in enumerate(tensors):
            alike[tensor.device, tensor.dtype].append(number)
        for group in alike.values():
            shapes = [(number, tuple(tensors[number].shape)) for number in group]
            self._snapshots.append((ArraySnapshot([tensors[number] for number in group]), shapes))

    def read(self) -> bool:
        """Whether the GPUs have given all. It makes no CUDA call."""
        while self._snapshots:
            snapshot, shapes = self._snapshots[-1]
            values = snapshot.read()
            if values is None:
                return False
            for number, shape in shapes:
                self._arrays[number], values = np.split(values, [math.prod(shape)])
                self._arrays[number] = self._arrays[number].reshape(shape)
            self._snapshots.pop()
        return True

    def filled(self, cell: Any) -> Any:
        """After `read`: a copied cell, with the GPUs' values in it."""
        if not self._arrays:
            return cell
        if isinstance(cell, _PendingTensor):
            array = self._arrays[cell.tensor]
            array = array if cell.row is None else array[cell.row]
            return array.item() if array.size == 1 else array.tolist()
        if isinstance(cell, dict):
            return {key: self.filled(item) for key, item in cell.items()}
        return list(map(self.filled, cell)) if isinstance(cell, list) else cell

    def _owe(self, tensor: Any, name: str) -> _PendingTensor:
        if tensor.is_complex() or tensor.is_sparse:
            raise TrackerError(f"{self._what(name)} is a complex or sparse tensor: pass a real, dense one")
        self._tensors.append(tensor)
        self.device_bytes += 8 * tensor.numel()
        return _PendingTensor(len(self._tensors) - 1)

    def _local(self, value: Any, name: str) -> Any:
        return checks.local_part(value, self._what(name)) if checks.is_dtensor(value) else value

    def _scalar(self, value: Any, name: str) -> Any:
        if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
            return None
        if isinstance(value, numbers.Integral):
            return int(value)
        if isinstance(value, numbers.Number) and hasattr(value, "__float__"):
            return float(value)
        if isinstance(value, datetime.date | datetime.time | datetime.timedelta | os.PathLike | uuid.UUID):
            return str(value)
        raise TrackerError(
            f"{self._what(name)} is the {type(value).__name__} {reprlib.repr(value)}: pass a number, text, "
            "list or tensor. Pictures go to log_image"
        )

    def _check_length(self, count: int, name: str) -> None:
        if count > MAX_CELL_LENGTH:
            raise TrackerError(
                f"{self._what(name)} has {count:,} items, and the limit is {MAX_CELL_LENGTH:,}: "
                "use log_histogram or log_artifact"
            )

    def _what(self, name: str) -> str:
        return f"{name!r} in {self._owner}"


def _holds_times(array: Any) -> bool:
    """NumPy's `tolist` and `item` turn nanoseconds into bare integers."""
    return isinstance(array, np.ndarray) and array.dtype.kind in "mM"


def _listed(array: Any) -> Any:
    return list(array) if _holds_times(array) else array.tolist()


def _only_item(array: Any) -> Any:
    return array.flat[0] if _holds_times(array) else array.item()


# MERGED from rows: Any table that a user may hold, as a list of rows.


MAX_COLUMNS = 1000
_ADDED = "step", "rank"
_FORMS = "pass a list of mappings, a mapping of columns or a DataFrame"

TableRow = dict[Any, Any]


def copied_rows(rows: Any, key: str, cells: CellCopier) -> list[TableRow]:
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


def column_names(rows: Sequence[TableRow], key: str) -> dict[Any, str]:
    """What each column is stored as. `step` becomes `step_`, and so `step_` becomes `step__`, in any call."""
    given: TableRow = {}
    for row in rows:
        given.update(row)
    if len(given) > MAX_COLUMNS:
        raise TrackerError(
            f"the table {key!r} has {len(given):,} columns, and the limit is {MAX_COLUMNS:,}: "
            "put them in a list, or make rows of them"
        )
    names = {}
    taken = set[str]()
    for column in sorted(given, key=lambda column: not isinstance(column, str)):  # "1" goes before 1
        name = checked_key(str(column), f"column name in the table {key!r}")
        name += "_" * (name.rstrip("_") in _ADDED)
        while name in taken:
            name += "_"
        names[column] = name
        taken.add(name)
    return names


def _columns_of_frame(frame: Any, key: str) -> TableRow:
    if not frame.columns.is_unique:
        raise TrackerError(f"the table {key!r} has two columns of one name: rename one of them")
    # An index with a name is data, as after groupby.
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    return dict(frame.items())


def _of_columns(columns: Mapping[Any, Any], key: str, cells: CellCopier) -> list[TableRow]:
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
