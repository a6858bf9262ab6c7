"""Keeps track of which rank logged each point's lowest value, and which its highest.

An extreme is a float64 with the rank in its lowest 20 bits, so that a minimum or maximum carries the rank
along. Values that differ only in those bits, by under one part in four billion, count as equal.
A NaN that was logged is both the lowest and the highest value; an extreme that is NaN is unknown.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from ranktrack._model.arrays import Floats, Indexes, flat_places, sort_order, starts_of
from ranktrack._model.blocks import Ranks

_RANK_BITS = (1 << 20) - 1
_FOR_NAN, _FOR_INFINITY = 1.797e308, 1.796e308  # with a rank in it, an infinity would be a NaN
_AT_ONCE = 1 << 14  # values: larger temporaries cost more in page faults than they save


def empty(shape: tuple[int, ...]) -> Floats:
    found = np.empty((2, *shape))
    found[0], found[1] = np.inf, -np.inf
    return found


def start(values: Floats, ranks: Floats) -> tuple[Floats, Floats, bool]:
    """The low and the high extreme of each value alone, and whether all values are finite."""
    if np.isfinite(values).all():
        found = _with_ranks(values, ranks)
        return found, found, True
    values, is_nan = values.clip(-_FOR_INFINITY, _FOR_INFINITY), np.isnan(values)
    low, high = (_with_ranks(np.where(is_nan, nan, values), ranks) for nan in (-_FOR_NAN, _FOR_NAN))
    return low, high, False


def merge(into: Floats, rows: Indexes, values: Floats, ranks: Floats) -> bool:
    """Each row of `values` has a rank, and a row of `into`. Returns whether all values are finite."""
    low, high, is_finite = start(values, ranks[:, None])
    cells = flat_places(rows, into.shape[2])
    with np.errstate(invalid="ignore"):
        np.minimum.at(into[0].reshape(-1), cells, low.ravel())
        np.maximum.at(into[1].reshape(-1), cells, high.ravel())
    return is_finite


def merge_spans(into: Floats, rows: Indexes, spans: Sequence[bytes], counts: Indexes, ranks: Floats) -> bool:
    """As `merge`, faster, for spans of `counts` rows that each go to adjacent rows.

    Most ranks send the same steps, and their spans are compared as the layers of one array.
    """
    firsts = counts.cumsum() - counts
    order = sort_order([rows[firsts], counts])
    rows, counts, ranks = rows[firsts[order]], counts[order], ranks[firsts[order], None, None]
    spans, is_finite = [spans[index] for index in order.tolist()], True
    for begin, end in itertools.pairwise([*starts_of(rows, counts).tolist(), len(spans)]):
        lows, highs = into[:, rows[begin] : rows[begin] + counts[begin]]
        at_once = max(1, _AT_ONCE // lows.size)
        for first in range(begin, end, at_once):
            some = slice(first, min(first + at_once, end))
            layers = np.frombuffer(b"".join(spans[some])).reshape(-1, *lows.shape)
            low, high, are_finite = start(layers, ranks[some])
            np.minimum(lows, low.min(0) if len(low) > 1 else low[0], out=lows)
            np.maximum(highs, high.max(0) if len(high) > 1 else high[0], out=highs)
            is_finite &= are_finite
    return is_finite


def ranks_of(extremes: Floats) -> Ranks:
    ranks = extremes.view(np.int64).astype(np.int32)
    ranks &= _RANK_BITS
    ranks[np.isnan(extremes)] = -1
    return ranks


def _with_ranks(values: Floats, ranks: Floats) -> Floats:
    bits = values.view(np.int64) & ~_RANK_BITS
    bits |= ranks.astype(np.int64)
    return bits.view(np.float64)
