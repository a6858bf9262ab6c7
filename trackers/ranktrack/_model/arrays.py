"""Sorting and grouping for tables that are kept as one NumPy array per column."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indexes = NDArray[np.intp]
Mask = NDArray[np.bool_]
Columns = Sequence[NDArray[Any]] | NDArray[Any]

_MANY_ROWS = 5000


def changes(columns: Columns) -> Mask:
    """True for the first row, and for each that differs from the row before it."""
    differs = np.ones(len(columns[0]), bool)
    if isinstance(columns, np.ndarray):
        differs[1:] = (columns[:, 1:] != columns[:, :-1]).any(0)
        return differs
    np.not_equal(columns[0][1:], columns[0][:-1], out=differs[1:])
    for column in columns[1:]:
        differs[1:] |= column[1:] != column[:-1]
    return differs


def starts_of(*columns: NDArray[Any]) -> Indexes:
    """Where each stretch of equal rows begins."""
    return changes(columns).nonzero()[0]


def lengths_of(starts: Indexes, end: int) -> Indexes:
    """Of the stretches that begin at `starts`. The last one goes up to `end`."""
    ends: Indexes = np.append(starts[1:], end)
    return ends - starts


def flat_indexes(rows: Indexes, width: int) -> Indexes:
    """Where the cells of these rows are in the flattened table. `ufunc.at` is quick in one dimension only."""
    return (rows[:, None] * width + np.arange(width)).ravel()


def is_last(*columns: NDArray[Any]) -> Mask:
    """Whether each row is the last of a stretch of equal ones."""
    return np.roll(changes(columns), -1)


def sort_order(columns: Columns) -> Indexes:
    """A stable order of rows of whole numbers, by the first column and then by each next one."""
    varying = []
    for column in columns[::-1] if len(columns[0]) else ():
        low = column.min()
        high = column.max()
        if low != high:  # as 16 bits if they fit, which NumPy sorts in linear time
            varying.append((column - low).astype(np.uint16) if high - low < 1 << 16 else column)
    return np.lexsort(varying) if varying else np.arange(len(columns[0]))


def groups(columns: Columns) -> tuple[Indexes, Indexes]:
    """Numbers the distinct rows in sorted order. Gives each one's first row, and each row's number."""
    if len(columns[0]) > _MANY_ROWS and (found := _groups_without_sorting(columns)):
        return found
    order = sort_order(columns)
    is_first = changes([column[order] for column in columns])
    numbers = np.empty_like(order)
    numbers[order] = is_first.cumsum() - 1
    return order[is_first], numbers


def precedes(left: Columns, right: Columns) -> Mask:
    """Compares row with row, as Python compares tuples."""
    result: Mask = left[-1] < right[-1]
    for ours, theirs in zip(left[-2::-1], right[-2::-1], strict=True):
        result = np.where(ours == theirs, result, ours < theirs)
    return result


def lowest(columns: Floats) -> Floats:
    """The row that precedes all others, as a table of one row."""
    if (columns == columns[:, :1]).all():
        return columns[:, :1]
    for index in range(len(columns)):
        columns = columns.compress(columns[index] == columns[index].min(), axis=1)
    return columns[:, :1]


def highest(columns: Floats) -> Floats:
    return -lowest(-columns)


def is_among(values: Floats, ascending: Floats) -> Mask:
    """As `np.isin`, which would first spend 0.1 s importing `numpy.ma`."""
    found: Mask = ascending.take(ascending.searchsorted(values), mode="clip") == values
    return found


def widened(table: NDArray[Any], size: int, fill: Any) -> NDArray[Any]:
    """`table` with at least `size` places along its last axis. New ones hold `fill`."""
    have = table.shape[-1]
    if have >= size:
        return table
    wider = np.full((*table.shape[:-1], max(size, 2 * have)), fill, table.dtype)
    wider[..., :have] = table
    return wider


def _groups_without_sorting(columns: Columns) -> tuple[Indexes, Indexes] | None:
    """If only the last column varies, and within a narrow range, as the steps of many ranks do."""
    last = columns[-1]
    low = columns[-1].min()
    if last.max() - low > len(last) or any(column.min() != column.max() for column in columns[:-1]):
        return None
    offsets = (last - low).astype(np.intp)
    firsts = np.full(int(last.max() - low) + 1, len(last))
    np.minimum.at(firsts, offsets, np.arange(len(last)))
    is_present = firsts < len(last)
    return firsts[is_present], (is_present.cumsum() - 1)[offsets]
