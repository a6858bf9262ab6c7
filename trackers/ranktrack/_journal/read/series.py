"""Answers questions about a replay's points.

The first part gives the points of single keys as arrays, for `Run`, for export and for charts. The second
finds how far the training has come, and what rewinds have cost it. `read_extremes`, at the end, looks up
which ranks were the lowest and the highest.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ranktrack._journal import lines
from ranktrack._journal.packing import unpack_ranks
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.read.segments import ATTEMPT, STEP, US, PointArrays
from ranktrack._model.arrays import Floats, Indexes, starts_of
from ranktrack._model.blocks import Ints, Numbering
from ranktrack._model.entries import PointBatch, StartEntry

BATCH = 1 << 17
"""About this many points are read at a time, which bounds the memory that a long series takes."""
_MANY_KEYS = 100
"""A batch with this many short series touches every segment, so fewer and larger batches are quicker."""


class Series(NamedTuple):
    """One key's points in order, as three arrays of equal length."""

    steps: Ints
    values: Floats
    times: Floats
    """When each step's first value was logged, in seconds since the Unix epoch."""


class SeriesPart(NamedTuple):
    """Neighbouring points of one key, which a chart may join by a line."""

    attempt: int
    """An index into `replay.contents.attempts`."""
    is_abandoned: bool
    steps: Ints
    values: Floats


def parts(
    replay: Replay, keys: Sequence[str], *, with_abandoned: bool = True
) -> Iterator[tuple[str, Series]]:
    """Yields the points key by key, without holding all of them. A long series comes in several parts."""
    size = BATCH if len(keys) < _MANY_KEYS else 4 * BATCH
    for points in replay.batches(keys, size):
        if not with_abandoned:
            points = points.take(~replay.metrics.is_abandoned(points, keys))
        steps = points.column(STEP)
        times = points.column(US) / 1e6
        for part in _slices(starts_of(points.keys)):
            key = keys[points.keys[part.start]]
            yield key, Series(steps[part], points.values[part], times[part])


def of_key(replay: Replay, key: str) -> Series:
    """Returns a key's surviving points."""
    found = [Series(np.empty(0, np.int64), np.empty(0), np.empty(0))]
    found += [part for _, part in parts(replay, [key], with_abandoned=False)]
    return Series(
        np.concatenate([part.steps for part in found]),
        np.concatenate([part.values for part in found]),
        np.concatenate([part.times for part in found]),
    )


def curve_parts(replay: Replay, key: str, *, reduced: bool = False) -> list[SeriesPart]:
    """Returns all of a key's points in order, split at each new attempt and around what is abandoned.

    With `reduced`, it gives only the lowest and the highest point of each page, and reads next to no others.
    """
    if reduced:
        pages = replay.pages([key], with_abandoned=True)
        step_pairs = np.column_stack([pages["step_of_min"], pages["step_of_max"]])
        value_pairs = np.column_stack([pages["min"], pages["max"]])
        order = step_pairs.argsort(axis=1)
        steps = np.take_along_axis(step_pairs, order, axis=1).ravel()
        values = np.take_along_axis(value_pairs, order, axis=1).ravel()
        attempts = pages["first"][:, ATTEMPT].repeat(2)
        is_abandoned = pages["abandoned"].repeat(2)
    else:
        batches = [
            (some.column(ATTEMPT), replay.metrics.is_abandoned(some, [key]), some.column(STEP), some.values)
            for some in replay.batches([key], BATCH)
        ]
        attempts, is_abandoned, steps, values = map(np.concatenate, zip(*batches, strict=True))
    return [
        SeriesPart(int(attempts[part.start]) - 1, bool(is_abandoned[part.start]), steps[part], values[part])
        for part in _slices(starts_of(attempts, is_abandoned))
    ]


def _slices(starts: Indexes) -> list[slice]:
    """Returns a slice from each start to the next. The last one goes on to the end."""
    firsts = starts.tolist()
    return [slice(start, stop) for start, stop in zip(firsts, [*firsts[1:], None], strict=False)]


def training_keys(replay: Replay) -> list[str]:
    """Returns all keys but the system metrics and the phases, which count their own steps."""
    return [key for key in replay.metrics.keys if not replay.metrics.counts_own_steps(key)]


def last_step(replay: Replay) -> int | None:
    """Returns the highest among the training keys' last surviving steps."""
    last = replay.metrics.last()
    return max((last[key][0] for key in training_keys(replay) if key in last), default=None)


def after_rewinds(replay: Replay) -> tuple[int | None, list[str]]:
    """Returns the highest step that survives, and the keys that have abandoned points."""
    keys = training_keys(replay)
    pages = replay.pages(keys, with_abandoned=True)
    is_abandoned = pages["abandoned"] == 1
    highest = None if is_abandoned.all() else int(pages["high_step"][~is_abandoned].max())
    return highest, [keys[number] for number in np.unique(pages["key"][is_abandoned]).tolist()]


def abandoned_spans(replay: Replay) -> list[tuple[float, float]]:
    """Returns the wall time that was spent on abandoned steps, as a beginning and an end for each attempt.

    A span lasts from the point before the attempt's first abandoned one to its last abandoned one.
    """
    if not replay.metrics.is_rewound:
        return []
    pages = replay.pages(training_keys(replay), with_abandoned=True)
    attempts = pages["first"][:, ATTEMPT]
    spans = []
    for attempt in np.unique(attempts[pages["abandoned"] == 1]):
        own = pages[attempts == attempt]
        abandoned = own[own["abandoned"] == 1]
        first_us = abandoned["first_us"].min()
        earlier_us = own["last_us"][own["last_us"] < first_us]
        begin_us = earlier_us.max() if len(earlier_us) else first_us
        spans.append((int(begin_us) / 1e6, int(abandoned["last_us"].max()) / 1e6))
    return spans


class Extremes(NamedTuple):
    """A key's points, with the ranks that logged the lowest and the highest value of each.

    A rank is -1 where none was stored: in a world of one, with `diagnose=False`, or for a system metric.
    """

    steps: Ints
    values: Floats
    lowest: Ints
    highest: Ints


def read_extremes(folder: Path, key: str) -> Extremes:
    """Returns the same points as `Run.metrics`, with their ranks, and none for an unknown key.

    The index has no ranks, so this scans the whole journal.
    """
    key = Replay(folder).advance().metrics.stored_key(key)
    numbers = Numbering([key])
    found: list[PointArrays] = []
    ranks = [np.empty((2, 0), np.int64)]
    attempt = 0
    for entry, _, _ in lines.read(folder):
        if isinstance(entry, StartEntry):
            attempt += 1
        elif isinstance(entry, PointBatch) and key in entry.keys:
            points = PointArrays.of([entry], attempt, numbers)
            is_wanted = points.keys == numbers[key]
            found.append(points.take(is_wanted).trimmed())
            ranks.append(unpack_ranks(entry)[:, is_wanted])
    points = PointArrays.joined(found)

    # Each point gets its own index for a value, so that resolving them shows which ones are kept.
    numbered = points._replace(values=np.arange(len(points.keys), dtype=float))
    kept = numbered.resolved().values.astype(np.intp)
    lowest, highest = np.concatenate(ranks, axis=1)[:, kept]
    return Extremes(points.column(STEP)[kept], points.values[kept], lowest, highest)
