"""The parts of a tracker that need no run and no thread, and so exist in disabled mode too."""

from __future__ import annotations

from ranktrack._model.aggregations import MetricNames
from ranktrack._model.secrets import Masker
from ranktrack._runtime.warnings import Warnings
from ranktrack._transport.placement import Placement
from ranktrack._worker.all_reduce import AllReduce
from ranktrack._worker.consistency import ConsistencyReporter
from ranktrack._worker.metrics.intake import Intake
from ranktrack._worker.phases import Phases


class Session:
    """Owns what the tracker and its worker share: the rank, the buffer of metrics and the warnings.

    Any thread may use it.
    """

    def __init__(
        self, placement: Placement, store_prefix: str, masker: Masker, *, may_start_threads: bool
    ) -> None:
        """`store_prefix` is the same on all ranks, and pairs this tracker with theirs in the store."""
        self.placement = placement
        self.store_prefix = store_prefix
        self.masker = masker
        self.warn = Warnings()
        self.intake = Intake(self.warn)
        self.names = MetricNames(self.warn)
        self.phases = Phases(self.intake.buffer, uses_gpu=may_start_threads)
        self.consistency = ConsistencyReporter(placement, self.warn)
        self.all_reduce = AllReduce(
            placement,
            self.intake,
            self.phases,
            self.names,
            store_prefix,
            self.warn,
            may_start_threads=may_start_threads,
        )

    def find_rank(self) -> int | None:
        """Looks for a process group, and returns the rank if it is known by now."""
        self.placement.update(self.intake.first_logged)
        return self.placement.rank

    def make_inert(self, warning: str) -> None:
        """Forgets what was logged, which in a copy is the original's. The next `log_metrics` warns."""
        self.warn.reset()
        self.phases.leave_gpu()
        self.consistency.detach()
        self.intake.clear()
        self.intake.detach(warning)

    def release(self) -> None:
        """Lets go of the store, so that its server can end with the group."""
        self.consistency.detach()
        self.placement.stop_waiting_for_group()
        self.placement.release()
        self.all_reduce.close()
