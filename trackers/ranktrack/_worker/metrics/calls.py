"""Many `log_metrics` calls as arrays, so that all further work is done by NumPy whatever their keys."""

from __future__ import annotations

import functools
import itertools
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ranktrack._model.aggregations import AGGREGATIONS, Reduce
from ranktrack._model.arrays import Floats, Indexes, lengths_of
from ranktrack._model.text import checked_key
from ranktrack._worker import device
from ranktrack._worker.checks import MAX_DEPTH, NUMBERS, number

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
    codes = np.frombuffer(joined_codes, np.intc).astype(np.intp)
    numbers = np.frombuffer(joined_rows)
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


# MERGED from shapes: Takes a nested mapping apart without naming its keys, which costs more than all the
# rest of a call.
# MERGED from shapes: A shape lists, depth first, the keys of each mapping as a tuple. Before each nested
# mapping, and for each
# MERGED from shapes: None, it has the count of the numbers that came before. Errors from here are not for
# users: `checks` words
# MERGED from shapes: those.


Shape = tuple[Any, ...]

_tensor: Any = None  # `torch.Tensor`, once one may have been logged


def take_apart(values: Any, shape: list[Any], numbers: list[Any], depth: int) -> bool:
    """Add to `shape` and `numbers`. Returns whether there are GPU tensors among those."""
    global _tensor
    shape.append(tuple(values))
    on_gpu = False
    for value in values.values():
        if type(value) is float:
            numbers.append(value)
        elif type(value) is _tensor and not device.is_on_device(value):
            numbers.append(value.item())
        elif type(value) in NUMBERS:
            numbers.append(value)
        elif value is None:
            shape.append(len(numbers))
        elif type(value) is dict or (type(value) is not _tensor and isinstance(value, Mapping)):
            if depth >= MAX_DEPTH:
                raise ValueError
            shape.append(len(numbers))
            on_gpu |= take_apart(value, shape, numbers, depth + 1)
        else:
            _tensor = _tensor or getattr(sys.modules.get("torch"), "Tensor", None)
            numbers.append(number(value, ""))
            on_gpu |= type(numbers[-1]) is not float
    return on_gpu


def keys_of_shape(shape: Shape) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The flattened keys of the numbers, and those of the Nones."""
    given: list[str] = []
    absent: list[str] = []
    _add_keys([None, *reversed(shape)], "", given, absent)
    if len({*given, *absent}) < len(given) + len(absent):
        raise ValueError
    return tuple(given), tuple(absent)


def _add_keys(rest: list[Any], prefix: str, given: list[str], absent: list[str]) -> None:
    """`rest` is what is left of the shape, last first, on top of a None."""
    for key in rest.pop():
        if type(key) is not str and not isinstance(key, str | int):
            raise TypeError
        name = f"{prefix}{key}"
        if rest[-1] != len(given):
            given.append(name)
            continue
        rest.pop()
        if type(rest[-1]) is tuple:
            _add_keys(rest, name + "/", given, absent)
        else:
            absent.append(name)


# MERGED from keys: Numbers this rank's metric keys, and remembers the combinations in which they are
# logged.


MAX_KEYS = 100_000
MAX_LAYOUT_BYTES = 16 << 20
"""When the remembered layouts take more, all are forgotten."""
PHASE_LAYOUTS = 1 << 30
"""Layouts with a number from here on are those of phases, which `all_reduce` leaves out."""
_ENTRY_BYTES, _KEY_BYTES = 300, 64  # what Python needs beside the codes, and beside a key's characters

Layout = tuple[bytes, Callable[..., bytes], int]
"""One combination of keys and reduction: a row's codes, the function that packs it, and its size."""
Layouts = tuple[Layout | None, Layout | None]
"""Those of a shape's numbers and of its Nones."""


class Keys:
    """Owns the keys' numbers and the layouts.

    Any thread that logs may call it. Each step is atomic, since a signal handler may log too.
    """

    def __init__(self, warn: Callable[[str, str], None]) -> None:
        self.by_number: dict[int, tuple[str, Reduce]] = {}
        """A key that is logged with two reductions has two numbers."""
        self.layouts: dict[Reduce, dict[tuple[str, ...], Layout]] = {reduce: {} for reduce in AGGREGATIONS}
        """Those that were needed twice. Keeping the keys of one that never comes again would be wasted."""
        self.shapes: dict[Reduce, dict[Shape, Layouts]] = {reduce: {} for reduce in AGGREGATIONS}
        self._layouts_by_codes: dict[bytes, Layout] = {}
        self._layout_bytes = 0
        self._codes: dict[Reduce, dict[str, bytes]] = {reduce: {} for reduce in AGGREGATIONS}
        self._key_counter = itertools.count()
        self._layout_counter = itertools.count()
        self._warn = warn

    def add(self, key: str, reduce: Reduce) -> bool:
        """Number a checked key if it is new. Returns whether there is room for it."""
        codes = self._codes[reduce]
        if key in codes:
            return True
        if len(self.by_number) >= MAX_KEYS:
            self._warn(f"over {MAX_KEYS} metric keys: {key!r} and all further new keys are dropped", "keys")
            return False
        number = next(self._key_counter)
        self.by_number[number] = key, reduce
        codes.setdefault(key, key_code(number))
        return True

    def layout(self, keys: tuple[str, ...], reduce: Reduce) -> Layout:
        """For a combination that is not in `layouts`. Raises for a new key that cannot be added as it is."""
        if self._layout_bytes > MAX_LAYOUT_BYTES:
            self._forget_layouts()
        width = len(keys)
        known = self._codes[reduce]
        try:
            found = itemgetter(*keys)(known)
        except KeyError:
            new = [key for key in keys if key not in known]
            if not all(type(key) is str and checked_key(key, "") == key for key in new):
                raise
            for key in new:
                self.add(key, reduce)
            found = itemgetter(*keys)(known)
        key_codes = b"".join(found) if width > 1 else found
        layout = self._layouts_by_codes.get(key_codes)
        if layout:
            self.layouts[reduce][keys] = layout
            self._layout_bytes += _bytes_of(keys)
        else:
            number = next(self._layout_counter) % PHASE_LAYOUTS
            layout = self._layouts_by_codes[key_codes] = _new_layout(number, reduce, key_codes, width)
            self._layout_bytes += _ENTRY_BYTES + 8 * width
        return layout

    def layout_of_phase(self, key: str) -> Layout | None:
        """For a checked key. None if there is no room for it."""
        if not self.add(key, "mean"):
            return None
        code = self._codes["mean"][key]
        return _new_layout(PHASE_LAYOUTS + memoryview(code).cast("i")[0], "mean", code, 1)

    def layouts_of_shape(self, shape: Shape, reduce: Reduce) -> Layouts:
        """For a shape that is not in `shapes`. It raises as `layout` does."""
        if self._layout_bytes > MAX_LAYOUT_BYTES:
            self._forget_layouts()
        given, absent = (self.layout(keys, reduce) if keys else None for keys in keys_of_shape(shape))
        keys = [key for part in shape if type(part) is tuple for key in part]
        if {str}.issuperset(map(type, keys)):  # 1, 1.0 and True would find each other's layouts
            self.shapes[reduce][shape] = given, absent
            self._layout_bytes += _bytes_of(keys) + _KEY_BYTES * len(shape)
        return given, absent

    def _forget_layouts(self) -> None:
        self._layout_bytes = 0
        self._layouts_by_codes.clear()
        for reduce in AGGREGATIONS:
            self.layouts[reduce].clear()
            self.shapes[reduce].clear()


def _new_layout(number: int, reduce: Reduce, key_codes: bytes, width: int) -> Layout:
    codes = pack_head_codes(ROW_START, number, REDUCTIONS.index(reduce)) + key_codes
    return codes, packer(width), row_bytes(codes)


def _bytes_of(keys: Sequence[str]) -> int:
    """A caller may make its keys anew for each call, so that a remembered layout alone holds these."""
    return _ENTRY_BYTES + _KEY_BYTES * len(keys) + sum(map(len, keys))
