"""The hot path: `log_metrics` packs one row and appends it, with no lock and no I/O."""

from __future__ import annotations

import bisect
import itertools
import math
import struct
from collections.abc import Callable, Iterable, Mapping
from time import time
from typing import Any

import numpy as np

from ranktrack._model.aggregations import AGGREGATIONS, Reduce
from ranktrack._model.records import TrackerError
from ranktrack._model.text import checked_key
from ranktrack._worker import checks
from ranktrack._worker.checks import NUMBERS
from ranktrack._worker.compiling import never_traced
from ranktrack._worker.device import GraphIsCapturing, Snapshot
from ranktrack._worker.metrics.calls import (
    ROW_OVERHEAD,
    STEP,
    TIME,
    WEIGHT,
    Calls,
    Keys,
    Layout,
    key_numbers,
    pack_floats,
    packer,
    row_bytes,
    take_apart,
    unpack,
)

AUTO = math.nan
"""Stands for a step that was not given."""
FULL = 1 << 20
"""`on_full` is called when this many bytes wait, and again for each further quarter of it."""
PIECE = 2 << 20
"""`take` hands over about this many bytes at most, or one call."""
MAX_BYTES = 128 << 20
"""While this many bytes wait, further calls are dropped, until all those have been taken."""

_WIDE = 100  # from this many values on, `pack_floats` is faster than a loop
_MIN_STEP = -checks.MAX_STEP
_MAX_STEP = checks.MAX_STEP
_INF = math.inf
_ONE = 1
_pack_head = packer(0)
# What a quick path raises for a call that is not for it. A signal handler's own error must get through.
_NOT_QUICK = (
    ArithmeticError,
    AttributeError,
    KeyError,
    RuntimeError,
    TrackerError,
    TypeError,
    ValueError,
    struct.error,
)


class Buffer:
    """Owns the calls that have not been processed yet. Any thread may `log`; one at a time may `take`.

    A call takes the first of three paths that fits: `log` itself for a flat mapping of numbers, `_log_mixed`
    for other forms, and `_log_carefully` for odd keys and for mistakes.
    """

    def __init__(self, warn: Callable[[str, str], None], on_full: Callable[[], None]) -> None:
        self.keys = Keys(warn)
        self.device: Any = None
        """The GPU that the last logged tensor was on."""
        self.size = 0
        """The bytes that wait."""
        self.taken = 0
        """How many rows `take` has handed over."""
        self._dropped = DroppedCalls()
        # Each row's codes and then its numbers. `+=`, slicing and `del` are atomic, and need no loop.
        self._rows: list[Any] = []
        self._layouts = self.keys.layouts
        self._shapes = self.keys.shapes
        self._full = self._next_full = FULL
        self._warn = warn
        self._on_full = on_full

    @property
    def waiting(self) -> int:
        """How many rows have not been taken."""
        return len(self._rows) // 2

    def set_limit(self, size: int) -> None:
        self._full = self._next_full = size

    def clear(self) -> None:
        self._rows.clear()
        self.size = 0

    def has_taken_all_before(self, moment: float) -> bool:
        return (self.oldest_time() or moment) >= moment

    def oldest_time(self) -> float | None:
        """When the first row that has not been taken was logged."""
        first = self._rows[1:2]
        return _head(first[0])[TIME] if first else None

    def newest_time(self) -> float | None:
        last = self._rows[-1:]
        return _head(last[0])[TIME] if last else None

    def check_device(self) -> None:
        """If the oldest row has waited a second for its GPU, find out whether that has failed."""
        for row in self._rows[1:2]:
            if isinstance(row, Snapshot) and row.numbers[TIME] < time() - 1:
                row.check()

    @never_traced
    def log(
        self, values: Mapping[str, Any], step: Any = None, *, weight: Any = _ONE, reduce: Reduce = "mean"
    ) -> None:
        try:
            if type(step) is int and _MIN_STEP < step < _MAX_STEP:
                at: float = step
            else:
                at = AUTO if step is None else checks.checked_step(step, "")
            packed = None
            if weight is _ONE or (type(weight) in NUMBERS and 0 <= weight < _INF):
                row = values.values()
                if len(row) < _WIDE or (floats := pack_floats(list(row))) is None:
                    for value in row:  # packing a GPU tensor would wait for it
                        if type(value) is not float and type(value) not in NUMBERS:
                            break
                    else:
                        keys = tuple(values)
                        codes, pack, size = self._layouts[reduce].get(keys) or self.keys.layout(keys, reduce)
                        packed = pack(at, time(), weight, *row)
                else:
                    keys = tuple(values)
                    codes, _, size = self._layouts[reduce].get(keys) or self.keys.layout(keys, reduce)
                    packed = _pack_head(at, time(), weight) + floats
                    if len(packed) != 2 * len(codes):  # another thread has changed the mapping
                        raise ValueError
        except _NOT_QUICK:
            pass  # not handled here, so that an error for the user has no confusing context
        else:
            if packed is None:
                self._log_mixed(values, step, weight, reduce, at)
            elif (total := self.size + size) < self._next_full:
                self.size = total
                self._rows += codes, packed
            else:
                self._append(codes, packed, size)
            return
        self._log_carefully(values, step, weight, reduce)

    def log_phase(self, layout: Layout, seconds: float | None) -> None:
        """At the key's next step. None only counts the step."""
        if seconds is None:
            self._append_absent(layout, AUTO, time())
        else:
            self._append(layout[0], layout[1](AUTO, time(), 1.0, seconds), layout[2])

    def _log_mixed(self, values: Any, step: object, weight: Any, reduce: Reduce, at: float) -> None:
        """Nested mappings, None and tensors. `at` is the checked step."""
        parts: list[Any] = []
        numbers: list[Any] = []
        packed: bytes | Snapshot | None = None
        try:
            on_gpu = take_apart(values, parts, numbers, 0)
            shape = tuple(parts)
            given, absent = self._shapes[reduce].get(shape) or self.keys.layouts_of_shape(shape, reduce)
            if weight is not _ONE:
                weight = checks.checked_weight(weight, "")
                on_gpu |= type(weight) is not float
            now = time()
            if given and not on_gpu:
                packed = given[1](at, now, weight, *numbers)
            elif given:
                packed = self._snapshot(given[0], [at, now, weight, *numbers])
        except _NOT_QUICK:
            pass
        else:
            if given and packed:
                self._append(given[0], packed, given[2])
            if absent:
                self._append_absent(absent, at, now)
            return
        self._log_carefully(values, step, weight, reduce)

    def _log_carefully(self, values: object, step: object, weight: Any, reduce: Reduce) -> None:
        """Takes any call, slowly, and names what is wrong with it."""
        flat = {checked_key(key, "metric key"): value for key, value in checks.flatten(values).items()}
        named = repr(next(iter(flat), "no metric")) + (" and others" if len(flat) > 1 else "")
        if not isinstance(reduce, str) or reduce not in AGGREGATIONS:
            raise TrackerError(f"reduce={reduce!r} for {named}: choose from {', '.join(AGGREGATIONS)}")
        weight = checks.checked_weight(weight, named)
        at = AUTO if step is None else checks.checked_step(step, named)
        given = {k: checks.number(v, f"the metric {k!r}") for k, v in flat.items() if v is not None}
        keys = tuple(key for key in given if self.keys.add(key, reduce))
        if keys:
            codes, pack, size = self.keys.layout(keys, reduce)
            numbers = [at, time(), weight, *map(given.get, keys)]
            on_gpu = not NUMBERS.issuperset(map(type, numbers))
            packed = self._snapshot(codes, numbers) if on_gpu else pack(*numbers)
            if packed:
                self._append(codes, packed, size)
        keys = tuple(key for key in flat if key not in given and self.keys.add(key, reduce))
        if keys:
            self._append_absent(self.keys.layout(keys, reduce), at, time())

    def _snapshot(self, codes: bytes, numbers: list[Any]) -> Snapshot | None:
        if 4 * len(numbers) != len(codes):  # another thread has changed the mapping
            raise ValueError
        if self._must_drop():  # here, since a snapshot that is dropped would hold its slots for ever
            self._drop(codes, numbers[STEP])
            return None
        try:
            snapshot = Snapshot(numbers)
        except GraphIsCapturing:
            self._warn(
                f"skipped {self._first_key(codes)!r} and the rest of its call, since a CUDA graph is being "
                "captured and its tensors have no values yet: log them after each replay",
                "capture",
            )
            return None
        self.device = snapshot.device
        return snapshot

    def _append_absent(self, layout: Layout, at: float, now: float) -> None:
        """None becomes a weight of 0: the step is counted, and nobody waits for this rank's value."""
        codes, _, size = layout
        self._append(codes, _pack_head(at, now, 0.0).ljust(2 * len(codes), b"\0"), size)

    def _append(self, codes: bytes, packed: bytes | Snapshot, size: int) -> None:
        if isinstance(packed, Snapshot):
            size += packed.size
        elif self._must_drop():
            self._drop(codes, _head(packed)[STEP])
            return
        self.size += size
        self._rows += codes, packed
        if self.size >= self._next_full:
            self._next_full = min(self.size + FULL // 4, MAX_BYTES)
            self._on_full()

    def _must_drop(self) -> bool:
        return self.size >= MAX_BYTES or bool(self._dropped)

    def _drop(self, codes: bytes, step: float) -> None:
        self._dropped.add(key_numbers(codes), step)
        self._warn(
            f"over {MAX_BYTES >> 20} MiB of logged values wait, behind a GPU or a thread that is stuck; "
            f"newer ones are dropped, first of {self._first_key(codes)!r}",
            "buffer",
        )
        self._on_full()

    def take(self, *, skip_stuck: bool = False) -> Calls | None:
        """The oldest calls, up to `PIECE` bytes and up to the first that a GPU has not reached.

        With `skip_stuck`, such a call is handed over with a weight of 0.
        """
        rows = self._rows
        piece = rows[: 2 * (PIECE // ROW_OVERHEAD)]
        codes = piece[::2]
        packed = piece[1::2]
        if self.size > PIECE:
            sizes = itertools.accumulate(map(row_bytes, codes))
            del packed[max(1, bisect.bisect(list(sizes), PIECE)) :]
        try:
            numbers = b"".join(packed)
            size = 0
        except TypeError:  # there are snapshots among them
            size = self._read_snapshots(codes, packed, skip_stuck)
            numbers = b"".join(packed)
        count = len(packed)
        if not count:
            return None
        joined_codes = b"".join(codes[:count])
        del rows[: 2 * count]
        self.taken += count
        size += len(joined_codes) + len(numbers) + count * ROW_OVERHEAD
        # The sum takes no lock, so it starts anew whenever it can.
        self.size = self.size - size if rows else 0
        self._next_full = 0 if self._dropped else self._full  # so that the quickest path drops too
        return unpack(joined_codes, numbers)

    def take_dropped(self) -> Calls | None:
        """The keys and steps of the calls that were dropped, once all before them have been taken."""
        if self._rows or not self._dropped:
            return None
        dropped, self._dropped, self._next_full = self._dropped, DroppedCalls(), self._full
        return dropped.as_calls()

    def _read_snapshots(self, codes: list[bytes], packed: list[Any], skip_stuck: bool) -> int:
        """Pack them in place, and cut `packed` at the first that must wait. Returns the bytes they held."""
        size = 0
        for place, row in enumerate(packed):
            if not isinstance(row, Snapshot):
                continue
            numbers = row.numbers
            if row.read():
                if not checks.is_valid_weight(numbers[WEIGHT]):
                    key = self._first_key(codes[place])
                    self._warn(
                        f"skipped a value of {key!r} with the weight {numbers[WEIGHT]}", f"weight {key}"
                    )
                    numbers[WEIGHT] = 0
            elif skip_stuck or row.has_failed:
                key = self._first_key(codes[place])
                self._warn(f"dropped values that the GPU never finished, first of {key!r}", "gpu")
                numbers[WEIGHT] = 0
            else:
                del packed[place:]
                break
            packed[place] = struct.pack(f"{len(numbers)}d", *numbers)
            size += row.size
        return size

    def _first_key(self, codes: bytes) -> str:
        return self.keys.by_number[key_numbers(codes)[0]][0]


def _head(row: bytes | Snapshot) -> list[float]:
    return row.numbers if isinstance(row, Snapshot) else list(struct.unpack_from("3d", row))


# MERGED from dropped: What is kept of the calls that a full buffer drops, so that later steps and points
# stay right.


class DroppedCalls:
    """The threads that log add to it, until the buffer hands it over to be read."""

    def __init__(self) -> None:
        self._by_key: dict[int, tuple[int, float, float]] = {}  # how many, the first step and the last

    def __bool__(self) -> bool:
        return bool(self._by_key)

    def add(self, keys: Iterable[int], step: float) -> None:
        for key in keys:
            count, first, _ = self._by_key.get(key, (0, step, math.nan))
            self._by_key[key] = count + 1, first, step

    def as_calls(self) -> Calls:
        """A call of weight 0 for each value. Those before a key's last are all put at its first step."""
        keys, (counts, firsts, lasts) = list(self._by_key), np.array(list(self._by_key.values())).T
        counts = counts.astype(np.intp)
        steps = firsts.repeat(counts)
        steps[counts.cumsum() - 1] = lasts
        zeros = np.zeros(len(steps))
        places = np.arange(len(steps))
        return Calls(steps, zeros, zeros, places, places, places, np.repeat(keys, counts), zeros)
