"""Points in the making, as an array with a column for each: a cell. Its fields are named here."""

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

KEY, ROUND, VISIT, STEP, LAP, TIME, TOUCHED, UNWRITTEN, TOTAL, WEIGHT, RANK, LOW, HIGH = FIELDS = range(13)
"""TIME is when the first value was logged. TOUCHED is when the last one arrived, and UNWRITTEN when the
first one arrived that the journal lacks, or inf."""
NAME = slice(KEY, STEP + 1)
"""These tell one point from another."""
POSITION = slice(ROUND, STEP + 1)
"""These put a key's points in the order in which ranks pass them."""
EXTREMES = slice(LOW, HIGH + 1)
"""As `extremes.py` describes them."""

_SAME_TIME = 0.1  # keys whose values at a step were logged within one such span share a time in the journal


def cells_of_rows(ranks: Sequence[int], sent: Sequence[messages.Values], now: float) -> Floats:
    """A cell for each row of these messages, with no key and no total yet."""
    packed = [message.rows for message in sent]
    width = len(messages.VALUE_COLUMNS)
    counts = np.fromiter(map(len, packed), np.intp, len(packed)) // (8 * width)
    rows = np.frombuffer(b"".join(packed)).reshape(-1, width).T
    cells = np.empty((len(FIELDS), rows.shape[1]))
    cells[STEP], cells[TIME], cells[WEIGHT], cells[LAP], cells[VISIT] = rows
    cells[ROUND] = np.array([message.round for message in sent], float).repeat(counts)
    cells[RANK] = np.array(ranks, float).repeat(counts)
    cells[TOUCHED] = cells[UNWRITTEN] = now
    cells[EXTREMES] = np.nan
    return cells


def partials(cells: Floats) -> Partials:
    return Partials(cells[TOTAL], cells[WEIGHT], cells[RANK])


def merge_times(into: Floats, places: Indexes, cells: Floats) -> None:
    np.minimum.at(into[TIME], places, cells[TIME])
    np.maximum.at(into[TOUCHED], places, cells[TOUCHED])
    np.minimum.at(into[UNWRITTEN], places, cells[UNWRITTEN])


class PointGrid(NamedTuple):
    """Points of keys that have the same steps, in a tenth of the memory of their cells."""

    round: int
    visit: int
    lap: int
    keys: Indexes
    steps: Floats
    times: Floats
    total: Floats
    """A row for each step, and a column for each key."""
    weight: Floats
    """Likewise, or a single column if all would be equal."""
    extremes: Floats | None
    """Two arrays like `total`."""

    @property
    def nbytes(self) -> int:
        """Without the extremes, which must not shorten the time in which a point can be corrected."""
        return 1000 + 8 * (self.keys.size + 2 * self.steps.size + self.total.size + self.weight.size)

    def at(self, rows: Mask) -> PointGrid:
        steps, times, total, weight = (array[rows] for array in self[4:8])
        extremes = None if self.extremes is None else self.extremes[:, rows]
        return PointGrid(*self[:4], steps, times, total, weight, extremes)

    def cells(self) -> Floats:
        """As if they had been written and never touched."""
        cells = np.empty((len(FIELDS), *self.total.shape))
        cells[KEY], cells[ROUND], cells[VISIT], cells[LAP] = self.keys, self.round, self.visit, self.lap
        cells[STEP], cells[TIME] = self.steps[:, None], self.times[:, None]
        cells[TOUCHED], cells[UNWRITTEN], cells[RANK] = -np.inf, np.inf, np.inf
        cells[TOTAL], cells[WEIGHT] = self.total, self.weight
        cells[EXTREMES] = np.nan if self.extremes is None else self.extremes
        return cells.reshape(len(FIELDS), -1)


def grids_of(cells: Floats) -> Iterator[PointGrid]:
    """Few grids that hold the cells. Sorted by their first steps, they keep each key's steps in order."""
    if not cells.size:
        return
    spans = np.floor(cells[TIME] / _SAME_TIME)
    moments = [cells[ROUND], cells[LAP], cells[VISIT], cells[STEP], spans]
    order = sort_order(moments)
    starts = starts_of(*(column[order] for column in moments)).tolist()
    if len(starts) <= np.count_nonzero(np.bincount(cells[KEY].astype(np.intp))):
        layouts: Iterator[Indexes] = (order[None, a:b] for a, b in itertools.pairwise([*starts, len(order)]))
    else:
        layouts = _by_equal_steps(cells[KEY], moments)
    has_extremes = not np.isnan(cells[LOW]).all()
    for places in layouts:
        round, visit, _, lap = cells[ROUND : LAP + 1, places[0, 0]].tolist()
        keys = cells[KEY][places[0]].astype(np.intp)
        weight = cells[WEIGHT][places]
        weight = weight[:, :1].copy() if (weight == weight[:, :1]).all() else weight
        steps = cells[STEP][places[:, 0]]
        times = cells[TIME][places].min(1)
        total = cells[TOTAL][places]
        extremes = cells[EXTREMES].take(places, 1) if has_extremes else None
        yield PointGrid(int(round), int(visit), int(lap), keys, steps, times, total, weight, extremes)


def _by_equal_steps(keys: Floats, moments: list[Floats]) -> Iterator[Indexes]:
    """For each set of keys with the same moments, where their cells are: a row for each step."""
    series = [*moments[:3], keys]
    order = sort_order([*series, moments[3]])
    starts = starts_of(*(column[order] for column in series)).tolist()
    packed = np.array(moments).T[order].tobytes()
    size = 8 * len(moments)
    alike: dict[bytes, list[int]] = defaultdict(list)
    for start, end in itertools.pairwise([*starts, len(order)]):
        alike[packed[start * size : end * size]].append(start)
    for their_moments, their_starts in alike.items():
        yield order[np.arange(len(their_moments) // size)[:, None] + their_starts]


# MERGED from extremes: Keeps track of which rank logged each point's lowest value, and which its highest.
# MERGED from extremes: An extreme is a float64 with the rank in its lowest 20 bits, so that a minimum or
# maximum carries the rank
# MERGED from extremes: along. Values that differ only in those bits, by under one part in four billion,
# count as equal.
# MERGED from extremes: A NaN that was logged is both the lowest and the highest value; an extreme that is
# NaN is unknown.


_RANK_BITS = (1 << 20) - 1
_FOR_NAN, _FOR_INFINITY = 1.797e308, 1.796e308  # with a rank in it, an infinity would be a NaN
_AT_ONCE = 1 << 14  # values: larger temporaries cost more in page faults than they save


def empty_extremes(shape: tuple[int, ...]) -> Floats:
    found = np.empty((2, *shape))
    found[0], found[1] = np.inf, -np.inf
    return found


def extremes_of(values: Floats, ranks: Floats) -> tuple[Floats, Floats, bool]:
    """The low and the high extreme of each value alone, and whether all values are finite."""
    if np.isfinite(values).all():
        found = _with_ranks(values, ranks)
        return found, found, True
    values, is_nan = values.clip(-_FOR_INFINITY, _FOR_INFINITY), np.isnan(values)
    low, high = (_with_ranks(np.where(is_nan, nan, values), ranks) for nan in (-_FOR_NAN, _FOR_NAN))
    return low, high, False


def merge_extremes(into: Floats, rows: Indexes, values: Floats, ranks: Floats) -> bool:
    """Each row of `values` has a rank, and a row of `into`. Returns whether all values are finite."""
    low, high, is_finite = extremes_of(values, ranks[:, None])
    cells = flat_indexes(rows, into.shape[2])
    with np.errstate(invalid="ignore"):
        np.minimum.at(into[0].reshape(-1), cells, low.ravel())
        np.maximum.at(into[1].reshape(-1), cells, high.ravel())
    return is_finite


def merge_extreme_spans(
    into: Floats, rows: Indexes, spans: Sequence[bytes], counts: Indexes, ranks: Floats
) -> bool:
    """As `merge_extremes`, faster, for spans of `counts` rows that each go to adjacent rows.

    Most ranks send the same steps, and their spans are compared as the layers of one array.
    """
    firsts = counts.cumsum() - counts
    order = sort_order([rows[firsts], counts])
    rows = rows[firsts[order]]
    counts = counts[order]
    ranks = ranks[firsts[order], None, None]
    spans = [spans[index] for index in order.tolist()]
    is_finite = True
    for begin, end in itertools.pairwise([*starts_of(rows, counts).tolist(), len(spans)]):
        lows, highs = into[:, rows[begin] : rows[begin] + counts[begin]]
        at_once = max(1, _AT_ONCE // lows.size)
        for first in range(begin, end, at_once):
            some = slice(first, min(first + at_once, end))
            layers = np.frombuffer(b"".join(spans[some])).reshape(-1, *lows.shape)
            low, high, are_finite = extremes_of(layers, ranks[some])
            np.minimum(lows, low.min(0) if len(low) > 1 else low[0], out=lows)
            np.maximum(highs, high.max(0) if len(high) > 1 else high[0], out=highs)
            is_finite &= are_finite
    return is_finite


def ranks_of(extremes: Floats) -> RankArray:
    ranks = extremes.view(np.int64).astype(np.int32)
    ranks &= _RANK_BITS
    ranks[np.isnan(extremes)] = -1
    return ranks


def _with_ranks(values: Floats, ranks: Floats) -> Floats:
    bits = values.view(np.int64) & ~_RANK_BITS
    bits |= ranks.astype(np.int64)
    return bits.view(np.float64)
