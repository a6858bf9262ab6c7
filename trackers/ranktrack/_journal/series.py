"""A replay's points as the series of single keys."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ranktrack._journal.points import ATTEMPT, STEP, US, Ints
from ranktrack._journal.replay import Replay
from ranktrack._model.arrays import Floats, starts_of

BATCH = 1 << 17


class Series(NamedTuple):
    """One key's points in order, as three arrays of equal length."""

    steps: Ints
    values: Floats
    times: Floats
    """When each step's first value was logged, in seconds since the Unix epoch."""


class Stretch(NamedTuple):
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
        steps, times = points.column(STEP), points.column(US) / 1e6
        starts = starts_of(points.keys).tolist()
        for start, stop in zip(starts, [*starts[1:], None], strict=False):
            part = slice(start, stop)
            yield keys[points.keys[start]], Series(steps[part], points.values[part], times[part])


def of_key(replay: Replay, key: str) -> Series:
    """The points that survive."""
    found = [part for _, part in parts(replay, [key], with_abandoned=False)]
    steps, values, times = zip(Series(np.empty(0, np.int64), np.empty(0), np.empty(0)), *found, strict=True)
    return Series(np.concatenate(steps), np.concatenate(values), np.concatenate(times))


def stretches(replay: Replay, key: str, *, reduced: bool = False) -> list[Stretch]:
    """All of a key's points in order, split wherever the attempt changes, or whether they are abandoned.

    `reduced` gives only the lowest and the highest point of each page, and reads next to no others.
    """
    if reduced:
        pages = replay.pages([key], with_abandoned=True)
        pairs = np.column_stack([pages["min_step"], pages["max_step"]])
        order = pairs.argsort(axis=1)
        steps = np.take_along_axis(pairs, order, axis=1).ravel()
        values = np.take_along_axis(np.column_stack([pages["min"], pages["max"]]), order, axis=1).ravel()
        attempts, is_abandoned = pages["first"][:, ATTEMPT].repeat(2), pages["abandoned"].repeat(2)
    else:
        batches = [
            (some.column(ATTEMPT), replay.metrics.is_abandoned(some, [key]), some.column(STEP), some.values)
            for some in replay.batches([key], BATCH)
        ]
        attempts, is_abandoned, steps, values = map(np.concatenate, zip(*batches, strict=True))
    starts = starts_of(attempts, is_abandoned).tolist()
    return [
        Stretch(int(attempts[start]) - 1, bool(is_abandoned[start]), steps[start:stop], values[start:stop])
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
    pages, spans = replay.pages(training_keys(replay), with_abandoned=True), []
    attempts, is_abandoned = pages["first"][:, ATTEMPT], pages["abandoned"] == 1
    for attempt in np.unique(attempts[is_abandoned]):
        lost, ends = pages[is_abandoned & (attempts == attempt)], pages["last_us"][attempts == attempt]
        first = lost["first_us"].min()
        before = ends[ends < first]
        spans.append((int(before.max() if len(before) else first) / 1e6, int(lost["last_us"].max()) / 1e6))
    return spans
