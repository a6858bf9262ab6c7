"""Begins a new run's folder with the history of another, which is only read."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import numpy as np
from msgspec.structs import asdict, replace

from ranktrack._journal import files, lines
from ranktrack._journal.layout import JOURNAL
from ranktrack._journal.packing import Packer
from ranktrack._journal.read import series, summary
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.read.segments import ATTEMPT
from ranktrack._model.entries import (
    ArtifactEntry,
    AtStep,
    ConfigEntry,
    ConsoleEntry,
    EndEntry,
    Entry,
    FileEntry,
    Line,
    NamesEntry,
    ParamsEntry,
    PointBatch,
    ProvenanceEntry,
    ReferenceEntry,
    RowsEntry,
    RunSummary,
    StartEntry,
    TextEntry,
    WandbStateEntry,
)
from ranktrack._model.history import Cut
from ranktrack._model.records import TrackerError
from ranktrack._runtime.warnings import say

_Stepless = ConsoleEntry | TextEntry | ArtifactEntry | ReferenceEntry


class ForkParent:
    """A run up to a step, as it is now. Raises `TrackerError` if it has no such step."""

    def __init__(self, folder: Path, step: int) -> None:
        self.run = summary.load(folder)
        self.step = step
        self._folder = folder
        replay = Replay(folder, skipped=say, read_only=True).advance().with_stored_keys()
        keys = series.training_keys(replay)
        pages = replay.pages(keys)
        if not len(pages):
            raise TrackerError(f"the run {self.run.id} has no step to fork from: it has logged no metric")
        low = pages["low_step"].min()
        high = pages["high_step"].max()
        if not low <= step <= high:
            raise TrackerError(
                f"the run {self.run.id} has no step {step} to fork from: choose one from {low} to {high}"
                + " (a rewind has abandoned the others)" * replay.metrics.is_rewound
            )
        self._contents = replay.contents
        self._copied = list[str]()
        pages = replay.pages(keys, kept_to=step, with_abandoned=True)
        attempts = pages["first"][:, ATTEMPT] - 1
        is_left_out = pages["abandoned"] == 1
        last = attempts[~is_left_out].max()
        self.last_step = int(pages["high_step"][~is_left_out].max())
        """The highest step that the fork inherits."""
        limits = [
            step if each.kept_to is None else min(step, each.kept_to) for each in replay.contents.attempts
        ]
        is_left_out &= pages["high_step"] > np.array(limits)[attempts]  # one source's rewind ends no attempt
        times = pages["first_us"] / 1e6
        self._until = [
            float(times[is_left_out & (attempts == number)].min(initial=math.inf))
            if number <= last
            else -math.inf
            for number in range(len(replay.contents.attempts))
        ]
        """When each attempt went beyond what is kept. That decides for all that has no step."""

    def copy_to(self, folder: Path, fork: RunSummary, overridden: Collection[str]) -> None:
        """The journal appears whole or not at all. The params named in `overridden` are left out."""
        draft = folder / f".{JOURNAL}.new"
        packer = Packer()
        try:
            with draft.open("wb") as file:
                for entry in self._history(folder, fork, overridden):
                    line = packer.repack(entry, file.tell()) if isinstance(entry, PointBatch) else entry
                    file.write(lines.encode(line))
        except BaseException:  # it may have filled the disk
            draft.unlink(missing_ok=True)
            for path in self._copied:
                files.delete(folder / path)
            raise
        draft.replace(folder / JOURNAL)

    def _history(
        self, folder: Path, fork: RunSummary, overridden: Collection[str]
    ) -> Iterator[Line | PointBatch]:
        attempt = -1
        opening = list[Line]()
        first = list(self._settings(overridden))
        row_counts: dict[str, int] = {}
        for entry, _, end in lines.read(self._folder):
            if end > self._contents.offset:
                return
            if isinstance(entry, StartEntry):
                attempt += 1
                # An attempt keeps its format, which says whether its keys have sources.
                about = asdict(replace(fork, format=entry.format))
                opening = [StartEntry(**about, time=entry.time, inherited=True), *first]
            elif isinstance(entry, EndEntry):
                if not opening and attempt >= 0:
                    began = self._contents.attempts[attempt].began
                    yield replace(entry, time=max(began, min(entry.time, self._until[attempt])))
            elif attempt >= 0 and (kept := self._kept(entry, attempt)):
                yield from opening  # only now: an attempt of which nothing is kept is left out
                opening = []
                first = []
                if isinstance(kept, RowsEntry):
                    kept = replace(kept, offset=row_counts.get(kept.key, 0))
                    row_counts[kept.key] = kept.offset + len(kept.rows)
                yield from self._with_own_file(kept, folder) if isinstance(kept, FileEntry) else [kept]

    def _settings(self, overridden: Collection[str]) -> Iterator[Line]:
        time = self._contents.attempts[0].began
        yield ProvenanceEntry({"parent": f"{self.run.id}@{self.step}"}, time)
        yield from (replace(source, time=time) for source in self._contents.sources.values())
        names = asdict(self._contents.names)
        if any(names.values()):
            yield NamesEntry(time=time, **names)
        # All at once, and none that is about to change: MLflow keeps a param's first value.
        params = {name: value for name, value in self._contents.params.items() if name not in overridden}
        if params:
            yield ParamsEntry(params, time)
        yield from (replace(definition, time=time) for definition in self._contents.definitions)
        if self._contents.config is not None:
            yield ConfigEntry(self._contents.config, time)
            yield WandbStateEntry(self._contents.wandb_state, time)

    def _kept(self, entry: Entry, attempt: int) -> Entry | None:
        """Findings, alerts, causes and final values are about the parent's job, and stay with it."""
        until = self._until[attempt]
        logged = self._contents.attempts[attempt]

        def cuts(key: str) -> tuple[Cut, ...] | None:
            return None if self._contents.names.counts_own_steps(key) else (Cut(self.step), *logged.cuts(key))

        if isinstance(entry, PointBatch):
            return _points_up_to(entry, cuts, until)
        if isinstance(entry, AtStep):
            is_kept = (entry.step or 0) <= self.step and not logged.abandons(entry)
            return entry if is_kept else None
        if isinstance(entry, TextEntry):
            entry = replace(entry, alert=None)
        return entry if isinstance(entry, _Stepless) and entry.time < until else None

    def _with_own_file(self, entry: FileEntry, folder: Path) -> Iterator[FileEntry]:
        """Nothing if the file is gone, as an artifact's older copies are, perhaps only just now."""
        with contextlib.suppress(FileNotFoundError):
            source = files.locate(self._folder, entry)
            if source:
                path = files.store(folder, files.new_path(entry.path), functools.partial(files.copy, source))
                self._copied.append(path)
                yield replace(entry, path=path)


def _points_up_to(
    tables: PointBatch, cuts_of: Callable[[str], tuple[Cut, ...] | None], until: float
) -> PointBatch | None:
    """Keys that count their own steps have None for their cuts, and are kept up to the time `until`."""
    all_steps = np.array(tables.steps)
    times = np.array(tables.us) / 1e6
    cuts = {key: cuts_of(key) for key in set(tables.keys)}
    kept_rows = {
        some: times < until
        if some is None
        else np.all([(all_steps <= cut.step) | (times >= cut.before) for cut in some], axis=0)
        for some in set(cuts.values())
    }
    if all(is_kept.all() for is_kept in kept_rows.values()):
        return tables
    if not any(is_kept.any() for is_kept in kept_rows.values()):
        return None
    shapes = []
    keys = list[str]()
    rows = list[int]()
    cells = list[int]()
    key = row = cell = 0
    for round, lap, visit, width, height in tables.shapes:
        for own_cuts in dict.fromkeys(cuts[name] for name in tables.keys[key : key + width]):
            is_kept = kept_rows[own_cuts]
            columns = [c for c in range(width) if cuts[tables.keys[key + c]] == own_cuts]
            some = [r for r in range(height) if is_kept[row + r]]
            if columns and some:
                shapes.append((round, lap, visit, len(columns), len(some)))
                keys += [tables.keys[key + c] for c in columns]
                rows += [row + r for r in some]
                cells += [cell + r * width + c for r, c in itertools.product(some, columns)]
        key = key + width
        row = row + height
        cell = cell + width * height
    if not shapes:
        return None
    values, ranks = (
        np.frombuffer(data, np.uint8).reshape(cell, -1)[cells].tobytes() if data else b""
        for data in (tables.values, tables.ranks)
    )
    steps = [tables.steps[r] for r in rows]
    us = [tables.us[r] for r in rows]
    return PointBatch(tables.whole, shapes, tuple(keys), steps, us, values, ranks)
