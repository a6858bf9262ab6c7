"""Turns the messages of all ranks into what the run stores."""

from __future__ import annotations

import functools
import math
import os
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ranktrack._coordinator.diagnosis import Diagnosis
from ranktrack._coordinator.membership import Membership, OverloadDetector
from ranktrack._coordinator.mergers import ConsoleMerger, SystemMerger
from ranktrack._coordinator.reducer.iterations import provisional_block
from ranktrack._coordinator.reducer.reducer import Reducer
from ranktrack._coordinator.runs.runs import WAIT_FOR_RANK_ZERO, Runs
from ranktrack._journal import files
from ranktrack._model import entries, messages
from ranktrack._model.aggregations import MetricNames
from ranktrack._model.entries import (
    ArtifactEntry,
    CauseEntry,
    ConsoleEntry,
    FileChunk,
    FindingEntry,
    Logged,
    NewMedia,
    ProvenanceEntry,
    RewindEntry,
    SentFile,
    SourceEntry,
)
from ranktrack._model.evidence import ConsistencyReport, Evidence, EvidenceRequest
from ranktrack._model.messages import Message, NewKeys
from ranktrack._model.names import Namespace, with_keys
from ranktrack._model.secrets import process_masker
from ranktrack._model.sources import WANDB, source_of, tag_of
from ranktrack._runtime.warnings import Warnings

_ForDiagnosis = Evidence | ConsistencyReport | FindingEntry
_Result = messages.Values | messages.WriteNow | entries.StepsWanted | entries.Result
_BULK_BYTES = 100_000
"""A batch of rows or chunks that is larger than this has more behind it."""
_HOLD = 0.15  # most points are whole one tick later, and so are written only once


class Dispatcher:
    """Hands each message to what deals with its kind, and the results to the rank's run.

    A `Logged` kind that needs nothing from other ranks goes to the storage as it is, with no code here.
    Only the coordinator's thread calls it.
    """

    def __init__(
        self,
        runs: Runs,
        membership: Membership,
        names: MetricNames,
        ask: Callable[[EvidenceRequest], None] | None,
        warn: Warnings,
    ) -> None:
        """Without `ask`, by which the ranks are reached, there is no diagnosis."""
        self._runs = runs
        self._membership = membership
        self._warn = warn
        # By run. Runs 0 and 1 are the same.
        self._reducers: dict[int, Reducer] = {}
        self._new_reducer = functools.partial(Reducer, names, warn, diagnose=ask is not None)
        self._announcements = SourceAnnouncements()
        self._console = ConsoleMerger()
        self._system = SystemMerger()
        values = self._reducer(0).values
        self._diagnosis = Diagnosis(runs.latest, membership, values, ask, warn) if ask else None
        self._overload = OverloadDetector(warn)
        self.inbox = FileAssembler(warn)
        self.bulk_arrived_at = -math.inf
        """When a part of a large table or file last came from another rank."""
        self._should_hurry = False
        self._hosts_written = 0, 0
        self._world_size: int | None = None

    def receive(self, rank: int, batch: bytes, now: float) -> None:
        has_values = False
        diagnosis = self._diagnosis
        runs = self._runs
        for message in messages.decode_messages(batch):
            if runs.is_deferred and isinstance(message, _Result):
                runs.note_use(rank, now)
            for source in self._announcements.needed_for(message, rank, max(runs.number_of(rank), 1)):
                storage = runs.storage_of(rank)
                if storage:
                    storage.add(source)
            if (
                rank
                and len(batch) > _BULK_BYTES
                and isinstance(message, entries.FileChunk | entries.RowsEntry)
            ):
                self.bulk_arrived_at = now
                has_values = True
            if isinstance(message, messages.MetricMessage):
                reducer = self._reducer_of(rank)
                if reducer:
                    reducer.add(rank, message)
                has_values |= isinstance(message, messages.Values | messages.Moves)
            elif isinstance(message, _ForDiagnosis):
                if diagnosis:
                    diagnosis.add(rank, message, now)
            else:
                with self._warn.on_error("storing a record"):
                    self._receive_other(rank, message, now)
        self._membership.hear(rank, now, has_values=has_values)

    def add_cause(self, cause: CauseEntry) -> None:
        runs = self._runs
        runs.settle(time.monotonic() + WAIT_FOR_RANK_ZERO)  # ranks hold automatic steps until then
        own = runs.storage_of(cause.rank) if runs.has_started(cause.rank) else None
        for storage in {runs.latest, own}:
            if storage:
                storage.add(cause)
        if self._diagnosis:
            self._diagnosis.add(cause.rank, cause, time.monotonic())
        self._console.add_report(cause.rank, cause.text)
        self._should_hurry = True

    def store_results(self, world_size: int | None, now: float, delay: float, *, final: bool) -> None:
        """`delay` is the longest that the latest batches had waited on their ranks."""
        is_behind = self._overload.update(delay, now)
        runs = self._runs
        hold = 0 if self._should_hurry else _HOLD
        self._should_hurry = False
        self._world_size, over = world_size, runs.numbers_over(world_size or 1, now)
        for number in list(self._reducers):
            self._store_points(number, now, hold=hold, final=final or number in over, is_behind=is_behind)
        if self._diagnosis:
            with self._warn.on_error("diagnosing the job"):
                self._diagnosis.move_to(runs.latest, self._reducer(runs.latest_number).values, now)
                self._diagnosis.update(world_size or 1, now, final=final)
        self._store_console(now)
        values = self._system.take(len(self._membership.nodes), now, final=final)
        if values:
            lag = self._diagnosis.lag() if self._diagnosis else None
            if lag is None:
                lag = self._reducer(runs.latest_number).lag.slowest_rank_metrics(time.time())
            runs.latest.add_system(values | lag)
        self._store_hosts(world_size or 1, final)
        for number in over:
            self._reducers.pop(number, None)
            runs.end(number)

    def _reducer(self, run: int) -> Reducer:
        run = max(run, 1)
        if run not in self._reducers:
            self._reducers[run] = self._new_reducer(name_of=functools.partial(self._name_of, run))
        return self._reducers[run]

    def _name_of(self, run: int, metric: str) -> str:
        storage = self._runs.get(run)
        return storage.name_of(metric) if storage else tag_of(metric)

    def _reducer_of(self, rank: int) -> Reducer | None:
        """None if the rank's run has ended."""
        number = self._runs.number_of(rank)
        return self._reducer(number) if self._runs.get(number) else None

    def _store_points(
        self, run: int, now: float, *, hold: float = 0, final: bool = False, is_behind: bool = False
    ) -> None:
        runs = self._runs
        reducer = self._reducer(run)
        storage = runs.get(run)
        if runs.waits_for_group:  # Other ranks may yet add to any point.
            reducer.expect_all_ranks(now)
            is_behind = True
        with self._warn.on_error("reducing metrics"):
            for block in reducer.collect(self._world_size, now, hold=hold, final=final, is_behind=is_behind):
                if storage:
                    storage.add_points(block)
        if self._diagnosis and not self._diagnosis.watches(reducer.values) and run < runs.latest_number:
            reducer.values.take({}, now, final=final)  # or it would keep them all
        if final and reducer.dropped:
            self._warn(f"late values of {reducer.dropped} points were dropped in all")

    def _store_console(self, now: float) -> None:
        for stream, text in self._console.take(now):
            self._runs.latest.add(ConsoleEntry(stream, text, time.time()))

    def _start_run(self, rank: int, message: messages.NewRun, now: float) -> None:
        runs = self._runs
        number = self._runs.number_of(rank)
        if runs.has_started(rank) and (storage := runs.get(number)):
            self._reducer(number).finish(rank)
            if message.failure:
                storage.add(msgspec.structs.replace(message.failure, rank=rank))
        if number == runs.latest_number:  # it may be the first rank to go on
            self._store_points(number, now)
            self._store_console(now)
        runs.start(rank, message.config, now)

    def _receive_other(self, rank: int, message: messages.ControlMessage | Logged, now: float) -> None:
        if "rank" in message.__struct_fields__:  # its sender may not have known it yet
            message = msgspec.structs.replace(message, rank=rank)
        match message:
            case messages.Join():
                self._membership.join(rank, message, now)
                self._runs.join(rank)
            case messages.PollAnswer():
                self._membership.answer(rank, message, now)
                self._console.add_report(rank, message.stack)
            case messages.Finished():
                self._membership.finish(rank)
                reducer = self._reducer_of(rank)
                if reducer:
                    reducer.finish(rank)
                self._runs.leave(rank)
                self._should_hurry = True
            case messages.NewRun():
                self._start_run(rank, message, now)
            case messages.Follow():
                self._runs.follow(rank, message.run)
            case entries.FileChunk():
                self.inbox.add(rank, message)
            case entries.SentFile():
                entry = self.inbox.take(rank, message)
                if entry:
                    self._receive_other(rank, entry, now)
            case messages.Relabel():
                self._runs.relabel(rank, message)
            case messages.LookUp():
                self._runs.look_up(rank, message)
            case messages.WriteNow():
                self._runs.note_flush(rank, now)
                self._should_hurry = True
            case messages.Secrets():
                process_masker.remember(message.values)
            case messages.SystemSample():
                self._system.add(rank, message.values, now)
            case ConsoleEntry():
                self._console.add(rank, message.stream, message.text)
            case CauseEntry():
                self.add_cause(message)
            case ProvenanceEntry():
                self._runs.add_provenance(message)
            case entries.SourceEntry() if message.id != WANDB:
                self._announcements.add(message)
            case messages.OpenRow():
                reducer = self._reducer_of(rank)
                storage = self._runs.storage_of(rank)
                if reducer and storage and reducer.iterations.is_lowest(rank):
                    storage.add_points(provisional_block(message))
            case _:
                self._runs.note_use(rank)
                reducer = self._reducer_of(rank)
                if reducer:
                    message = reducer.passed(message)
                storage = self._runs.storage_of(rank)
                if storage:
                    storage.add(message)

    def _store_hosts(self, world_size: int, final: bool) -> None:
        """Once for rank 0 alone, and again when all have joined: not for each of thousands."""
        joined = self._membership.joined
        self._runs.set_world_size(world_size)
        if self._hosts_written != (joined, world_size) and (joined in (1, world_size) or final):
            self._hosts_written = joined, world_size
            values = {"hosts": ", ".join(self._membership.hosts()), "world_size": str(world_size)}
            self._runs.add_provenance(ProvenanceEntry(values, time.time()))


# MERGED from inbox: Puts together the files that other ranks send in chunks, so that none is ever whole in
# memory.


class FileAssembler:
    """Owns a temporary folder, and what has arrived of each rank's present file.

    A rank sends one file or folder at a time: its chunks, and then a `SentFile`. The coordinator's thread
    calls it.
    """

    def __init__(self, warn: Warnings) -> None:
        self._warn = warn
        self._staging = files.Staging()
        self._targets: dict[int, Path] = {}
        self._errors: dict[int, OSError] = {}

    def add(self, rank: int, chunk: FileChunk) -> None:
        try:
            if chunk.is_first:
                self._errors.pop(rank, None)
                self._targets[rank] = Path(self._staging.store_file(chunk.name, lambda _: None))
            if rank not in self._errors:
                files.append(self._targets[rank] / os.fsdecode(chunk.part.path), chunk.part)
        except OSError as error:
            self._errors[rank] = error

    def take(self, rank: int, sent: SentFile) -> Logged | None:
        """The entry for the file that has just arrived, with that file's path."""
        entry = sent.entry
        target = self._targets.pop(rank, None)
        if rank in self._errors or target is None:
            label = entry.name if isinstance(entry, ArtifactEntry) else entry.key
            self._warn(f"could not keep {label!r} of rank {rank}: {self._errors.pop(rank, None)}")
            if target:
                files.delete(target)
            return None
        if isinstance(entry, NewMedia):
            return replace(entry, files=[entry.files[0]._replace(path=str(target))], rank=rank)
        return replace(entry, path=str(target))

    def close(self) -> None:
        self._staging.close()


# MERGED from announcements: Brings what a rank has said about its writers into each run that they log to.
# No I/O.


class SourceAnnouncements:
    """A writer is announced once, but may outlive a run, and its rank may follow another into the next."""

    def __init__(self) -> None:
        self._writers: dict[int, dict[str, SourceEntry]] = {}  # by rank and id
        self._runs: dict[tuple[int, str], int] = {}  # the latest run that each was brought into

    def add(self, entry: SourceEntry) -> None:
        self._writers.setdefault(entry.rank, {})[entry.id] = entry
        self._runs.pop((entry.rank, entry.id), None)

    def needed_for(self, message: Message, rank: int, run: int) -> list[SourceEntry]:
        """The announcements that the run must get before this message."""
        writers = self._writers.get(rank)
        if not writers:
            return []
        ids = [id for id in _sources_in(message) if id in writers and self._runs.get((rank, id)) != run]
        self._runs.update(((rank, id), run) for id in ids)
        return [writers[id] for id in ids]


def _sources_in(message: Message) -> set[str]:
    if isinstance(message, NewKeys):
        return {source_of(key) for key, _ in message.keys}
    if isinstance(message, RewindEntry):
        return {message.source or ""}
    if isinstance(message, SentFile):
        return _sources_in(message.entry)
    found = set()

    def note(space: Namespace, key: str) -> str:
        found.add(source_of(key))
        return key

    with_keys(message, note)
    return found
