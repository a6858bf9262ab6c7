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
from ranktrack._runtime import Warnings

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


class Runs:
    """Owns the storages, and knows which one each rank logs into. The coordinator's thread calls it.

    A rank is in run N after its Nth `start_run`, and before its first in whichever is the latest.
    Run 0 is there from the start, and becomes run 1 if it is still a draft then.
    Any thread may read the properties.
    """

    def __init__(
        self, first: Storage, open_run: OpenRun | None, request: Callable[[Request], None], warn: Warnings
    ) -> None:
        self.latest_number, self.is_deferred = 0, open_run is not None
        self._open, self._latest = {0: (run := _Run(0, first))}, run
        self._delivering: list[tuple[Storage, float]] = []  # with the time at which each is given up
        self._number_of: dict[int, int] = {}
        self._ranks_in: Counter[int] = Counter()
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
        """Whether nobody has started a run, or logged a result."""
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
        """None until its `start_run` call with that number has been carried out."""
        return (self._own if number else self._latest).storage if number == self._own_number else None

    def number_of(self, rank: int) -> int:
        return self._number_of.get(rank, 0)

    def has_ranks(self, number: int) -> bool:
        return number in self._ranks_in

    def get(self, number: int) -> Storage | None:
        """Where a rank logs after that many `start_run` calls. None if that run has been closed."""
        run = self._open.get(number) if number else self._latest
        return run.storage if run else None

    def read_history(self) -> None:
        """Of the first run, before anything is added."""
        if not self._read_history(self.latest):  # or else the ranks ask, so that a rewind can come first
            self.latest.add(StepsWanted())

    def add_provenance(self, entry: ProvenanceEntry) -> None:
        self._provenance.update(entry.values)
        for run in self._open.values():
            run.storage.add(entry)

    def set_world_size(self, size: int) -> None:
        for run in self._open.values():
            run.storage.set_world_size(size)

    def start(self, rank: int, labels: NewRun, now: float) -> None:
        self.leave(rank)
        number = self._number_of[rank] = self.number_of(rank) + 1
        self._ranks_in[number] += 1
        if number > self.latest_number:
            self._add_run(now)
        if run := self._open.get(number):
            if isinstance(run.storage, Draft):
                run.storage.label(rank, labels)
                if rank == 0:
                    self._settle(run)
            self._welcome(number, run)
        else:
            self._warn(f"rank {rank} started a run too late: it is closed, and lacks what that rank logs")
        if rank == 0:
            self._own, self._own_number = run or self._latest, number

    def leave(self, rank: int) -> None:
        """No run waits for this rank any more."""
        self._ranks_in -= Counter([self.number_of(rank)])

    def note_use(self, rank: int, now: float) -> None:
        if isinstance(storage := self.get(self.number_of(rank)), Draft):
            storage.note_use(now)

    def settle(self, now: float) -> None:
        """Opens the real runs in place of the drafts that are due."""
        for run in self._open.values():
            if isinstance(run.storage, Draft) and run.storage.settles_at <= now:
                self._settle(run)

    def numbers_over(self, world_size: int, now: float) -> list[int]:
        """The open runs that all ranks have left."""
        may_wait = len(self._number_of) < world_size and now < self._first_is_over_at + _WAIT_FOR_FIRST_CALL
        earliest = min([*self._ranks_in, 1 if may_wait else math.inf, self.latest_number])
        return [number for number in self._open if number < earliest]

    def end(self, number: int) -> None:
        """Of a run that is over, while the tracker goes on."""
        run = self._open.pop(number)
        self._settle(run)
        run.storage.end()
        self._delivering.append((run.storage, time.monotonic() + run.storage.plan.finish_timeout))

    def commit(self) -> None:
        """Hands what was added to the disk, answers the ranks, and looks after the deliveries."""
        for number, run in self._open.items():
            run.storage.commit()
            if self.is_deferred:
                self._welcome(number, run)
        self._close_delivered(math.inf)

    def answer(self) -> None:
        for number, run in self._open.items():
            for answer in run.storage.take_answers():
                self._request(replace(answer, run=max(number, 1)))

    def end_all(self) -> None:
        for run in self._open.values():
            run.storage.end()

    def poll_end(self, seconds_left: float) -> bool:
        self._close_delivered(seconds_left)
        have_ended = [run.storage.poll_end(seconds_left) for run in self._open.values()]
        return all(have_ended) and not self._delivering

    def close(self) -> None:
        self._close_delivered(0)
        for run in self._open.values():
            run.storage.close()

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

    def _settle(self, run: _Run) -> None:
        if not isinstance(draft := run.storage, Draft):
            return

        def open_real() -> Storage:
            assert self._open_run
            storage = self._open_run(run.index, draft.labels, is_draft=False)
            self._read_history(storage)
            return storage

        run.storage = draft.settle(open_real)
        run.storage.add(StepsWanted())

    def _read_history(self, storage: Storage) -> bool:
        """Returns whether there are earlier points."""
        with self._warn.on_error("reading the run's earlier attempts"):
            return bool(storage.read_history())
        return False

    def _welcome(self, number: int, run: _Run) -> None:
        storage = run.storage
        welcome = Welcome(storage.run_id, number, isinstance(storage, Draft), dict(storage.urls))
        if welcome != run.welcome:
            run.welcome = welcome
            self._request(welcome)

    def _close_delivered(self, seconds_left: float) -> None:
        for storage, end in list(self._delivering):
            if storage.poll_end(min(end - time.monotonic(), seconds_left)):
                storage.close()
                self._delivering.remove((storage, end))
