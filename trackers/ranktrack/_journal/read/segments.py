"""Holds points in bulk: as `PointArrays` in memory, and as a `Segment` on disk.

The journal has points in the order of time, and readers want them key by key. So a replay takes about a
million at a time, sorts them by key, and stores them as a *segment*. A segment also has a list of *pages*. A
page describes a few hundred neighbouring points of one key: their steps, their extremes and their last value.
Most questions, such as a key's best value or the outline of its curve, need only the pages.
"""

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

# These are the columns of `PointArrays.rows`. Attempts count from 1, and US is the time in microseconds.
ATTEMPT, ROUND, LAP, STEP, VISIT, US, COMPLETE = range(7)
WIDTH = COMPLETE + 1
SORT_KEY = slice(ATTEMPT, US)
"""The first five columns order a key's points. Two points of a key that agree in them are the same point."""


class PointArrays(NamedTuple):
    """Many points. `keys`, `values` and `row_indexes` have one item for each point.

    The points that were logged together share a row of `rows`, which has their step, time and so on.
    """

    keys: Ints
    """The numbers of the keys."""
    values: Floats
    row_indexes: Ints
    rows: Ints

    @classmethod
    def none(cls) -> PointArrays:
        return cls(np.empty(0, np.int64), np.empty(0), np.empty(0, np.int64), np.empty((0, WIDTH), np.int64))

    @classmethod
    def of(cls, batches: Sequence[PointBatch], attempt: int, numbers: Numbering) -> PointArrays:
        """Converts the points of some lines of one attempt, and keeps the order of the journal."""
        chain = itertools.chain.from_iterable
        shapes = np.fromiter(chain(chain(batch.shapes for batch in batches)), np.int64).reshape(-1, 5)
        key_counts = shapes[:, 3]
        step_counts = shapes[:, 4]

        # Each step of each block gets a row.
        rows = np.empty((step_counts.sum(), WIDTH), np.int64)
        rows[:, ATTEMPT] = attempt
        rows[:, [ROUND, LAP, VISIT]] = shapes[:, :3].repeat(step_counts, axis=0)
        rows[:, STEP] = np.fromiter(chain(batch.steps for batch in batches), np.int64)
        rows[:, US] = np.fromiter(chain(batch.us for batch in batches), np.int64)
        rows[:, COMPLETE] = np.repeat([b.complete for b in batches], [len(b.steps) for b in batches])

        # Each row has one point for each key of its block.
        keys_of_blocks = np.concatenate([numbers.of(batch.keys) for batch in batches])
        first_key_of_row = (key_counts.cumsum() - key_counts).repeat(step_counts)
        points_in_row = key_counts.repeat(step_counts)
        keys = keys_of_blocks[joined_ranges(first_key_of_row, points_in_row)]
        values = np.frombuffer(b"".join([batch.values for batch in batches]), "<f8")
        return cls(keys, values, np.arange(len(rows)).repeat(points_in_row), rows)

    @classmethod
    def joined(cls, parts: Sequence[PointArrays]) -> PointArrays:
        """Concatenates the parts."""
        parts = [part for part in parts if len(part.keys)] or [cls.none()]
        if len(parts) == 1:
            return parts[0]
        first_rows = itertools.accumulate((len(part.rows) for part in parts[:-1]), initial=0)
        return cls(
            np.concatenate([part.keys for part in parts]),
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.row_indexes + first for part, first in zip(parts, first_rows, strict=True)]),
            np.concatenate([part.rows for part in parts]),
        )

    def column(self, column: int) -> Ints:
        """Returns one column, such as `STEP`, with an item for each point."""
        return self.rows[:, column][self.row_indexes]

    def take(self, chosen: Ints | Mask | slice) -> PointArrays:
        """Selects some points, and keeps all rows."""
        return PointArrays(self.keys[chosen], self.values[chosen], self.row_indexes[chosen], self.rows)

    def trimmed(self) -> PointArrays:
        """Drops the rows that no point uses."""
        is_used = np.zeros(len(self.rows), bool)
        is_used[self.row_indexes] = True
        if is_used.all():
            return self
        new_indexes = is_used.cumsum() - 1
        return self._replace(row_indexes=new_indexes[self.row_indexes], rows=self.rows[is_used])

    def resolved(self) -> PointArrays:
        """Sorts by key and `SORT_KEY`, and keeps only the last version of each point.

        This is the one place where a later entry for a point replaces an earlier one.
        """
        identities = self.keys << 32 | row_numbers(self.rows[:, SORT_KEY])[self.row_indexes]
        if (identities[1:] > identities[:-1]).all():
            return self
        # NumPy sorts 16 bits in linear time, and that leaves little to do for the full sort.
        order = self.keys.astype(np.uint16).argsort(kind="stable")
        order = order[identities[order].argsort(kind="stable")]
        return self.take(order[is_last(identities[order])])

    def last_of_each_key(self) -> PointArrays:
        """Selects each key's last point. The points must be resolved."""
        return self.take(is_last(self.keys)).trimmed()


PAGE_POINTS = 512
"""A page describes up to this many points, so the pages take about 3% of the room of their points."""

PAGE = np.dtype(
    [
        ("key", "<i8"),
        ("segment", "<i8"),  # The `PointStore` fills in which of its segments has the page.
        ("start", "<i8"),  # This is the index of the page's first point in its segment.
        ("count", "<i8"),
        ("not_finite", "<i8"),
        ("step_of_min", "<i8"),
        ("step_of_max", "<i8"),
        ("low_step", "<i8"),  # This and the next are the page's lowest and highest step.
        ("high_step", "<i8"),
        ("first_us", "<i8"),
        ("last_us", "<i8"),
        ("abandoned", "<i8"),  # `PointStore.pages` sets this to 0 or 1.
        ("min", "<f8"),  # Both extremes skip NaN.
        ("max", "<f8"),
        ("last_value", "<f8"),
        ("first", "<i8", 5),  # These are the `SORT_KEY`s of the first and the last point.
        ("last", "<i8", 5),
        ("checksum", "<u8"),
    ]
)
Pages = NDArray[Any]
"""An array whose dtype is `PAGE`. All points of one page have the same key and attempt."""

Read = Callable[[int, int], bytes]
"""A function that reads stored segments, given an offset and a size."""

_STORED_POINT = np.dtype([("value", "<f8"), ("row", "<u4")])
_EXTREMES = ("min", np.fmin), ("max", np.fmax)


class DamagedIndex(Exception):
    """The index does not hold what was written to it."""


class Segment(NamedTuple):
    """Where a segment's three parts are: its rows, its points and its pages, in that order.

    The rows and the pages are read whole, and have a checksum here. Each page has one for its points.
    """

    offset: int
    row_bytes: int
    point_bytes: int
    page_bytes: int
    row_crc: int
    page_crc: int

    def pages(self, read: Read) -> Pages:
        """Reads all pages. May raise `DamagedIndex`."""
        data = read(self.offset + self.row_bytes + self.point_bytes, self.page_bytes)
        return np.frombuffer(_checked(data, self.page_crc), PAGE)

    def points(self, read: Read, pages: Pages) -> PointArrays:
        """Reads the points of some of the pages. May raise `DamagedIndex`."""
        rows = np.frombuffer(_checked(read(self.offset, self.row_bytes), self.row_crc), "<i8")
        starts = pages["start"]
        counts = pages["count"]

        # One read covers all of these pages, and whatever lies between them.
        first = int(starts.min())
        size = (int((starts + counts).max()) - first) * _STORED_POINT.itemsize
        data = read(self.offset + self.row_bytes + first * _STORED_POINT.itemsize, size)
        if len(data) != size:
            raise DamagedIndex
        stored = np.frombuffer(data, _STORED_POINT).take(joined_ranges(starts - first, counts))

        points = PointArrays(
            keys=pages["key"].repeat(counts),
            values=stored["value"].copy(),
            row_indexes=stored["row"].astype(np.int64),
            rows=rows.reshape(-1, WIDTH),
        )
        if (_checksums(points, counts.cumsum() - counts) != pages["checksum"]).any():
            raise DamagedIndex
        return points.trimmed()


def encode_segment(points: PointArrays) -> tuple[Segment, bytes]:
    """Makes a segment, with the offset 0, of resolved points."""
    points = points.trimmed()
    stored = np.empty(len(points.keys), _STORED_POINT)
    stored["value"] = points.values
    stored["row"] = points.row_indexes
    rows = points.rows.astype("<i8").tobytes()
    pages = pages_of(points).tobytes()
    segment = Segment(0, len(rows), stored.nbytes, len(pages), zlib.crc32(rows), zlib.crc32(pages))
    return segment, b"".join([rows, stored.tobytes(), pages])


def pages_of(points: PointArrays, is_abandoned: Mask | None = None) -> Pages:
    """Divides resolved points into pages.

    Without `is_abandoned`, the points must be of one attempt. With it, they may be of several, and a new page
    begins wherever the attempt or that flag changes.
    """
    size = len(points.keys)
    if is_abandoned is None:
        stretch_starts = starts_of(points.keys)
    else:
        stretch_starts = starts_of(points.keys, points.column(ATTEMPT), is_abandoned)
    page_counts = (np.diff(stretch_starts, append=size) + PAGE_POINTS - 1) // PAGE_POINTS
    page_in_stretch = joined_ranges(np.zeros_like(page_counts), page_counts)
    starts = stretch_starts.repeat(page_counts) + page_in_stretch * PAGE_POINTS

    pages = np.zeros(len(starts), PAGE)
    pages["key"] = points.keys[starts]
    pages["start"] = starts
    pages["count"] = np.diff(starts, append=size)
    pages["not_finite"] = np.add.reduceat(~np.isfinite(points.values), starts, dtype=np.int64)
    steps = points.column(STEP)
    pages["low_step"] = np.minimum.reduceat(steps, starts)
    pages["high_step"] = np.maximum.reduceat(steps, starts)
    for name, pick in _EXTREMES:
        indexes = _first_extremes(points.values, starts, pick)
        pages[name] = points.values[indexes]
        pages[f"step_of_{name}"] = steps[indexes]
    lasts = starts + pages["count"] - 1
    for name, indexes in (("first", starts), ("last", lasts)):
        rows = points.rows[points.row_indexes[indexes]]
        pages[name] = rows[:, SORT_KEY]
        pages[f"{name}_us"] = rows[:, US]
    pages["last_value"] = points.values[lasts]
    if is_abandoned is not None:
        pages["abandoned"] = is_abandoned[starts]
    pages["checksum"] = _checksums(points, starts)
    return pages


def totals(pages: Pages) -> Pages:
    """Returns one page for each key, with the counts and the extremes of all its pages.

    The other fields are those of its first page. `pages` must be as `PointStore.pages` gives them.
    """
    if not len(pages):
        return pages
    starts = starts_of(pages["key"])
    found = pages[starts]
    for name in ("count", "not_finite"):
        found[name] = np.add.reduceat(pages[name], starts)
    for name, pick in _EXTREMES:
        indexes = _first_extremes(pages[name], starts, pick)
        found[name] = pages[name][indexes]
        found[f"step_of_{name}"] = pages[f"step_of_{name}"][indexes]
    return found


def last_pages(pages: Pages) -> Pages:
    """Returns each key's last page. `pages` must be as `PointStore.pages` gives them."""
    return pages[is_last(pages["key"])] if len(pages) else pages


def row_numbers(rows: Ints) -> Indexes:
    """Returns each row's index among the distinct rows when those are sorted."""
    return groups(rows.T)[1]


def joined_ranges(firsts: Ints, counts: Ints) -> Ints:
    """Returns `range(first, first + count)` for each pair, all in one array."""
    found: Ints = (firsts - (counts.cumsum() - counts)).repeat(counts)
    found += np.arange(len(found))
    return found


def _first_extremes(values: Floats, starts: Ints, pick: np.ufunc) -> Ints:
    """Returns the index of the first lowest or highest value in each stretch that begins at one of `starts`.

    If all values of a stretch are NaN, it gives the last.
    """
    counts = np.diff(starts, append=len(values))
    quiet = np.where(np.isnan(values), np.nan, values)  # A signalling NaN would upset fmin.
    is_hit = values == pick.reduceat(quiet, starts).repeat(counts)
    is_hit[starts + counts - 1] = True
    hits = np.flatnonzero(is_hit)
    found: Ints = hits[hits.searchsorted(starts)]
    return found


def _checksums(points: PointArrays, starts: Ints) -> NDArray[np.uint64]:
    """Returns a checksum for each page, in a few passes of NumPy. A CRC would take a Python call for each.

    The multipliers are those of the SplitMix64 generator, which spread any changed bit over the result.
    """
    mixed = (points.row_indexes + 1).view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed += points.values.view(np.uint64)
    mixed ^= mixed >> np.uint64(29)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    return np.add.reduceat(mixed, starts)


def _checked(data: bytes, crc: int) -> bytes:
    if zlib.crc32(data) != crc:
        raise DamagedIndex
    return data
