"""Keeps what the tables say about each rank: its curves, its latest step, and what has been watched."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ranktrack._diagnosis.rules.training.tables import StepTable
from ranktrack._journal.diagnosis_files import WatchedSteps
from ranktrack._journal.rank_curves import CurveFile
from ranktrack._model.arrays import Floats, widened
from ranktrack._model.training import FIELDS, HAS_GRADIENT, HAS_LOSS, LOGGED_STEP, LOSS, SECONDS, STEP, TIME

_IN_USE_SECONDS = 60.0
"""An optimizer is still in use if its last step was at most so long before the last of any."""
_LARGEST = float(np.finfo(np.float32).max)
"""A finite loss is cut to this, since infinity stands for one that was not finite."""


class CurveKeeper:
    """Owns one run's tables until they are turned into rows, and the totals of those before.

    `add` only collects. Several tables then share the cost of cold caches, and the suspects are known.
    """

    def __init__(self) -> None:
        self._began = int(time.time() * 1000)
        self._tables: list[StepTable] = []
        self._totals: dict[int, _Totals] = defaultdict(_Totals)

    def add(self, tables: Sequence[StepTable]) -> None:
        self._tables += tables

    def take_rows(self, world_size: int, suspects: Sequence[int]) -> list[tuple[CurveFile, bytes]]:
        """Returns the rows for the tables since the last call, each with its file."""
        tables = self._tables
        self._tables = []
        found = []
        for table in tables:
            file = CurveFile(self._began, table.optimizer, max(world_size, int(table.ranks[-1]) + 1))
            fields = table.fields
            loss = np.where(np.isfinite(fields[LOSS]), fields[LOSS].clip(-_LARGEST, _LARGEST), np.inf)
            loss[fields[HAS_LOSS] != 1] = np.nan
            values = np.full((len(table.steps), 2, file.world_size), np.nan, np.float32)
            values[:, 0, table.ranks] = loss
            values[:, 1, table.ranks] = fields[SECONDS]
            rows = file.rows(values, suspects)
            rows["step"] = table.steps
            rows["is_late"] = table.is_late
            rows["time"] = np.fmin.reduce(fields[TIME], 1)
            rows["logged_step"] = np.fmax.reduce(fields[LOGGED_STEP], 1)
            found.append((file, rows.tobytes()))
            self._totals[table.optimizer].add(table, loss, file.world_size)
        return found

    def watched(self, world_size: int) -> WatchedSteps | None:
        """Sums up the tables whose rows have been taken. It returns None if there has been no step."""
        if not self._totals:
            return None
        every = self._totals.values()
        in_use_since = max(totals.time for totals in every) - _IN_USE_SECONDS
        shown = min(number for number, totals in self._totals.items() if totals.time >= in_use_since)
        latest = widened(self._totals[shown].latest, world_size, np.nan)[:, :world_size]
        loss_ranks, gradient_ranks = np.max([totals.ever_had.sum(1) for totals in every], 0).tolist()
        loss_steps, gradient_steps = np.max([totals.steps_with for totals in every], 0).tolist()
        return WatchedSteps(
            steps=max(totals.step for totals in every),
            loss_ranks=loss_ranks,
            loss_steps=loss_steps,
            gradient_ranks=gradient_ranks,
            gradient_steps=gradient_steps,
            had_nonfinite_loss=any(totals.had_nonfinite_loss for totals in every),
            began=self._began,
            optimizer=shown,
            latest=latest[[STEP, HAS_LOSS, LOSS, SECONDS]].T.astype("<f8").tobytes(),
        )


class _Totals:
    """What one optimizer's tables have had so far."""

    def __init__(self) -> None:
        self.step = 0
        self.time = 0.0
        self.had_nonfinite_loss = False
        self.latest: Floats = np.empty((len(FIELDS), 0))
        """It is indexed by field and rank."""
        self.ever_had = np.zeros((2, 0), bool)
        """It says for each rank whether it has had a loss, and whether a gradient."""
        self.steps_with = np.zeros(2, np.intp)
        """It says how many steps have had a loss on some rank, and how many a gradient."""

    def add(self, table: StepTable, loss: Floats, world_size: int) -> None:
        last_rows = -1 - table.is_present[::-1].argmax(0)
        latest = table.fields[:, last_rows, np.arange(len(table.ranks))]
        self.latest = widened(self.latest, world_size, np.nan)
        self.latest[:, table.ranks] = latest
        has = table.fields[[HAS_LOSS, HAS_GRADIENT]] == 1
        self.ever_had = widened(self.ever_had, world_size, False)
        self.ever_had[:, table.ranks] |= has.any(1)
        self.had_nonfinite_loss |= bool(np.isinf(loss).any())
        if not table.is_late:
            self.step = int(table.steps[-1])
            self.time = float(latest[TIME].max())
            self.steps_with += has.any(2).sum(1)
