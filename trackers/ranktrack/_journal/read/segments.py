"""Points in bulk. The rule that the later point wins is `PointArrays.resolved`, and nowhere else."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ranktrack._model.arrays import Floats, Indexes, Mask, groups, is_last, starts_of
from ranktrack._model.blocks import Ints, Numbering
from ranktrack._model.entries import PointBatch

ATTEMPT, ROUND, LAP, STEP, VISIT, US, COMPLETE = range(7)
"""The columns of `rows`. The first five are a place: with a key it names a point, and it orders points."""
SORT_KEY = slice(ATTEMPT, US)
WIDTH = COMPLETE + 1


class PointArrays(NamedTuple):
    """Each point has a key's number, a value and the index of a row, which it may share with others."""

    keys: Ints
    values: Floats
    at: Ints
    rows: Ints

    @classmethod
    def none(cls) -> PointArrays:
        return cls(np.empty(0, np.int64), np.empty(0), np.empty(0, np.int64), np.empty((0, WIDTH), np.int64))

    @classmethod
    def of(cls, entries: Sequence[PointBatch], attempt: int, numbers: Numbering) -> PointArrays:
        """In the order of the journal."""
        chain = itertools.chain.from_iterable
        shapes = np.fromiter(chain(chain(entry.shapes for entry in entries)), np.int64).reshape(-1, 5)
        widths = shapes[:, 3]
        heights = shapes[:, 4]
        rows = np.empty((heights.sum(), WIDTH), np.int64)
        rows[:, ATTEMPT] = attempt
        rows[:, [ROUND, LAP, VISIT]] = shapes[:, :3].repeat(heights, axis=0)
        rows[:, STEP] = np.fromiter(chain(entry.steps for entry in entries), np.int64)
        rows[:, US] = np.fromiter(chain(entry.us for entry in entries), np.int64)
        rows[:, COMPLETE] = np.repeat([e.whole for e in entries], [len(e.steps) for e in entries])
        keys = np.concatenate([numbers.of(entry.keys) for entry in entries])
        row_widths = widths.repeat(heights)
        columns = joined_ranges((widths.cumsum() - widths).repeat(heights), row_widths)
        values = np.frombuffer(b"".join([entry.values for entry in entries]), "<f8")
        return cls(keys[columns], values, np.arange(len(rows)).repeat(row_widths), rows)

    @classmethod
    def joined(cls, parts: Sequence[PointArrays]) -> PointArrays:
        parts = [part for part in parts if len(part.keys)] or [cls.none()]
        if len(parts) == 1:
            return parts[0]
        firsts = itertools.accumulate((len(part.rows) for part in parts), initial=0)
        return cls(
            np.concatenate([part.keys for part in parts]),
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.at + first for part, first in zip(parts, firsts, strict=False)]),
            np.concatenate([part.rows for part in parts]),
        )

    def column(self, column: int) -> Ints:
        return self.rows[:, column][self.at]

    def take(self, chosen: Ints | Mask | slice) -> PointArrays:
        return PointArrays(self.keys[chosen], self.values[chosen], self.at[chosen], self.rows)

    def trimmed(self) -> PointArrays:
        """Without the rows that no point uses."""
        is_used = np.zeros(len(self.rows), bool)
        is_used[self.at] = True
        if is_used.all():
            return self
        return self._replace(at=(is_used.cumsum() - 1)[self.at], rows=self.rows[is_used])

    def resolved(self) -> PointArrays:
        """Sorted by key and place. Of the points that have both in common, the last one stays."""
        names = self.keys << 32 | row_numbers(self.rows[:, SORT_KEY])[self.at]
        if (names[1:] > names[:-1]).all():
            return self
        # NumPy sorts 16 bits in linear time, and that leaves little to do for the full sort.
        order = self.keys.astype(np.uint16).argsort(kind="stable")
        order = order[names[order].argsort(kind="stable")]
        return self.take(order[is_last(names[order])])

    def last_of_each_key(self) -> PointArrays:
        """For resolved points."""
        return self.take(is_last(self.keys)).trimmed()


def row_numbers(table: Ints) -> Indexes:
    """Each row's index among the distinct rows, in their order."""
    return groups(table.T)[1]


def joined_ranges(firsts: Ints, counts: Ints) -> Ints:
    """`range(first, first + count)` for each pair, in one array."""
    found: Ints = (firsts - (counts.cumsum() - counts)).repeat(counts)
    found += np.arange(len(found))
    return found


# MERGED from segments: The points of a stretch of the journal, stored key by key.
# MERGED from segments: A segment has three parts: its rows, its points, and a table of pages. A page is a
# few hundred
# MERGED from segments: neighbouring points of one key, with their figures, so that most questions need no
# points at all.


PAGE_POINTS = 512
_POINT = np.dtype([("value", "<f8"), ("at", "<u4")])
PAGE = np.dtype(
    [
        *(
            (name, "<i8")
            for name in ("key", "segment", "start", "count", "not_finite", "min_step", "max_step")
        ),
        *((name, "<i8") for name in ("low_step", "high_step", "first_us", "last_us", "abandoned")),
        *((name, "<f8") for name in ("min", "max", "last_value")),
        *((name, "<i8", 5) for name in ("first", "last")),
        ("checksum", "<u8"),
    ]
)
"""`start` counts points within the segment. `first` and `last` are places, in one attempt. `min` and `max`
skip NaN, and are at `min_step` and `max_step`. All steps lie between `low_step` and `high_step`.
`abandoned` is 0 or 1, and is set only by `PointStore.pages`."""
Pages = NDArray[Any]
Read = Callable[[int, int], bytes]
"""Given an offset and a size."""


class DamagedIndex(Exception):
    """The index does not hold what was written to it."""


class Segment(NamedTuple):
    """Where the three parts are, and checksums for the two that are read whole."""

    offset: int
    row_bytes: int
    point_bytes: int
    page_bytes: int
    row_crc: int
    page_crc: int

    def pages(self, read: Read) -> Pages:
        data = read(self.offset + self.row_bytes + self.point_bytes, self.page_bytes)
        return np.frombuffer(_checked(data, self.page_crc), PAGE)

    def points(self, read: Read, pages: Pages) -> PointArrays:
        """Those of some of its pages."""
        rows = np.frombuffer(_checked(read(self.offset, self.row_bytes), self.row_crc), "<i8")
        starts = pages["start"]
        counts = pages["count"]
        first = int(starts.min())
        size = int((starts + counts).max() - starts.min()) * _POINT.itemsize
        data = read(self.offset + self.row_bytes + first * _POINT.itemsize, size)
        if len(data) != size:
            raise DamagedIndex
        stored = np.frombuffer(data, _POINT).take(joined_ranges(starts - first, counts))
        values = stored["value"].copy()
        at = stored["at"].astype(np.int64)
        points = PointArrays(pages["key"].repeat(counts), values, at, rows.reshape(-1, WIDTH))
        if (_checksums(points, counts.cumsum() - counts) != pages["checksum"]).any():
            raise DamagedIndex
        return points.trimmed()


def encode_segment(points: PointArrays) -> tuple[Segment, bytes]:
    """For resolved points. The segment's offset is 0."""
    points = points.trimmed()
    stored = np.empty(len(points.keys), _POINT)
    stored["value"], stored["at"] = points.values, points.at
    rows = points.rows.astype("<i8").tobytes()
    pages = pages_of(points).tobytes()
    segment = Segment(0, len(rows), stored.nbytes, len(pages), zlib.crc32(rows), zlib.crc32(pages))
    return segment, b"".join([rows, stored.tobytes(), pages])


def pages_of(points: PointArrays, is_abandoned: Mask | None = None) -> Pages:
    """For resolved points: those of one attempt, or else with a mark for each, which no page then mixes."""
    apart = () if is_abandoned is None else (points.column(ATTEMPT), is_abandoned)
    size = len(points.keys)
    key_starts = starts_of(points.keys, *apart)
    steps = points.column(STEP)
    page_counts = -(-np.diff(key_starts, append=size) // PAGE_POINTS)
    starts = key_starts.repeat(page_counts) + joined_ranges(0 * page_counts, page_counts) * PAGE_POINTS
    pages = np.zeros(len(starts), PAGE)
    pages["key"], pages["start"], pages["count"] = points.keys[starts], starts, np.diff(starts, append=size)
    pages["not_finite"] = np.add.reduceat(~np.isfinite(points.values), starts, dtype=np.int64)
    for name, pick in (("min", np.fmin), ("max", np.fmax)):
        index = _first_extremes(points.values, starts, pick)
        pages[name], pages[f"{name}_step"] = points.values[index], points.rows[points.at[index], STEP]
    lasts = starts + pages["count"] - 1
    for name, index in (("first", starts), ("last", lasts)):
        rows = points.rows[points.at[index]]
        pages[name], pages[f"{name}_us"] = rows[:, SORT_KEY], rows[:, US]
    pages["low_step"] = np.minimum.reduceat(steps, starts)
    pages["high_step"] = np.maximum.reduceat(steps, starts)
    pages["last_value"] = points.values[lasts]
    pages["abandoned"] = 0 if is_abandoned is None else is_abandoned[starts]
    pages["checksum"] = _checksums(points, starts)
    return pages


def totals(pages: Pages) -> Pages:
    """One page for each key, with the figures of all its pages. They must be in order, and not overlap."""
    if not len(pages):
        return pages
    starts = starts_of(pages["key"])
    found = pages[starts]
    for name in ("count", "not_finite"):
        found[name] = np.add.reduceat(pages[name], starts)
    for name, pick in (("min", np.fmin), ("max", np.fmax)):
        index = _first_extremes(pages[name], starts, pick)
        found[name], found[f"{name}_step"] = pages[name][index], pages[f"{name}_step"][index]
    return found


def _first_extremes(values: Floats, starts: Ints, pick: np.ufunc) -> Ints:
    """The index of each stretch's first lowest or highest value; of its last one if all are NaN."""
    counts = np.diff(starts, append=len(values))
    quiet = np.where(np.isnan(values), np.nan, values)  # a signalling NaN would upset fmin
    is_hit = values == pick.reduceat(quiet, starts).repeat(counts)
    is_hit[starts + counts - 1] = True
    hits = np.flatnonzero(is_hit)
    found: Ints = hits[hits.searchsorted(starts)]
    return found


def _checksums(points: PointArrays, starts: Ints) -> NDArray[np.uint64]:
    """One for each page. A CRC would take a Python call for each of them."""
    mixed = (points.at + 1).view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + points.values.view(np.uint64)
    mixed ^= mixed >> np.uint64(29)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    return np.add.reduceat(mixed, starts)


def _checked(data: bytes, crc: int) -> bytes:
    if zlib.crc32(data) != crc:
        raise DamagedIndex
    return data
