"""The runs of one tracker, and the moment at which each is settled.

A run is *pending* for as long as it is not known which run it is: until `start_run` names it or the
training begins, and until its process knows that it is rank 0, or alone. A pending run is stored like any
other, so that a kill loses nothing, but opens no backend. Settling it appends its labels to its journal.
Only if it turns out to continue or fork another run is it copied there.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from ranktrack._coordinator.runs.plan import Planner, RunPlan
from ranktrack._coordinator.writer.run_writer import RunWriter
from ranktrack._model.earlier import EarlierRun
from ranktrack._model.entries import ProvenanceEntry, StepsWanted
from ranktrack._model.messages import LookUp, LookUpAnswer, Relabel, Request, Welcome
from ranktrack._model.records import TrackerError
from ranktrack._model.run_config import RunConfig
from ranktrack._runtime.threads import wait_until
from ranktrack._runtime.warnings import Warnings

WAIT_FOR_RANK_ZERO = 2.0
"""Seconds from when the training begins until its run is settled. Rank 0's name for it may be on its way."""
LONGEST_WAIT = 1800.0
"""A run in which nothing begins still gets its backends, so that its console can be seen there."""
_WAIT_FOR_FIRST_CALL = 5.0
"""How long a run that is over stays open for ranks that have never called `start_run`, and may be late."""


@dataclasses.dataclass
class _OpenRun:
    index: int
    storage: RunWriter
    settles_at: float = math.inf
    """When its plan is carried out. It is infinite once that is done."""
    asked: RunConfig | None = None
    """By the `start_run` of the lowest rank that has called it, which is `named_by`."""
    named_by: float = math.inf
    is_used: bool = False
    has_read_history: bool = False
    has_previewed_steps: bool = False
    welcome: Welcome | None = None


class Runs:
    """Owns the storages, and knows which one each rank logs into. The coordinator's thread calls it.

    A rank is in run N after its Nth `start_run`, and until its first it follows the latest run.
    Run 0 is there from the start, and the first `start_run` makes it run 1.
    Any thread may read the properties.
    """

    def __init__(
        self,
        planner: Planner,
        open_storage: Callable[[RunPlan], RunWriter],
        request: Callable[[Request], None],
        warn: Warnings,
        *,
        is_deferred: bool = False,
        waits_for_group: bool = False,
        taken_over: RunWriter | None = None,
    ) -> None:
        """Raises `TrackerError` if it cannot have its run. `taken_over` is another tracker's pending run."""
        self.is_deferred = is_deferred
        self.waits_for_group = waits_for_group
        """Whether this process may yet turn out to be a rank other than 0."""
        self.latest_number = 0
        self._planner = planner
        self._open_storage = open_storage
        self._request = request
        self._warn = warn
        self._delivering: dict[RunWriter, float] = {}  # with the time at which each is given up
        self._number_of: dict[int, int] = {}
        self._starts: Counter[int] = Counter()  # each rank's calls of `start_run`
        self._present: set[int] = set()
        self._provenance: dict[str, str] = {}
        self._answered: set[str] = set()
        self._first_is_over_at = math.inf

        if is_deferred or waits_for_group:
            first = self._pending_run(0, taken_over)
        elif taken_over:
            first = _OpenRun(0, taken_over)
            self._carry_out(first, self._plan(first, None))
        else:
            first = _OpenRun(0, open_storage(planner.plan(0)))
            self._tell_of(first.storage.plan)
        self._open = {0: first}
        self._latest = first
        self._own = first  # rank 0's
        self._own_number = 0
        self._welcome(0, first)

    @property
    def latest(self) -> RunWriter:
        return self._latest.storage

    @property
    def is_unused(self) -> bool:
        """Whether nobody has started a run, or logged anything."""
        return self.latest.is_pending and not self.latest_number and not self._latest.is_used

    @property
    def delivering(self) -> int:
        """How many runs are over, and wait for their backends."""
        return len(self._delivering)

    @property
    def is_written(self) -> bool:
        return all(run.storage.is_written for run in self._open.values())

    def writer_of_rank_zero(self, number: int) -> RunWriter | None:
        """Where rank 0 logs after `number` calls of `start_run`. None until the last is carried out."""
        if number != self._own_number:
            return None
        return self._own.storage if number else self.latest

    def number_of(self, rank: int) -> int:
        return min(self._number_of.get(rank, 1), self.latest_number)

    def has_started(self, rank: int) -> bool:
        return rank in self._starts

    def get(self, number: int) -> RunWriter | None:
        """None if that run has ended. Until the first `start_run`, 1 stands for run 0."""
        run = self._open.get(min(number, self.latest_number))
        return run.storage if run else None

    def storage_of(self, rank: int) -> RunWriter | None:
        return self.get(self.number_of(rank))

    def read_history(self) -> None:
        """Reads the first run's earlier attempts. Call it before anything is added."""
        if not self.latest.is_pending:
            self._read_history(self._latest)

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

    def leave(self, rank: int) -> None:
        """No run waits for this rank any more."""
        self._present.discard(rank)

    def start(self, rank: int, config: RunConfig, now: float) -> None:
        self._starts[rank] += 1
        number = self._starts[rank]
        self._number_of[rank] = number
        try:
            if number > self.latest_number:
                self._add_run(now)
            self._name(number, rank, config)
            self.settle(now)
        finally:  # Its `start_run` waits for this.
            if rank == 0:
                self._own = self._open.get(number, self._latest)
                self._own_number = number

    def relabel(self, rank: int, message: Relabel) -> None:
        run = self._open.get(self.number_of(rank))
        if run and rank <= run.named_by:
            run.storage.relabel(message.name, message.tags)

    def look_up(self, rank: int, message: LookUp) -> None:
        """Tells the ranks what their next run holds from before this attempt."""
        if message.question in self._answered:
            return
        self._answered.add(message.question)
        earlier = None
        try:
            with contextlib.suppress(TrackerError):  # `start_run` reports what cannot be planned.
                earlier = self._earlier(self._starts[rank], message)
        finally:
            self._request(LookUpAnswer(message.question, earlier))

    def note_use(self, rank: int, result_time: float | None = None) -> None:
        """The rank has logged something. A result, unlike a param, shows that a named run has begun."""
        run = self._open.get(self.number_of(rank))
        if run:
            run.is_used = True
            if result_time is not None and run.asked:
                self._settle_soon(run, result_time)

    def note_flush(self, rank: int, now: float) -> None:
        """A flush says that the training has begun."""
        run = self._open.get(self.number_of(rank))
        if run:
            self._settle_soon(run, now)

    def settle(self, now: float) -> None:
        """Settles each run that is due, and does not have to wait for an earlier one."""
        if self.waits_for_group:
            return
        for run in self._open.values():
            if run.storage.has_begun:
                self._settle_soon(run, now)
            is_due = run.settles_at <= now and run.settles_at < math.inf
            if is_due and not self._must_wait(run):
                self._settle(run)

    def numbers_over(self, world_size: int, now: float) -> list[int]:
        """The open runs that all ranks have left."""
        if len(self._open) == 1:
            return []
        may_wait = len(self._starts) < world_size and now < self._first_is_over_at + _WAIT_FOR_FIRST_CALL
        earliest = min([*map(self.number_of, self._present), 1 if may_wait else self.latest_number])
        return [number for number in self._open if number < earliest]

    def end(self, number: int, seconds_left: float = math.inf) -> None:
        run = self._open.pop(number)
        give_up_at = time.monotonic() + seconds_left

        def may_settle() -> bool:
            self._close_delivered(give_up_at - time.monotonic())
            return not self._must_wait(run)

        if run.settles_at < math.inf:
            wait_until(may_settle)
            self._settle(run)
        if self.is_deferred:  # A rank that comes too late must not wait for its steps.
            run.storage.add(StepsWanted())
            self._send_next_steps(number, run)
        self._begin_delivering(run.storage)

    def commit(self) -> None:
        """Hands what was added to the disk, answers the ranks, and looks after the deliveries."""
        earliest = min(self._starts.values()) if len(self._open) > 1 else 0
        for number, run in self._open.items():
            run.storage.set_left(number < earliest)
            run.storage.commit()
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

    def _pending_run(self, index: int, storage: RunWriter | None = None) -> _OpenRun:
        storage = storage or self._open_storage(self._planner.plan_pending(index))
        return _OpenRun(index, storage, time.monotonic() + LONGEST_WAIT if self.is_deferred else -math.inf)

    def _add_run(self, now: float) -> None:
        if self.latest_number == 0:
            del self._open[0]
        else:
            self._latest = self._pending_run(self.latest_number)
            self.latest.add(ProvenanceEntry(dict(self._provenance), time.time()))
            self._first_is_over_at = min(self._first_is_over_at, now)
        self.latest_number += 1
        self._open[self.latest_number] = self._latest

    def _name(self, number: int, rank: int, config: RunConfig) -> None:
        """The lowest rank's labels win, so after rank 0's there is nothing to wait for."""
        run = self._open.get(number)
        if run is None:
            self._warn(f"rank {rank} started a run too late: it is closed, and lacks what that rank logs")
            return
        if run.asked and run.asked.name and config.name and run.asked.name != config.name:
            self._warn(
                f"rank {rank}'s run {config.name!r} and another rank's {run.asked.name!r} are stored as one: "
                f"each is its rank's run number {number}",
                "names differ",
            )
        if rank >= run.named_by:
            return
        run.asked = config
        run.named_by = rank
        if rank == 0 or not run.storage.is_pending:
            run.settles_at = -math.inf
        else:
            with contextlib.suppress(TrackerError):  # Settling it reports that.
                run.storage.expect(self._plan(run, config))

    def _settle_soon(self, run: _OpenRun, now: float) -> None:
        if run.storage.is_pending:
            run.settles_at = min(run.settles_at, now + WAIT_FOR_RANK_ZERO)

    def _must_wait(self, run: _OpenRun) -> bool:
        """Whether it may continue or fork an earlier run of this tracker that is still being written."""
        if run.asked is None:
            return False
        still_open = [other.storage for other in self._open.values() if other.index < run.index]
        if run.asked.fork and (still_open or not all(other.is_written for other in self._delivering)):
            return True
        return any(other.run_id == run.asked.run_id for other in [*still_open, *self._delivering])

    def _plan(self, run: _OpenRun, asked: RunConfig | None) -> RunPlan:
        plan = self._planner.plan(run.index, asked, own=run.storage.folder.name)
        return dataclasses.replace(plan, is_named=asked is not None or not self.is_deferred)

    def _settle(self, run: _OpenRun) -> None:
        run.settles_at = math.inf
        try:
            self._carry_out(run, self._plan(run, run.asked))
        except TrackerError as error:
            self._warn(f"{error}. Training goes on in a new run")
            self._carry_out(run, self._planner.plan_substitute(run.index, run.asked))

    def _carry_out(self, run: _OpenRun, plan: RunPlan) -> None:
        old = run.storage
        self._tell_of(plan)
        if old.settle_in_place(plan):
            self._read_history(run)
            return
        new = self._open_storage(plan)
        real = _OpenRun(run.index, new)
        self._read_history(real)
        if old.can_move:
            old.move_into(new)
        else:
            self._warn(
                f"the run {new.run_id} was asked for after the training had begun, so what was logged "
                f"before stays in the run {old.run_id}"
            )
            new.add(ProvenanceEntry(dict(self._provenance), time.time()))
            new.add(StepsWanted())  # The ranks have the old run's steps, and will not ask again.
            self._begin_delivering(old)
        run.storage = new
        run.has_read_history = True

    def _tell_of(self, plan: RunPlan) -> None:
        if plan.notice:
            self._warn(plan.notice, "not continued")

    def _earlier(self, index: int, message: LookUp) -> EarlierRun | None:
        run = next((run for run in self._open.values() if run.index == index), None)
        if run is None:
            return self._planner.plan(index, message.config).read_earlier(message.up_to_step)
        if run.asked is None or run.storage.is_pending:
            plan = self._plan(run, message.config)
            if plan.parent or plan.folder != run.storage.folder:
                return plan.read_earlier(message.up_to_step)
        return run.storage.read_earlier(message.up_to_step)

    def _read_history(self, run: _OpenRun) -> None:
        if run.has_read_history:
            return
        run.has_read_history = True
        has_points = False
        with self._warn.on_error("reading the run's earlier attempts"):
            has_points = bool(run.storage.read_history())
        if not has_points:  # Otherwise the ranks ask, so that a rewind can come first.
            run.storage.add(StepsWanted())

    def _send_next_steps(self, number: int, run: _OpenRun) -> None:
        answers = run.storage.take_answers()
        if self.waits_for_group and not run.has_previewed_steps:
            # Values are held until they have steps, and a kill would lose them.
            run.has_previewed_steps = True
            with contextlib.suppress(TrackerError):
                answers = self._plan(run, run.asked).preview_steps()
        for answer in answers:
            self._request(replace(answer, run=max(number, 1)))

    def _welcome(self, number: int, run: _OpenRun) -> None:
        is_followed = (run.welcome is not None and run.welcome.is_followed) or all(
            self.has_started(rank) or self.number_of(rank) >= number for rank in self._present
        )
        urls = dict(run.storage.urls) if self.is_deferred else {}
        welcome = Welcome(run.storage.run_id, number, is_followed, urls)
        if welcome != run.welcome:
            run.welcome = welcome
            self._request(welcome)

    def _begin_delivering(self, storage: RunWriter) -> None:
        self._delivering[storage] = time.monotonic() + storage.plan.finish_timeout
        storage.end()

    def _close_delivered(self, seconds_left: float) -> None:
        for storage, end in list(self._delivering.items()):
            if storage.poll_end(min(end - time.monotonic(), seconds_left)):
                storage.close()
                del self._delivering[storage]
