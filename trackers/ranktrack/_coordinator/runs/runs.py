"""The runs of one tracker: which one each rank logs into, when each is committed, and when it ends.

An ordinary tracker has one run. A deferred tracker has one for each `start_run`, and several are open while
some ranks have gone on to the next run and others have not. The package's docstring explains pending runs.

A run's *number* is how often a rank has called `start_run` to get into it. So the first run has the number 0
until the first call names it, and 1 after that, and the second has the number 2. A rank that never calls
`start_run` follows the others into the latest run. The `Planner` goes by `runs_before` instead, which is 0
for the first run whether or not it is named.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import time
from collections import Counter

from msgspec.structs import replace

from ranktrack._coordinator.mailbox import Mailbox
from ranktrack._coordinator.runs.attaching import SharedKeyWatch
from ranktrack._coordinator.runs.pending import commit_in_place, note_likely_plan
from ranktrack._coordinator.runs.plan import Planner, RunPlan
from ranktrack._coordinator.writer.run_writer import RunWriter
from ranktrack._journal import attached
from ranktrack._model.earlier import EarlierRun
from ranktrack._model.entries import CodeEntry, ProvenanceEntry, StepsWanted
from ranktrack._model.messages import LookUp, LookUpAnswer, Relabel, Welcome
from ranktrack._model.records import TrackerError
from ranktrack._model.run_config import RunConfig
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import wait_until
from ranktrack._runtime.warnings import Warnings


@dataclasses.dataclass
class _OpenRun:
    """A run that has not ended, and how far its naming has got."""

    runs_before: int
    """How many runs the tracker had before this one, which is how the `Planner` counts them."""
    writer: RunWriter
    commit_at: float = math.inf
    """When it is to be committed, by `time.monotonic`. It is infinite if no commit is scheduled."""
    asked: RunConfig | None = None
    """What the lowest rank that has called `start_run` asked for."""
    named_by: float = math.inf
    """That lowest rank."""
    is_used: bool = False
    """Whether any rank has logged into it."""
    has_read_history: bool = False
    has_previewed_steps: bool = False
    welcome: Welcome | None = None
    """What the ranks were last told about it."""


class Runs:
    """Owns a `RunWriter` for each run, from its opening until its backends have it.

    The coordinator's thread calls it. Any thread may read the properties, and call `writer_of_rank_zero`.
    """

    def __init__(
        self,
        planner: Planner,
        mailbox: Mailbox,
        warn: Warnings,
        *,
        is_deferred: bool = False,
        waits_for_group: bool = False,
        taken_over: RunWriter | None = None,
    ) -> None:
        """Opens the first run, or raises `TrackerError`.

        `taken_over` is the pending run of the tracker that this one replaces, and becomes the first run.
        """
        self.is_deferred = is_deferred
        """Whether `start_run` names the runs."""
        self.waits_for_group = waits_for_group
        """Whether this process may yet turn out to be a rank other than 0. No run is committed until then."""
        self.is_handed_over = False
        """Whether shutdown has left the pending run open, for the tracker that replaces this one."""
        self.latest_number = 0
        self._planner = planner
        self._mailbox = mailbox
        self._warn = warn
        self._have_all_ended = False
        self._delivering: dict[RunWriter, float] = {}
        """The runs that have ended and wait for their backends, with the time at which each is given up."""
        self._number_of: dict[int, int] = {}
        self._start_run_calls: Counter[int] = Counter()
        self._opened_at = time.monotonic()
        self._joined_ranks: set[int] = set()
        self._present_ranks: set[int] = set()
        """These have joined, and have not finished."""
        self._stuck_followers: set[int] = set()
        """These have missed a whole run, so `start_run` does not wait for them until they follow again."""
        self._provenance: dict[str, str] = {}
        self._code: list[CodeEntry] = []
        """These two have all provenance and code so far, which each later run gets too."""
        self._answered_questions: set[str] = set()
        self._second_run_began = math.inf
        self._shared_keys = SharedKeyWatch(warn)

        if is_deferred or waits_for_group:
            first = self._pending_run(0, taken_over)
        elif taken_over:
            first = _OpenRun(0, taken_over)
            self._carry_out(first, self._plan(first, None))
        else:
            first = _OpenRun(0, self._open_writer(planner.plan(0)))
            self._show_notice(first.writer.plan)
        self._open = {0: first}
        """The open runs by their numbers, oldest first."""
        self._latest = first
        self._rank_zeros_run = first
        self._rank_zeros_number = 0
        self._welcome(0, first)

    # Which run a rank logs into.

    @property
    def latest(self) -> RunWriter:
        return self._latest.writer

    @property
    def is_unused(self) -> bool:
        """Whether nobody has called `start_run`, logged anything or attached."""
        is_untouched = self.latest.is_pending and not self.latest_number and not self._latest.is_used
        return is_untouched and not attached.folders(self.latest.folder)

    def number_of(self, rank: int) -> int:
        return min(self._number_of.get(rank, 1), self.latest_number)

    def has_called_start_run(self, rank: int) -> bool:
        return rank in self._start_run_calls

    def writer(self, number: int) -> RunWriter | None:
        """Returns a run's writer, or None if it has ended. Before any `start_run`, 1 stands for run 0."""
        run = self._open.get(min(number, self.latest_number))
        return run.writer if run else None

    def writer_of(self, rank: int) -> RunWriter | None:
        """Returns the writer of the rank's run, or None if that run has ended."""
        return self.writer(self.number_of(rank))

    def writer_of_rank_zero(self, number: int) -> RunWriter | None:
        """Returns where rank 0 logs after `number` calls of `start_run`, or None until they have arrived."""
        if number != self._rank_zeros_number:
            return None
        return self._rank_zeros_run.writer if number else self.latest

    def join(self, rank: int) -> None:
        self._joined_ranks.add(rank)
        self._present_ranks.add(rank)

    def follow(self, rank: int, number: int) -> None:
        """Moves a rank that never calls `start_run` into a run that another rank has started."""
        self._number_of[rank] = number
        self._stuck_followers.discard(rank)

    def leave(self, rank: int) -> None:
        """Notes that the rank has finished, so that no run stays open for it."""
        self._present_ranks.discard(rank)

    # Naming a run.

    def start(self, rank: int, config: RunConfig, now: float) -> None:
        """Moves a rank that has called `start_run` into its next run. The first rank there opens it."""
        self._start_run_calls[rank] += 1
        number = self._start_run_calls[rank]
        self._number_of[rank] = number
        try:
            if number > self.latest_number:
                self._add_run(now)
            self._name(number, rank, config)
            self.commit_due(now)
        finally:
            if rank == 0:  # Its `start_run` waits for this, even after an error.
                self._rank_zeros_run = self._open.get(number, self._latest)
                self._rank_zeros_number = number

    def relabel(self, rank: int, message: Relabel) -> None:
        """Changes the name or the tags of the rank's run, unless a lower rank has named it."""
        run = self._open.get(self.number_of(rank))
        if run and rank <= run.named_by:
            run.writer.relabel(message.name, message.tags)

    def _add_run(self, now: float) -> None:
        if self.latest_number == 0:  # Run 0 becomes run 1.
            del self._open[0]
        else:
            if not (self._latest.welcome and self._latest.welcome.is_followed):
                self._stuck_followers |= self._followers_before(self.latest_number)
            self._latest = self._pending_run(self.latest_number)
            self._copy_provenance_to(self.latest)
            self._second_run_began = min(self._second_run_began, now)
        self.latest_number += 1
        self._open[self.latest_number] = self._latest

    def _pending_run(self, runs_before: int, writer: RunWriter | None = None) -> _OpenRun:
        writer = writer or self._open_writer(self._planner.plan_pending(runs_before))
        if self.is_deferred:
            return _OpenRun(
                runs_before, writer, commit_at=time.monotonic() + timeouts.COORDINATOR_PENDING_RUN
            )
        return _OpenRun(runs_before, writer, commit_at=-math.inf)  # It only waits for the process group.

    def _open_writer(self, plan: RunPlan) -> RunWriter:
        return RunWriter(plan, self._mailbox.world_size or 1, self._warn)

    def _name(self, number: int, rank: int, config: RunConfig) -> None:
        """Notes what a rank asks of a run. The lowest rank wins, so rank 0's call makes the commit due."""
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
        if rank == 0 or not run.writer.is_pending:
            run.commit_at = -math.inf
        else:
            with contextlib.suppress(TrackerError):  # The commit reports what cannot be planned.
                note_likely_plan(run.writer, self._plan(run, config))

    # Committing a pending run.

    def note_use(self, rank: int) -> None:
        """Notes that the rank has logged something, so that its run is not handed over as unused."""
        run = self._open.get(self.number_of(rank))
        if run:
            run.is_used = True

    def note_result(self, rank: int, now: float) -> None:
        """Notes that the rank has logged a result. In a run that has a name, the training has then begun."""
        run = self._open.get(self.number_of(rank))
        if run:
            run.is_used = True
            if run.asked:
                self._commit_soon(run, now)

    def note_flush(self, rank: int, now: float) -> None:
        """Notes that the rank has flushed, which shows that the training has begun even without a name."""
        run = self._open.get(self.number_of(rank))
        if run:
            self._commit_soon(run, now)

    def commit_due(self, now: float) -> None:
        """Commits each run whose time has come, unless it has to wait for an earlier run."""
        if self.waits_for_group:
            return
        for run in self._open.values():
            if run.writer.has_training_begun:
                self._commit_soon(run, now)
            is_due = run.commit_at <= now and run.commit_at < math.inf  # At shutdown, `now` is infinite too.
            if is_due and not self._waits_for_earlier_run(run):
                self._commit(run)

    def _commit_soon(self, run: _OpenRun, now: float) -> None:
        """Schedules the commit once the training has begun, and leaves rank 0's name a moment to arrive."""
        if run.writer.is_pending:
            run.commit_at = min(run.commit_at, now + timeouts.COORDINATOR_RUN_NAME)

    def _waits_for_earlier_run(self, run: _OpenRun) -> bool:
        """Returns whether the run may continue or fork one of this tracker that is still being written."""
        if run.asked is None:
            return False
        still_open = [other.writer for other in self._open.values() if other.runs_before < run.runs_before]
        if run.asked.fork and (still_open or not all(other.is_written for other in self._delivering)):
            return True
        return any(other.run_id == run.asked.run_id for other in [*still_open, *self._delivering])

    def _commit(self, run: _OpenRun) -> None:
        run.commit_at = math.inf
        try:
            self._carry_out(run, self._plan(run, run.asked))
        except TrackerError as error:
            self._warn(f"{error}. Training goes on in a new run")
            self._carry_out(run, self._planner.plan_substitute(run.runs_before, run.asked))

    def _plan(self, run: _OpenRun, asked: RunConfig | None) -> RunPlan:
        writer = run.writer
        plan = self._planner.plan(run.runs_before, asked, current=writer.folder)
        is_same_role = plan.role and (plan.root, plan.role) == (writer.folder.parent, writer.plan.role)
        if is_same_role and not writer.is_pending:  # Only a pending part moves into a free one.
            plan = dataclasses.replace(plan, run_id=writer.folder.name)
        return dataclasses.replace(plan, is_named=asked is not None or not self.is_deferred)

    def _carry_out(self, run: _OpenRun, plan: RunPlan) -> None:
        """Makes the run what the plan says: in its own folder if possible, and otherwise by a copy."""
        old = run.writer
        self._show_notice(plan)
        if commit_in_place(old, plan, self._warn):
            self._read_history_once(run)
            return
        new = self._open_writer(plan)
        self._read_history(new)
        if old.can_move:
            with self._warn.on_error("moving the attached processes' folders"):
                attached.move_all(old.folder, attached.run_of(new.folder))
            old.copy_into(new)
        else:
            self._warn(
                f"the run {new.run_id} was asked for after the training had begun, so what was logged "
                f"before stays in the run {old.run_id}"
            )
            self._copy_provenance_to(new)
            new.add(StepsWanted())  # The ranks have the old run's steps, and will not ask again.
            self._begin_delivering(old)
        run.writer = new
        run.has_read_history = True

    def _show_notice(self, plan: RunPlan) -> None:
        if plan.notice:
            self._warn(plan.notice, "not continued")

    # Earlier attempts, and what the ranks are told.

    def read_history(self) -> None:
        """Reads the first run's earlier attempts, unless it is pending. Call it before anything is added."""
        if not self.latest.is_pending:
            self._read_history_once(self._latest)

    def look_up(self, rank: int, message: LookUp) -> None:
        """Tells the ranks what their next run holds from before this attempt."""
        if message.question in self._answered_questions:
            return
        self._answered_questions.add(message.question)
        earlier = None
        try:
            with contextlib.suppress(TrackerError):  # `start_run` reports what cannot be planned.
                earlier = self._read_earlier(self._start_run_calls[rank], message)
        finally:  # The ranks wait for an answer, even after an error.
            self._mailbox.send(LookUpAnswer(message.question, earlier))

    def send_next_steps(self) -> None:
        """Tells the ranks where their automatic steps go on, in each run that has news of that."""
        for number, run in self._open.items():
            self._send_next_steps(number, run)

    def _read_history_once(self, run: _OpenRun) -> None:
        if not run.has_read_history:
            run.has_read_history = True
            self._read_history(run.writer)

    def _read_history(self, writer: RunWriter) -> None:
        has_points = False
        with self._warn.on_error("reading the run's earlier attempts"):
            has_points = bool(writer.read_history())
        # With earlier points, the ranks ask for their steps themselves, so that a rewind can come first.
        if not has_points:
            writer.add(StepsWanted())

    def _read_earlier(self, runs_before: int, message: LookUp) -> EarlierRun | None:
        run = next((run for run in self._open.values() if run.runs_before == runs_before), None)
        if run is None:
            return self._planner.plan(runs_before, message.config).read_earlier(message.up_to_step)
        if run.asked is None or run.writer.is_pending:  # The run may yet become another.
            plan = self._plan(run, message.config)
            if plan.parent or plan.folder != run.writer.folder:
                return plan.read_earlier(message.up_to_step)
        return run.writer.read_earlier(message.up_to_step)

    def _send_next_steps(self, number: int, run: _OpenRun) -> None:
        answers = run.writer.take_next_steps()
        if self.waits_for_group and not run.has_previewed_steps:
            # The worker holds values until they have steps, and a kill would lose them. The commit may be
            # far off, so it gets the steps of the run that is likely to be continued.
            run.has_previewed_steps = True
            with contextlib.suppress(TrackerError):
                answers = self._plan(run, run.asked).preview_steps()
        for answer in answers:
            self._mailbox.send(replace(answer, run=max(number, 1)))

    def _welcome(self, number: int, run: _OpenRun) -> None:
        """Tells the ranks the run's id and URLs, if anything has changed since they were last told."""
        was_followed = run.welcome is not None and run.welcome.is_followed
        is_followed = was_followed or self._have_all_ranks_followed(number)
        urls = dict(run.writer.urls) if self.is_deferred else {}
        folder = os.fsencode(run.writer.folder)
        welcome = Welcome(run.writer.run_id, number, is_followed, urls, folder, run.writer.began)
        if welcome != run.welcome:
            run.welcome = welcome
            self._mailbox.send(welcome)

    def _have_all_ranks_followed(self, number: int) -> bool:
        """Returns whether the ranks that never call `start_run` have reached the run with this number."""
        is_any_missing = len(self._joined_ranks) < (self._mailbox.world_size or 1)
        may_yet_join = time.monotonic() < self._opened_at + timeouts.STORE_JOINING
        if number > 1 and is_any_missing and may_yet_join:  # Such a rank would begin in the first run.
            return False
        return self._followers_before(number) <= self._stuck_followers

    def _followers_before(self, number: int) -> set[int]:
        """Returns the ranks that never call `start_run`, and have not reached the run with this number."""
        return {
            rank
            for rank in self._present_ranks
            if not self.has_called_start_run(rank) and self.number_of(rank) < number
        }

    # What goes to all open runs.

    @property
    def is_written(self) -> bool:
        return all(run.writer.is_written for run in self._open.values())

    def add_provenance(self, entry: ProvenanceEntry | CodeEntry) -> None:
        if isinstance(entry, CodeEntry):
            self._code.append(entry)
        else:
            self._provenance.update(entry.values)
        for run in self._open.values():
            run.writer.add(entry)

    def set_world_size(self, size: int) -> None:
        for run in self._open.values():
            run.writer.set_world_size(size)

    def flush(self) -> None:
        """Hands what was added to the disk, welcomes the ranks, and closes the runs that are delivered."""
        earliest_in_use = min(self._start_run_calls.values()) if len(self._open) > 1 else 0
        for number, run in self._open.items():
            run.writer.set_ranks_moved_on(number < earliest_in_use)
            run.writer.flush()
            self._welcome(number, run)
        self.close_delivered(math.inf)
        if self.latest.plan.role:
            self._shared_keys.look_if_due(self.latest.folder)

    def _copy_provenance_to(self, writer: RunWriter) -> None:
        writer.add(ProvenanceEntry(dict(self._provenance), time.time()))
        for entry in self._code:
            writer.add(replace(entry, time=time.time()))

    # Ending a run.

    @property
    def delivering(self) -> int:
        """How many runs have ended, and wait for their backends."""
        return len(self._delivering)

    def numbers_over(self, world_size: int, now: float) -> list[int]:
        """Returns the numbers of the open runs that all ranks have left."""
        if len(self._open) == 1:
            return []
        in_use = [self.latest_number, *map(self.number_of, self._present_ranks)]
        is_recent = now < self._second_run_began + timeouts.COORDINATOR_FIRST_START_RUN
        if is_recent and len(self._start_run_calls) < world_size:  # A late rank may still begin with run 1.
            in_use.append(1)
        earliest = min(in_use)
        return [number for number in self._open if number < earliest]

    def end(self, number: int, seconds_left: float = math.inf) -> None:
        """Ends a run's journal, and leaves it to be delivered. A pending run is committed first.

        That commit may have to wait for an earlier run's backends, and does so for up to `seconds_left`.
        """
        run = self._open.pop(number)
        give_up_at = time.monotonic() + seconds_left

        def may_commit() -> bool:
            self.close_delivered(give_up_at - time.monotonic())
            return not self._waits_for_earlier_run(run)

        if run.commit_at < math.inf:
            wait_until(may_commit)
            self._commit(run)
        if self.is_deferred:  # A rank that comes too late must not wait for its steps.
            run.writer.add(StepsWanted())
            self._send_next_steps(number, run)
        self._begin_delivering(run.writer)

    def end_all(self, seconds_left: float) -> None:
        for number in list(self._open):
            with self._warn.on_error("ending the run"):
                self.end(number, seconds_left)
        self._have_all_ended = True

    @property
    def are_all_stored(self) -> bool:
        """Whether all runs have their ends on the disk, or cannot have. Any thread may ask."""
        return self._have_all_ended and all(writer.is_written for writer in list(self._delivering))

    def close_delivered(self, seconds_left: float) -> bool:
        """Closes each ended run that is delivered, or out of time. Returns whether none is left."""
        for writer, give_up_at in list(self._delivering.items()):
            if writer.poll_end(min(give_up_at - time.monotonic(), seconds_left)):
                writer.close()
                self._shared_keys.look_at_end(writer.folder)
                del self._delivering[writer]
        return not self._delivering

    def close(self) -> None:
        """Closes all ended runs, whether they are delivered or not."""
        while self._delivering:
            writer, _ = self._delivering.popitem()
            writer.close()

    def _begin_delivering(self, writer: RunWriter) -> None:
        self._delivering[writer] = time.monotonic() + writer.plan.finish_timeout
        writer.end()
