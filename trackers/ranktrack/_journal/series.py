"""A replay's points as the series of single keys."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ranktrack._journal.points import STEP, US, Ints
from ranktrack._journal.replay import Replay
from ranktrack._model.arrays import Floats, starts_of

BATCH = 1 << 17


class Series(NamedTuple):
    """One key's points in order, as three arrays of equal length."""

    steps: Ints
    values: Floats
    times: Floats
    """When each step's first value was logged, in seconds since the Unix epoch."""


def parts(replay: Replay, keys: Sequence[str]) -> Iterator[tuple[str, Series]]:
    """Key by key, without holding all points. A long series comes in several parts."""
    # A batch of many short series touches every segment, so fewer and larger batches are quicker.
    for points in replay.batches(keys, BATCH * (1 if len(keys) < 100 else 4)):
        steps, times = points.column(STEP), points.column(US) / 1e6
        starts = starts_of(points.keys).tolist()
        for start, stop in zip(starts, [*starts[1:], None], strict=False):
            part = slice(start, stop)
            yield keys[points.keys[start]], Series(steps[part], points.values[part], times[part])


def of_key(replay: Replay, key: str) -> Series:
    steps, values, times = zip(*(part for _, part in parts(replay, [key])), strict=True)
    return Series(np.concatenate(steps), np.concatenate(values), np.concatenate(times))
