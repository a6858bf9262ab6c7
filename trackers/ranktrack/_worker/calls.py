"""Many `log_metrics` calls as arrays, so that all further work is done by NumPy whatever their keys."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ranktrack._model.aggregations import AGGREGATIONS, Reduce
from ranktrack._model.arrays import Floats, Indexes

REDUCTIONS = tuple(AGGREGATIONS)
HEAD = 3
"""A packed row is float64: the step, the time and the weight, and then the values."""
_ROW_START = -1


class Calls(NamedTuple):
    step: Floats
    """One for each call, as are the next four. NaN if none was given."""
    time: Floats
    weight: Floats
    layout: Indexes
    reduction: Indexes
    """A place in `REDUCTIONS`."""
    call: Indexes
    """One for each value, as are the next two: which call it came in."""
    key: Indexes
    value: Floats

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes + 128 for column in self)


def row_codes(layout: int, reduce: Reduce, keys: Sequence[int]) -> bytes:
    """An int32 for each number in a packed row, by which `unpack` tells what it is."""
    return struct.pack(f"<{HEAD + len(keys)}i", _ROW_START, layout, REDUCTIONS.index(reduce), *keys)


def unpack(joined_codes: bytes, joined_rows: bytes) -> Calls:
    codes, numbers = np.frombuffer(joined_codes, "<i4").astype(np.intp), np.frombuffer(joined_rows, "<f8")
    is_value = codes != _ROW_START
    starts = np.flatnonzero(~is_value)
    is_value[starts + 1] = is_value[starts + 2] = False
    widths = np.append(starts[1:], len(codes)) - starts - HEAD
    return Calls(
        step=numbers[starts],
        time=numbers[starts + 1],
        weight=numbers[starts + 2],
        layout=codes[starts + 1],
        reduction=codes[starts + 2],
        call=np.arange(len(starts)).repeat(widths),
        key=codes[is_value],
        value=numbers[is_value],
    )
