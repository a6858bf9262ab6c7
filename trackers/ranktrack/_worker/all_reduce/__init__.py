"""`Tracker.all_reduce`: each key reduced over all ranks, with the same result on every rank.

It works without a run, a worker or a coordinator. One call is a *round*, and has three steps:

1. The rank takes its *share*: its totals for each key since the last round.
2. All ranks check in at the store, and get one decision, to go or not to go (`agreement.py`).
3. If they go, they pack their shares into arrays of the same shape, and combine these (`collective.py`).

Ranks may have different keys. Their names are exchanged only when the combination of keys is new, and the
resulting `Packing` is kept for later rounds.
"""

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
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import wait_until
from ranktrack._runtime.warnings import Warnings
from ranktrack._transport.placement import Placement
from ranktrack._transport.store import ProcessGroup, default_group
from ranktrack._worker.all_reduce.agreement import CheckIn, Go, digest_of
from ranktrack._worker.all_reduce.collective import RoundRunner, combine, exchange
from ranktrack._worker.metrics.intake import Intake, Share
from ranktrack._worker.phases import Phases

MAX_PACKINGS = 8
"""This many combinations of keys are remembered, which covers a loop that trains, validates and tests."""

ReducedKey = tuple[str, Reduce]
"""A key is told apart by its reduction too."""


class AllReduce:
    """Owns the packings of the last few combinations of keys. The user's threads call it, one at a time."""

    def __init__(
        self,
        placement: Placement,
        intake: Intake,
        phases: Phases,
        names: MetricNames,
        store_prefix: str,
        warn: Warnings,
        *,
        may_start_threads: bool,
    ) -> None:
        self.run_id: str | None = None
        """This is the id of rank 0's run, as of the last call."""
        self._placement = placement
        self._intake = intake
        self._phases = phases
        self._names = names
        self._rounds = RoundRunner(store_prefix, warn, threaded=may_start_threads)
        self._packings: dict[int, Packing] = {}  # Each is under the digest of its decision.
        self._rank = 0
        self._own_keys = functools.lru_cache(MAX_PACKINGS)(self._look_up_keys)
        self._lock = threading.Lock()

    def __call__(
        self, timeout: float, run_id: str | None, announce_round: Callable[[], None]
    ) -> dict[str, float]:
        """Runs one round. After one that succeeds, the intake's next tick calls `announce_round`."""
        group = default_group()
        if group is None and self._placement.expects_others:
            raise TrackerError(
                "all_reduce needs a process group, since there are several ranks: "
                "call it between init_process_group and destroy_process_group. The values are kept"
            )
        with self._lock, self._rounds.round(group) as take_part:
            share = self._take_share(timeout)
            own = self._own_keys(share.keys.tobytes())
            rank = group.rank if group else 0
            # A packing holds for one rank only. Forgetting it also spreads a new run id, which travels only
            # with the keys.
            if rank != self._rank or (rank == 0 and run_id != self.run_id):
                self._packings = {}
                self._rank = rank
            message = f"{run_id or ''}\n".encode() + own.encoded

            def enter(go: Go) -> dict[str, float]:
                if go.senders:
                    self._learn_packing(group, go, message, own.keys)
                packing = self._packings[go.digest]
                combined = combine(group, packing.pack(share.partials), self._intake.buffer.device)
                self._intake.start_round(announce_round)
                return packing.unpack(combined)

            return take_part(CheckIn(own.digest, len(message), tuple(self._packings)), timeout, enter)

    def close(self) -> None:
        """Closes the connection to the store. A later round connects anew."""
        self._rounds.close()

    def _take_share(self, timeout: float) -> Share:
        """Takes this rank's totals, once a GPU has delivered all values that were logged before the call."""
        # A phase's time that one rank logged in the next round would not meet the others' in one point.
        self._phases.collect(wait=min(timeout, timeouts.ALL_REDUCE_PHASES))
        intake = self._intake
        asked_at = time.time()
        share: Share | None = None

        def take() -> bool:
            nonlocal share
            if intake.buffer.has_taken_all_before(asked_at):
                share = intake.totals.take()
            return share is not None

        wait_until(lambda: intake.call(take), timeout)
        if share is None:
            raise TrackerError(
                f"all_reduce waited {timeout} s for the GPU to compute the logged values: "
                "pass a longer timeout. The values are kept for the next call"
            )
        return share

    def _look_up_keys(self, numbers: bytes) -> _OwnKeys:
        """Returns the keys of a share. Their numbers come as bytes, so that the cache can hash them."""
        by_number = self._intake.buffer.keys.by_number
        return _OwnKeys([by_number[number] for number in np.frombuffer(numbers, np.intp).tolist()])

    def _learn_packing(
        self, group: ProcessGroup | None, go: Go, message: bytes, own: list[ReducedKey]
    ) -> None:
        """Exchanges the keys of all ranks, and rank 0's run id. It makes two collectives."""
        messages = exchange(group, go.senders, message, self._intake.buffer.device)
        keys: dict[ReducedKey, None] = {}
        for each in messages:
            _, _, encoded = each.partition(b"\n")
            keys.update(dict.fromkeys(msgspec.msgpack.decode(encoded, type=list[ReducedKey])))
        packing = Packing(self._agree_on_names(group, list(keys)), own)
        run_id, _, _ = messages[0].partition(b"\n")
        self.run_id = run_id.decode() or None
        kept = list(self._packings.items())[1 - MAX_PACKINGS :] if go.know_the_same else []
        self._packings = dict([*kept, (go.digest, packing)])

    def _agree_on_names(self, group: ProcessGroup | None, keys: list[ReducedKey]) -> dict[ReducedKey, str]:
        """Returns each key's name in the result. A key with a second reduction gets ":reduction" added.

        Rank 0 decides, since its coordinator may have named the keys in the journal already. It sends one
        byte for each key, which says how often the suffix is added.
        """
        suffixes = b""
        if self._rank == 0:
            suffixes = bytes(
                self._names.name(key, reduce).count(":") - key.count(":") for key, reduce in keys
            )
        (suffixes,) = exchange(group, [(0, len(keys))], suffixes, self._intake.buffer.device)
        return {
            (key, reduce): key + f":{reduce}" * count
            for (key, reduce), count in zip(keys, suffixes, strict=True)
        }


class _OwnKeys:
    """The keys of this rank's share, with the forms in which they are sent and compared."""

    def __init__(self, keys: list[ReducedKey]) -> None:
        self.keys = keys
        self.encoded = msgspec.msgpack.encode(keys)
        self.digest = digest_of(self.encoded)


class _Section(NamedTuple):
    """The keys of a packing that have one reduction."""

    aggregation: Aggregation
    indexes: Indexes
    """Each key has this index in the result."""
    own_rows: Indexes
    """These rows of this rank's share belong to the section."""
    own_targets: Indexes
    """Each of those rows adds to this key of the section."""


class Packing:
    """Says where each key's numbers go in the arrays that the ranks combine. It never changes."""

    def __init__(self, names: Mapping[ReducedKey, str], own: Sequence[ReducedKey]) -> None:
        """`names` has the keys of all ranks, in the same order on each, and `own` those of this rank."""
        # Two keys can have one name: "a" that was renamed to "a:sum", and "a:sum" itself.
        reductions = {name: reduce for (_, reduce), name in names.items()}
        index_of = {name: index for index, name in enumerate(reductions)}
        own_indexes = np.array([index_of[names[key]] for key in own], np.intp)
        reduction_at = np.array(list(reductions.values()), str)
        self._names = list(reductions)
        self._names_of_taps = [name for name in self._names if source_of(name)]
        self._sections = []
        for reduce, aggregation in AGGREGATIONS.items():
            belongs = reduction_at == reduce
            indexes = np.flatnonzero(belongs)
            if len(indexes):
                own_rows = np.flatnonzero(belongs[own_indexes])
                own_targets = indexes.searchsorted(own_indexes[own_rows])
                self._sections.append(_Section(aggregation, indexes, own_rows, own_targets))

    def pack(self, own: Partials) -> list[tuple[np.ufunc, Floats]]:
        """Returns arrays of the same sizes on every rank, each with the function that is to combine it."""
        packed = []
        for aggregation, indexes, own_rows, own_targets in self._sections:
            merged = aggregation.empty(len(indexes))
            aggregation.merge(merged, own_targets, own.select(own_rows))
            packed.append((aggregation.combine, merged.total))
            if aggregation.is_weighted:
                packed.append((np.add, merged.weight))
        return packed

    def unpack(self, combined: Sequence[Floats]) -> dict[str, float]:
        """Returns each key's result, from the arrays of `pack` once they are combined over the ranks."""
        values = np.empty(len(self._names))
        arrays = iter(combined)
        for aggregation, indexes, _, _ in self._sections:
            total = next(arrays)
            values[indexes] = aggregation.finish(total, next(arrays)) if aggregation.is_weighted else total
        result = dict(zip(self._names, values.tolist(), strict=True))
        for name in self._names_of_taps:  # The script logged these to W&B or a writer, not to its tracker.
            del result[name]
        return result
