"""The hot path: `log_metrics` packs one row and appends it, with no lock and no I/O."""

from __future__ import annotations

import math
import struct
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from time import time
from typing import Any

from ranktrack._model.aggregations import AGGREGATIONS, Reduce
from ranktrack._model.messages import TIME, WEIGHT
from ranktrack._model.records import TrackerError
from ranktrack._model.text import checked_key
from ranktrack._worker import checks
from ranktrack._worker.calls import Calls, unpack
from ranktrack._worker.device import Snapshot
from ranktrack._worker.keys import Keys, Layout

AUTO = math.nan
"""Stands for a step that was not given."""
FULL = 4096
"""`on_full` is called while this many rows wait."""

_MIN_STEP, _MAX_STEP = -checks.MAX_STEP, checks.MAX_STEP
_INF = math.inf
_PLAIN = frozenset((float, int, bool))


class Buffer:
    """The calls that have not been processed yet. Any thread may `log`; one at a time may `take`."""

    def __init__(self, warn: Callable[[str, str], None], on_full: Callable[[], None]) -> None:
        self.keys = Keys(warn)
        self.device: Any = None
        """The GPU that the last logged tensor was on."""
        self._rows: deque[tuple[Layout, bytes | Snapshot]] = deque()
        self._layouts = self.keys.layouts
        self._limit = FULL
        self._warn, self._on_full = warn, on_full

    def set_limit(self, rows: int) -> None:
        self._limit = rows

    def clear(self) -> None:
        self._rows.clear()

    def has_given_all_before(self, moment: float) -> bool:
        return (self.oldest_time() or moment) >= moment

    def oldest_time(self) -> float | None:
        """When the first row that has not been taken was logged."""
        return self._time_of(0)

    def newest_time(self) -> float | None:
        return self._time_of(-1)

    def _time_of(self, index: int) -> float | None:
        try:
            _, row = self._rows[index]
        except IndexError:
            return None
        return float(struct.unpack_from("<2d", row)[TIME]) if isinstance(row, bytes) else row.plain[TIME]

    def log(
        self, values: Mapping[str, Any], step: Any = None, *, weight: Any = 1, reduce: Reduce = "mean"
    ) -> None:
        rows = self._rows
        try:
            layout = self._layouts[reduce][tuple(values)]
            row: Any = values.values()
            for value in row:  # packing a GPU tensor would wait for it
                if type(value) is not float and type(value) is not int:
                    row = _cpu_numbers(row)
                    break
            if type(weight) is not int and type(weight) is not float:
                (weight,) = _cpu_numbers((weight,))
            if step is None:
                step_or_auto = AUTO
            elif type(step) is int and _MIN_STEP < step < _MAX_STEP:
                step_or_auto = step
            else:
                raise ValueError
            packed = layout.pack(step_or_auto, time(), weight, *row) if 0 <= weight < _INF else None
        except Exception:
            packed = None  # not handled here, so that an error for the user has no confusing context
        if packed is None:
            self._log_carefully(values, step, weight, reduce)
        else:
            rows.append((layout, packed))
        if len(rows) >= self._limit:
            self._on_full()

    def _log_carefully(self, values: object, step: object, weight: Any, reduce: Reduce) -> None:
        """New keys, nested mappings, None, GPU tensors, and all that is wrong."""
        flat = {checked_key(key, "metric key"): value for key, value in checks.flatten(values).items()}
        named = repr(next(iter(flat), "no metric")) + (" and others" if len(flat) > 1 else "")
        if not isinstance(reduce, str) or reduce not in AGGREGATIONS:
            raise TrackerError(f"reduce={reduce!r} for {named}: choose from {', '.join(AGGREGATIONS)}")
        weight = checks.checked_weight(weight, named)
        at = AUTO if step is None else checks.checked_step(step, named)
        given = {k: checks.number(v, f"the metric {k!r}") for k, v in flat.items() if v is not None}
        # None becomes a weight of 0: the step is counted, and nobody waits for this rank's value.
        absent = {key: 0.0 for key in flat if key not in given}
        for part, part_weight in ((given, weight), (absent, 0.0)):
            if layout := self.keys.layout(part, reduce):
                row = [at, time(), part_weight, *(part[key] for key in layout.keys)]
                if _PLAIN.issuperset(map(type, row)):
                    self._rows.append((layout, layout.pack(*row)))
                else:
                    snapshot = Snapshot(row)
                    self.device = snapshot.devices[0]
                    self._rows.append((layout, snapshot))

    def take(self, *, skip_stuck: bool = False) -> Calls | None:
        """The calls so far, up to the first that a GPU has not reached, unless those are to be skipped."""
        rows, layouts, packed = self._rows, [], []
        for _ in range(len(rows)):
            layout, row = rows.popleft()
            if not isinstance(row, bytes):
                resolved = self._resolve(layout, row, skip_stuck)
                if resolved is None:
                    rows.appendleft((layout, row))
                    break
                row = resolved
            if row:
                layouts.append(layout.codes)
                packed.append(row)
        return unpack(b"".join(layouts), b"".join(packed)) if packed else None

    def _resolve(self, layout: Layout, snapshot: Snapshot, skip_stuck: bool) -> bytes | None:
        """None if it must wait, and empty if it is lost."""
        try:
            if snapshot.is_ready():
                row = snapshot.values()
                if not checks.is_valid_weight(row[WEIGHT]):
                    key = layout.keys[0]
                    self._warn(f"skipped a value of {key!r} with the weight {row[WEIGHT]}", f"weight {key}")
                    row[WEIGHT] = 0
                return layout.pack(*row)
            if not skip_stuck:
                return None
        except RuntimeError:
            pass  # after a CUDA error the training thread gets the news itself
        self._warn(f"dropped values that the GPU never finished, first of {layout.keys[0]!r}", "gpu")
        return b""


def _cpu_numbers(row: Iterable[Any]) -> list[Any]:
    """The quick way for floats and plain CPU tensors. Raises for what needs the careful one."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return [
        v.item() if type(v) is tensor and v.is_cpu else v if type(v) in _PLAIN else _numpy(v) for v in row
    ]


def _numpy(value: Any) -> float:
    if type(value).__module__ != "numpy" or value.dtype.kind not in "biuf":
        raise TypeError
    return float(value.item())
