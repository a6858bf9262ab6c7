"""A replay's points as the series of single keys."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ranktrack._journal import lines
from ranktrack._journal.packing import unpack_ranks
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.read.segments import ATTEMPT, STEP, US, PointArrays
from ranktrack._model.arrays import Floats, starts_of
from ranktrack._model.blocks import Ints, Numbering
from ranktrack._model.entries import PointBatch, StartEntry

BATCH = 1 << 17


class Series(NamedTuple):
    """One key's points in order, as three arrays of equal length."""

    steps: Ints
    values: Floats
    times: Floats
    """When each step's first value was logged, in seconds since the Unix epoch."""


class SeriesPart(NamedTuple):
    """Neighbouring points of one key, which may be joined by a line."""

    attempt: int
    """An index into `replay.contents.attempts`."""
    is_abandoned: bool
    steps: Ints
    values: Floats


def parts(
    replay: Replay, keys: Sequence[str], *, with_abandoned: bool = True
) -> Iterator[tuple[str, Series]]:
    """Key by key, without holding all points. A long series comes in several parts."""
    # A batch of many short series touches every segment, so fewer and larger batches are quicker.
    for points in replay.batches(keys, BATCH * (1 if len(keys) < 100 else 4)):
        if not with_abandoned:
            points = points.take(~replay.metrics.is_abandoned(points, keys))
        steps = points.column(STEP)
        times = points.column(US) / 1e6
        starts = starts_of(points.keys).tolist()
        for start, stop in zip(starts, [*starts[1:], None], strict=False):
            part = slice(start, stop)
            yield keys[points.keys[start]], Series(steps[part], points.values[part], times[part])


def of_key(replay: Replay, key: str) -> Series:
    """The points that survive."""
    found = [part for _, part in parts(replay, [key], with_abandoned=False)]
    steps, values, times = zip(Series(np.empty(0, np.int64), np.empty(0), np.empty(0)), *found, strict=True)
    return Series(np.concatenate(steps), np.concatenate(values), np.concatenate(times))


def curve_parts(replay: Replay, key: str, *, reduced: bool = False) -> list[SeriesPart]:
    """All of a key's points in order, split wherever the attempt changes, or whether they are abandoned.

    `reduced` gives only the lowest and the highest point of each page, and reads next to no others.
    """
    if reduced:
        pages = replay.pages([key], with_abandoned=True)
        pairs = np.column_stack([pages["min_step"], pages["max_step"]])
        order = pairs.argsort(axis=1)
        steps = np.take_along_axis(pairs, order, axis=1).ravel()
        values = np.take_along_axis(np.column_stack([pages["min"], pages["max"]]), order, axis=1).ravel()
        attempts = pages["first"][:, ATTEMPT].repeat(2)
        is_abandoned = pages["abandoned"].repeat(2)
    else:
        batches = [
            (some.column(ATTEMPT), replay.metrics.is_abandoned(some, [key]), some.column(STEP), some.values)
            for some in replay.batches([key], BATCH)
        ]
        attempts, is_abandoned, steps, values = map(np.concatenate, zip(*batches, strict=True))
    starts = starts_of(attempts, is_abandoned).tolist()
    return [
        SeriesPart(int(attempts[start]) - 1, bool(is_abandoned[start]), steps[start:stop], values[start:stop])
        for start, stop in zip(starts, [*starts[1:], None], strict=False)
    ]


def training_keys(replay: Replay) -> list[str]:
    return [key for key in replay.metrics.keys if not replay.metrics.counts_own_steps(key)]


def last_step(replay: Replay) -> int | None:
    """The highest of the training keys' last steps that survive."""
    last = replay.metrics.last()
    return max((last[key][0] for key in training_keys(replay) if key in last), default=None)


def after_rewinds(replay: Replay) -> tuple[int | None, list[str]]:
    """The highest step that survives, and the keys that have abandoned points."""
    keys = training_keys(replay)
    pages = replay.pages(keys, with_abandoned=True)
    is_abandoned = pages["abandoned"] == 1
    highest = None if is_abandoned.all() else int(pages["high_step"][~is_abandoned].max())
    return highest, [keys[number] for number in np.unique(pages["key"][is_abandoned]).tolist()]


def abandoned_spans(replay: Replay) -> list[tuple[float, float]]:
    """The wall time spent on abandoned steps: a beginning and an end for each attempt that has any.

    It lasts from the point before the attempt's first abandoned one to its last abandoned one.
    """
    if not replay.metrics.is_rewound:
        return []
    pages = replay.pages(training_keys(replay), with_abandoned=True)
    spans = []
    attempts = pages["first"][:, ATTEMPT]
    is_abandoned = pages["abandoned"] == 1
    for attempt in np.unique(attempts[is_abandoned]):
        lost = pages[is_abandoned & (attempts == attempt)]
        ends = pages["last_us"][attempts == attempt]
        first = lost["first_us"].min()
        before = ends[ends < first]
        spans.append((int(before.max() if len(before) else first) / 1e6, int(lost["last_us"].max()) / 1e6))
    return spans


# MERGED from extremes: Looks up which ranks logged the lowest and the highest value of each point of a key.


class Extremes(NamedTuple):
    """A rank is -1 where none was stored: in a world of one, with `diagnose=False`, or for a system key."""

    steps: Ints
    values: Floats
    lowest: Ints
    highest: Ints


def read_extremes(folder: Path, key: str) -> Extremes:
    """The key's points as in `Run.metrics`; none for an unknown key. It scans the whole journal."""
    key = Replay(folder).advance().metrics.stored_key(key)
    parts = list[PointArrays]()
    ranks = [np.empty((2, 0), np.int64)]
    numbers = Numbering([key])
    attempt = 0
    for entry, _, _ in lines.read(folder):
        if isinstance(entry, StartEntry):
            attempt += 1
        elif isinstance(entry, PointBatch) and key in entry.keys:
            points = PointArrays.of([entry], attempt, numbers)
            is_wanted = points.keys == 0
            parts.append(points.take(is_wanted).trimmed())
            ranks.append(unpack_ranks(entry)[:, is_wanted])
    points = PointArrays.joined(parts)
    # With their own indexes for values, the points that stay tell which they are.
    kept = points._replace(values=np.arange(len(points.keys), dtype=float)).resolved().values.astype(np.intp)
    return Extremes(points.column(STEP)[kept], points.values[kept], *np.concatenate(ranks, axis=1)[:, kept])
