"""Many `log_metrics` calls as arrays, so that all further work is done by NumPy whatever their keys."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ranktrack._model.aggregations import AGGREGATIONS
from ranktrack._model.arrays import Floats, Indexes, lengths_of

REDUCTIONS = tuple(AGGREGATIONS)
HEAD = 3
"""A packed row is float64: the step, the time and the weight, and then the values."""
STEP, TIME, WEIGHT = range(HEAD)
ROW_START = -1
"""A row's codes are an int32 for each of its numbers: this, the layout, the reduction, and then the keys."""
ROW_OVERHEAD = 100
"""The bytes that Python needs to hold a row, beside its codes and numbers."""
_MSGPACK_FLOAT = b"\xcb"

pack_head_codes = struct.Struct(f"{HEAD}i").pack
key_code = struct.Struct("i").pack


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


def key_numbers(codes: bytes) -> list[int]:
    return memoryview(codes).cast("i")[HEAD:].tolist()


def row_bytes(codes: bytes) -> int:
    """What a row takes in memory. Its numbers are twice as large as its codes."""
    return 3 * len(codes) + ROW_OVERHEAD


@functools.lru_cache(1024)
def packer(width: int) -> Callable[..., bytes]:
    """Packs a row with `width` values."""
    return struct.Struct(f"{HEAD + width}d").pack


def pack_floats(values: list[Any]) -> bytes | None:
    """Sixteen or more values as float64, or None unless all are floats. It never asks a tensor for its value.

    MessagePack checks and copies in one pass in C: after a header, each float is a tag and eight bytes.
    """
    try:
        encoded = msgspec.msgpack.encode(values)
    except TypeError:
        return None
    count = len(values)
    header = 3 if count < 1 << 16 else 5
    if encoded[header::9] != _MSGPACK_FLOAT * count:
        return None
    return np.ndarray(count, ">f8", encoded, header + 1, 9).astype(np.float64).tobytes()


def unpack(joined_codes: bytes, joined_rows: bytes) -> Calls:
    codes, numbers = np.frombuffer(joined_codes, np.intc).astype(np.intp), np.frombuffer(joined_rows)
    is_value = codes != ROW_START
    starts = np.flatnonzero(~is_value)
    is_value[starts + 1] = is_value[starts + 2] = False
    widths = lengths_of(starts, len(codes)) - HEAD
    return Calls(
        step=numbers[starts + STEP],
        time=numbers[starts + TIME],
        weight=numbers[starts + WEIGHT],
        layout=codes[starts + 1],
        reduction=codes[starts + 2],
        call=np.arange(len(starts)).repeat(widths),
        key=codes[is_value],
        value=numbers[is_value],
    )
