"""Runs the checks of the ranks' optimizer steps."""

from __future__ import annotations

from ranktrack._diagnosis.rules.base import FindingUpdate, JobState, LoopFacts, Rule
from ranktrack._diagnosis.rules.training.counts import CountCheck
from ranktrack._diagnosis.rules.training.curves import CurveKeeper
from ranktrack._diagnosis.rules.training.nonfinite import NonfiniteCheck
from ranktrack._diagnosis.rules.training.outliers import OutlierCheck
from ranktrack._diagnosis.rules.training.spikes import SpikeCheck
from ranktrack._diagnosis.rules.training.tables import StepCheck, StepLineup
from ranktrack._model.entries import TextEntry
from ranktrack._model.records import Finding
from ranktrack._model.training import FIELDS, IS_SCALED, OptimizerSteps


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
        tables = self._lineup.take(job)
        self.curves.add(tables)
        return [found for check in self._checks for found in check.check(tables, job)]
