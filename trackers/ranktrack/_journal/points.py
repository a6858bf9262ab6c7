"""From blocks to the journal's "points" entries, and from those to values."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ranktrack._model.arrays import Floats
from ranktrack._model.blocks import Block
from ranktrack._model.entries import PointsEntry
from ranktrack._model.records import Point

VALUES_PER_LINE = 10_000


def entries(block: Block) -> Iterator[PointsEntry]:
    rows = max(1, VALUES_PER_LINE // len(block.keys))
    for start in range(0, len(block.steps), rows):
        part = slice(start, start + rows)
        yield PointsEntry(
            whole=block.whole,
            position=(block.round, block.lap, block.visit),
            keys=block.keys,
            steps=block.steps[part].astype(np.int64).tolist(),
            us=np.rint(block.times[part] * 1e6).astype(np.int64).tolist(),
            # Bytes, because writing floats as text would be most of what logging costs.
            values=block.values[part].T.astype("<f8").tobytes(),
        )


def columns(entry: PointsEntry) -> Floats:
    """For each key, its value at each step."""
    return np.frombuffer(entry.values, "<f8").reshape(len(entry.keys), -1)


def records(entry: PointsEntry) -> list[Point]:
    """Step by step, and within a step key by key."""
    return [
        Point(key=key, step=step, value=value, time=microseconds / 1e6)
        for step, microseconds, row in zip(entry.steps, entry.us, columns(entry).T.tolist(), strict=True)
        for key, value in zip(entry.keys, row, strict=True)
    ]
