"""Begins a fork: fills a new run's folder with the history of its parent, up to a step.

The parent is only read, and may be live or itself a fork. The fork gets its own copy of everything, so that
either run can be deleted later. Files that the journal does not name, such as the reference trainer's
checkpoints, are not copied.

- Points, rows, histograms, images and artifacts are inherited if they survive and are not beyond the step.
- The console, texts, inputs, system metrics and some artifacts have no step of the training's. They are
  inherited if they were logged before their attempt went beyond what is kept.
- Params, definitions and names are inherited in their latest state, at the start of the journal.
- Findings, alerts, causes, annotations and labels are about the parent's job, and stay with it.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import asdict, replace

from ranktrack._journal import copies, files, lines
from ranktrack._journal.layout import JOURNAL, draft_of
from ranktrack._journal.packing import Packer
from ranktrack._journal.read import series, summary
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.read.segments import ATTEMPT, Pages
from ranktrack._model.arrays import Mask
from ranktrack._model.entries import (
    ArtifactEntry,
    AtStep,
    ConfigEntry,
    EndEntry,
    Entry,
    FileEntry,
    InheritedByTime,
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
from ranktrack._model.history import Attempt, Cut
from ranktrack._model.records import TrackerError
from ranktrack._runtime.warnings import say

_KeyCuts = tuple[Cut, ...] | None
"""The cuts that apply to a key, or None for a key that counts its own steps, and is inherited by time."""


class ForkParent:
    """A run up to a step, as it is when this object is made. Raises `TrackerError` if it has no such step."""

    def __init__(self, folder: Path, step: int) -> None:
        self.run = summary.load(folder)
        self.step = step
        self._folder = folder
        replay = Replay(folder, skipped=say, read_only=True).advance().with_stored_keys()
        self._contents = replay.contents
        self._versions = {
            each.end: each for versions in self._contents.versions.values() for each in versions
        }
        keys = series.training_keys(replay)
        self._check_step(replay.pages(keys), replay.metrics.is_rewound)

        pages = replay.pages(keys, kept_to=step, with_abandoned=True)
        self.last_step = int(pages["high_step"][pages["abandoned"] == 0].max())
        """The highest step that the fork inherits."""
        self._end_times = _end_times(pages, self._contents.attempts, step)
        self._copied: list[str] = []
        """The paths of the files that have been copied into the fork."""

    def _check_step(self, pages: Pages, is_rewound: bool) -> None:
        if not len(pages):
            raise TrackerError(f"the run {self.run.id} has no step to fork from: it has logged no metric")
        low = pages["low_step"].min()
        high = pages["high_step"].max()
        if not low <= self.step <= high:
            hint = " (a rewind has abandoned the others)" if is_rewound else ""
            raise TrackerError(
                f"the run {self.run.id} has no step {self.step} to fork from: "
                f"choose one from {low} to {high}{hint}"
            )

    def copy_to(self, folder: Path, fork: RunSummary, overridden: Collection[str]) -> None:
        """Writes the fork's journal, which appears entirely or not at all, and copies the files.

        The params that `overridden` names are left out.
        """
        draft = draft_of(folder / JOURNAL)
        packer = Packer()
        try:
            with draft.open("wb") as file:
                for entry in self._history(folder, fork, overridden):
                    line = packer.repack(entry, file.tell()) if isinstance(entry, PointBatch) else entry
                    file.write(lines.encode(line))
        except BaseException:  # The copy may have filled the disk.
            draft.unlink(missing_ok=True)
            for path in self._copied:
                files.delete(folder / path)
            raise
        draft.replace(folder / JOURNAL)

    def _history(
        self, folder: Path, fork: RunSummary, overridden: Collection[str]
    ) -> Iterator[Line | PointBatch]:
        """Yields the entries of the fork's journal."""
        attempt = -1
        settings = list(self._settings(overridden))
        # An attempt's start waits here for its first kept entry, so that an attempt without any is left out.
        start: StartEntry | None = None
        row_counts: dict[str, int] = {}
        for entry, _, end in lines.read(self._folder):
            if end > self._contents.offset:
                return
            if isinstance(entry, StartEntry):
                attempt += 1
                # An attempt keeps its format, which says whether its keys have sources.
                about = asdict(replace(fork, format=entry.format))
                start = StartEntry(**about, time=entry.time, inherited=True)
                continue
            if attempt < 0:  # The first line is damaged.
                continue
            if isinstance(entry, EndEntry):
                if start is None:
                    began = self._contents.attempts[attempt].began
                    yield replace(entry, time=max(began, min(entry.time, self._end_times[attempt])))
                continue

            kept = self._kept(entry, attempt, end)
            if kept is None:
                continue
            if start is not None:
                yield start
                yield from settings
                start = None
                settings = []
            if isinstance(kept, RowsEntry):
                kept = replace(kept, offset=row_counts.get(kept.key, 0))
                row_counts[kept.key] = kept.offset + len(kept.rows)
            if isinstance(kept, FileEntry):
                kept = self._with_own_file(kept, folder)
            if kept is not None:
                yield kept

    def _settings(self, overridden: Collection[str]) -> Iterator[Line]:
        """Yields the entries that follow the first start: whatever is inherited in its latest state."""
        contents = self._contents
        time = contents.attempts[0].began
        yield ProvenanceEntry({"parent": f"{self.run.id}@{self.step}"}, time)
        for source in contents.sources.values():
            yield replace(source, time=time)
        names = asdict(contents.names)
        if any(names.values()):
            yield NamesEntry(time=time, **names)
        # MLflow keeps a param's first value, so the fork gets neither older values nor those about to change.
        params = {name: value for name, value in contents.params.items() if name not in overridden}
        if params:
            yield ParamsEntry(params, time)
        for definition in contents.definitions:
            yield replace(definition, time=time)
        if contents.config is not None:
            yield ConfigEntry(contents.config, time)
            yield WandbStateEntry(contents.wandb_state, time)

    def _kept(self, entry: Entry, attempt: int, end: int) -> Entry | None:
        """Returns what the fork inherits of an entry, if anything. `end` is where its line ends."""
        if isinstance(entry, ArtifactEntry | ReferenceEntry):
            version = self._versions[end]
            entry = replace(entry, version=version.number)
            if entry.step is not None:
                return None if version.is_abandoned or entry.step > self.step else entry
        if isinstance(entry, PointBatch):
            return self._kept_points(entry, attempt)
        if isinstance(entry, AtStep):
            is_abandoned = any(cut.abandons_entry(entry) for cut in self._cuts(entry.key, attempt))
            return None if is_abandoned else entry
        if isinstance(entry, InheritedByTime) and entry.time < self._end_times[attempt]:
            return replace(entry, alert=None) if isinstance(entry, TextEntry) else entry
        return None

    def _cuts(self, key: str, attempt: int) -> tuple[Cut, ...]:
        """Returns the cuts in a key: that of the fork, and those of the parent's own rewinds."""
        return Cut(self.step), *self._contents.attempts[attempt].cuts(key)

    def _kept_points(self, batch: PointBatch, attempt: int) -> PointBatch | None:
        counts_own_steps = self._contents.names.counts_own_steps
        cuts_of_key = {
            key: None if counts_own_steps(key) else self._cuts(key, attempt) for key in set(batch.keys)
        }
        # Most keys have the same cuts, so the steps are tested once for each distinct set.
        steps = np.array(batch.steps)
        times = np.array(batch.us) / 1e6
        kept_steps: dict[_KeyCuts, Mask] = {}
        for cuts in set(cuts_of_key.values()):
            if cuts is None:
                kept_steps[cuts] = times < self._end_times[attempt]
            else:
                kept_steps[cuts] = ~np.any([cut.abandons(steps, times) for cut in cuts], axis=0)
        if all(is_kept.all() for is_kept in kept_steps.values()):
            return batch
        if not any(is_kept.any() for is_kept in kept_steps.values()):
            return None
        return _select_points(batch, cuts_of_key, kept_steps)

    def _with_own_file(self, entry: FileEntry, folder: Path) -> FileEntry | None:
        """Copies the entry's file into the fork, and returns the entry for that copy.

        The file may be gone, even in the middle of the copy. An artifact's entry stays all the same, so that
        its aliases do not fall to an older version.
        """
        try:
            source = files.locate(self._folder, entry)
            if source:
                path = files.store(
                    folder, files.new_path(entry.path), functools.partial(copies.copy_if_room, source)
                )
                self._copied.append(path)
                return replace(entry, path=path)
        except FileNotFoundError:
            pass
        except copies.NoRoom as error:
            say(f"the fork gets no copy of {files.label(entry)!r}, which stays in {self.run.id}: {error}")
        return entry if isinstance(entry, ArtifactEntry) else None


def _end_times(pages: Pages, attempts: Sequence[Attempt], step: int) -> list[float]:
    """Returns when each attempt first went beyond the steps that a fork at `step` inherits of it.

    That is infinity if it never did, and minus infinity for the attempts after the last inherited point. In
    `pages`, all that the fork leaves out must be marked as abandoned.
    """
    attempt_of_page = pages["first"][:, ATTEMPT] - 1
    is_left_out = pages["abandoned"] == 1
    last_inherited = attempt_of_page[~is_left_out].max()
    times = pages["first_us"] / 1e6
    found = []
    for number, attempt in enumerate(attempts):
        if number > last_inherited:
            found.append(-math.inf)
            continue
        # What only one source has rewound is left out too, but does not end the attempt.
        limit = step if attempt.kept_to is None else min(step, attempt.kept_to)
        is_beyond = (attempt_of_page == number) & is_left_out & (pages["high_step"] > limit)
        found.append(float(times[is_beyond].min(initial=math.inf)))
    return found


def _select_points(
    batch: PointBatch, cuts_of_key: Mapping[str, _KeyCuts], kept_steps: Mapping[_KeyCuts, Mask]
) -> PointBatch | None:
    """Returns the points that are kept, if any. A block is split where its keys have different cuts."""
    shapes = []
    keys: list[str] = []
    step_indexes: list[int] = []
    value_indexes: list[int] = []
    # These are the indexes at which the present block begins in the batch's fields.
    first_key = 0
    first_step = 0
    first_value = 0
    for round, lap, visit, key_count, step_count in batch.shapes:
        block_keys = batch.keys[first_key : first_key + key_count]
        for cuts in dict.fromkeys(cuts_of_key[key] for key in block_keys):
            columns = [column for column, key in enumerate(block_keys) if cuts_of_key[key] == cuts]
            rows = np.flatnonzero(kept_steps[cuts][first_step : first_step + step_count]).tolist()
            if rows:
                shapes.append((round, lap, visit, len(columns), len(rows)))
                keys += [block_keys[column] for column in columns]
                step_indexes += [first_step + row for row in rows]
                cells = itertools.product(rows, columns)
                value_indexes += [first_value + row * key_count + column for row, column in cells]
        first_key += key_count
        first_step += step_count
        first_value += key_count * step_count
    if not shapes:
        return None

    def selected(data: bytes) -> bytes:
        """Selects from a field that has the same number of bytes for each point."""
        return np.frombuffer(data, np.uint8).reshape(len(batch.values) // 8, -1)[value_indexes].tobytes()

    return PointBatch(
        complete=batch.complete,
        shapes=shapes,
        keys=tuple(keys),
        steps=[batch.steps[index] for index in step_indexes],
        us=[batch.us[index] for index in step_indexes],
        values=selected(batch.values),
        ranks=selected(batch.ranks) if batch.ranks else b"",
    )
