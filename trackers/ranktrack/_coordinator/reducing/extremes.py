"""Keeps track of which rank logged each point's lowest value, and which its highest.

An extreme is a float64 with the rank in its lowest 20 bits, so that a minimum or maximum carries the rank
along. Values that differ only in those bits, by under one part in four billion, count as equal.
A NaN that was logged is both the lowest and the highest value; an extreme that is NaN is unknown.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ranktrack._model.arrays import Floats, Indexes
from ranktrack._model.messages import Values

_RANK_BITS = (1 << 20) - 1
_FOR_NAN, _FOR_INFINITY = 1.797e308, 1.796e308  # with a rank in it, an infinity would be a NaN
_AT_ONCE = 1 << 14  # values: larger temporaries cost more in page faults than they save
_FEW = 2000


def empty(shape: tuple[int, ...]) -> Floats:
    found = np.empty((2, *shape))
    found[0], found[1] = np.inf, -np.inf
    return found


def start(values: Floats, ranks: Indexes) -> tuple[Floats, Floats]:
    """The low and the high extreme of each value alone. `ranks` is broadcast to them."""
    if np.isfinite(values).all():
        found = _with_ranks(values, ranks)
        return found, found
    values, is_nan = values.clip(-_FOR_INFINITY, _FOR_INFINITY), np.isnan(values)
    low, high = (_with_ranks(np.where(is_nan, nan, values), ranks) for nan in (-_FOR_NAN, _FOR_NAN))
    return low, high


def merge_rows(into: Floats, rows: Indexes, ranks: Floats, messages: Sequence[Values]) -> None:
    """For the messages of a table. `rows` and `ranks` say where each of their rows goes, and whose it is."""
    width, owners = into.shape[2], ranks.astype(np.intp)
    if len(rows) * width <= _FEW:
        _merge_each(into, rows, owners, messages)
        return
    # Most ranks send the same steps, and their messages can be compared as the layers of one array.
    alike: dict[bytes, tuple[list[int], list[Values]]] = defaultdict(lambda: ([], []))
    packed, first = rows.tobytes(), 0
    for message in messages:
        end = first + len(message.values) // (8 * width)
        firsts, same = alike[packed[first * rows.itemsize : end * rows.itemsize]]
        firsts.append(first)
        same.append(message)
        first = end
    for packed, (firsts, same) in alike.items():
        places, senders = np.frombuffer(packed, np.intp), owners[firsts]
        if (places[1:] - places[:-1] == 1).all():
            _merge_layers(into[:, places[0] : places[-1] + 1], senders, same)
        else:
            _merge_each(into, np.tile(places, len(same)), senders.repeat(len(places)), same)


def ranks_of(extremes: Floats) -> Indexes:
    """-1 where they are unknown."""
    ranks = extremes.view(np.int64) & _RANK_BITS
    ranks[np.isnan(extremes)] = -1
    return ranks


def _with_ranks(values: Floats, ranks: Indexes) -> Floats:
    bits = values.view(np.int64) & ~_RANK_BITS
    bits |= ranks
    return bits.view(np.float64)


def _joined(messages: Sequence[Values]) -> Floats:
    return np.frombuffer(b"".join([message.values for message in messages]))


def _merge_each(into: Floats, rows: Indexes, ranks: Indexes, messages: Sequence[Values]) -> None:
    width = into.shape[2]
    low, high = start(_joined(messages), ranks.repeat(width))
    cells = (rows[:, None] * width + np.arange(width)).ravel()
    with np.errstate(invalid="ignore"):
        np.minimum.at(into[0].reshape(-1), cells, low)
        np.maximum.at(into[1].reshape(-1), cells, high)


def _merge_layers(into: Floats, ranks: Indexes, messages: Sequence[Values]) -> None:
    lows, highs = into
    at_once = max(1, _AT_ONCE // lows.size)
    for first in range(0, len(messages), at_once):
        some = slice(first, first + at_once)
        low, high = start(_joined(messages[some]).reshape(-1, *lows.shape), ranks[some, None, None])
        np.minimum(lows, low.min(0) if len(low) > 1 else low[0], out=lows)
        np.maximum(highs, high.max(0) if len(high) > 1 else high[0], out=highs)
