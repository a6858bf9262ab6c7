"""Where each key's numbers go in the arrays that `all_reduce` combines over the ranks."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from ranktrack._model.aggregations import AGGREGATIONS, Aggregation, MetricNames, Partials, Reduce
from ranktrack._model.arrays import Floats, Indexes
from ranktrack._model.records import TrackerError
from ranktrack._model.sources import source_of
from ranktrack._runtime.threads import wait_until
from ranktrack._transport.placement import Placement
from ranktrack._transport.store import ProcessGroup, default_group
from ranktrack._worker.all_reduce.agreement import CheckIn, Go, digest_of
from ranktrack._worker.all_reduce.collective import RoundRunner, combine, exchange
from ranktrack._worker.metrics.intake import Intake, Share
from ranktrack._worker.phases import Phases

ReducedKey = tuple[str, Reduce]


class _Section(NamedTuple):
    """The keys of one reduction."""

    aggregation: Aggregation
    places: Indexes
    """Each key's place in the result."""
    own_rows: Indexes
    """Which rows of this rank's share belong here."""
    own_targets: Indexes
    """Which of the section's keys each of those adds to."""


class Packing:
    """For one combination of the ranks' keys. It never changes, and does no I/O.

    `names` has the keys of all ranks, in the same order on each, and `own` those of this rank's share.
    """

    def __init__(self, names: Mapping[ReducedKey, str], own: Sequence[ReducedKey]) -> None:
        # Two keys can have one name: "a" renamed to "a:sum", and "a:sum" itself.
        reductions = {name: reduce for (_, reduce), name in names.items()}
        place_of = {name: placement for placement, name in enumerate(reductions)}
        own_places = np.array([place_of[names[key]] for key in own], np.intp)
        reduction_at = np.array(list(reductions.values()), str)
        self._names = list(reductions)
        self._of_taps = [name for name in self._names if source_of(name)]
        self._sections = []
        for reduce, aggregation in AGGREGATIONS.items():
            belongs = reduction_at == reduce
            places = np.flatnonzero(belongs)
            if len(places):
                rows = np.flatnonzero(belongs[own_places])
                self._sections.append(
                    _Section(aggregation, places, rows, places.searchsorted(own_places[rows]))
                )

    def pack(self, own: Partials) -> list[tuple[np.ufunc, Floats]]:
        """Arrays of the same sizes on every rank, each with the function that is to combine them."""
        packed = []
        for aggregation, places, rows, targets in self._sections:
            merged = aggregation.empty(len(places))
            aggregation.merge(merged, targets, own.select(rows))
            packed.append((aggregation.combine, merged.total))
            if aggregation.is_weighted:
                packed.append((np.add, merged.weight))
        return packed

    def unpack(self, combined: Sequence[Floats]) -> dict[str, float]:
        values = np.empty(len(self._names))
        arrays = iter(combined)
        for aggregation, places, _, _ in self._sections:
            total = next(arrays)
            values[places] = aggregation.finish(total, next(arrays)) if aggregation.is_weighted else total
        result = dict(zip(self._names, values.tolist(), strict=True))
        for name in self._of_taps:  # the script has logged these to W&B or a writer, and not to its tracker
            del result[name]
        return result


# MERGED from all_reduce: `Tracker.all_reduce`: combines the totals of all ranks, and exchanges names only
# for new sets of keys.


MAX_PACKINGS = 8
_WAIT_FOR_PHASES = 10.0


class _OwnKeys:
    def __init__(self, keys: list[ReducedKey]) -> None:
        self.keys = keys
        self.encoded = msgspec.msgpack.encode(keys)
        self.digest = digest_of(self.encoded)


class AllReduce:
    """Owns the packings of the last few combinations of keys. The user's threads call it, and take turns."""

    def __init__(
        self,
        placement: Placement,
        intake: Intake,
        phases: Phases,
        names: MetricNames,
        collective: RoundRunner,
    ) -> None:
        self.run_id: str | None = None
        """Rank 0's, as of the last call."""
        self._placement = placement
        self._intake = intake
        self._names = names
        self._collective = collective
        self._packings: dict[int, Packing] = {}  # by the verdict's digest
        self._phases = phases
        self._rank = 0
        self._own_keys = functools.lru_cache(MAX_PACKINGS)(self._look_up)
        self._lock = threading.Lock()

    def __call__(
        self, timeout: float, run_id: str | None, on_new_round: Callable[[], None]
    ) -> dict[str, float]:
        """`on_new_round` is called in a turn of the intake."""
        group = default_group()
        if group is None and self._placement.expects_others:
            raise TrackerError(
                "all_reduce needs a process group, since there are several ranks: "
                "call it between init_process_group and destroy_process_group. The values are kept"
            )
        with self._lock, self._collective.round(group) as agree:
            share = self._take_share(timeout)
            own = self._own_keys(share.keys.tobytes())
            rank = group.rank if group else 0
            # A packing is for one rank, and the run's id travels only with new keys.
            if rank != self._rank or (rank == 0 and run_id != self.run_id):
                self._packings = {}
                self._rank = rank
            message = f"{run_id or ''}\n".encode() + own.encoded

            def enter(go: Go) -> dict[str, float]:
                if go.senders:
                    self._learn_packing(group, go, message, own.keys)
                packing = self._packings[go.digest]
                combined = combine(group, packing.pack(share.partials), self._intake.buffer.device)
                self._intake.start_round(on_new_round)
                return packing.unpack(combined)

            return agree(CheckIn(own.digest, len(message), tuple(self._packings)), timeout, enter)

    def _take_share(self, timeout: float) -> Share:
        # A time that one rank logged in the next round would not meet the others' in one point.
        self._phases.collect(wait=min(timeout, _WAIT_FOR_PHASES))
        intake = self._intake
        asked = time.time()
        share: Share | None = None

        def take() -> bool:
            nonlocal share
            share = intake.totals.take() if intake.buffer.has_taken_all_before(asked) else None
            return share is not None

        wait_until(lambda: intake.call(take), timeout)
        if share is None:
            raise TrackerError(
                f"all_reduce waited {timeout} s for the GPU to compute the logged values: "
                "pass a longer timeout. The values are kept for the next call"
            )
        return share

    def _look_up(self, numbers: bytes) -> _OwnKeys:
        by_number = self._intake.buffer.keys.by_number
        return _OwnKeys([by_number[number] for number in np.frombuffer(numbers, np.intp).tolist()])

    def _learn_packing(
        self, group: ProcessGroup | None, go: Go, message: bytes, own: list[ReducedKey]
    ) -> None:
        messages = exchange(group, go.senders, message, self._intake.buffer.device)
        keys: dict[ReducedKey, None] = {}
        for each in messages:
            keys.update(
                dict.fromkeys(msgspec.msgpack.decode(each.partition(b"\n")[2], type=list[ReducedKey]))
            )
        packing = Packing(self._agree_on_names(group, list(keys)), own)
        self.run_id = messages[0].partition(b"\n")[0].decode() or None
        kept = list(self._packings.items())[1 - MAX_PACKINGS :] if go.know_the_same else []
        self._packings = dict([*kept, (go.digest, packing)])

    def _agree_on_names(self, group: ProcessGroup | None, keys: list[ReducedKey]) -> dict[ReducedKey, str]:
        """Rank 0 names the keys, since its coordinator may have named them in the journal already."""
        suffixes = b""  # how often each key's name has ":reduction" added
        if self._rank == 0:
            suffixes = bytes(self._names.name(*key).count(":") - key[0].count(":") for key in keys)
        (suffixes,) = exchange(group, [(0, len(keys))], suffixes, self._intake.buffer.device)
        return {
            key: key[0] + f":{key[1]}" * count if count else key[0]
            for key, count in zip(keys, suffixes, strict=True)
        }
