"""Turns what the ranks logged into journal entries, and keeps the run's summary up to date."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from msgspec import UNSET
from msgspec.structs import asdict, replace
from typing_extensions import assert_never

from ranktrack._coordinator.counters import Counters
from ranktrack._coordinator.histograms import Histograms
from ranktrack._coordinator.purges import Purges
from ranktrack._coordinator.run_keys import RunKeys
from ranktrack._coordinator.statements import Statements
from ranktrack._coordinator.summary_values import SummaryValues
from ranktrack._journal import series
from ranktrack._journal.replay import Replay
from ranktrack._journal.summary import HEARTBEAT
from ranktrack._journal.writer import JournalWriter
from ranktrack._model import cells
from ranktrack._model.blocks import Block
from ranktrack._model.endings import Verdict
from ranktrack._model.entries import (
    AnnotationEntry,
    ArtifactEntry,
    Cause,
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
    SourceEntry,
    StartEntry,
    StepsWanted,
    Summary,
    TextEntry,
    WandbStateEntry,
    annotated,
)
from ranktrack._model.messages import NextSteps
from ranktrack._model.params import LONG_PARAMS_ARTIFACT, is_long
from ranktrack._model.sources import source_of
from ranktrack._model.text import printable

_LINE_BYTES = 1 << 20  # of rows, so that no reader or backend gets a huge piece


class Recorder:
    """Owns one attempt's verdict, summary and automatic steps. The coordinator's thread calls it."""

    def __init__(self, writer: JournalWriter, run: Summary) -> None:
        self.verdict = Verdict()
        self._writer, self._run = writer, run
        self.keeps_staged = False
        """Whether staged files stay where they are, for the run that this one may be copied into."""
        self._earlier_last_step, self._world_size = run.last_step, run.world_size
        self._last_step: int | None = None
        self._history: Replay | None = None
        self._next_steps, self._has_answered = NextSteps({}), False
        self._answers: list[NextSteps] = []
        self._blocks: list[Block] = []
        """They wait for `commit`, which writes many in one line."""
        self._next_system_step = 0
        self._counters, self._statements = Counters(), Statements(run.tags)
        self._keys = RunKeys(writer.add)
        self._histograms, self._values = Histograms(), SummaryValues(writer.add, self._keys)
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
    def run(self) -> Summary:
        return self._run

    def relabel(self, run: Summary) -> None:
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
        self._history, self._counters = history, Counters(history.contents.row_counts)
        self._values.resume(history, self._continue_from(history, math.inf))
        next_steps = self._next_steps.steps
        system_steps = (step for key, step in next_steps.items() if key.startswith("system/"))
        self._next_system_step = next_steps.get("system/nodes") or max(system_steps, default=0)
        self._long_params = {name: value for name, value in history.contents.params.items() if is_long(value)}
        self._writer.take_over(history.contents.artifacts)
        return next_steps

    def take_answers(self) -> list[NextSteps]:
        """For the ranks: one when the first of them asks, and one for each rewind that changes anything."""
        answers, self._answers = self._answers, []
        return answers

    def name_of(self, metric: str) -> str:
        return self._keys.name_of(metric)

    def add(self, entry: Logged) -> None:
        entry = self._keys.stored_entry(entry)
        if isinstance(entry, ConsoleEntry | Cause | FindingEntry):
            entry = replace(entry, text=printable(entry.text))
        match entry:
            case ConsoleEntry() | ProvenanceEntry() | TextEntry():
                self._writer.add(entry)
            case Cause():
                self.verdict.add(entry)
                self._writer.add(entry)
                self._summary_due = -math.inf
            case FindingEntry():
                self._writer.add(entry)
                if entry.what == "stall":
                    self._run = replace(self._run, stalled_since=None if entry.resolved else entry.began)
                    self._summary_due = -math.inf
            case ParamsEntry():
                if params := self._statements.params_in(entry):
                    self._add_params(params)
            case ConfigEntry():
                if dropped := self._statements.dropped_by(entry):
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
                if news := self._statements.news_in(entry):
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
        keys, row = tuple(f"system/{name}" for name in values), np.array([list(values.values())], float)
        steps, times = np.array([self._next_system_step], float), np.array([at])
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

    def _summary(self) -> Summary:
        steps = [step for step in (self._earlier_last_step, self._last_step) if step is not None]
        return replace(self._run, last_step=max(steps, default=None), world_size=self._world_size)

    def _answer(self) -> None:
        self._answers.append(replace(self._next_steps, steps=self._keys.for_ranks(self._next_steps.steps)))
        self._has_answered = True

    def _rewind(self, entry: RewindEntry) -> None:
        if (history := self._history) is None or entry.step >= self._next_steps.rewound_to:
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
        if keys := self._keys.keys_of(source):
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
            blocks, self._blocks = self._blocks, []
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
        entry, counts = replace(entry, has_more=UNSET), self._counters.rows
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
        if stale := self._statements.take_stale_config():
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
            first, size = end, 0
