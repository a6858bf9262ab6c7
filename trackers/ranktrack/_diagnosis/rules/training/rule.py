"""Runs the checks of the ranks' optimizer steps."""

from __future__ import annotations

import numpy as np

from ranktrack._diagnosis.rules.base import FindingUpdate, JobState, LoopFacts, Rule
from ranktrack._diagnosis.rules.training.counts import CountCheck
from ranktrack._diagnosis.rules.training.curves import CurveKeeper
from ranktrack._diagnosis.rules.training.nonfinite import NonfiniteCheck
from ranktrack._diagnosis.rules.training.outliers import OutlierCheck
from ranktrack._diagnosis.rules.training.spikes import SpikeCheck
from ranktrack._diagnosis.rules.training.tables import StepCheck, StepLineup
from ranktrack._model.entries import TextEntry
from ranktrack._model.records import Finding
from ranktrack._model.training import FIELDS, HAS_LOSS, IS_SCALED, LOSS, OptimizerSteps

_PERIOD = 2.5
"""Steps are judged only this often, since a few cost almost as much as many. A NaN is judged at once."""
_CLOSE_WATCH = 10.0
"""After a NaN, nothing waits for so many seconds, in which the other ranks' steps come."""
_MOST_WAITING_BYTES = 1 << 17


class TrainingRule(Rule):
    """Owns one run's lineup of steps, its checks, and the keeper of its curves."""

    subscribes_to = (OptimizerSteps,)
    reads_states = False

    def __init__(self) -> None:
        self._lineup = StepLineup()
        self.begin_run()

    def begin_run(self) -> None:
        """Begins anew, since each run of a deferred tracker is another trial."""
        self._lineup = StepLineup(self._lineup)
        self.curves = CurveKeeper()
        self._nonfinite = NonfiniteCheck()
        self._checks: list[StepCheck] = [self._nonfinite, CountCheck(), SpikeCheck(), OutlierCheck()]
        self._first_rank: int | None = None
        self._is_scaled = False
        self.had_nonfinite_loss = False
        self._due_at = 0.0
        self._watched_until = 0.0

    @property
    def facts(self) -> LoopFacts | None:
        """Returns what the steps have shown, or None until a rank has reported any."""
        if self._first_rank is None:
            return None
        return LoopFacts(is_scaled=self._is_scaled, has_traced_nan=self._nonfinite.has_suspects)

    def add(self, rank: int, message: OptimizerSteps, now: float) -> None:
        self._lineup.add(rank, message)
        if self._first_rank in (None, rank):  # One rank tells this, so that it need not wait for the lineup.
            self._first_rank = rank
            self._is_scaled |= 1 in memoryview(message.rows).cast("d")[IS_SCALED :: len(FIELDS)]

    def check(self, job: JobState) -> list[Finding | FindingUpdate | TextEntry]:
        if self._can_wait(job):
            return []
        tables = self._lineup.take(job)
        if tables:
            self._due_at = job.now + _PERIOD
        for table in tables:
            self.had_nonfinite_loss |= not np.isfinite(table.fields[LOSS][table.fields[HAS_LOSS] == 1]).all()
        self.curves.add(tables)
        return [found for check in self._checks for found in check.check(tables, job)]

    def _can_wait(self, job: JobState) -> bool:
        """Returns whether the steps may wait for a later check. Many would only take memory."""
        if not 0 < self._lineup.new_bytes < _MOST_WAITING_BYTES:
            return False
        if not self._lineup.are_new_steps_finite():
            self._watched_until = job.now + _CLOSE_WATCH
        return self._watched_until <= job.now < self._due_at and not (job.has_failed or job.is_final)
