"""Looks up which ranks logged the lowest and the highest value of each point of a key."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ranktrack._journal import lines
from ranktrack._journal.packing import unpack_ranks
from ranktrack._journal.points import STEP, Ints, Numbering, PointArrays
from ranktrack._journal.replay import Replay
from ranktrack._model.arrays import Floats
from ranktrack._model.entries import StartEntry, Tables


class Extremes(NamedTuple):
    """A rank is -1 where none was stored: in a world of one, with `diagnose=False`, or for a system key."""

    steps: Ints
    values: Floats
    lowest: Ints
    highest: Ints


def read(folder: Path, key: str) -> Extremes:
    """The key's points as in `Run.metrics`; none for an unknown key. It scans the whole journal."""
    key = Replay(folder).advance().metrics.stored_key(key)
    parts, ranks, numbers, attempt = list[PointArrays](), [np.empty((2, 0), np.int64)], Numbering([key]), 0
    for entry, _, _ in lines.read(folder):
        if isinstance(entry, StartEntry):
            attempt += 1
        elif isinstance(entry, Tables) and key in entry.keys:
            points = PointArrays.of([entry], attempt, numbers)
            is_wanted = points.keys == 0
            parts.append(points.take(is_wanted).trimmed())
            ranks.append(unpack_ranks(entry)[:, is_wanted])
    points = PointArrays.joined(parts)
    # With their own indexes for values, the points that stay tell which they are.
    kept = points._replace(values=np.arange(len(points.keys), dtype=float)).resolved().values.astype(np.intp)
    return Extremes(points.column(STEP)[kept], points.values[kept], *np.concatenate(ranks, axis=1)[:, kept])
