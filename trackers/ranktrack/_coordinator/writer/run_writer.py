"""All that the coordinator knows of the run folder and the deliveries."""

from __future__ import annotations

import json
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import UNSET
from msgspec.structs import asdict, replace
from typing_extensions import assert_never

from ranktrack._coordinator.mergers import Deduplicator, HistogramMerger
from ranktrack._coordinator.runs.plan import RunPlan, continued, new_summary, open_run
from ranktrack._coordinator.writer.keys import RunKeys
from ranktrack._coordinator.writer.steps import Purges, RecordCounters
from ranktrack._coordinator.writer.summary_values import SummaryValues
from ranktrack._delivery import outside_ids
from ranktrack._delivery.cursors import DELIVERY
from ranktrack._delivery.supervisor import UploadSupervisor, sync_command
from ranktrack._journal import files, layout
from ranktrack._journal.layout import FILES, is_run
from ranktrack._journal.read import series
from ranktrack._journal.read.earlier import read_earlier
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.read.summary import HEARTBEAT
from ranktrack._journal.write.disk import call_unless_stuck
from ranktrack._journal.write.writer import JournalWriter
from ranktrack._model import cells
from ranktrack._model.blocks import Block
from ranktrack._model.earlier import EarlierRun
from ranktrack._model.entries import (
    AnnotationEntry,
    ArtifactEntry,
    CauseEntry,
    ConfigEntry,
    ConsoleEntry,
    DefinitionEntry,
    EndEntry,
    FileEntry,
    FilePart,
    FindingEntry,
    HistogramEntry,
    ImageEntry,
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
from ranktrack._model.sources import source_of
from ranktrack._model.text import printable
from ranktrack._runtime.threads import start_thread, wait_until
from ranktrack._runtime.warnings import Warnings, say

_RESCUE_AFTER = 10.0
"""At the end, a folder that has not answered for this long is given up."""
CLOSE_WAIT = 2.0
_LONGEST_DISK_WAIT = 30.0
_MAX_GIVEN_BYTES = 32 << 20
_OVERHEAD = 500  # what an entry costs in memory beside its contents


class _System(NamedTuple):
    values: Mapping[str, float]
    at: float


class RunWriter:
    """Owns one attempt's recorder, journal writer and uploads, from `__init__` to `close` or `discard`.

    Any thread may call `store_file` and read the properties. The rest is for the coordinator's
    thread, and waits for the disk only to open or settle the run, and to read earlier attempts.
    """

    def __init__(self, plan: RunPlan, world_size: int, warn: Warnings) -> None:
        self.plan = plan
        self.expected_id: str | None = None
        """The id that a pending run will get, if that is known and not its own."""
        self.has_begun = False
        """Whether a pending run has seen the training begin: a key has reached its second step."""
        self._warn = warn
        self._made_root = not plan.root.exists()
        folder, before, run = open_run(plan, world_size)
        self._attempt = folder.size
        self._was_named = before.is_named if before else plan.parent is not None
        self._writer = JournalWriter(folder, run, warn)
        self._recorder = Recorder(self._writer, run)
        self._staging = files.Staging()
        self._rescue: threading.Thread | None = None
        self._has_ended = False

        self._given: list[Logged | Block | _System] | None = [] if plan.is_pending else None
        """All that it was given, for as long as it may yet be copied into another run."""
        self._given_bytes = 0
        self._first_steps: dict[str, float] = {}
        self._recorder.keeps_staged = plan.is_pending

        self._writer.start()
        self._place = self._writer.place
        self._uploads = UploadSupervisor(folder.path, self._attempt, warn, plan.cwd)
        self._delivered_to: set[str] = set()
        self._start_uploads()

    @property
    def run_id(self) -> str:
        return self.expected_id or self._recorder.run.id

    @property
    def is_pending(self) -> bool:
        return self.plan.is_pending

    @property
    def can_move(self) -> bool:
        """Whether it can still become a part of another run."""
        return self._given is not None

    @property
    def printed(self) -> list[ConsoleEntry]:
        """A pending run's console."""
        return [entry for entry in self._given or () if isinstance(entry, ConsoleEntry)]

    @property
    def folder(self) -> Path:
        """Where the run is now: it may have been moved."""
        return self._writer.place.path

    @property
    def urls(self) -> Mapping[str, str]:
        return self._uploads.urls

    @property
    def verdict(self) -> Outcome:
        return self._recorder.verdict

    @property
    def is_written(self) -> bool:
        """Whether all that was added is in the journal, or cannot be while the disk is full or frozen."""
        return not self._recorder.has_unwritten and self._writer.is_written

    def read_history(self) -> dict[str, int]:
        """Each key's next step after earlier attempts. Call it once, before anything is added."""
        return self._recorder.resume(Replay(self.folder).advance()) if self._attempt else {}

    def read_earlier(self, up_to_step: int | None) -> EarlierRun | None:
        """What the run held before this attempt."""
        return read_earlier(self.folder, up_to_step, stop=self._attempt) if self._was_named else None

    def name_of(self, metric: str) -> str:
        return self._recorder.name_of(metric)

    def take_answers(self) -> list[NextSteps]:
        """There are none while it is pending, since it may yet get earlier attempts."""
        return [] if self.is_pending else self._recorder.take_answers()

    def expect(self, plan: RunPlan) -> None:
        """Notes what a pending run is likely to become, so that a restart finds it after a kill."""
        self.expected_id = plan.run_id
        is_new = plan.folder == self.folder or not is_run(plan.folder)
        if is_new and not plan.parent:
            config = plan.config
            old = self._recorder.run
            new = replace(old, project=config.project, group=config.group, launch=asdict(plan.marks))
            self._recorder.relabel(new)

    def settle_in_place(self, plan: RunPlan) -> bool:
        """Takes the plan's labels, id and backends. Returns False if the plan needs another folder."""
        if plan.parent or (plan.folder != self.folder and not self._can_be_renamed(plan.folder)):
            return False
        old = self._recorder.run
        if self.is_pending:  # What `expect` has noted may not be the lowest rank's.
            old = replace(old, project=self.plan.config.project, group=self.plan.config.group)
        asked = new_summary(plan, plan.run_id, old.world_size)
        new = replace(continued(old, asked), stalled_since=old.stalled_since, outcome=old.outcome)
        if self.can_move:
            new = replace(new, id=plan.run_id, project=asked.project or old.project, backends=asked.backends)
        elif self._delivered_to:  # Having no project is a place on a backend too.
            new = replace(new, project=old.project)
        if asked.project not in (None, new.project) and not self._attempt:
            self._warn(
                f"the project {asked.project!r} was given after the backends had opened the run: it stays"
            )
        self._recorder.relabel(new)
        self._recorder.commit()
        self._writer.commit_at(plan.folder)
        self._wait_for_disk()
        if self.folder != plan.folder and not self._writer.is_frozen:  # Another job has just taken the id.
            self._recorder.relabel(old)
            return False
        self.plan = plan
        self.expected_id = None
        self._place = self._writer.place
        self._uploads.move_to(self.folder, is_old_frozen=False)
        self._start_uploads()
        if plan.is_named:
            self._stay()
        return True

    def relabel(self, name: str | None, tags: list[str] | None) -> None:
        """Gives the run another name, or other tags."""
        old = self._recorder.run
        new = replace(old, name=name or old.name, tags=old.tags if tags is None else tags)
        if new != old and not self._has_ended:
            self._recorder.relabel(new)
            self._recorder.commit()
            self._wait_for_disk()
            self._uploads.move_to(self.folder, is_old_frozen=False)

    def move_into(self, real: RunWriter) -> None:
        """Copies this run into `real`, and removes it once that has it on disk."""
        for given in self._given or ():
            if isinstance(given, Block):
                real.add_points(given)
            elif isinstance(given, _System):
                real.add_system(*given)
            else:
                real.add(given)
        real._staging, self._staging = self._staging, real._staging
        real.commit()
        real._wait_for_disk()
        # This entry tells those who follow the journal where the run has gone.
        self._writer.add(LabelsEntry(**asdict(real._recorder.run), time=time.time()))
        self._wait_for_disk()
        self.discard()

    def store_file(self, name: str, write: Callable[[Path], object]) -> str:
        """Has `write` make a file or folder, and returns the `path` for its entry. May raise OSError."""
        writer = self._writer
        folder = self.folder
        if not (writer.is_frozen or self.can_move):
            path = call_unless_stuck(
                lambda: files.store(folder, files.new_path(name), write), lambda: writer.is_frozen, self._warn
            )
            if not path.done():
                path.add_done_callback(
                    lambda late: None if late.exception() else files.delete(folder / late.result())
                )
            elif not isinstance(path.exception(), FileNotFoundError | NotADirectoryError):
                return path.result()
        # The folder is pending, frozen, or gone for the moment. The disk thread moves the file in.
        return self._staging.store_file(name, write)

    def add(self, entry: Logged) -> None:
        if not self._has_ended:
            self._recorder.add(entry)
            if self.can_move:
                self.has_begun |= isinstance(entry, StepsWanted)  # The rank holds its values until then.
                self._keep(entry, len(msgspec.msgpack.encode(entry)))

    def add_points(self, block: Block) -> None:
        if not self._has_ended:
            self._recorder.add_points(block)
            if self.can_move:
                self._note_steps(block)
                self._keep(block, block.values.nbytes)

    def add_system(self, values: Mapping[str, float], at: float | None = None) -> None:
        """One point for each `system/NAME`, at the next system step."""
        if values and not self._has_ended:
            at = at or time.time()
            self._recorder.add_system(values, at)
            if self.can_move:
                self._keep(_System(values, at), 100 * len(values))

    def set_left(self, is_left: bool) -> None:
        self._recorder.set_left(is_left)

    def set_world_size(self, size: int) -> None:
        self._recorder.set_world_size(size)

    def commit(self) -> None:
        """Hands what was added to the disk, and looks after the deliveries."""
        if not self._has_ended:
            self._recorder.commit()
        # Superseded artifacts are kept for the backends that only a later `sync` reaches.
        awaits_sync = not self._delivered_to >= set(self._recorder.run.backends)
        self._writer.commit(0 if awaits_sync or self.is_pending else self._uploads.have_artifacts_to)
        if self._place != (place := self._writer.place):
            self._place = place
            self._uploads.move_to(place.path, is_old_frozen=self._rescue is not None)
            self._start_uploads()
        self._uploads.poll()

    def end(self) -> None:
        """Writes the end entry. Whatever is added after this is ignored."""
        if not self._has_ended:
            self._has_ended = True
            self._recorder.end()
            if self._writer.is_in_memory:
                self._move_to_a_copy("has no room")
            self._uploads.hurry()
            self.commit()

    def poll_end(self, seconds_left: float) -> bool:
        """Returns whether there is nothing more to wait for, or no more time."""
        self._rescue_if_stalled(min(_RESCUE_AFTER, seconds_left))
        writer = self._writer
        is_stored = writer.has_ended and not self._is_rescuing  # first: `commit` must see the final place
        self._uploads.watch_time(seconds_left)
        self.commit()
        return seconds_left <= 0 or (is_stored and self._uploads.have_ended)

    def close(self) -> None:
        """Ends the run if `end` has not, and lets go of everything within a few seconds."""
        with self._warn.on_error("ending the run"):
            self.end()
        with self._warn.on_error("ending the run"):
            wait_until(lambda: self._writer.has_ended or self._writer.is_frozen, CLOSE_WAIT)
            self._rescue_if_stalled(0)
            wait_until(lambda: not self._is_rescuing, CLOSE_WAIT)
            self.commit()
        with self._warn.on_error("ending the deliveries"):
            self._uploads.close()
        if self._writer.close(CLOSE_WAIT):
            self._staging.close()
        if not self._writer.has_ended:
            self._warn(f"{self.folder} does not answer, so the end of the run is not stored")
        elif self.plan.mode == "offline":
            to = "" if self._recorder.run.backends else "BACKEND"
            say(f"the run is offline. To deliver it: {sync_command(self.folder, to)}")

    def discard(self) -> None:
        """Removes a pending run, in place of `close`."""
        self._has_ended = True
        is_gone = self._writer.close(CLOSE_WAIT, discard=True)
        self._staging.close()
        if is_gone:
            # The script may count on a folder whose name it knows, even if that is still empty.
            if not self._has_users_name:
                layout.remove_if_empty(self.folder)
            if self._made_root:
                layout.remove_if_empty(self.plan.root)

    @property
    def _has_users_name(self) -> bool:
        return self.plan.is_id_given and self.folder == self.plan.folder

    def _can_be_renamed(self, path: Path) -> bool:
        """A folder whose name the user has given may hold the script's files, which must stay there."""
        return self.can_move and not self._has_users_name and not os.path.lexists(path)

    def _keep(self, given: Logged | Block | _System, size: int) -> None:
        assert self._given is not None
        self._given.append(given)
        self._given_bytes += size + _OVERHEAD
        is_full = self._given_bytes > _MAX_GIVEN_BYTES
        self.has_begun |= is_full
        # A file would have to stay in the staging folder too, and it may be large.
        if not self.is_pending and (is_full or isinstance(given, ArtifactEntry)):
            self._stay()

    def _stay(self) -> None:
        """From now on, it is this run for good."""
        self._given = None
        self._recorder.keeps_staged = False

    def _note_steps(self, block: Block) -> None:
        if not self.has_begun and block.values.size:
            firsts = {self._first_steps.setdefault(key, block.steps[0]) for key in block.keys}
            self.has_begun = firsts != {block.steps[-1]}

    def _wait_for_disk(self) -> None:
        self._writer.commit(0)
        wait_until(lambda: self._writer.has_caught_up or self._writer.is_frozen, _LONGEST_DISK_WAIT)

    def _start_uploads(self) -> None:
        plan = self.plan
        if plan.is_pending or self._writer.is_in_memory:
            return
        for name in plan.config.backends or ():
            if name in self._delivered_to:
                continue
            outside_ids.claim_variable(self.folder, name)
            if plan.mode == "online":
                self._delivered_to.add(name)
                self._stay()
                options = plan.config.options.get(name, {})
                self._uploads.start(name, plan.instances.get(name), options, plan.finish_timeout)

    @property
    def _is_rescuing(self) -> bool:
        return self._rescue is not None and self._rescue.is_alive()

    def _rescue_if_stalled(self, patience: float) -> None:
        if not (self._rescue or self._writer.has_ended) and self._writer.stalled_for > max(patience, 1):
            self._rescue = start_thread("rescue", lambda: self._move_to_a_copy("does not answer"), self._warn)

    def _move_to_a_copy(self, why: str) -> None:
        frozen = self.folder
        try:
            self._writer = self._writer.rescue([FILES, DELIVERY, *self._delivered_to])
        except OSError as error:
            self._warn(f"{frozen} {why}, and no copy of the run can be made: {error}")
        else:
            self._warn(
                f"{frozen} {why}, and lacks the end of the run. The whole run is in "
                f"{self.folder}: keep that folder in its place, and sync or resume only that one"
            )


# MERGED from recorder: Turns what the ranks logged into journal entries, and keeps the run's summary up to
# date.


_LINE_BYTES = 1 << 20  # of rows, so that no reader or backend gets a huge piece


class Recorder:
    """Owns one attempt's verdict, summary and automatic steps. The coordinator's thread calls it."""

    def __init__(self, writer: JournalWriter, run: RunSummary) -> None:
        self.verdict = Outcome()
        self._writer = writer
        self._run = run
        self.keeps_staged = False
        """Whether staged files stay where they are, for the run that this one may be copied into."""
        self._earlier_last_step = run.last_step
        self._world_size = run.world_size
        self._last_step: int | None = None
        self._history: Replay | None = None
        self._next_steps = NextSteps({})
        self._has_answered = False
        self._answers: list[NextSteps] = []
        self._blocks: list[Block] = []
        """They wait for `commit`, which writes many in one line."""
        self._next_system_step = 0
        self._counters = RecordCounters()
        self._statements = Deduplicator(run.tags)
        self._keys = RunKeys(writer.add)
        self._histograms = HistogramMerger()
        self._values = SummaryValues(writer.add, self._keys)
        self._sources_rewound_to: dict[str, int] = {}
        self._purges = Purges()
        self._long_params: dict[str, Any] = {}
        self._summary_due = time.monotonic() + HEARTBEAT
        writer.add(StartEntry(**asdict(run), time=time.time()))

    @property
    def has_unwritten(self) -> bool:
        """Whether any points or histograms wait for `commit`."""
        return bool(self._blocks) or self._histograms.has_changes

    @property
    def run(self) -> RunSummary:
        return self._run

    def relabel(self, run: RunSummary) -> None:
        self._run = run
        self._summary_due = -math.inf
        self._writer.add(LabelsEntry(**asdict(run), time=time.time()))

    def set_left(self, is_left: bool) -> None:
        """A run that its ranks have left has finished, even if the writer dies before it can end it."""
        if is_left != (self._run.outcome == "finished"):
            self.relabel(replace(self._run, outcome="finished" if is_left else "failed"))

    def resume(self, history: Replay) -> dict[str, int]:
        """Goes on from earlier attempts. Returns each key's next step."""
        history = history.with_stored_keys()
        self._keys.resume(history)
        self._statements.resume(leaf.param for leaf in history.contents.config or ())
        self._history, self._counters = history, RecordCounters(history.contents.row_counts)
        self._values.resume(history, self._continue_from(history, math.inf))
        next_steps = self._next_steps.steps
        system_steps = (step for key, step in next_steps.items() if key.startswith("system/"))
        self._next_system_step = next_steps.get("system/nodes") or max(system_steps, default=0)
        self._long_params = {name: value for name, value in history.contents.params.items() if is_long(value)}
        self._writer.take_over(history.contents.artifacts)
        return next_steps

    def take_answers(self) -> list[NextSteps]:
        """For the ranks: one when the first of them asks, and one for each rewind that changes anything."""
        answers = self._answers
        self._answers = []
        return answers

    def name_of(self, metric: str) -> str:
        return self._keys.name_of(metric)

    def add(self, entry: Logged) -> None:
        entry = self._keys.stored_entry(entry)
        if isinstance(entry, ConsoleEntry | CauseEntry | FindingEntry):
            entry = replace(entry, text=printable(entry.text))
        match entry:
            case ConsoleEntry() | ProvenanceEntry() | TextEntry():
                self._writer.add(entry)
            case CauseEntry():
                self.verdict.add(entry)
                self._writer.add(entry)
                self._summary_due = -math.inf
            case FindingEntry():
                self._writer.add(entry)
                if entry.what == "stall":
                    self._run = replace(self._run, stalled_since=None if entry.resolved else entry.began)
                    self._summary_due = -math.inf
            case ParamsEntry():
                params = self._statements.params_in(entry)
                if params:
                    self._add_params(params)
            case ConfigEntry():
                dropped = self._statements.dropped_by(entry)
                if dropped:
                    self._add_params(dropped)
                if self._statements.is_new_state(entry):
                    self._writer.add(entry)
            case WandbStateEntry():
                if self._statements.is_new_state(entry):
                    self._writer.add(entry)
            case SourceEntry():
                self._keys.add_source(entry)
            case NewMedia():
                self._purges.note_record(entry.rank)
                self._add_media(entry)
            case RowsEntry():
                self._purges.note_record(entry.rank)
                self._add_rows(entry)
            case HistogramEntry():
                step = self._counters.step(HistogramEntry, entry.key, entry.rank, entry.step)
                rewinds = self._purges.count_before(source_of(entry.key), entry.rank, entry.time)
                self._histograms.add(entry, step, time.monotonic(), rewinds)
            case DefinitionEntry():
                if self._statements.is_new_definition(entry):
                    self._writer.add(entry)
                    self._values.define(entry)
            case AnnotationEntry():
                news = self._statements.news_in(entry)
                if news:
                    self._annotate(news)
            case ReferenceEntry():
                if self._statements.is_new_reference(entry):
                    self._writer.add(entry)
            case ArtifactEntry():
                self._add_file(entry)
            case RewindEntry(source=str(source)):
                self._rewind_source(entry, source)
            case RewindEntry():
                self._rewind(entry)
            case StepsWanted():
                if not self._has_answered:
                    self._answer()
            case _:
                assert_never(entry)

    def add_points(self, block: Block) -> None:
        if not block.values.size:
            return
        block = self._keys.stored_block(block)
        self._blocks.append(block)
        self._values.add(block)
        step = int(block.steps[-1])
        is_own = map(self._keys.names.counts_own_steps, block.keys)
        if (self._last_step is None or step > self._last_step) and not all(is_own):
            self._last_step = step
            self._drop_stale_config()

    def add_system(self, values: Mapping[str, float], at: float) -> None:
        keys = tuple(f"system/{name}" for name in values)
        row = np.array([list(values.values())], float)
        steps = np.array([self._next_system_step], float)
        times = np.array([at])
        self.add_points(Block(0, 0, 0, keys, steps, times, row, whole=True))
        self._next_system_step += 1

    def set_world_size(self, size: int) -> None:
        if size != self._world_size:
            self._world_size, self._summary_due = size, -math.inf

    def commit(self) -> None:
        self._write_due(time.monotonic())
        if time.monotonic() >= self._summary_due:
            self._summary_due = time.monotonic() + HEARTBEAT
            is_left = self._run.outcome == "finished"
            outcome = self.verdict.status if is_left else self.verdict.if_writer_died(time.time()).status
            self._writer.save_summary(replace(self._summary(), outcome=outcome))

    def end(self) -> None:
        status = self.verdict.status
        try:
            self._drop_stale_config()
            self._write_due(math.inf)
        finally:
            self._writer.end(
                EndEntry(status, time.time()), replace(self._summary(), ended=True, outcome=status)
            )

    def _summary(self) -> RunSummary:
        steps = [step for step in (self._earlier_last_step, self._last_step) if step is not None]
        return replace(self._run, last_step=max(steps, default=None), world_size=self._world_size)

    def _answer(self) -> None:
        self._answers.append(replace(self._next_steps, steps=self._keys.for_ranks(self._next_steps.steps)))
        self._has_answered = True

    def _rewind(self, entry: RewindEntry) -> None:
        history = self._history
        if history is None or entry.step >= self._next_steps.rewound_to:
            return
        self._writer.add(entry)
        self._summary_due = -math.inf
        self._next_steps = replace(self._next_steps, rewound_to=entry.step)
        try:
            history.rewind(entry)
            self._values.rewind(history, self._continue_from(history, entry.step))
        finally:  # the ranks hold their values until then
            self._answer()

    def _rewind_source(self, entry: RewindEntry, source: str) -> None:
        """No rank waits for an answer to it."""
        if entry.before is not None:
            self._purges.add(entry, self._keys.stored_id(source), entry.before, time.monotonic())
            self._values.purge(self._keys.keys_of(source))
        history = self._history
        if history is None or entry.step >= self._sources_rewound_to.get(source, math.inf):
            return
        self._sources_rewound_to[source] = entry.step
        keys = self._keys.keys_of(source)
        if keys:
            entry = replace(entry, keys=keys, before=None)
            self._writer.add(entry)
            self._summary_due = -math.inf
            history.rewind(entry)
            self._values.rewind(history, self._continue_from(history, self._next_steps.rewound_to))
            self._answer()

    def _continue_from(self, history: Replay, rewound_to: float) -> list[str]:
        """Goes on from what survives. Returns the keys that have abandoned points."""
        last = history.metrics.last()
        self._next_steps = NextSteps({key: step + 1 for key, (step, _) in last.items()}, rewound_to)
        self._counters.continue_from(history)
        if not history.metrics.is_rewound:
            steps = [step for key, (step, _) in last.items() if not history.metrics.counts_own_steps(key)]
            steps += [] if self._run.last_step is None else [self._run.last_step]  # stale after a kill
            self._earlier_last_step = max(steps, default=None)
            return []
        self._earlier_last_step, rewound = series.after_rewinds(history)
        return rewound

    def _write_due(self, now: float) -> None:
        self._keys.write_names()
        if self._blocks:
            blocks = self._blocks
            self._blocks = []
            self._writer.add_points(blocks)
        for entry in self._histograms.take(self._world_size, now):
            self._writer.add(entry)
        for purge in self._purges.take(now):
            self._writer.add(replace(purge, keys=self._keys.keys_of(purge.source or "")))
        self._values.write_due(now)

    def _add_rows(self, entry: RowsEntry) -> None:
        step = self._counters.step(
            RowsEntry, entry.key, entry.rank, entry.step, has_more=bool(entry.has_more)
        )
        entry = replace(entry, has_more=UNSET)
        counts = self._counters.rows
        for rows in _lines_of(entry.rows):
            if self._writer.add(replace(entry, step=step, rows=rows, offset=counts[entry.key])):
                counts[entry.key] += len(rows)

    def _add_media(self, media: NewMedia) -> None:
        kind = ImageEntry if media.what == "image" else MediaEntry
        step = self._counters.step(kind, media.key, media.rank, media.step)
        for path, data, caption, mode in media.files:
            index = self._counters.index(kind, media.key, step)
            entry = kind(media.key, step, path, media.time, caption, index, media.rank)
            if data is None:
                self._add_file(entry)
            else:
                self._writer.add_contents(entry, [FilePart(b".", mode, data)])

    def _annotate(self, entry: AnnotationEntry) -> None:
        self._writer.add(entry)
        self._values.leave_annotated(entry.summary)
        if entry.tags or entry.notes is not None:
            self._run, self._summary_due = annotated(self._run, entry), -math.inf

    def _add_file(self, entry: FileEntry) -> None:
        if entry.path.startswith("/"):
            self._writer.add_staged(entry, keep=self.keeps_staged)
        else:
            self._writer.add_file(entry)

    def _drop_stale_config(self) -> None:
        """Not before the script logs or ends, since it may fill its config long after `wandb.init`."""
        stale = self._statements.take_stale_config()
        if stale:
            self._add_params(ParamsEntry({}, time.time(), dropped=stale))

    def _add_params(self, entry: ParamsEntry) -> None:
        """Backends get long values cut short, and whole in an artifact."""
        self._writer.add(entry)
        long = {name: value for name, value in self._long_params.items() if name not in entry.dropped}
        long.update((name, value) for name, value in entry.values.items() if is_long(value))
        if long != self._long_params:
            self._long_params = long
            named = {self._keys.names.name("params", name): value for name, value in long.items()}
            text = json.dumps(named, indent=1, ensure_ascii=False)
            artifact = ArtifactEntry(LONG_PARAMS_ARTIFACT, LONG_PARAMS_ARTIFACT, entry.time)
            self._writer.add_file(artifact, lambda to: to.write_text(text, "utf-8"))


def _lines_of(rows: list[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    first = size = 0
    for end, row in enumerate(rows, 1):
        size += cells.size(row)
        if size >= _LINE_BYTES or end == len(rows):
            yield rows[first:end]
            first = end
            size = 0
