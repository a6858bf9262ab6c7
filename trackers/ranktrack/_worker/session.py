"""What a tracker has in every mode, disabled too."""

from __future__ import annotations

from ranktrack._model.aggregations import MetricNames
from ranktrack._model.secrets import Masker
from ranktrack._runtime.warnings import Warnings
from ranktrack._transport.placement import Placement
from ranktrack._worker.all_reduce import AllReduce
from ranktrack._worker.all_reduce.collective import RoundRunner
from ranktrack._worker.consistency import ConsistencyReporter
from ranktrack._worker.metrics.intake import Intake
from ranktrack._worker.phases import Phases


class Session:
    """Owns the rank, the buffer and the totals, which need no run and no thread. Any thread may use it.

    `prefix` pairs it with the other ranks' in the store.
    """

    def __init__(self, placement: Placement, prefix: str, masker: Masker, *, may_start_threads: bool) -> None:
        self.placement = placement
        self.store_prefix = prefix
        self.masker = masker
        self.warn = Warnings()
        self.intake = Intake(self.warn)
        self.names = MetricNames(self.warn)
        self.phases = Phases(self.intake.buffer, uses_gpu=may_start_threads)
        self.claims = ConsistencyReporter(placement, self.warn)
        self._collective = RoundRunner(prefix, self.warn, threaded=may_start_threads)
        self.all_reduce = AllReduce(placement, self.intake, self.phases, self.names, self._collective)

    def find_rank(self) -> int | None:
        self.placement.update(self.intake.first_logged)
        return self.placement.rank

    def make_inert(self, complaint: str) -> None:
        """For a copy. What was logged is the original's, and the next `log_metrics` says `complaint`."""
        self.warn.reset()
        self.phases.leave_gpu()
        self.claims.detach()
        self.intake.clear()
        self.intake.detach(complaint)

    def release(self) -> None:
        """Let go of the store, so that its server can end with the group."""
        self.claims.detach()
        self.placement.stop_waiting_for_group()
        self.placement.release()
        self._collective.close()
