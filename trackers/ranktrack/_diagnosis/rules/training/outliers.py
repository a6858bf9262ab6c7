"""Finds ranks whose own loss stays above the others', by the test in `../outliers.py`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ranktrack._diagnosis.rules.base import JobState
from ranktrack._diagnosis.rules.gaps import median
from ranktrack._diagnosis.rules.lineup import Rows
from ranktrack._diagnosis.rules.outliers import Series
from ranktrack._diagnosis.rules.training.recent import joined
from ranktrack._diagnosis.rules.training.tables import StepCheck, StepTable
from ranktrack._model.records import Finding
from ranktrack._model.training import BACKWARDS, COLLECTIVES, LOSS, TIME

_PERIOD = 15.0
_MOST_LOSSES = 2048
"""Losses are judged every so many seconds, and only the tables that bring the first so many are taken."""


class OutlierCheck(StepCheck):
    """Owns one period's tables, and the series of the first optimizer among them."""

    def __init__(self) -> None:
        self._series: Series | None = None
        self._tables: list[StepTable] = []
        self._room = _MOST_LOSSES
        self._due_at = 0.0

    def check(self, tables: Sequence[StepTable], job: JobState) -> list[Finding]:
        if job.world_size == 1 or job.has_moving_goal:
            return []
        for table in tables:
            if self._room > 0 and not table.is_late:
                self._tables.append(table)
                self._room -= len(table.steps) * job.world_size
        if not self._tables or (job.now < self._due_at and not job.is_final):
            return []
        first = min(table.optimizer for table in self._tables)
        own = [table for table in self._tables if table.optimizer == first]
        table = joined(own, own[0].steps[0], own[-1].steps[-1])
        fields = table.fields
        self._tables = []
        self._room = _MOST_LOSSES
        self._due_at = job.now + _PERIOD

        # Ranks that have made other collectives are out of step, or do other work.
        collectives = fields[COLLECTIVES, -1]
        if np.fmin.reduce(collectives) < np.fmax.reduce(collectives):
            return []
        # A step's loss is the sum over its passes. It is 0 for an early stage, or a batch of padding.
        is_usual = fields[BACKWARDS] == median(fields[BACKWARDS])[:, None]
        is_usual &= np.isfinite(fields[LOSS]) & (fields[LOSS] != 0)
        losses = np.full((len(table.steps), max(job.world_size, table.ranks[-1] + 1)), np.nan)
        losses[:, table.ranks] = np.where(is_usual, fields[LOSS], np.nan)
        rows = Rows(table.steps.astype(float), np.fmin.reduce(fields[TIME], 1), losses, np.ones_like(losses))
        if not self._series or len(self._series.mean_gaps) != losses.shape[1]:
            self._series = Series("", losses.shape[1])
        before = self._series.finding
        with np.errstate(all="ignore"):
            self._series.add(rows, job)
        finding = self._series.finding
        return [finding] if finding and finding != before else []
