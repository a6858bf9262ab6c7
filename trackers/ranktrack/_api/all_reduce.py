"""`Tracker.all_reduce`: gathers every rank's totals, and combines them alike on each."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping, Sequence

import msgspec
import numpy as np

from ranktrack._api.placement import Placement
from ranktrack._model.aggregations import AGGREGATIONS, MetricNames, Partials, Reduce
from ranktrack._model.records import TrackerError
from ranktrack._runtime import wait_until
from ranktrack._transport.collective import Collective, all_gather
from ranktrack._transport.groups import ProcessGroup, default_group
from ranktrack._worker.intake import Intake
from ranktrack._worker.totals import Share

_Names = dict[tuple[str, Reduce], str]


class _Contribution(msgspec.Struct):
    run_id: str | None
    shares: list[Share]


class AllReduce:
    """The user's threads call it, and take turns."""

    def __init__(self, place: Placement, intake: Intake, names: MetricNames, collective: Collective) -> None:
        self.run_id: str | None = None
        """Rank 0's, as of the last call."""
        self._place, self._intake, self._names, self._collective = place, intake, names, collective
        self._agreed_names: _Names = {}
        self._lock = threading.Lock()

    def __call__(
        self, timeout: float, run_id: str | None, on_new_round: Callable[[], None]
    ) -> dict[str, float]:
        """`on_new_round` is called in a turn of the intake."""
        intake, group = self._intake, default_group()
        if group is None and self._place.expects_others:
            raise TrackerError(
                "all_reduce needs a process group, since there are several ranks: "
                "call it between init_process_group and destroy_process_group. The values are kept"
            )
        group = group if group and group.size > 1 else None
        with self._lock:
            self._wait_for_gpu(timeout)
            mine = intake.call(intake.totals.take)
            try:
                everyone = self._gather(group, _Contribution(run_id, mine.shares()), timeout)
                self._agree_on_names(group, everyone)
            except BaseException:
                intake.call(lambda: intake.totals.restore(mine))
                raise
            intake.call(lambda: intake.start_round(on_new_round))
        self.run_id = everyone[0].run_id
        return _combined(everyone, self._agreed_names)

    def _wait_for_gpu(self, timeout: float) -> None:
        intake, asked = self._intake, time.time()
        if not wait_until(lambda: intake.call(lambda: intake.buffer.has_given_all_before(asked)), timeout):
            self._collective.skip()
            raise TrackerError(
                f"all_reduce waited {timeout} s for the GPU to compute the logged values: "
                "pass a longer timeout. The values are kept for the next call"
            )

    def _gather(self, group: ProcessGroup | None, mine: _Contribution, timeout: float) -> list[_Contribution]:
        if group is None:
            return [mine]
        parts = self._collective.gather(
            group, msgspec.msgpack.encode(mine), timeout, self._intake.buffer.device
        )
        return [msgspec.msgpack.decode(part, type=_Contribution) for part in parts]

    def _agree_on_names(self, group: ProcessGroup | None, everyone: Sequence[_Contribution]) -> None:
        """Rank 0 names the new keys, since its coordinator may have named them in the journal already."""
        keys = ((key, share.reduce) for rank in everyone for share in rank.shares for key in share.keys)
        new = [key for key in dict.fromkeys(keys) if key not in self._agreed_names]
        suffixes = bytes(len(new))  # how often each key's name has ":reduction" added
        if not (group and group.rank):
            suffixes = bytes(self._names.name(*key).count(":") - key[0].count(":") for key in new)
        if group and new:
            suffixes = all_gather(suffixes, group.size, self._intake.buffer.device)[0]
        for (key, reduce), count in zip(new, suffixes, strict=True):
            self._agreed_names[key, reduce] = key + f":{reduce}" * count


def _combined(everyone: Sequence[_Contribution], names: Mapping[tuple[str, Reduce], str]) -> dict[str, float]:
    """Every rank adds the same numbers in the same order, so the results are the same to the bit."""
    results: dict[str, float] = {}
    for reduce, aggregation in AGGREGATIONS.items():
        shares = [(rank, s) for rank, its in enumerate(everyone) for s in its.shares if s.reduce == reduce]
        rows: dict[str, int] = {}
        places = [[rows.setdefault(names[key, reduce], len(rows)) for key in s.keys] for _, s in shares]
        if rows:
            merged = aggregation.empty(len(rows))
            for (rank, share), its_places in zip(shares, places, strict=True):
                ranks = np.full(len(its_places), float(rank))
                parts = Partials(np.frombuffer(share.total), np.frombuffer(share.weight), ranks)
                aggregation.merge(merged, np.array(its_places, np.intp), parts)
            results.update(zip(rows, aggregation.finish(merged.total, merged.weight).tolist(), strict=True))
    return results
