"""One tick of the coordinator: from the ranks' messages to what their runs store.

`Dispatcher.tick` is the sequence. Metrics go to the `Reducer` of the rank's run, and its points to that run's
`RunWriter`. A record that needs nothing from other ranks goes to the writer as it is, with no code here. A
message that does need code has a case in `Dispatcher._receive_other`.
"""

from __future__ import annotations

import functools
import math
import os
import time
from collections import defaultdict
from pathlib import Path

from msgspec.structs import replace

from ranktrack._capture.liveness import is_alive
from ranktrack._coordinator.diagnosis import Diagnosis
from ranktrack._coordinator.mailbox import Mailbox
from ranktrack._coordinator.membership import Membership, OverloadDetector
from ranktrack._coordinator.mergers import ConsoleMerger, SystemMerger
from ranktrack._coordinator.reducer.iterations import provisional_block
from ranktrack._coordinator.reducer.reducer import Reducer
from ranktrack._coordinator.runs.runs import Runs
from ranktrack._journal import files
from ranktrack._model import entries, messages
from ranktrack._model.aggregations import MetricNames
from ranktrack._model.entries import (
    CauseEntry,
    CodeEntry,
    ConsoleEntry,
    FindingEntry,
    Logged,
    ProvenanceEntry,
    SourceEntry,
)
from ranktrack._model.evidence import ConsistencyReport, Evidence
from ranktrack._model.hosts import RANKS_BY_HOST, describe_hosts
from ranktrack._model.names import Namespace, with_keys
from ranktrack._model.secrets import process_masker
from ranktrack._model.sources import WANDB, source_of, tag_of
from ranktrack._model.training import OptimizerSteps
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import drain
from ranktrack._runtime.warnings import Warnings

_ForDiagnosis = Evidence | ConsistencyReport | FindingEntry
_SignOfTraining = messages.Values | messages.WriteNow | entries.StepsWanted | entries.ResultRecord
"""Unlike a param or a line of output, these show that the training has begun."""
_SignOfWork = (
    messages.Values
    | messages.Moves
    | entries.FileChunk
    | entries.ResultRecord
    | entries.TextEntry
    | entries.ParamsEntry
    | entries.AnnotationEntry
)
"""A rank that has sent one of these logs into the run, so shutdown waits for it while it is busy."""
_BULK_BYTES = 100_000
"""A batch with table rows or file chunks that is larger than this has more behind it."""


class Dispatcher:
    """Owns the membership, the diagnosis, the merger of hardware, and each run's reducer and console.

    Only the coordinator's thread calls it.
    """

    def __init__(
        self, mailbox: Mailbox, runs: Runs, names: MetricNames, warn: Warnings, *, diagnose: bool
    ) -> None:
        self.membership = Membership(is_alive)
        self.bulk_arrived_at = -math.inf
        """When a part of a large table or file last came from another rank, while the run had no fault."""
        self._mailbox = mailbox
        self._runs = runs
        self._names = names
        self._warn = warn
        self._diagnose = diagnose
        self._reducers: dict[int, Reducer] = {}
        """They are keyed by the run's number, with 1 for run 0, which becomes run 1."""
        self._announcements = SourceAnnouncements()
        self._files = FileAssembler(warn)
        self._consoles: defaultdict[int, ConsoleMerger] = defaultdict(ConsoleMerger)
        """They are keyed like the reducers, so that a line stays in the run that its rank was in."""
        self._system = SystemMerger()
        self._overload = OverloadDetector(warn)
        self._has_bulk = False
        self._writes_at_once = False
        """Whether this tick writes incomplete points without holding them, as after a flush or a fault."""
        self._hosts_written = (0, 0)
        """The number of ranks that had joined, and the world size, when the hosts were last stored."""
        self._diagnosis: Diagnosis | None = None
        values = self._reducer(0).values
        if diagnose:
            self._diagnosis = Diagnosis(runs.latest, self.membership, values, mailbox, warn)

    def tick(self, *, final: bool = False) -> None:
        """Stores what has arrived since the last tick. With `final`, nothing waits for other ranks any more.

        An error in one step is a warning, and the later steps still run.
        """
        runs = self._runs
        now = time.monotonic()
        with self._warn.on_error("receiving messages"):
            if runs.is_written:
                self._mailbox.confirm_own_batches()
            self._has_bulk = False
            for rank, batch in self._mailbox.take_batches():
                self.receive(rank, batch, now)
        if self._has_bulk and runs.latest.outcome.status == "finished":
            self.bulk_arrived_at = now
        with self._warn.on_error("opening the run"):
            runs.commit_due(math.inf if final else now)
        with self._warn.on_error("answering the ranks"):
            runs.send_next_steps()
        with self._warn.on_error("storing the results"):
            self._store_results(now, final=final)
        with self._warn.on_error("writing the journal"):
            runs.flush()

    def receive(self, rank: int, batch: bytes, now: float) -> None:
        """Hands each message of one rank's batch to the part that deals with its kind."""
        runs = self._runs
        may_be_bulk = rank != 0 and len(batch) > _BULK_BYTES
        has_results = False
        reducer = None  # It is looked up once for the batch, since thousands of ranks send one each tick.
        for message in messages.decode_messages(batch):
            if runs.is_deferred and isinstance(message, _SignOfTraining):
                runs.note_result(rank, now)
            if rank in self._announcements.by_rank:
                for source in self._announcements.needed_for(message, rank, max(runs.number_of(rank), 1)):
                    self._store(rank, source)
            if may_be_bulk and isinstance(message, entries.FileChunk | entries.RowsEntry):
                self._has_bulk = True
            if isinstance(message, messages.MetricMessage):
                reducer = reducer or self._reducer_of(rank)
                if reducer:
                    reducer.add(rank, message)
            elif isinstance(message, OptimizerSteps):
                self._add_steps(rank, message, now)
            elif isinstance(message, _ForDiagnosis):
                if self._diagnosis:
                    self._diagnosis.add(rank, message, now)
            else:
                with self._warn.on_error("storing a record"):
                    self._receive_other(rank, message, now)
                reducer = None  # The message may have moved the rank into another run.
            has_results = has_results or isinstance(message, _SignOfWork)
        self.membership.note_batch(rank, now, has_results=has_results)

    def add_cause(self, cause: CauseEntry) -> None:
        """Stores why a rank has ended, in the latest run and in the rank's own."""
        runs = self._runs
        # The ranks hold values with automatic steps until their run is committed, and may be killed soon.
        runs.commit_due(time.monotonic() + timeouts.COORDINATOR_RUN_NAME)
        own = runs.writer_of(cause.rank) if runs.has_called_start_run(cause.rank) else None
        for writer in {runs.latest, own}:
            if writer:
                writer.add(cause)
        if self._diagnosis:
            self._diagnosis.add(cause.rank, cause, time.monotonic())
        self._console_of_latest_run.add_report(cause.rank, cause.text)
        self._writes_at_once = True

    def close(self) -> None:
        self._files.close()

    def _add_steps(self, rank: int, steps: OptimizerSteps, now: float) -> None:
        """Hands a rank's steps to the diagnosis, which knows better than that rank whose run they are of."""
        runs = self._runs
        if self._diagnosis:
            # The run may have begun in this very tick.
            self._diagnosis.move_to(runs.latest, self._reducer(runs.latest_number).values, now)
            self._diagnosis.add(rank, steps, now)

    def _receive_other(self, rank: int, message: messages.ControlMessage | Logged, now: float) -> None:
        """Deals with a message that is neither about metrics nor for the diagnosis."""
        if "rank" in message.__struct_fields__:  # The sender may not have known its rank yet.
            message = replace(message, rank=rank)
        match message:
            case messages.Join():
                self.membership.join(rank, message, now)
                self._runs.join(rank)
            case messages.PollAnswer():
                self.membership.note_answer(rank, message, now)
                self._console_of_latest_run.add_report(rank, message.stack)
            case messages.Finished():
                self._finish_rank(rank)
            case messages.NewRun():
                self._start_run(rank, message, now)
            case messages.Follow():
                self._runs.follow(rank, message.run)
            case messages.Relabel():
                self._runs.relabel(rank, message)
            case messages.LookUp():
                self._runs.look_up(rank, message)
            case messages.WriteNow():
                self._runs.note_flush(rank, now)
                self._writes_at_once = True
            case messages.Secrets():
                process_masker.remember(message.values)
            case messages.SystemSample():
                self._system.add(rank, message.values, now)
            case messages.OpenRow():
                self._store_open_row(rank, message)
            case entries.FileChunk():
                self._files.add(rank, message)
            case entries.SentFile():
                entry = self._files.take(rank, message)
                if entry:
                    self._receive_other(rank, entry, now)
            case ConsoleEntry():
                self._consoles[max(self._runs.number_of(rank), 1)].add(rank, message.stream, message.text)
            case CauseEntry():
                self.add_cause(message)
            case ProvenanceEntry() | CodeEntry():
                self._runs.add_provenance(message)
            case SourceEntry() if message.id != WANDB:
                self._announcements.add(message)
            case _:
                self._runs.note_use(rank)
                reducer = self._reducer_of(rank)
                self._store(rank, reducer.observe(message) if reducer else message)

    def _store(self, rank: int, entry: Logged) -> None:
        """Adds the entry to the rank's run, unless that has ended."""
        writer = self._runs.writer_of(rank)
        if writer:
            writer.add(entry)

    def _store_open_row(self, rank: int, row: messages.OpenRow) -> None:
        """Stores a W&B row that is not finished, if its rank is the one whose steps the run takes."""
        reducer = self._reducer_of(rank)
        writer = self._runs.writer_of(rank)
        if reducer and writer and reducer.iterations.is_lowest(rank):
            writer.add_points(provisional_block(row))

    def _finish_rank(self, rank: int) -> None:
        self.membership.finish(rank)
        reducer = self._reducer_of(rank)
        if reducer:
            reducer.finish(rank)
        self._runs.leave(rank)
        self._writes_at_once = True

    def _start_run(self, rank: int, message: messages.NewRun, now: float) -> None:
        """Moves a rank that has called `start_run` out of its run, and into the next."""
        runs = self._runs
        number = runs.number_of(rank)
        writer = runs.writer(number)
        if writer and runs.has_called_start_run(rank):
            self._reducer(number).finish(rank)
            if message.failure:
                writer.add(replace(message.failure, rank=rank))
        if number == runs.latest_number:
            # The rank may be the first to go on, and what has come so far belongs to the old run.
            self._store_points(number, now)
        runs.start(rank, message.config, now)

    def _store_results(self, now: float, *, final: bool) -> None:
        """Stores what the reducers, the diagnosis and the mergers have ready, and ends finished runs."""
        runs = self._runs
        world_size = self._mailbox.world_size or 1
        is_behind = self._overload.update(self._mailbox.delay, now)
        hold = 0 if self._writes_at_once else timeouts.COORDINATOR_HOLD_POINTS
        self._writes_at_once = False
        over = runs.numbers_over(world_size, now)
        for number in list(self._reducers):
            self._store_points(number, now, hold=hold, final=final or number in over, is_behind=is_behind)
        if self._diagnosis:
            with self._warn.on_error("diagnosing the job"):
                self._diagnosis.move_to(runs.latest, self._reducer(runs.latest_number).values, now)
                self._diagnosis.update(world_size, now, final=final)
        self._store_console(now)
        self._store_system_metrics(now, final=final)
        runs.set_world_size(world_size)
        self._store_hosts(world_size, final=final)
        for number in over:
            self._reducers.pop(number, None)
            self._consoles.pop(number, None)
            runs.end(number)
        for line in drain(self._mailbox.warnings):
            runs.latest.add(ConsoleEntry("stderr", line + "\n", time.time()))

    def _store_points(
        self, number: int, now: float, *, hold: float = 0, final: bool = False, is_behind: bool = False
    ) -> None:
        """Passes one run's points from its reducer to its writer. `Reducer.collect` explains the options."""
        runs = self._runs
        reducer = self._reducer(number)
        writer = runs.writer(number)
        if runs.waits_for_group:  # Other ranks may yet add to any point.
            reducer.expect_all_ranks(now)
            is_behind = True
        with self._warn.on_error("reducing metrics"):
            blocks = reducer.collect(
                self._mailbox.world_size, now, hold=hold, final=final, is_behind=is_behind
            )
            if writer:
                for block in blocks:
                    writer.add_points(block)
        if self._diagnosis and not self._diagnosis.watches(reducer.values) and number < runs.latest_number:
            # The diagnosis has moved on to a later run, so this one's values would pile up.
            reducer.values.take({}, now, final=final)
        if final and reducer.dropped:
            self._warn(f"late values of {reducer.dropped} points were dropped in all")

    @property
    def _console_of_latest_run(self) -> ConsoleMerger:
        return self._consoles[max(self._runs.latest_number, 1)]

    def _store_console(self, now: float) -> None:
        """Stores each run's new output. That of a rank whose run has ended goes to the latest run."""
        for number, console in self._consoles.items():
            writer = self._runs.writer(number) or self._runs.latest
            for stream, text in console.take(now):
                writer.add(ConsoleEntry(stream, text, time.time()))

    def _store_system_metrics(self, now: float, *, final: bool) -> None:
        """Stores the nodes' hardware samples once all are there, together with the slowest rank's lag."""
        values = self._system.take(len(self.membership.nodes), now, final=final)
        if not values:
            return
        lag = self._diagnosis.lag() if self._diagnosis else None
        if lag is None:
            lag = self._reducer(self._runs.latest_number).lag.slowest_rank_metrics(time.time())
        self._runs.latest.add_system(values | lag)

    def _store_hosts(self, world_size: int, *, final: bool) -> None:
        """Stores the hosts when rank 0 has joined and again when all have, not once for each of thousands."""
        joined = self.membership.joined
        if self._hosts_written != (joined, world_size) and (joined in (1, world_size) or final):
            self._hosts_written = (joined, world_size)
            values = {"hosts": ", ".join(self.membership.hosts()), "world_size": str(world_size)}
            if world_size > 1:
                values[RANKS_BY_HOST] = describe_hosts(self.membership.host_of)
            self._runs.add_provenance(ProvenanceEntry(values, time.time()))

    def _reducer(self, number: int) -> Reducer:
        """Returns the reducer of the run with this number, and makes it at the first call."""
        number = max(number, 1)
        if number not in self._reducers:
            name_of = functools.partial(self._name_of, number)
            self._reducers[number] = Reducer(
                self._names, self._warn, diagnose=self._diagnose, name_of=name_of
            )
        return self._reducers[number]

    def _reducer_of(self, rank: int) -> Reducer | None:
        """Returns the reducer of the rank's run, or None if that run has ended."""
        number = self._runs.number_of(rank)
        return self._reducer(number) if self._runs.writer(number) else None

    def _name_of(self, number: int, metric: str) -> str:
        writer = self._runs.writer(number)
        return writer.name_of(metric) if writer else tag_of(metric)


class FileAssembler:
    """Puts together the files that other ranks send in chunks, so that none is ever entirely in memory.

    It owns a temporary folder. A rank sends one file or folder at a time: its chunks, and then a `SentFile`.
    """

    def __init__(self, warn: Warnings) -> None:
        self._warn = warn
        self._staging = files.Staging()
        self._paths: dict[int, Path] = {}
        self._errors: dict[int, OSError] = {}

    def add(self, rank: int, chunk: entries.FileChunk) -> None:
        """Appends a chunk to the rank's present file. `take` reports an error."""
        try:
            if chunk.is_first:
                self._errors.pop(rank, None)
                self._paths[rank] = Path(self._staging.store_file(chunk.name, lambda _: None))
            if rank not in self._errors:
                files.append(self._paths[rank] / os.fsdecode(chunk.part.path), chunk.part)
        except OSError as error:
            self._errors[rank] = error

    def take(self, rank: int, sent: entries.SentFile) -> Logged | None:
        """Returns the entry for the file that has just arrived, with its path here, or None if it is lost."""
        entry = sent.entry
        path = self._paths.pop(rank, None)
        if rank in self._errors or path is None:
            label = entry.name if isinstance(entry, entries.ArtifactEntry) else entry.key
            self._warn(f"could not keep {label!r} of rank {rank}: {self._errors.pop(rank, None)}")
            if path:
                files.delete(path)
            return None
        if isinstance(entry, entries.NewMedia):
            return replace(entry, files=[entry.files[0]._replace(path=str(path))], rank=rank)
        return replace(entry, path=str(path))

    def close(self) -> None:
        self._staging.close()


class SourceAnnouncements:
    """Repeats the `SourceEntry` of a `SummaryWriter` in each run that the `SummaryWriter` logs to.

    A rank announces a source once. But the source may outlive a run, and the rank may follow another rank
    into the next run without being asked.
    """

    def __init__(self) -> None:
        self.by_rank: dict[int, dict[str, SourceEntry]] = {}
        """Each rank's announcements, by the source's id."""
        self._announced_in: dict[tuple[int, str], int] = {}
        """For a rank and a source's id, the number of the latest run that has got the entry."""

    def add(self, entry: SourceEntry) -> None:
        self.by_rank.setdefault(entry.rank, {})[entry.id] = entry
        self._announced_in.pop((entry.rank, entry.id), None)

    def needed_for(self, message: messages.Message, rank: int, run: int) -> list[SourceEntry]:
        """Returns the entries that the run must get before this message."""
        announced = self.by_rank.get(rank)
        if not announced:
            return []
        needed = []
        for source in _sources_in(message):
            if source in announced and self._announced_in.get((rank, source)) != run:
                self._announced_in[rank, source] = run
                needed.append(announced[source])
        return needed


def _sources_in(message: messages.Message) -> set[str]:
    """Returns the ids of the sources whose keys the message uses."""
    if isinstance(message, messages.NewKeys):
        return {source_of(key) for key, _ in message.keys}
    if isinstance(message, entries.RewindEntry):
        return {message.source or ""}
    if isinstance(message, entries.SentFile):
        return _sources_in(message.entry)
    found = set()

    def note(space: Namespace, key: str) -> str:
        found.add(source_of(key))
        return key

    with_keys(message, note)
    return found
