"""The runs of one tracker. Only one that was made with `defer` has more than one."""

from __future__ import annotations

import dataclasses
import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from ranktrack._coordinator.draft import Draft
from ranktrack._coordinator.storage import Storage
from ranktrack._model.entries import ProvenanceEntry, StepsWanted
from ranktrack._model.messages import NewRun, Request, Welcome
from ranktrack._runtime import Warnings, wait_until

_WAIT_FOR_FIRST_CALL = 5.0
"""How long a run that is over stays open for ranks that have never called `start_run`, and may be late."""


class OpenRun(Protocol):
    def __call__(self, index: int, labels: NewRun | None, *, is_draft: bool) -> Storage:
        """`index` counts the tracker's runs from 0."""


@dataclasses.dataclass
class _Run:
    index: int
    storage: Storage
    welcome: Welcome | None = None
    labels: NewRun | None = None


class Runs:
    """Owns the storages, and knows which one each rank logs into. The coordinator's thread calls it.

    A rank is in run N after its Nth `start_run`, and until its first it follows the latest run.
    Run 0 is there from the start, and becomes run 1 if it is still a draft then.
    Any thread may read the properties.
    """

    def __init__(
        self, first: Storage, open_run: OpenRun | None, request: Callable[[Request], None], warn: Warnings
    ) -> None:
        self.latest_number, self.is_deferred = 0, open_run is not None
        self._open, self._latest = {0: (run := _Run(0, first))}, run
        self._delivering: dict[Storage, float] = {}  # with the time at which each is given up
        self._number_of: dict[int, int] = {}
        self._starts: Counter[int] = Counter()  # each rank's calls of `start_run`
        self._present: set[int] = set()
        self._own, self._own_number = run, 0  # rank 0's
        self._provenance: dict[str, str] = {}
        self._first_is_over_at = math.inf
        self._open_run, self._request, self._warn = open_run, request, warn
        self._welcome(0, run)

    @property
    def latest(self) -> Storage:
        return self._latest.storage

    @property
    def is_unused(self) -> bool:
        """Whether nobody has started a run, or logged anything."""
        storage = self.latest
        return isinstance(storage, Draft) and not self.latest_number and not storage.is_used

    @property
    def delivering(self) -> int:
        """How many runs are over, and wait for their backends."""
        return len(self._delivering)

    @property
    def is_written(self) -> bool:
        return all(run.storage.is_written for run in self._open.values())

    def of_rank_zero(self, number: int) -> Storage | None:
        """Where rank 0 logs after `number` calls of `start_run`. None until the last is carried out."""
        return (self._own if number else self._latest).storage if number == self._own_number else None

    def number_of(self, rank: int) -> int:
        return min(self._number_of.get(rank, 1), self.latest_number)

    def has_started(self, rank: int) -> bool:
        return rank in self._starts

    def get(self, number: int) -> Storage | None:
        """None if that run has ended. Until the first `start_run`, 1 stands for run 0."""
        run = self._open.get(min(number, self.latest_number))
        return run.storage if run else None

    def storage_of(self, rank: int) -> Storage | None:
        return self.get(self.number_of(rank))

    def read_history(self) -> None:
        """Of the first run, before anything is added."""
        if not isinstance(self.latest, Draft):
            self._read_history(self.latest)

    def add_provenance(self, entry: ProvenanceEntry) -> None:
        self._provenance.update(entry.values)
        for run in self._open.values():
            run.storage.add(entry)

    def set_world_size(self, size: int) -> None:
        for run in self._open.values():
            run.storage.set_world_size(size)

    def join(self, rank: int) -> None:
        self._present.add(rank)

    def follow(self, rank: int, number: int) -> None:
        self._number_of[rank] = number

    def start(self, rank: int, labels: NewRun, now: float) -> None:
        self._starts[rank] += 1
        number = self._number_of[rank] = self._starts[rank]
        try:
            if number > self.latest_number:
                self._add_run(now)
            self._label(number, rank, replace(labels, failure=None))
            self.settle(now)
        finally:  # its `start_run` waits for this
            if rank == 0:
                self._own, self._own_number = self._open.get(number, self._latest), number

    def leave(self, rank: int) -> None:
        """No run waits for this rank any more."""
        self._present.discard(rank)

    def note_use(self, rank: int, result_time: float | None = None) -> None:
        if isinstance(storage := self.storage_of(rank), Draft):
            storage.note_use(result_time)

    def settle(self, now: float) -> None:
        """Replaces each draft that is due with its real run, once no earlier run with its id is open."""
        for run in self._open.values():
            if isinstance(draft := run.storage, Draft) and draft.settles_at <= now:
                others = [*(other.storage for other in self._open.values()), *self._delivering]
                if not any(other.run_id == draft.run_id for other in others if not isinstance(other, Draft)):
                    self._settle(run, draft)

    def numbers_over(self, world_size: int, now: float) -> list[int]:
        """The open runs that all ranks have left."""
        if len(self._open) == 1:
            return []
        may_wait = len(self._starts) < world_size and now < self._first_is_over_at + _WAIT_FOR_FIRST_CALL
        earliest = min([*map(self.number_of, self._present), 1 if may_wait else self.latest_number])
        return [number for number in self._open if number < earliest]

    def end(self, number: int, seconds_left: float = math.inf) -> None:
        run = self._open.pop(number)
        if isinstance(draft := run.storage, Draft):

            def is_id_free() -> bool:
                self._close_delivered(give_up_at - time.monotonic())
                return all(other.run_id != draft.run_id for other in self._delivering)

            give_up_at = time.monotonic() + seconds_left
            wait_until(is_id_free)
            self._settle(run, draft)
        self._delivering[run.storage] = time.monotonic() + run.storage.plan.finish_timeout
        if self.is_deferred:  # a rank that comes too late must not wait for them
            run.storage.add(StepsWanted())
            self._send_next_steps(number, run)
        run.storage.end()

    def commit(self) -> None:
        """Hands what was added to the disk, answers the ranks, and looks after the deliveries."""
        for number, run in self._open.items():
            run.storage.commit()
            if self.is_deferred:
                self._welcome(number, run)
        self._close_delivered(math.inf)

    def send_next_steps(self) -> None:
        for number, run in self._open.items():
            self._send_next_steps(number, run)

    def end_all(self, seconds_left: float) -> None:
        for number in list(self._open):
            with self._warn.on_error("ending the run"):
                self.end(number, seconds_left)

    def poll_end(self, seconds_left: float) -> bool:
        self._close_delivered(seconds_left)
        return not self._delivering

    def close(self) -> None:
        while self._delivering:
            self._delivering.popitem()[0].close()

    def _add_run(self, now: float) -> None:
        assert self._open_run
        if self.latest_number == 1:
            self._first_is_over_at = now
        if self.latest_number or not isinstance(self.latest, Draft):
            index = self._latest.index + 1
            self._latest = _Run(index, self._open_run(index, None, is_draft=True))
            self.latest.add(ProvenanceEntry(dict(self._provenance), time.time()))
        else:
            del self._open[0]
        self.latest_number += 1
        self._open[self.latest_number] = self._latest

    def _label(self, number: int, rank: int, labels: NewRun) -> None:
        if (run := self._open.get(number)) is None:
            self._warn(f"rank {rank} started a run too late: it is closed, and lacks what that rank logs")
            return
        earlier = run.storage.labels if isinstance(run.storage, Draft) else run.labels
        if earlier and earlier.name and labels.name and earlier.name != labels.name:
            self._warn(
                f"rank {rank}'s run {labels.name!r} and another rank's {earlier.name!r} are stored as one: "
                f"each is its rank's run number {number}",
                "names differ",
            )
        if isinstance(run.storage, Draft):
            run.storage.label(rank, labels)
        elif rank == 0 and labels != run.labels:
            self._warn(
                f"rank 0 started the run {run.storage.run_id} after another rank had logged into it, "
                "so it has that rank's name, id and backends"
            )

    def _settle(self, run: _Run, draft: Draft) -> None:
        def open_real() -> Storage:
            assert self._open_run
            storage = self._open_run(run.index, draft.labels, is_draft=False)
            self._read_history(storage)
            return storage

        run.storage, run.labels = draft.settle(open_real), draft.labels

    def _read_history(self, storage: Storage) -> None:
        has_points = False
        with self._warn.on_error("reading the run's earlier attempts"):
            has_points = bool(storage.read_history())
        if not has_points:  # or else the ranks ask, so that a rewind can come first
            storage.add(StepsWanted())

    def _send_next_steps(self, number: int, run: _Run) -> None:
        for answer in run.storage.take_answers():
            self._request(replace(answer, run=max(number, 1)))

    def _welcome(self, number: int, run: _Run) -> None:
        is_followed = (run.welcome is not None and run.welcome.is_followed) or all(
            self.has_started(rank) or self.number_of(rank) >= number for rank in self._present
        )
        welcome = Welcome(run.storage.run_id, number, is_followed, dict(run.storage.urls))
        if welcome != run.welcome:
            run.welcome = welcome
            self._request(welcome)

    def _close_delivered(self, seconds_left: float) -> None:
        for storage, end in list(self._delivering.items()):
            if storage.poll_end(min(end - time.monotonic(), seconds_left)):
                storage.close()
                del self._delivering[storage]
