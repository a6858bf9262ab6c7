"""The one writer of a run: what the ranks log goes in, and journal entries come out.

`RunWriter.add` has a case for each kind of record, and `add_points` takes the reducer's points. The
`JournalWriter` below it does the disk's work on a thread of its own, and the uploaders read the journal, so
neither can hold up the coordinator.
"""

from __future__ import annotations

import json
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import UNSET
from msgspec.structs import asdict, replace
from typing_extensions import assert_never

from ranktrack._coordinator.mergers import Deduplicator, HistogramMerger
from ranktrack._coordinator.runs.plan import RunPlan, open_run
from ranktrack._coordinator.writer.keys import RunKeys
from ranktrack._coordinator.writer.steps import RunSteps
from ranktrack._coordinator.writer.summary_values import SummaryValues
from ranktrack._delivery import outside_ids
from ranktrack._delivery.cursors import DELIVERY
from ranktrack._delivery.supervisor import UploadSupervisor, sync_command
from ranktrack._journal import files
from ranktrack._journal.layout import FILES, remove_if_empty
from ranktrack._journal.read.earlier import read_earlier
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.write.disk import call_unless_stuck
from ranktrack._journal.write.writer import JournalWriter
from ranktrack._model import cells
from ranktrack._model.artifacts import next_number
from ranktrack._model.blocks import Block
from ranktrack._model.code import Code
from ranktrack._model.earlier import EarlierRun
from ranktrack._model.entries import (
    AnnotationEntry,
    ArtifactEntry,
    CauseEntry,
    CodeEntry,
    ConfigEntry,
    ConsoleEntry,
    DefinitionEntry,
    EndEntry,
    FileEntry,
    FilePart,
    FindingEntry,
    HistogramEntry,
    ImageEntry,
    InputEntry,
    LabelsEntry,
    Logged,
    MediaEntry,
    NewMedia,
    ParamsEntry,
    ProvenanceEntry,
    ReferenceEntry,
    RewindEntry,
    RowsEntry,
    RunSummary,
    SourceEntry,
    StartEntry,
    StepsWanted,
    TextEntry,
    WandbStateEntry,
    annotated,
)
from ranktrack._model.messages import NextSteps
from ranktrack._model.outcome import Outcome
from ranktrack._model.params import LONG_PARAMS_ARTIFACT, is_long
from ranktrack._model.records import Status
from ranktrack._model.sources import source_of
from ranktrack._model.text import printable
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import start_thread, wait_until
from ranktrack._runtime.warnings import Warnings, say

_Versioned = TypeVar("_Versioned", ArtifactEntry, ReferenceEntry)

_ROW_BYTES_PER_LINE = 1 << 20
"""A table's rows are split into lines of about this size, so that no reader or backend gets a huge piece."""
_SHORTEST_STALL_TO_RESCUE = 1.0
"""However little time is left, a folder that has been silent for fewer seconds is only slow."""
_MAX_RETAINED_BYTES = 32 << 20
"""A run that has logged more than this is in training, whatever its steps say."""
_ENTRY_OVERHEAD_BYTES = 500
"""What an entry costs in memory beside its contents."""
_SYSTEM_VALUE_BYTES = 100
"""What a system metric costs in memory, with its name."""


class RunWriter:
    """Owns one attempt's outcome, summary, journal writer and uploaders, until `close` or `discard`.

    Any thread may call `store_file` and read the properties. The rest is for the coordinator's thread. It
    waits for the disk only to open, commit, relabel or close the run, and to read earlier attempts.
    """

    def __init__(self, plan: RunPlan, world_size: int, warn: Warnings) -> None:
        """Makes the run or continues it, and starts its uploaders. Raises `TrackerError` if it cannot."""
        self.plan = plan
        self.expected_id: str | None = None
        """The id that a pending run will get, if that is known."""
        self.outcome = Outcome()
        self._warn = warn
        self._made_root = not plan.root.exists()
        folder, before, summary = open_run(plan, world_size)
        self._attempt_offset = folder.size
        """Where this attempt begins in the journal."""
        self._was_named = before.is_named if before else plan.parent is not None
        self._summary = summary
        self._summary_due = time.monotonic() + timeouts.COORDINATOR_SAVE_SUMMARY
        """When `run.json` is next saved. Any change that readers should see at once makes it -inf."""
        self._world_size = world_size
        self._has_ended = False

        self._journal = JournalWriter(folder, summary, warn)
        self._staging = files.Staging()
        self._rescue: threading.Thread | None = None
        self._retained = _Retained() if plan.is_pending else None
        """It is None once the run can no longer become a part of another."""

        self._keys = RunKeys(self._journal.add)
        self._summary_values = SummaryValues(self._keys)
        self._steps = RunSteps(self._journal, self._keys, self._summary_values, summary.last_step)
        self._deduplicator = Deduplicator(summary.tags)
        self._histograms = HistogramMerger()
        self._blocks: list[Block] = []
        """These points wait for `flush`, which writes many blocks in one line."""
        self._long_params: dict[str, Any] = {}
        self._next_versions: Counter[str] = Counter()
        self._inputs: set[tuple[str, str, str]] = set()
        self._code_for_backends = Code()

        self.began = time.time()
        """When the attempt began, as its `StartEntry` says."""
        self._journal.add(StartEntry(**asdict(summary), time=self.began))
        self._journal.start()
        self._uploads = UploadSupervisor(folder.path, self._attempt_offset, warn, plan.cwd)
        self._uploads_address = self._journal.address
        """Where the uploaders take the folder to be."""
        self._started_backends: set[str] = set()
        self._start_uploads()

    @property
    def run_id(self) -> str:
        return self.expected_id or self._summary.id

    @property
    def summary(self) -> RunSummary:
        return self._summary

    @property
    def folder(self) -> Path:
        """Where the run is now. A commit, a rescue or the user may have moved it."""
        return self._journal.address.path

    @property
    def urls(self) -> Mapping[str, str]:
        return self._uploads.urls

    @property
    def is_written(self) -> bool:
        """Whether all that was added is in the journal, or cannot be while the disk is full or frozen."""
        return not (self._blocks or self._histograms.has_changes) and self._journal.is_written

    # Earlier attempts.

    @property
    def has_earlier_attempts(self) -> bool:
        return self._attempt_offset > 0

    def read_history(self) -> dict[str, int]:
        """Goes on from earlier attempts, and returns each key's next step. Call it before any `add`."""
        if not self.has_earlier_attempts:
            return {}
        history = Replay(self.folder).advance().with_stored_keys()
        contents = history.contents
        self._keys.resume(history)
        self._deduplicator.resume(leaf.param for leaf in contents.config or ())
        next_steps = self._steps.resume(history)
        self._long_params = {name: value for name, value in contents.params.items() if is_long(value)}
        self._next_versions = Counter({name: next_number(each) for name, each in contents.versions.items()})
        self._inputs = set(contents.inputs)
        self._journal.take_over(contents.versions)
        return next_steps

    def read_earlier(self, up_to_step: int | None) -> EarlierRun | None:
        """Returns what the run held before this attempt. Attempts that never got a name do not count."""
        return read_earlier(self.folder, up_to_step, stop=self._attempt_offset) if self._was_named else None

    def take_next_steps(self) -> list[NextSteps]:
        """Returns the ranks' answers. A pending run has none, since it may yet get earlier attempts."""
        return [] if self.is_pending else self._steps.take_answers()

    # What is logged.

    def add(self, entry: Logged) -> None:
        """Stores a record. Like all that is added, it is ignored after `end`."""
        if self._has_ended:
            return
        self._write(self._keys.stored_entry(entry))
        if self._retained:
            self._retained.add_entry(entry)
            # A file would have to stay in the staging folder too, and it may be large.
            self._limit_retained(is_too_costly=isinstance(entry, ArtifactEntry))

    def add_points(self, block: Block) -> None:
        if self._has_ended:
            return
        self._queue_points(block)
        if self._retained:
            self._retained.add_points(block)
            self._limit_retained()

    def add_system(self, values: Mapping[str, float], at: float | None = None) -> None:
        """Stores one point for each `system/NAME`, at the next system step."""
        if self._has_ended or not values:
            return
        at = at or time.time()
        self._queue_points(self._steps.system_block(values, at))
        if self._retained:
            self._retained.add_system(values, at)
            self._limit_retained()

    def store_file(self, name: str, write: Callable[[Path], object]) -> str:
        """Has `write` make a file or folder, and returns the `path` for its entry. May raise `OSError`."""
        journal = self._journal
        folder = self.folder

        def delete_late(late: Future[str]) -> None:
            if not late.exception():
                files.delete(folder / late.result())

        if not (journal.is_frozen or self.can_move):
            path = call_unless_stuck(
                lambda: files.store(folder, files.new_path(name), write),
                lambda: journal.is_frozen,
                self._warn,
            )
            if not path.done():
                path.add_done_callback(delete_late)
            elif not isinstance(path.exception(), FileNotFoundError | NotADirectoryError):
                return path.result()
        # The folder is pending, frozen, or gone for the moment. The disk thread moves the file in later.
        return self._staging.store_file(name, write)

    def name_of(self, metric: str) -> str:
        """Returns the present name of a metric, as readers and backends show it."""
        return self._keys.name_of(metric)

    def _write(self, entry: Logged) -> None:
        """Turns a record, which has its stored keys, into journal entries."""
        if isinstance(entry, ConsoleEntry | CauseEntry | FindingEntry):
            entry = replace(entry, text=printable(entry.text))
        elif isinstance(entry, NewMedia | RowsEntry | HistogramEntry):
            self._steps.purges.note_record(source_of(entry.key), entry.rank, entry.time, time.monotonic())
        match entry:
            case ConsoleEntry() | ProvenanceEntry() | TextEntry():
                self._journal.add(entry)
            case CauseEntry():
                self.outcome.add(entry)
                self._journal.add(entry)
                self._summary_due = -math.inf
            case FindingEntry():
                self._write_finding(entry)
            case CodeEntry():
                self._write_code(entry)
            case ParamsEntry():
                self._write_params(self._deduplicator.new_params(entry))
            case ConfigEntry():
                self._write_params(self._deduplicator.params_dropped_by(entry))
                if self._deduplicator.is_new_state(entry):
                    self._journal.add(entry)
            case WandbStateEntry():
                if self._deduplicator.is_new_state(entry):
                    self._journal.add(entry)
            case DefinitionEntry():
                if self._deduplicator.is_new_definition(entry):
                    self._journal.add(entry)
                    self._summary_values.define(entry)
            case ReferenceEntry():
                if self._deduplicator.is_new_reference(entry):
                    self._journal.add(self._with_version(entry))
                if entry.stamp:
                    self._journal.make_room(entry.stamp[0])
            case InputEntry():
                used = (entry.run, entry.name, entry.version)
                if used not in self._inputs and self._journal.add(entry):
                    self._inputs.add(used)
            case AnnotationEntry():
                self._write_annotation(self._deduplicator.new_annotation(entry))
            case SourceEntry():
                self._keys.add_source(entry)
                self._steps.purges.expect(self._keys.stored_id(entry.id), entry.rank)
            case NewMedia():
                self._write_media(entry)
            case RowsEntry():
                self._write_rows(entry)
            case HistogramEntry():
                step = self._steps.counters.step(HistogramEntry, entry.key, entry.rank, entry.step)
                purges = self._steps.purges.count_before(source_of(entry.key), entry.rank, entry.time)
                self._histograms.add(entry, step, time.monotonic(), purges)
            case ArtifactEntry():
                self._write_file(self._with_version(entry))
            case RewindEntry():
                self._summary_due = -math.inf  # The last step may go back.
                self._steps.rewind(entry)
            case StepsWanted():
                self._steps.answer_once()
            case _:
                assert_never(entry)

    def _queue_points(self, block: Block) -> None:
        if not block.values.size:
            return
        block = self._keys.stored_block(block)
        self._blocks.append(block)
        self._summary_values.add(block)
        self._steps.purges.note_points(block, time.monotonic())
        if self._steps.advance(block):
            self._drop_stale_config()

    def _write_finding(self, entry: FindingEntry) -> None:
        self._journal.add(entry)
        if entry.what == "stall":
            self._summary = replace(self._summary, stalled_since=None if entry.resolved else entry.began)
            self._summary_due = -math.inf

    def _write_code(self, entry: CodeEntry) -> None:
        self._journal.add(entry)
        if entry.is_for_backends:
            self._code_for_backends.add(entry)
            for text in self._code_for_backends.texts_changed_by(entry):
                self._journal.add(text)

    def _write_params(self, entry: ParamsEntry | None) -> None:
        """Writes params. Backends get long values cut short, so an artifact holds those in full."""
        if entry is None:
            return
        self._journal.add(entry)
        long = {name: value for name, value in self._long_params.items() if name not in entry.dropped}
        long.update((name, value) for name, value in entry.values.items() if is_long(value))
        if long != self._long_params:
            self._long_params = long
            named = {self._keys.names.name("params", name): value for name, value in long.items()}
            text = json.dumps(named, indent=1, ensure_ascii=False)
            artifact = ArtifactEntry(LONG_PARAMS_ARTIFACT, LONG_PARAMS_ARTIFACT, entry.time)
            self._journal.add_file(self._with_version(artifact), lambda to: to.write_text(text, "utf-8"))

    def _drop_stale_config(self) -> None:
        """Drops the params of an earlier attempt's W&B config that this attempt's config lacks.

        It is not called before the script logs or ends, since it may fill its config long after `wandb.init`.
        """
        stale = self._deduplicator.take_stale_config()
        if stale:
            self._write_params(ParamsEntry({}, time.time(), dropped=stale))

    def _write_annotation(self, entry: AnnotationEntry | None) -> None:
        if entry is None:
            return
        self._journal.add(entry)
        self._summary_values.note_annotated(entry.summary)
        if entry.tags or entry.notes is not None:
            self._summary = annotated(self._summary, entry)
            self._summary_due = -math.inf

    def _write_rows(self, entry: RowsEntry) -> None:
        counters = self._steps.counters
        step = counters.step(RowsEntry, entry.key, entry.rank, entry.step, has_more=bool(entry.has_more))
        for rows in _split_into_lines(entry.rows):
            offset = counters.row_counts[entry.key]
            if self._journal.add(replace(entry, step=step, rows=rows, offset=offset, has_more=UNSET)):
                counters.row_counts[entry.key] += len(rows)

    def _write_media(self, media: NewMedia) -> None:
        counters = self._steps.counters
        kind = ImageEntry if media.what == "image" else MediaEntry
        step = counters.step(kind, media.key, media.rank, media.step)
        for path, data, caption, mode in media.files:
            index = counters.next_index(kind, media.key, step)
            entry = kind(media.key, step, path, media.time, caption, index, media.rank)
            if data is None:
                self._write_file(entry)
            else:
                self._journal.add_contents(entry, [FilePart(b".", mode, data)])

    def _with_version(self, entry: _Versioned) -> _Versioned:
        number = self._next_versions[entry.name]
        self._next_versions[entry.name] += 1
        return replace(entry, version=number)

    def _write_file(self, entry: FileEntry) -> None:
        """Writes the entry of a file that exists. An absolute path is in a staging folder, not in the run."""
        if entry.path.startswith("/"):
            # The staged file stays for as long as `copy_into` may need it for another run.
            self._journal.add_staged(entry, keep=self.can_move)
        else:
            self._journal.add_file(entry)

    # The summary and its labels.

    def set_summary(self, summary: RunSummary) -> None:
        """Replaces the run's summary, and journals its labels."""
        self._summary = summary
        self._summary_due = -math.inf
        self._journal.add(LabelsEntry(**asdict(summary), time=time.time()))

    def relabel(self, name: str | None, tags: list[str] | None) -> None:
        """Gives the run another name, or other tags, and waits for the disk so that uploaders see them."""
        old = self._summary
        new = replace(old, name=name or old.name, tags=old.tags if tags is None else tags)
        if new != old and not self._has_ended:
            self.set_summary(new)
            self._write_due()
            self._wait_for_disk()
            self._uploads.move_to(self.folder, is_old_frozen=False)

    def set_ranks_moved_on(self, ranks_moved_on: bool) -> None:
        """Notes whether the ranks have gone on to a later run.

        Such a run has finished, even if this process dies before it can write the end.
        """
        if ranks_moved_on != (self._summary.outcome == "finished"):
            self.set_summary(replace(self._summary, outcome="finished" if ranks_moved_on else "failed"))

    def set_world_size(self, size: int) -> None:
        if size != self._world_size:
            self._world_size = size
            self._summary_due = -math.inf

    def _current_summary(self, outcome: Status) -> RunSummary:
        last_step = self._steps.last_step
        return replace(self._summary, last_step=last_step, world_size=self._world_size, outcome=outcome)

    # Each tick.

    def flush(self) -> None:
        """Hands what was added to the disk thread, and looks after the uploaders. It does not wait."""
        if not self._has_ended:
            self._write_due()
        # Superseded artifacts are kept for the backends that only a later `ranktrack sync` reaches.
        awaits_sync = not self._started_backends >= set(self._summary.backends)
        self._journal.submit(0 if awaits_sync or self.is_pending else self._uploads.have_artifacts_to)
        address = self._journal.address
        if address != self._uploads_address:
            self._uploads_address = address
            self._uploads.move_to(address.path, is_old_frozen=self._rescue is not None)
            self._start_uploads()
        self._uploads.poll()

    def _write_due(self) -> None:
        """Gives the journal the entries that are due, and the summary if it is."""
        self._write_collected(time.monotonic())
        if time.monotonic() >= self._summary_due:
            self._summary_due = time.monotonic() + timeouts.COORDINATOR_SAVE_SUMMARY
            # Until the end is written, the summary's outcome is the one that holds if this process dies.
            if self._summary.outcome == "finished":
                status = self.outcome.status
            else:
                status = self.outcome.if_writer_died(time.time()).status
            self._journal.save_summary(self._current_summary(status))

    def _write_collected(self, now: float) -> None:
        """Writes what was collected to be written together. With an infinite `now`, nothing is held back."""
        self._keys.write_names()
        if self._blocks:
            blocks = self._blocks
            self._blocks = []
            self._journal.add_points(blocks)
        for histogram in self._histograms.take(self._world_size, now):
            self._journal.add(histogram)
        self._steps.write_purges(now)
        for entry in self._summary_values.take_due(now):
            self._journal.add(entry)

    def _wait_for_disk(self) -> None:
        journal = self._journal
        journal.submit(0)
        wait_until(lambda: journal.has_caught_up or journal.is_frozen, timeouts.COORDINATOR_COMMIT_DISK)

    def _start_uploads(self) -> None:
        """Starts an uploader for each of the plan's backends that has none yet."""
        plan = self.plan
        if plan.is_pending or self._journal.is_in_memory:
            return
        for name in plan.config.backends or ():
            if name in self._started_backends:
                continue
            outside_ids.claim_variable(self.folder, name)
            if plan.mode == "online":
                self._started_backends.add(name)
                self._retained = None  # A run that a backend has cannot become another.
                options = plan.config.options.get(name, {})
                self._uploads.start(name, plan.instances.get(name), options, plan.finish_timeout)

    # What `runs/` needs in order to commit a pending run.

    @property
    def is_pending(self) -> bool:
        return self.plan.is_pending

    @property
    def can_move(self) -> bool:
        """Whether the run can still get another id, or be copied into another run."""
        return self._retained is not None

    @property
    def has_training_begun(self) -> bool:
        """Whether what a pending run has stored shows that the training is under way."""
        return self._retained is not None and self._retained.shows_training

    @property
    def has_started_uploads(self) -> bool:
        return bool(self._started_backends)

    @property
    def has_users_folder_name(self) -> bool:
        """Whether the user has chosen the folder's name, so that the script may count on the folder."""
        return self.plan.is_id_given and self.folder == self.plan.folder

    @property
    def printed(self) -> list[ConsoleEntry]:
        """The console of a run that can still move."""
        items = self._retained.items if self._retained else []
        return [item for item in items if isinstance(item, ConsoleEntry)]

    def move_folder(self, path: Path) -> bool:
        """Moves the folder to `path` if need be, and waits for that. Returns False if `path` is taken."""
        self._write_due()
        self._journal.commit_at(path)
        self._wait_for_disk()
        return self.folder == path or self._journal.is_frozen

    def adopt_plan(self, plan: RunPlan) -> None:
        """Ends the run's time as a pending one, and opens the plan's backends."""
        self.plan = plan
        self.expected_id = None
        self._uploads_address = self._journal.address
        self._uploads.move_to(self.folder, is_old_frozen=False)
        self._start_uploads()
        if plan.is_named:
            self._retained = None

    def copy_into(self, target: RunWriter) -> None:
        """Adds all that this run was given to `target`, and removes this run once that has it on disk."""
        assert self._retained
        for item in self._retained.items:
            if isinstance(item, Block):
                target.add_points(item)
            elif isinstance(item, _SystemValues):
                target.add_system(item.values, item.at)
            else:
                target.add(item)
        # The staged files must outlive this run, so the two trade their staging folders.
        unused = target._staging
        target._staging = self._staging
        self._staging = unused
        target.flush()
        target._wait_for_disk()
        # This entry tells whoever follows the journal, such as a live view, where the run has gone.
        self._journal.add(LabelsEntry(**asdict(target.summary), time=time.time()))
        self._wait_for_disk()
        self.discard()

    def discard(self) -> None:
        """Removes a pending run from the disk, in place of `close`."""
        self._has_ended = True
        is_gone = self._journal.close(timeouts.COORDINATOR_CLOSE_RUN, discard=True)
        self._staging.close()
        if is_gone:
            if not self.has_users_folder_name:
                remove_if_empty(self.folder)
            if self._made_root:
                remove_if_empty(self.plan.root)

    def _limit_retained(self, *, is_too_costly: bool = False) -> None:
        """Stops retaining for a committed run once that costs too much. A pending run has no choice."""
        if self._retained and not self.is_pending and (is_too_costly or self._retained.is_full):
            self._retained = None

    # The end: `end`, then `poll_end` until it returns True, then `close`.

    def end(self) -> None:
        """Hands the end entry to the disk thread, and tells the uploaders that it is coming."""
        if self._has_ended:
            return
        self._has_ended = True
        status = self.outcome.status
        try:
            self._drop_stale_config()
            self._write_collected(math.inf)
        finally:
            summary = replace(self._current_summary(status), ended=True)
            self._journal.end(EndEntry(status, time.time()), summary)
        if self._journal.is_in_memory:
            self._move_to_a_copy("has no room")
        self._uploads.finish()
        self.flush()

    def poll_end(self, seconds_left: float) -> bool:
        """Returns whether the disk and the backends have the whole run, or there is no more time."""
        self._rescue_if_stalled(min(timeouts.COORDINATOR_RESCUE, seconds_left))
        # This is read before `flush`, which must have seen the folder's final address if it is True.
        is_stored = self._journal.has_ended and not self._is_rescuing
        self._uploads.watch_time(seconds_left)
        self.flush()
        return seconds_left <= 0 or (is_stored and self._uploads.have_ended)

    def close(self) -> None:
        """Ends the run if `end` has not, and lets go of everything within a few seconds."""
        timeout = timeouts.COORDINATOR_CLOSE_RUN
        with self._warn.on_error("ending the run"):
            self.end()
        with self._warn.on_error("ending the run"):
            wait_until(lambda: self._journal.has_ended or self._journal.is_frozen, timeout)
            self._rescue_if_stalled(0)
            wait_until(lambda: not self._is_rescuing, timeout)
            self.flush()
        with self._warn.on_error("ending the deliveries"):
            self._uploads.close()
        if self._journal.close(timeout):
            self._staging.close()
        if not self._journal.has_ended:
            self._warn(f"{self.folder} does not answer, so the end of the run is not stored")
        elif self.plan.mode == "offline":
            backend = "" if self._summary.backends else "BACKEND"
            say(f"the run is offline. To deliver it: {sync_command(self.folder, backend)}")

    @property
    def _is_rescuing(self) -> bool:
        return self._rescue is not None and self._rescue.is_alive()

    def _rescue_if_stalled(self, timeout: float) -> None:
        """Starts to copy the run elsewhere if its folder has not answered for `timeout` seconds.

        The copy has a thread of its own, since reading from the frozen folder may block too.
        """
        if self._rescue or self._journal.has_ended:
            return
        if self._journal.stalled_for > max(timeout, _SHORTEST_STALL_TO_RESCUE):
            self._rescue = start_thread("rescue", lambda: self._move_to_a_copy("does not answer"), self._warn)

    def _move_to_a_copy(self, why: str) -> None:
        """Gives up on the run's folder, and ends the run in a temporary copy."""
        frozen = self.folder
        try:
            self._journal = self._journal.rescue([FILES, DELIVERY, *self._started_backends])
        except OSError as error:
            self._warn(f"{frozen} {why}, and no copy of the run can be made: {error}")
        else:
            self._warn(
                f"{frozen} {why}, and lacks the end of the run. The whole run is in "
                f"{self.folder}: keep that folder in its place, and sync or resume only that one"
            )


class _SystemValues(NamedTuple):
    values: Mapping[str, float]
    at: float


class _Retained:
    """All that a pending run was given, in memory, in case it has to be copied into another run.

    It is kept as it came, since the other run gives it other stored keys, steps and row offsets.
    """

    def __init__(self) -> None:
        self.items: list[Logged | Block | _SystemValues] = []
        self.shows_training = False
        """Whether a key has reached its second step, a rank waits for its steps, or much was logged."""
        self._bytes = 0
        self._first_steps: dict[str, float] = {}

    @property
    def is_full(self) -> bool:
        return self._bytes > _MAX_RETAINED_BYTES

    def add_entry(self, entry: Logged) -> None:
        if isinstance(entry, StepsWanted):
            self.shows_training = True
        self._add(entry, len(msgspec.msgpack.encode(entry)))

    def add_points(self, block: Block) -> None:
        if not self.shows_training and block.values.size:
            first_steps = {self._first_steps.setdefault(key, block.steps[0]) for key in block.keys}
            self.shows_training = first_steps != {block.steps[-1]}
        self._add(block, block.values.nbytes)

    def add_system(self, values: Mapping[str, float], at: float) -> None:
        self._add(_SystemValues(values, at), _SYSTEM_VALUE_BYTES * len(values))

    def _add(self, item: Logged | Block | _SystemValues, size: int) -> None:
        self.items.append(item)
        self._bytes += size + _ENTRY_OVERHEAD_BYTES
        if self.is_full:
            self.shows_training = True


def _split_into_lines(rows: list[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """Yields the rows in stretches of about `_ROW_BYTES_PER_LINE`."""
    start = 0
    size = 0
    for end, row in enumerate(rows, 1):
        size += cells.size(row)
        if size >= _ROW_BYTES_PER_LINE or end == len(rows):
            yield rows[start:end]
            start = end
            size = 0
