"""Stores and reads each rank's curves of the loss and of the step time. They are no metrics.

Each optimizer of each attempt has a file in rank-curves/, with one row of a fixed size for each step. So a
kill can tear only the last row, and a million steps are read without a loop over them. A small job's rows
have every rank. A large job's have the ranks' median and range, and the odd ranks.

`CurveFile.rows` makes the rows, `CurveAppender` writes them, and `CurveFile.read` is the one reader.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ranktrack._journal.layout import RANK_CURVES, is_at
from ranktrack._model.arrays import Floats, Indexes

Values = NDArray[np.float32]
"""Losses and step times. NaN is a value that is not known, and infinity a loss that was not finite."""

QUANTITIES = "loss", "seconds"
ODD_RANKS = 16
"""A large job keeps so many ranks for each quantity at each step."""
MOST_WHOLE_RANKS = 2 * ODD_RANKS
"""A job of up to this size keeps all ranks, which takes no more room than the odd ones and their numbers."""
_CHUNK_BYTES = 1 << 20
_NAME = re.compile(r"(\d+)-(\d+)-(\d+)\.rows")


class RankCurves(NamedTuple):
    """One optimizer's curves, in *points* of equally many steps.

    A point has the highest value among its steps, so that thinning hides no spike. Only `low` has the lowest.
    """

    steps: Indexes
    """This has each point's first optimizer step."""
    logged_steps: Floats
    """This has the step at which the job had last logged by then, or NaN."""
    times: Floats
    """This has the Unix time at which that optimizer step ended."""
    low: Values
    median: Values
    high: Values
    """These three are over all ranks, and are indexed by quantity and point."""
    values: Values
    """It is indexed by quantity, rank and point. In a large job it is NaN where the rank was never odd."""


class CurveFile(NamedTuple):
    """Names the file of one optimizer in one attempt."""

    began: int
    """The attempt began at this Unix time, in milliseconds."""
    optimizer: int
    world_size: int

    @property
    def is_whole(self) -> bool:
        return self.world_size <= MOST_WHOLE_RANKS

    @property
    def row_type(self) -> np.dtype[Any]:
        shape = len(QUANTITIES), self.world_size if self.is_whole else ODD_RANKS
        fields: list[Any] = [("step", "<u4"), ("is_late", "<u4"), ("time", "<f8"), ("logged_step", "<f8")]
        fields.append(("values", "<f4", shape))
        if not self.is_whole:
            fields += [("ranks", "<u4", shape), ("spread", "<f4", (len(QUANTITIES), 3))]
        return np.dtype(fields)

    def path(self, folder: Path) -> Path:
        return folder / RANK_CURVES / f"{self.began}-{self.optimizer}-{self.world_size}.rows"

    def rows(self, values: Values, suspects: Sequence[int]) -> NDArray[Any]:
        """Returns rows for values that are indexed by step, quantity and rank. The caller adds the steps.

        The odd ranks are the first suspects, and then those that are furthest from the median.
        """
        rows = np.zeros(len(values), self.row_type)
        if self.is_whole:
            rows["values"] = values
            return rows
        spread = _spread(values)
        with np.errstate(invalid="ignore", over="ignore"):
            distances = np.nan_to_num(np.abs(values - spread[..., 1:2]), nan=-1)
        distances[..., list(suspects[: ODD_RANKS // 2])] = np.inf  # `nan_to_num` has made all others finite.
        ranks = np.argpartition(distances, -ODD_RANKS)[..., -ODD_RANKS:]
        rows["values"] = np.take_along_axis(values, ranks, -1)
        rows["ranks"] = ranks
        rows["spread"] = spread
        return rows

    def read(self, folder: Path, most_points: int) -> RankCurves:
        """Reads the curves. It takes memory for the result, however many steps there are."""
        last_step = max((int(rows["step"].max()) for rows in self._chunks(folder)), default=0)
        steps_per_point = max(1, -(-last_step // most_points))
        steps = np.arange(1, last_step + 1, steps_per_point)
        logged_steps, times = np.full((2, len(steps)), np.nan)
        low, median, high = np.full((3, len(QUANTITIES), len(steps)), np.nan, np.float32)
        values = np.full((len(QUANTITIES), self.world_size, len(steps)), np.nan, np.float32)
        for chunk in self._chunks(folder):
            rows = chunk[chunk["step"] <= last_step]  # A live run may have gone on since the first pass.
            points = (rows["step"].astype(np.intp) - 1) // steps_per_point
            np.fmin.at(logged_steps, points, rows["logged_step"])
            np.fmin.at(times, points, rows["time"])
            spread = _spread(rows["values"]) if self.is_whole else rows["spread"]
            spread[rows["is_late"] > 0, :, 1] = np.nan  # Such a row has only the ranks that were behind.
            for quantity in range(len(QUANTITIES)):
                np.fmin.at(low[quantity], points, spread[:, quantity, 0])
                np.fmax.at(median[quantity], points, spread[:, quantity, 1])
                np.fmax.at(high[quantity], points, spread[:, quantity, 2])
                ranks = np.arange(self.world_size) if self.is_whole else rows["ranks"][:, quantity]
                cells = ranks.astype(np.intp) % self.world_size * len(steps) + points[:, None]
                np.fmax.at(values[quantity].ravel(), cells.ravel(), rows["values"][:, quantity].ravel())
        return RankCurves(steps, logged_steps, times, low, median, high, values)

    def _chunks(self, folder: Path) -> Iterator[NDArray[Any]]:
        """Gives the rows, without a torn last one, and without the zeros that a node's crash can leave."""
        row_type = self.row_type
        with self.path(folder).open("rb") as file:
            while data := file.read(_CHUNK_BYTES - _CHUNK_BYTES % row_type.itemsize):
                rows = np.frombuffer(data, row_type, len(data) // row_type.itemsize)
                if rows["step"].any():
                    yield rows[rows["step"] > 0]
                if len(data) % row_type.itemsize:  # Reading on would begin in the middle of a row.
                    return


def curve_files(folder: Path) -> list[CurveFile]:
    """Returns a run's files of curves, by attempt and then by optimizer."""
    matches = (_NAME.fullmatch(path.name) for path in folder.glob(f"{RANK_CURVES}/*"))
    return sorted(CurveFile(*map(int, match.groups())) for match in matches if match)


class CurveAppender:
    """Appends to one file, and holds it open in order to follow its run. Any call may block on the disk."""

    def __init__(self, file: CurveFile) -> None:
        self._file = file
        self._descriptor: int | None = None
        self._size = 0

    def append(self, folder: Path, rows: bytes) -> None:
        """Writes all of the rows, or raises OSError. The next call then overwrites the torn rest."""
        path = self._file.path(folder)
        if self._descriptor is None or not is_at(self._descriptor, path):
            self._descriptor = self._make_file(path)
        _write_all(self._descriptor, rows, self._size)
        self._size += len(rows)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _make_file(self, path: Path) -> int:
        """Makes the file with all rows so far, as for a run that has been copied into another, or deleted."""
        path.parent.mkdir(exist_ok=True)  # A run folder that has been moved must not come back.
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            if self._descriptor is not None:
                for start in range(0, self._size, _CHUNK_BYTES):
                    _write_all(descriptor, os.pread(self._descriptor, _CHUNK_BYTES, start), start)
        except OSError:
            os.close(descriptor)
            raise
        self.close()
        return descriptor


def _write_all(descriptor: int, data: bytes, offset: int) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, data[written:], offset + written)


def _spread(values: Values) -> Values:
    """Reduces the last axis to its lowest, median and highest number. Of two medians it is the lower."""
    ordered = np.sort(values)
    last = np.maximum(np.count_nonzero(~np.isnan(ordered), axis=-1) - 1, 0)
    return np.take_along_axis(ordered, last[..., None] * np.arange(3) // 2, -1)
