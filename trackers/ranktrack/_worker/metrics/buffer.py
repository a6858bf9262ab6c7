"""The hot path: `log_metrics` packs one row and appends it to a list, with no lock and no I/O.

`Buffer.log` is `log_metrics` itself, and takes a few microseconds. It is written for speed: it is one flat
function, it compares exact types, and it leaves the wording of errors to a slower path. Measure any change to
it with `benchmarks/calls.py`. `calls.py` describes the rows.

No lock is needed, since every change to the list is one operation that the GIL makes atomic. None could be
used, since a signal handler may log while the thread that it has interrupted is inside `log`.
"""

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
from ranktrack._worker.device import GraphIsCapturing, Snapshot, check_for_failure, has_failed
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

NO_STEP = math.nan
"""Stands for a step that was not given. `steps.py` fills it in."""
FULL_BYTES = 1 << 20
"""`on_full` is called when this many bytes wait, and again for each further quarter of it."""
BATCH_BYTES = 2 << 20
"""`take` hands over at most about this many bytes, or one call, which bounds the size of later arrays."""
MAX_BYTES = 128 << 20
"""Once this many bytes wait, further calls are dropped until all of them have been taken."""

_WIDE_CALL = 100  # From this many values on, `pack_floats` is faster than a loop.
# These are globals so that the hot path looks up no attribute.
_MIN_STEP = -checks.MAX_STEP
_MAX_STEP = checks.MAX_STEP
_INF = math.inf
_DEFAULT_WEIGHT = 1
_pack_head = packer(0)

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
"""What a quick path raises for a call that it cannot take. A signal handler's own error must get through."""


class Buffer:
    """Owns the calls that have been logged and not yet taken.

    Any thread may `log`. One thread at a time may `take`, which is normally the worker's.

    A call takes the first of three paths that fits, and all three give the same rows:

    - `log` itself takes a flat mapping of plain numbers.
    - `_log_mixed` takes nested mappings, None and tensors.
    - `_log_carefully` takes unusual keys, and raises the errors that users see.
    """

    def __init__(self, warn: Callable[[str, str], None], on_full: Callable[[], None]) -> None:
        """`on_full` runs on the thread that logs, to wake the reader or to wait for it."""
        self.keys = Keys(warn)
        self.device: Any = None
        """The GPU that the last logged tensor was on."""
        self.size = 0
        """The bytes that wait. It is an estimate, since threads that log at once may lose an update."""
        self.taken = 0
        """How many rows `take` has handed over."""
        self._dropped = _DroppedCalls()
        # Each row is two items: its codes, and then its packed numbers or a `Snapshot` of GPU tensors.
        self._rows: list[Any] = []
        self._layouts = self.keys.layouts
        self._shapes = self.keys.shapes
        self._full = FULL_BYTES
        self._next_full = FULL_BYTES  # Below this size, the hot path appends with no further check.
        self._warn = warn
        self._on_full = on_full

    # Logging, on any thread

    @never_traced
    def log(
        self,
        values: Mapping[str, Any],
        step: Any = None,
        *,
        weight: Any = _DEFAULT_WEIGHT,
        reduce: Reduce = "mean",
    ) -> None:
        """Append one call. `Tracker.log_metrics` says what the arguments mean."""
        try:
            if type(step) is int and _MIN_STEP < step < _MAX_STEP:
                row_step: float = step
            else:
                row_step = NO_STEP if step is None else checks.checked_step(step, "")
            packed = None
            if weight is _DEFAULT_WEIGHT or (type(weight) in NUMBERS and 0 <= weight < _INF):
                row = values.values()
                if len(row) < _WIDE_CALL or (floats := pack_floats(list(row))) is None:
                    for value in row:  # The types are checked, since packing a GPU tensor would wait for it.
                        if type(value) is not float and type(value) not in NUMBERS:
                            break
                    else:
                        keys = tuple(values)
                        codes, pack, size = self._layouts[reduce].get(keys) or self.keys.layout(keys, reduce)
                        packed = pack(row_step, time(), weight, *row)
                else:
                    keys = tuple(values)
                    codes, _, size = self._layouts[reduce].get(keys) or self.keys.layout(keys, reduce)
                    packed = _pack_head(row_step, time(), weight) + floats
                    if len(packed) != 2 * len(codes):  # Another thread has changed the mapping.
                        raise ValueError
        except _NOT_QUICK:
            pass  # The careful path runs outside this block, so that its error has no confusing context.
        else:
            if packed is None:
                self._log_mixed(values, step, weight, reduce, row_step)
            elif (total := self.size + size) < self._next_full:  # This is `_append`, without the call.
                self.size = total
                self._rows += codes, packed
            else:
                self._append(codes, packed, size)
            return
        self._log_carefully(values, step, weight, reduce)

    def log_phase(self, layout: Layout, seconds: float | None) -> None:
        """Log a phase's duration at its key's next step. With None, only the step is counted."""
        if seconds is None:
            self._append_absent(layout, NO_STEP, time())
        else:
            codes, pack, size = layout
            self._append(codes, pack(NO_STEP, time(), 1.0, seconds), size)

    def _log_mixed(self, values: Any, step: object, weight: Any, reduce: Reduce, row_step: float) -> None:
        """Take a call with nested mappings, None or tensors. `row_step` is `step`, already checked."""
        parts: list[Any] = []
        numbers: list[Any] = []
        packed: bytes | Snapshot | None = None
        try:
            on_gpu = take_apart(values, parts, numbers, 0)
            shape = tuple(parts)
            given, absent = self._shapes[reduce].get(shape) or self.keys.layouts_of_shape(shape, reduce)
            if weight is not _DEFAULT_WEIGHT:
                weight = checks.checked_weight(weight, "")
                on_gpu |= type(weight) is not float
            now = time()
            if given:
                codes, pack, size = given
                if on_gpu:
                    packed = self._snapshot(codes, [row_step, now, weight, *numbers])
                else:
                    packed = pack(row_step, now, weight, *numbers)
        except _NOT_QUICK:
            pass
        else:
            if packed:
                self._append(codes, packed, size)
            if absent:
                self._append_absent(absent, row_step, now)
            return
        self._log_carefully(values, step, weight, reduce)

    def _log_carefully(self, values: object, step: object, weight: Any, reduce: Reduce) -> None:
        """Take any call, slowly, or raise a `TrackerError` that says what is wrong with it."""
        flat = {checked_key(key, "metric key"): value for key, value in checks.flatten(values).items()}
        named = repr(next(iter(flat), "no metric"))
        if len(flat) > 1:
            named += " and others"
        if not isinstance(reduce, str) or reduce not in AGGREGATIONS:
            raise TrackerError(f"reduce={reduce!r} for {named}: choose from {', '.join(AGGREGATIONS)}")
        weight = checks.checked_weight(weight, named)
        row_step = NO_STEP if step is None else checks.checked_step(step, named)
        given = {k: checks.number(v, f"the metric {k!r}") for k, v in flat.items() if v is not None}

        given_keys = tuple(key for key in given if self.keys.add(key, reduce))
        if given_keys:
            codes, pack, size = self.keys.layout(given_keys, reduce)
            numbers = [row_step, time(), weight, *map(given.get, given_keys)]
            on_gpu = not NUMBERS.issuperset(map(type, numbers))
            packed = self._snapshot(codes, numbers) if on_gpu else pack(*numbers)
            if packed:
                self._append(codes, packed, size)
        absent_keys = tuple(key for key in flat if key not in given and self.keys.add(key, reduce))
        if absent_keys:
            self._append_absent(self.keys.layout(absent_keys, reduce), row_step, time())

    def _snapshot(self, codes: bytes, numbers: list[Any]) -> Snapshot | None:
        """Start to copy a row's GPU tensors to the host. Returns None if the call is dropped or skipped."""
        if 4 * len(numbers) != len(codes):  # Another thread has changed the mapping.
            raise ValueError
        if self._must_drop():  # A snapshot that was made and then dropped would hold its slots for ever.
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

    def _append_absent(self, layout: Layout, step: float, now: float) -> None:
        """Append Nones as a row of weight 0. Its step counts, so nobody waits for this rank's values."""
        codes, _, size = layout
        self._append(codes, _pack_head(step, now, 0.0).ljust(2 * len(codes), b"\0"), size)

    def _append(self, codes: bytes, packed: bytes | Snapshot, size: int) -> None:
        if isinstance(packed, Snapshot):
            size += packed.size
        elif self._must_drop():
            self._drop(codes, _head(packed)[STEP])
            return
        self.size += size
        self._rows += codes, packed
        if self.size >= self._next_full:
            self._next_full = min(self.size + FULL_BYTES // 4, MAX_BYTES)
            self._on_full()

    def _must_drop(self) -> bool:
        """Dropping goes on until the buffer is empty, so that it leaves one gap and keeps the order."""
        return self.size >= MAX_BYTES or bool(self._dropped)

    def _drop(self, codes: bytes, step: float) -> None:
        self._dropped.add(key_numbers(codes), step)
        self._warn(
            f"over {MAX_BYTES >> 20} MiB of logged values wait, behind a GPU or a thread that is stuck; "
            f"newer ones are dropped, first of {self._first_key(codes)!r}",
            "buffer",
        )
        self._on_full()

    def _first_key(self, codes: bytes) -> str:
        key, _ = self.keys.by_number[key_numbers(codes)[0]]
        return key

    # Looking at what waits, on any thread. A slice cannot fail if another thread has just emptied the list.

    @property
    def waiting(self) -> int:
        """How many rows have not been taken."""
        return len(self._rows) // 2

    def oldest_time(self) -> float | None:
        """Return when the oldest row that waits was logged, or None if no row waits."""
        oldest = self._rows[1:2]
        return _head(oldest[0])[TIME] if oldest else None

    def newest_time(self) -> float | None:
        newest = self._rows[-1:]
        return _head(newest[0])[TIME] if newest else None

    def has_taken_all_before(self, moment: float) -> bool:
        """Return whether all that was logged before `moment`, a `time.time()`, has been taken."""
        oldest = self.oldest_time()
        return oldest is None or oldest >= moment

    def check_device(self) -> None:
        """If a row or a record has waited long for its GPU, find out whether that GPU has failed."""
        check_for_failure()

    # Taking, on one thread at a time

    def take(self, *, skip_stuck: bool = False) -> Calls | None:
        """Remove and return the oldest calls, or None if none is ready.

        It stops at `BATCH_BYTES`, and at the first call whose GPU has not delivered its values. With
        `skip_stuck`, such a call is handed over with a weight of 0.
        """
        rows = self._rows
        batch = rows[: 2 * (BATCH_BYTES // ROW_OVERHEAD)]
        codes = batch[::2]
        packed = batch[1::2]
        if self.size > BATCH_BYTES:
            sizes = itertools.accumulate(map(row_bytes, codes))
            del packed[max(1, bisect.bisect(list(sizes), BATCH_BYTES)) :]
        size = 0
        try:
            numbers = b"".join(packed)
        except TypeError:  # Some rows are snapshots. Trying is quicker than looking for them.
            size = self._read_snapshots(codes, packed, skip_stuck)
            numbers = b"".join(packed)
        count = len(packed)
        if not count:
            return None
        joined_codes = b"".join(codes[:count])
        del rows[: 2 * count]
        self.taken += count
        size += len(joined_codes) + len(numbers) + count * ROW_OVERHEAD
        # The size may have drifted, since no lock guards it, so it starts from 0 whenever it can.
        self.size = self.size - size if rows else 0
        # While calls are dropped, a limit of 0 sends the hot path through `_append`, which drops them.
        self._next_full = 0 if self._dropped else self._full
        return unpack(joined_codes, numbers)

    def take_dropped(self) -> Calls | None:
        """Return the keys and steps of the dropped calls, once all calls before them have been taken."""
        if self._rows or not self._dropped:
            return None
        dropped = self._dropped
        self._dropped = _DroppedCalls()
        self._next_full = self._full
        return dropped.as_calls()

    def set_limit(self, size: int) -> None:
        """Have `on_full` called when `size` bytes wait. With 0, the very next call triggers it."""
        self._full = size
        self._next_full = size

    def clear(self) -> None:
        self._rows.clear()
        self.size = 0

    def _read_snapshots(self, codes: list[bytes], packed: list[Any], skip_stuck: bool) -> int:
        """Replace the snapshots in `packed` by bytes, and cut the list at the first that must still wait.

        Returns the bytes that the replaced snapshots held.
        """
        size = 0
        for index, row in enumerate(packed):
            if not isinstance(row, Snapshot):
                continue
            numbers = row.numbers
            if row.read():
                if not checks.is_valid_weight(numbers[WEIGHT]):  # A GPU weight can be checked only here.
                    key = self._first_key(codes[index])
                    self._warn(
                        f"skipped a value of {key!r} with the weight {numbers[WEIGHT]}", f"weight {key}"
                    )
                    numbers[WEIGHT] = 0
            elif skip_stuck or has_failed():
                key = self._first_key(codes[index])
                self._warn(f"dropped values that the GPU never finished, first of {key!r}", "gpu")
                numbers[WEIGHT] = 0
            else:
                del packed[index:]
                break
            packed[index] = struct.pack(f"{len(numbers)}d", *numbers)
            size += row.size
        return size


def _head(row: bytes | Snapshot) -> list[float]:
    """Return a list that begins with the row's step, time and weight."""
    return row.numbers if isinstance(row, Snapshot) else list(struct.unpack_from("3d", row))


class _DroppedCalls:
    """Counts the values that a full buffer drops, so that later automatic steps and points stay right.

    The threads that log add to it, until the buffer hands it over to be read.
    """

    def __init__(self) -> None:
        # For each key, this has the number of values, the first step and the last step.
        self._by_key: dict[int, tuple[int, float, float]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_key)

    def add(self, keys: Iterable[int], step: float) -> None:
        for key in keys:
            count, first, _ = self._by_key.get(key, (0, step, math.nan))
            self._by_key[key] = count + 1, first, step

    def as_calls(self) -> Calls:
        """Make a call of weight 0 for each value. All but a key's last one are put at its first step."""
        keys = list(self._by_key)
        counts, firsts, lasts = np.array(list(self._by_key.values())).T
        counts = counts.astype(np.intp)
        steps = firsts.repeat(counts)
        steps[counts.cumsum() - 1] = lasts
        zeros = np.zeros(len(steps))
        indexes = np.arange(len(steps))
        return Calls(
            step=steps,
            time=zeros,
            weight=zeros,
            layout=indexes,  # No two calls may seem to have one layout, since their keys may differ.
            reduction=indexes,  # Nothing reads the reduction of a dropped call.
            call=indexes,
            key=np.repeat(keys, counts),
            value=zeros,
        )
