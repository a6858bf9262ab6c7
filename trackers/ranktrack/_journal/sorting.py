"""A run's points, key by key and in the order of `Run.metrics`, without holding them all in memory.

The journal interleaves keys, and any point may be replaced later. So they are first sorted
into their keys in a temporary file, which is then read a batch at a time.
"""

from __future__ import annotations

import itertools
import tempfile
import weakref
from array import array
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranktrack._journal.points import columns
from ranktrack._model.entries import PointsEntry
from ranktrack._model.records import Point, TrackerError

BATCH = 100_000
IN_MEMORY = 8 << 20
_PLACE = np.dtype([("attempt", "i4"), ("round", "i4"), ("lap", "i4"), ("step", "i8"), ("visit", "i4")])
ROW = np.dtype([*_PLACE.descr, ("us", "i8"), ("value", "f8"), ("whole", "?")])
Rows = NDArray[Any]


class Points:
    def __init__(self) -> None:
        self.steps: dict[str, tuple[int, int]] = {}
        """Each key's lowest and highest step, as of the last `store`."""
        self._attempt = self._waiting_count = 0
        self._waiting: dict[str, list[Any]] = defaultdict(list)
        self._pieces: dict[str, array[int]] = defaultdict(lambda: array("q"))  # offset, size, offset, ...
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def begin_attempt(self) -> None:
        self._attempt += 1

    def add(self, entry: PointsEntry) -> None:
        where = self._attempt, *entry.position, entry.whole
        for key, values in zip(entry.keys, columns(entry).tolist(), strict=True):
            self._waiting[key].append((where, entry.steps, entry.us, values))
            self._waiting_count += len(values) + 4  # a short list costs more than its values
        if self._waiting_count > BATCH:
            self.store()

    def last(self) -> dict[str, tuple[int, float]]:
        """Each key's last step and value."""
        return {key: rows[["step", "value"]][-1].item() for key in self.steps for rows in self.of(key)}

    def provisional(self) -> list[Point]:
        """The last attempt's points that never became whole, in order."""
        found = [
            (row[:5], key, row[5], row[6])
            for key in self.steps
            for rows in self.of(key)
            for row in rows[~rows["whole"] & (rows["attempt"] == self._attempt)].tolist()
        ]
        return [
            Point(key=key, step=at[3], value=value, time=us / 1e6) for at, key, us, value in sorted(found)
        ]

    def store(self) -> None:
        """Call it after the last `add`."""
        for key, parts in self._waiting.items():
            wheres, steps, times, values = zip(*parts, strict=True)
            where = np.repeat(wheres, list(map(len, steps)), axis=0)
            rows = np.empty(len(where), ROW)
            rows["attempt"], rows["round"], rows["lap"], rows["visit"], rows["whole"] = where.T
            for name, lists in (("step", steps), ("us", times), ("value", values)):
                rows[name] = np.fromiter(itertools.chain.from_iterable(lists), ROW[name], len(rows))
            ends = int(rows["step"].min()), int(rows["step"].max()), *self.steps.get(key, ())
            self.steps[key] = min(ends), max(ends)
            try:
                self._pieces[key].extend((self._file.seek(0, 2), self._file.write(rows.tobytes())))
            except OSError as error:
                raise TrackerError(
                    f"cannot sort the run's points in a temporary file: {error.strerror}. "
                    "Set TMPDIR to a folder with room"
                ) from error
        self._waiting.clear()
        self._waiting_count = 0

    def of(self, key: str) -> Iterator[Rows]:
        """Only what a later batch could still replace or precede is held back."""
        firsts = [_places(_resolved(batch))[0].item() for batch in self._batches(key)]
        held = np.empty(0, ROW)
        for index, batch in enumerate(self._batches(key), 1):
            held = _resolved(np.concatenate([held, batch]))
            later = min(firsts[index:], default=None)
            end = len(held) if later is None else int(_places(held).searchsorted(np.array(later, _PLACE)))
            if end:
                yield held[:end]
            held = held[end:]

    def _batches(self, key: str) -> Iterator[Rows]:
        data, pieces = bytearray(), self._pieces[key]
        for offset, size in zip(pieces[::2], pieces[1::2], strict=True):
            if len(data) >= BATCH * ROW.itemsize:
                yield np.frombuffer(data, ROW)
                data = bytearray()
            self._file.seek(offset)
            data += self._file.read(size)
        yield np.frombuffer(data, ROW)


def _places(rows: Rows) -> Rows:
    return rows[list(_PLACE.names or ())].astype(_PLACE)


def _resolved(rows: Rows) -> Rows:
    """Sorted by place, with only the last row of each place."""
    rows = rows.take(np.lexsort([rows[name] for name in reversed(_PLACE.names or ())]))
    places = _places(rows)
    return rows.compress(np.append(places[1:] != places[:-1], True))
