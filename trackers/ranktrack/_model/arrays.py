"""Sorts, groups and compares the rows of data that is kept as one NumPy array for each column.

A `Columns` is a sequence of equally long arrays, or a two-dimensional array whose first axis is the column.
"Row" always means the items at one index of all those arrays.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indexes = NDArray[np.intp]
Mask = NDArray[np.bool_]
Columns = Sequence[NDArray[Any]] | NDArray[Any]

_MANY_ROWS = 5000  # Above this many rows, it pays to try grouping without a sort.


def changes(columns: Columns) -> Mask:
    """Mark the first row, and each row that differs from the one before it."""
    differs = np.ones(len(columns[0]), bool)
    if isinstance(columns, np.ndarray):
        differs[1:] = (columns[:, 1:] != columns[:, :-1]).any(0)
        return differs
    np.not_equal(columns[0][1:], columns[0][:-1], out=differs[1:])
    for column in columns[1:]:
        differs[1:] |= column[1:] != column[:-1]
    return differs


def starts_of(*columns: NDArray[Any]) -> Indexes:
    """Return where each series of equal rows begins. For [7, 7, 3, 7] that is [0, 2, 3]."""
    return changes(columns).nonzero()[0]


def lengths_of(starts: Indexes, end: int) -> Indexes:
    """Return the lengths of the series that begin at `starts`. The last one goes up to `end`."""
    ends: Indexes = np.append(starts[1:], end)
    return ends - starts


def flat_indexes(rows: Indexes, width: int) -> Indexes:
    """Return the indexes of these rows' cells in a flattened matrix. `ufunc.at` is quick only on those."""
    return (rows[:, None] * width + np.arange(width)).ravel()


def is_last(*columns: NDArray[Any]) -> Mask:
    """Mark the last row of each series of equal rows."""
    return np.roll(changes(columns), -1)


def sort_order(columns: Columns) -> Indexes:
    """Return the stable order of rows of whole numbers: by the first column, and then by each next one."""
    if not len(columns[0]):
        return np.arange(0)
    varying = []
    for column in columns[::-1]:  # `lexsort` takes the most significant column last.
        low = column.min()
        high = column.max()
        if low != high:  # NumPy sorts 16-bit numbers in linear time, so those are used if they fit.
            varying.append((column - low).astype(np.uint16) if high - low < 1 << 16 else column)
    return np.lexsort(varying) if varying else np.arange(len(columns[0]))


def groups(columns: Columns) -> tuple[Indexes, Indexes]:
    """Number the distinct rows in sorted order. Returns each group's first row, and each row's group.

    For the one column [7, 7, 3, 7] that is [2, 0] and [1, 1, 0, 1].
    """
    if len(columns[0]) > _MANY_ROWS:
        found = _groups_without_sorting(columns)
        if found:
            return found
    order = sort_order(columns)
    is_first = changes([column[order] for column in columns])
    numbers = np.empty_like(order)
    numbers[order] = is_first.cumsum() - 1
    return order[is_first], numbers


def precedes(left: Columns, right: Columns) -> Mask:
    """Mark the rows of `left` that come before the same row of `right`, as Python compares tuples."""
    result: Mask = left[-1] < right[-1]
    for ours, theirs in zip(left[-2::-1], right[-2::-1], strict=True):
        result = np.where(ours == theirs, result, ours < theirs)
    return result


def lowest(columns: Floats) -> Floats:
    """Return the row that precedes all others, as columns of length 1."""
    if (columns == columns[:, :1]).all():
        return columns[:, :1]
    for index in range(len(columns)):
        columns = columns.compress(columns[index] == columns[index].min(), axis=1)
    return columns[:, :1]


def highest(columns: Floats) -> Floats:
    """Return the row that all others precede, as columns of length 1."""
    return -lowest(-columns)


def is_among(values: Floats, ascending: Floats) -> Mask:
    """Do what `np.isin` does, which would first spend 0.1 s importing `numpy.ma`."""
    found: Mask = ascending.take(ascending.searchsorted(values), mode="clip") == values
    return found


def widened(table: NDArray[Any], size: int, fill: Any) -> NDArray[Any]:
    """Return `table`, or a copy whose last axis has at least `size` items. The new ones hold `fill`.

    The size at least doubles, so that repeated growth takes linear time.
    """
    have = table.shape[-1]
    if have >= size:
        return table
    wider = np.full((*table.shape[:-1], max(size, 2 * have)), fill, table.dtype)
    wider[..., :have] = table
    return wider


def _groups_without_sorting(columns: Columns) -> tuple[Indexes, Indexes] | None:
    """Do what `groups` does in linear time, or return None.

    It works if only the last column varies, and within a narrow range, as the steps of many ranks do.
    """
    last = columns[-1]
    low = columns[-1].min()
    if last.max() - low > len(last) or any(column.min() != column.max() for column in columns[:-1]):
        return None
    offsets = (last - low).astype(np.intp)
    firsts = np.full(int(last.max() - low) + 1, len(last))
    np.minimum.at(firsts, offsets, np.arange(len(last)))
    is_present = firsts < len(last)
    return firsts[is_present], (is_present.cumsum() - 1)[offsets]
