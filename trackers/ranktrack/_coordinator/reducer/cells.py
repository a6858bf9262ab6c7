"""The arrays in which the reducer holds points.

A *cell* is a point in the making. An array of cells has a row for each of the fields below and a column for
each cell, so that `cells[STEP]` is all their steps. A `PointGrid` is the compact form of points that are on
their way to the journal, or in the archive.

A point's *extremes* say which rank logged its lowest value, and which its highest. An extreme is that value
as a float64 with the rank in its lowest 20 bits, so that a plain minimum or maximum carries the rank along.
Values that differ only in those bits, by under one part in four billion, count as equal. A NaN that was
logged is both the lowest and the highest value. An extreme that is itself NaN is unknown.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ranktrack._model import messages
from ranktrack._model.aggregations import Partials
from ranktrack._model.arrays import Floats, Indexes, Mask, flat_indexes, sort_order, starts_of
from ranktrack._model.blocks import RankArray

KEY = 0
"""The key's number. A dense cell stands for several keys, and leaves it unset."""
ROUND = 1
VISIT = 2
STEP = 3
LAP = 4
TIME = 5
"""When the first value was logged, by the wall clock of its rank."""
TOUCHED = 6
"""When the last value arrived."""
UNWRITTEN = 7
"""When the first value arrived that the journal lacks, or inf if there is none."""
TOTAL = 8
"""This field and the next two are the aggregation's `Partials`."""
WEIGHT = 9
RANK = 10
LOW = 11
HIGH = 12
FIELDS = range(HIGH + 1)

IDENTITY = slice(KEY, STEP + 1)
"""These fields tell one point from another."""
POSITION = slice(ROUND, STEP + 1)
"""These fields put a key's points in the order in which ranks pass them."""
EXTREMES = slice(LOW, HIGH + 1)

FLOAT_BYTES = 8
_GRID_OVERHEAD_BYTES = 1000
"""What a grid's tuple and array objects cost in memory beside their data."""
_SAME_TIME = 0.1
"""Keys whose values at a step were logged within one such span of seconds share a time in the journal."""

_RANK_BITS = (1 << 20) - 1
_STANDS_FOR_NAN = 1.797e308
_STANDS_FOR_INFINITY = 1.796e308
"""An infinity with a rank in its bits would be a NaN, so huge finite numbers stand in for both."""
_VALUES_AT_ONCE = 1 << 14
"""Larger temporary arrays cost more in page faults than they save in calls."""


def cells_of_rows(ranks: Sequence[int], sent: Sequence[messages.Values], now: float) -> Floats:
    """Returns a cell for each row of these messages, with no key and no total yet."""
    packed = [message.rows for message in sent]
    width = len(messages.VALUE_COLUMNS)
    row_counts = np.fromiter(map(len, packed), np.intp, len(packed)) // (FLOAT_BYTES * width)
    columns = np.frombuffer(b"".join(packed)).reshape(-1, width).T
    cells = np.empty((len(FIELDS), columns.shape[1]))
    cells[STEP] = columns[messages.STEP]
    cells[TIME] = columns[messages.TIME]
    cells[WEIGHT] = columns[messages.WEIGHT]
    cells[LAP] = columns[messages.LAP]
    cells[VISIT] = columns[messages.VISIT]
    cells[ROUND] = np.array([message.round for message in sent], float).repeat(row_counts)
    cells[RANK] = np.array(ranks, float).repeat(row_counts)
    cells[TOUCHED] = now
    cells[UNWRITTEN] = now
    cells[EXTREMES] = np.nan
    return cells


def partials(cells: Floats) -> Partials:
    """Returns views of the fields on which an aggregation works."""
    return Partials(cells[TOTAL], cells[WEIGHT], cells[RANK])


def merge_times(into: Floats, targets: Indexes, cells: Floats) -> None:
    """Merges the times of each of `cells` into the cell of `into` that `targets` gives."""
    np.minimum.at(into[TIME], targets, cells[TIME])
    np.maximum.at(into[TOUCHED], targets, cells[TOUCHED])
    np.minimum.at(into[UNWRITTEN], targets, cells[UNWRITTEN])


class PointGrid(NamedTuple):
    """The points of keys that have the same steps, in a tenth of the memory of their cells."""

    round: int
    visit: int
    lap: int
    keys: Indexes
    steps: Floats
    times: Floats
    total: Floats
    """It has a row for each step, and a column for each key."""
    weight: Floats
    """It has the shape of `total`, or a single column if all columns would be equal."""
    extremes: Floats | None
    """The low and the high extremes, each in the shape of `total`."""

    @property
    def nbytes(self) -> int:
        """Its size without the extremes, which must not shorten the time that a point stays archived."""
        floats = self.keys.size + 2 * self.steps.size + self.total.size + self.weight.size
        return _GRID_OVERHEAD_BYTES + FLOAT_BYTES * floats

    def at(self, rows: Mask) -> PointGrid:
        """Returns the grid with only these steps."""
        return self._replace(
            steps=self.steps[rows],
            times=self.times[rows],
            total=self.total[rows],
            weight=self.weight[rows],
            extremes=None if self.extremes is None else self.extremes[:, rows],
        )

    def cells(self) -> Floats:
        """Returns its points as cells that are written, and that no value has touched yet."""
        cells = np.empty((len(FIELDS), *self.total.shape))
        cells[KEY] = self.keys
        cells[ROUND] = self.round
        cells[VISIT] = self.visit
        cells[LAP] = self.lap
        cells[STEP] = self.steps[:, None]
        cells[TIME] = self.times[:, None]
        cells[TOUCHED] = -np.inf
        cells[UNWRITTEN] = np.inf
        cells[RANK] = np.inf
        cells[TOTAL] = self.total
        cells[WEIGHT] = self.weight
        cells[EXTREMES] = np.nan if self.extremes is None else self.extremes
        return cells.reshape(len(FIELDS), -1)


def grids_of(cells: Floats, purge_times: Sequence[float]) -> Iterator[PointGrid]:
    """Yields few grids that hold the cells. Sorted by their first steps, they keep each key's steps in order.

    The cells of a grid's row share a *moment*: a round, a lap, a visit, a step and roughly a time. With fewer
    moments than keys, each moment becomes a grid. Otherwise each set of keys with the same moments does.

    A purge abandons points by their times, so no moment spans one of the sorted `purge_times`.
    """
    if not cells.size:
        return
    spans = np.floor(cells[TIME] / _SAME_TIME)
    if purge_times:
        spans += np.searchsorted(purge_times, cells[TIME], "right")
    moments = [cells[ROUND], cells[LAP], cells[VISIT], cells[STEP], spans]
    order = sort_order(moments)
    starts = starts_of(*(field[order] for field in moments)).tolist()
    key_count = np.count_nonzero(np.bincount(cells[KEY].astype(np.intp)))
    # A layout has the index of the cell for each step and key of one grid.
    layouts: Iterator[Indexes]
    if len(starts) <= key_count:
        layouts = (order[None, start:end] for start, end in itertools.pairwise([*starts, len(order)]))
    else:
        layouts = _layouts_by_equal_moments(cells[KEY], moments)
    has_extremes = not np.isnan(cells[LOW]).all()
    for layout in layouts:
        round, visit, _, lap = cells[ROUND : LAP + 1, layout[0, 0]].tolist()
        keys = cells[KEY][layout[0]].astype(np.intp)
        steps = cells[STEP][layout[:, 0]]
        times = cells[TIME][layout].min(1)
        weight = cells[WEIGHT][layout]
        if (weight == weight[:, :1]).all():
            weight = weight[:, :1].copy()
        extremes = cells[EXTREMES].take(layout, 1) if has_extremes else None
        yield PointGrid(
            int(round), int(visit), int(lap), keys, steps, times, cells[TOTAL][layout], weight, extremes
        )


def _layouts_by_equal_moments(keys: Floats, moments: list[Floats]) -> Iterator[Indexes]:
    """Yields a layout for each set of keys that have the same moments within a round, lap and visit."""
    rounds, laps, visits, steps, _ = moments
    series = [rounds, laps, visits, keys]
    order = sort_order([*series, steps])
    starts = starts_of(*(field[order] for field in series)).tolist()
    # The moments of a series are compared as bytes, which a dictionary can group without a NumPy call each.
    packed = np.array(moments).T[order].tobytes()
    moment_bytes = FLOAT_BYTES * len(moments)
    starts_by_moments: dict[bytes, list[int]] = defaultdict(list)
    for start, end in itertools.pairwise([*starts, len(order)]):
        starts_by_moments[packed[start * moment_bytes : end * moment_bytes]].append(start)
    for their_moments, their_starts in starts_by_moments.items():
        yield order[np.arange(len(their_moments) // moment_bytes)[:, None] + their_starts]


def empty_extremes(shape: tuple[int, ...]) -> Floats:
    """Returns the low and the high extremes of points that have no values yet."""
    found = np.empty((2, *shape))
    found[0] = np.inf
    found[1] = -np.inf
    return found


def extremes_of(values: Floats, ranks: Floats) -> tuple[Floats, Floats, bool]:
    """Returns the low and the high extreme of each value alone, and whether all values are finite."""
    if np.isfinite(values).all():
        found = _with_ranks(values, ranks)
        return found, found, True
    is_nan = np.isnan(values)
    values = values.clip(-_STANDS_FOR_INFINITY, _STANDS_FOR_INFINITY)
    low = _with_ranks(np.where(is_nan, -_STANDS_FOR_NAN, values), ranks)
    high = _with_ranks(np.where(is_nan, _STANDS_FOR_NAN, values), ranks)
    return low, high, False


def merge_extremes(into: Floats, rows: Indexes, values: Floats, ranks: Floats) -> bool:
    """Merges each row of `values` into its row of `into`, by `rows`. Returns whether all are finite."""
    low, high, is_finite = extremes_of(values, ranks[:, None])
    targets = flat_indexes(rows, into.shape[2])
    with np.errstate(invalid="ignore"):
        np.minimum.at(into[0].reshape(-1), targets, low.ravel())
        np.maximum.at(into[1].reshape(-1), targets, high.ravel())
    return is_finite


def merge_extreme_spans(
    into: Floats, rows: Indexes, spans: Sequence[bytes], row_counts: Indexes, ranks: Floats
) -> bool:
    """Does the same as `merge_extremes`, faster, for spans of rows that each go to adjacent rows of `into`.

    Most ranks send the same steps. Their spans are stacked as the layers of one array, and compared at once.
    """
    firsts = row_counts.cumsum() - row_counts
    order = sort_order([rows[firsts], row_counts])
    first_rows = rows[firsts[order]]
    row_counts = row_counts[order]
    ranks = ranks[firsts[order], None, None]
    spans = [spans[index] for index in order.tolist()]
    is_finite = True
    for begin, end in itertools.pairwise([*starts_of(first_rows, row_counts).tolist(), len(spans)]):
        lows, highs = into[:, first_rows[begin] : first_rows[begin] + row_counts[begin]]
        at_once = max(1, _VALUES_AT_ONCE // lows.size)
        for first in range(begin, end, at_once):
            part = slice(first, min(first + at_once, end))
            layers = np.frombuffer(b"".join(spans[part])).reshape(-1, *lows.shape)
            low, high, are_finite = extremes_of(layers, ranks[part])
            np.minimum(lows, low.min(0) if len(low) > 1 else low[0], out=lows)
            np.maximum(highs, high.max(0) if len(high) > 1 else high[0], out=highs)
            is_finite &= are_finite
    return is_finite


def ranks_of(extremes: Floats) -> RankArray:
    """Returns the rank in each extreme, or -1 where it is unknown."""
    ranks = extremes.view(np.int64).astype(np.int32)
    ranks &= _RANK_BITS
    ranks[np.isnan(extremes)] = -1
    return ranks


def _with_ranks(values: Floats, ranks: Floats) -> Floats:
    bits = values.view(np.int64) & ~_RANK_BITS
    bits |= ranks.astype(np.int64)
    return bits.view(np.float64)
