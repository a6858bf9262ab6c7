"""The formats in which `log_metrics` calls wait and are handed on.

The caller's thread must do as little as possible, so a call is not stored as a mapping:

- `Keys` gives each metric key a number.
- A *layout* is one combination of keys and a reduction. A script has few, and each is worked out once.
- A *row* is one packed call. It is two byte strings with an item for each number, of which the codes come
  from the layout and are shared by all its rows:

      codes (int32)       ROW_START   layout   reduction   key     key     ...
      numbers (float64)   step        time     weight      value   value   ...

- `unpack` turns any number of joined rows into `Calls`, so that NumPy does all further work.
- A *shape* finds the layouts of a nested mapping without building its keys; see `take_apart`.
"""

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
"""How many items of a row come before its values."""
STEP, TIME, WEIGHT = range(HEAD)
ROW_START = -1
"""The first code of every row. No other code is negative, so joined rows can be parted again."""
ROW_OVERHEAD = 100
"""The bytes that Python needs to hold a row, beside its codes and numbers."""

MAX_KEYS = 100_000
"""Further keys are dropped, so that a script that puts the step into its keys cannot exhaust the memory."""
MAX_LAYOUT_BYTES = 16 << 20
"""When the cached layouts take more than this, the cache is emptied."""
PHASE_LAYOUTS = 1 << 30
"""Layouts with a number from here on belong to phases, which `all_reduce` leaves out."""

# These estimate what Python needs for an entry of a cache, for a key beside its characters, and for an array.
_ENTRY_BYTES = 300
_KEY_BYTES = 64
_ARRAY_BYTES = 128
_MSGPACK_FLOAT_TAG = b"\xcb"

Layout = tuple[bytes, Callable[..., bytes], int]
"""A row's codes, the function that packs its numbers, and its size in memory.

It is a plain tuple because the hot path unpacks one faster than a named tuple.
"""
Shape = tuple[Any, ...]
"""The structure of a nested mapping, as `take_apart` describes it."""
ShapeLayouts = tuple[Layout | None, Layout | None]
"""The layout of a shape's numbers, and the layout of its Nones. A shape may lack either."""


class Calls(NamedTuple):
    """Many calls as arrays. The first five have an item for each call, and the last three for each value."""

    step: Floats
    """It is NaN for a call that was given no step."""
    time: Floats
    weight: Floats
    layout: Indexes
    reduction: Indexes
    """An index into `REDUCTIONS`."""
    call: Indexes
    """The index of the call that the value came in."""
    key: Indexes
    value: Floats

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes + _ARRAY_BYTES for column in self)


class Keys:
    """Numbers this rank's metric keys, and caches the layouts in which they are logged.

    Any thread that logs may call it, and so may a signal handler that has interrupted another call. It
    therefore takes no lock, and changes its dictionaries only by atomic operations.
    """

    def __init__(self, warn: Callable[[str, str], None]) -> None:
        self.by_number: dict[int, tuple[str, Reduce]] = {}
        """A key that is logged with two reductions has two numbers."""
        self.layouts: dict[Reduce, dict[tuple[str, ...], Layout]] = {reduce: {} for reduce in AGGREGATIONS}
        """The hot path's cache. A layout enters it at its second use, so that one-offs take no room."""
        self.shapes: dict[Reduce, dict[Shape, ShapeLayouts]] = {reduce: {} for reduce in AGGREGATIONS}
        self._layouts_by_codes: dict[bytes, Layout] = {}
        self._cached_bytes = 0
        self._codes: dict[Reduce, dict[str, bytes]] = {reduce: {} for reduce in AGGREGATIONS}
        self._key_numbers = itertools.count()
        self._layout_numbers = itertools.count()
        self._warn = warn

    def add(self, key: str, reduce: Reduce) -> bool:
        """Number a checked key if it is new. Returns whether there is room for it."""
        codes = self._codes[reduce]
        if key in codes:
            return True
        if len(self.by_number) >= MAX_KEYS:
            self._warn(f"over {MAX_KEYS} metric keys: {key!r} and all further new keys are dropped", "keys")
            return False
        key_number = next(self._key_numbers)
        self.by_number[key_number] = key, reduce
        codes.setdefault(key, _pack_key_code(key_number))
        return True

    def layout(self, keys: tuple[str, ...], reduce: Reduce) -> Layout:
        """Find or make the layout of keys that are not in `layouts`.

        It raises if a new key needs checking or escaping, or finds no room. The buffer then takes its
        careful path, which words the error.
        """
        if self._cached_bytes > MAX_LAYOUT_BYTES:
            self._clear_caches()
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
        key_codes = b"".join(found) if width > 1 else found  # For one key, `itemgetter` gives no tuple.
        layout = self._layouts_by_codes.get(key_codes)
        if layout:
            self.layouts[reduce][keys] = layout
            self._cached_bytes += _bytes_of(keys)
        else:
            layout_number = next(self._layout_numbers) % PHASE_LAYOUTS
            layout = _new_layout(layout_number, reduce, key_codes, width)
            self._layouts_by_codes[key_codes] = layout
            self._cached_bytes += _ENTRY_BYTES + 2 * len(key_codes)
        return layout

    def layout_of_phase(self, key: str) -> Layout | None:
        """Make the layout for a phase's checked key. Returns None if there is no room for the key."""
        if not self.add(key, "mean"):
            return None
        code = self._codes["mean"][key]
        key_number = memoryview(code).cast("i")[0]
        return _new_layout(PHASE_LAYOUTS + key_number, "mean", code, 1)

    def layouts_of_shape(self, shape: Shape, reduce: Reduce) -> ShapeLayouts:
        """Find or make the layouts of a shape that is not in `shapes`. It raises as `layout` does."""
        if self._cached_bytes > MAX_LAYOUT_BYTES:
            self._clear_caches()
        given, absent = (self.layout(keys, reduce) if keys else None for keys in keys_of_shape(shape))
        keys = [key for part in shape if type(part) is tuple for key in part]
        # Only text keys are cached: 1, 1.0 and True are equal, and would find each other's layouts.
        if {str}.issuperset(map(type, keys)):
            self.shapes[reduce][shape] = given, absent
            self._cached_bytes += _bytes_of(keys) + _KEY_BYTES * len(shape)
        return given, absent

    def _clear_caches(self) -> None:
        """Empty the caches in place, since the buffer holds them too."""
        self._cached_bytes = 0
        self._layouts_by_codes.clear()
        for reduce in AGGREGATIONS:
            self.layouts[reduce].clear()
            self.shapes[reduce].clear()


def _new_layout(layout_number: int, reduce: Reduce, key_codes: bytes, width: int) -> Layout:
    codes = _pack_head_codes(ROW_START, layout_number, REDUCTIONS.index(reduce)) + key_codes
    return codes, packer(width), row_bytes(codes)


def _bytes_of(keys: Sequence[str]) -> int:
    """Estimate a cache entry's size. The keys count too, since a caller may make them anew for each call."""
    return _ENTRY_BYTES + _KEY_BYTES * len(keys) + sum(map(len, keys))


# Packing and unpacking rows

_pack_head_codes = struct.Struct(f"{HEAD}i").pack
_pack_key_code = struct.Struct("i").pack


@functools.lru_cache(1024)
def packer(width: int) -> Callable[..., bytes]:
    """Return the function that packs a step, a time, a weight and `width` values."""
    return struct.Struct(f"{HEAD + width}d").pack


def pack_floats(values: list[Any]) -> bytes | None:
    """Pack sixteen or more values as float64. Returns None unless all of them are floats.

    MessagePack checks the types and copies the values in one pass in C. Unlike `struct`, it never asks a
    tensor for its value, which would wait for the GPU. It writes a header, and then nine bytes for each
    float: a tag and the big-endian number.
    """
    try:
        encoded = msgspec.msgpack.encode(values)
    except TypeError:
        return None
    count = len(values)
    header = 3 if count < 1 << 16 else 5
    if encoded[header::9] != _MSGPACK_FLOAT_TAG * count:
        return None
    return np.ndarray(count, ">f8", encoded, header + 1, 9).astype(np.float64).tobytes()


def key_numbers(codes: bytes) -> list[int]:
    return memoryview(codes).cast("i")[HEAD:].tolist()


def row_bytes(codes: bytes) -> int:
    """Estimate what a row takes in memory. Its numbers are twice as large as its codes."""
    return 3 * len(codes) + ROW_OVERHEAD


def unpack(joined_codes: bytes, joined_numbers: bytes) -> Calls:
    """Turn rows of any layouts into arrays, with no Python loop over them."""
    codes = np.frombuffer(joined_codes, np.intc).astype(np.intp)
    numbers = np.frombuffer(joined_numbers)
    is_value = codes != ROW_START
    starts = np.flatnonzero(~is_value)
    is_value[starts + 1] = False
    is_value[starts + 2] = False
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


# Shapes of nested mappings

_tensor_type: Any = None
"""This is `torch.Tensor` once a tensor may have been logged. ranktrack never imports torch for it."""


def take_apart(values: Any, shape: list[Any], numbers: list[Any], depth: int) -> bool:
    """Append a mapping's structure to `shape` and its values to `numbers`. Returns whether any is on a GPU.

    Building flat keys such as "val/acc" would cost more than all the rest of a call, so the shape stands in
    for them. It lists the keys of each mapping as a tuple, depth first. Before each nested mapping, and for
    each None, it has the count of the numbers so far:

        {"loss": 0.5, "lr": None, "val": {"acc": 0.9}}    gives    [("loss", "lr", "val"), 1, 1, ("acc",)]

    Its errors are not for users. They send the buffer to its careful path.
    """
    global _tensor_type
    shape.append(tuple(values))
    on_gpu = False
    for value in values.values():
        if type(value) is float:
            numbers.append(value)
        elif type(value) is _tensor_type and not device.is_on_device(value):
            numbers.append(value.item())
        elif type(value) in NUMBERS:
            numbers.append(value)
        elif value is None:
            shape.append(len(numbers))
        elif type(value) is dict or (type(value) is not _tensor_type and isinstance(value, Mapping)):
            if depth >= MAX_DEPTH:
                raise ValueError
            shape.append(len(numbers))
            on_gpu |= take_apart(value, shape, numbers, depth + 1)
        else:
            _tensor_type = _tensor_type or getattr(sys.modules.get("torch"), "Tensor", None)
            numbers.append(number(value, ""))
            on_gpu |= type(numbers[-1]) is not float
    return on_gpu


def keys_of_shape(shape: Shape) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the flat keys of a shape's numbers, and those of its Nones. It raises if two are equal."""
    given: list[str] = []
    absent: list[str] = []
    _add_keys([None, *reversed(shape)], "", given, absent)
    if len({*given, *absent}) < len(given) + len(absent):
        raise ValueError
    return tuple(given), tuple(absent)


def _add_keys(stack: list[Any], prefix: str, given: list[str], absent: list[str]) -> None:
    """Name the items of one mapping. `stack` is the rest of the shape, reversed, on top of a None."""
    for key in stack.pop():
        if type(key) is not str and not isinstance(key, str | int):
            raise TypeError
        name = f"{prefix}{key}"
        is_number = stack[-1] != len(given)
        if is_number:
            given.append(name)
            continue
        stack.pop()
        if type(stack[-1]) is tuple:
            _add_keys(stack, name + "/", given, absent)
        else:
            absent.append(name)
