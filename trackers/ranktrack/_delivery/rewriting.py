"""The ways in which the records that a backend gets differ from the journal's entries.

A feed applies three of them, in this order: `StepAverager` replaces points by their means, `RewindFilter`
drops what a rewind has abandoned, and `KeyNaming` gives stored keys their names. An uploader then applies
`CurrentLabels` to annotations. Only the uploader's thread calls them.
"""

from __future__ import annotations

import copy
import dataclasses
import math
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any

from ranktrack._delivery.cursors import Item, WindowSizes
from ranktrack._journal.lines import JournalReader
from ranktrack._model.entries import (
    AtStep,
    Entry,
    LabelsEntry,
    NamesEntry,
    PointBatch,
    RewindEntry,
    StartEntry,
)
from ranktrack._model.history import Rewind
from ranktrack._model.names import KeyNames, best_name, last_name, record_key
from ranktrack._model.records import (
    Annotation,
    MetricDefinition,
    Notice,
    Params,
    Point,
    Record,
    RecordAtStep,
    Rows,
    RunInfo,
    Text,
    TrackerError,
)

AVERAGING_OPTION = "mean_over_steps"
"""The option of any backend by which it gets one point for each key and window of that many steps."""


class StepAverager:
    """Replaces each key's points by one mean for each window of steps.

    A mean has the step and the time of the last point in it. It is sent when the key leaves the window, when
    the size of the window changes, or when the attempt ends.
    """

    def __init__(self, sizes: WindowSizes) -> None:
        self._steps = 1
        self._changes = deque(sizes)
        self._open: dict[str, tuple[Point, float, int]] = {}
        """For each key's open window: its last point, the sum of its values, and their number."""

    def means(self, points: Iterable[Point], line: int, *, is_last: bool) -> list[Point | None]:
        """Returns what is sent for one line of points.

        The index in the list is that of the mean's address, so a point that closes no window leaves a None.
        """
        found: list[Point | None] = []
        for point in points:
            while self._changes and self._changes[0][0] <= (line, len(found)):
                found += self._close()
                self._steps = self._changes.popleft()[1]
            found.append(self._add(point) if self._steps > 1 else point)
        return found + self._close() if is_last else found

    def _add(self, point: Point) -> Point | None:
        """Adds a point, and returns the mean of the window that its key has thereby left, if it has
        left one.
        """
        last, total, count = self._open.get(point.key, (point, 0.0, 0))
        if point.step // self._steps == last.step // self._steps and point.step >= last.step:
            self._open[point.key] = point, total + point.value, count + 1
            return None
        self._open[point.key] = point, point.value, 1
        return _mean(last, total, count)

    def _close(self) -> list[Point]:
        """Closes all open windows, and returns their means."""
        windows = self._open
        self._open = {}
        return [_mean(*window) for window in windows.values()]


def _mean(last: Point, total: float, count: int) -> Point:
    return Point(key=last.key, step=last.step, value=total / count, time=last.time)


def mean_over_steps(backend: str, options: Mapping[str, Any]) -> int:
    """Returns the size of the window that the user has set for a backend, or else 1."""
    given = options.get(AVERAGING_OPTION)
    source = f"the option {AVERAGING_OPTION} of {backend}"
    if given is None:
        given = os.environ.get(averaging_variable(backend), "").strip() or 1
        source = averaging_variable(backend)
    if not (str(given).isdecimal() and int(given) > 0):
        raise TrackerError(f"{source} must be a whole number of steps, 1 or more, not {given!r}")
    return int(given)


def averaging_variable(backend: str) -> str:
    """Returns the variable that stands in for that option, such as RANKTRACK_COMET_MEAN_OVER_STEPS."""
    return re.sub(r"\W", "_", f"RANKTRACK_{backend}_{AVERAGING_OPTION}").upper()


class RewindFilter:
    """Drops the records that later rewinds have abandoned, so that a backend never gets them.

    It knows the rewinds that the journal has when it is made. A rewind deletes nothing that was delivered.
    """

    def __init__(self, journal: JournalReader, offset: int, attempt: int) -> None:
        """Reads the rewinds from `offset` on, which lies in the attempt that begins at `attempt`."""
        self._rewinds: list[tuple[int, Rewind]] = []
        """Each rewind, after the offset at which its attempt begins."""
        for entry, begin, _ in journal.read(offset, with_points=False):
            if isinstance(entry, StartEntry):
                attempt = begin
            elif isinstance(entry, RewindEntry):
                self._rewinds.append((attempt, Rewind.of(entry)))

    def abandons(self, entry: AtStep, line: int) -> bool:
        """Returns whether a rewind abandons the entry at this offset. Its records would lack the rank."""
        return any(
            rewind.abandons_entry(entry, is_own_attempt=line > attempt) for attempt, rewind in self._rewinds
        )

    def surviving(self, items: list[Item], names: KeyNames) -> list[Item]:
        """Returns those of one line's records that no rewind abandons. They must have their stored keys."""
        for attempt, rewind in self._rewinds:
            if not items:
                break
            # What is salvaged from an attempt has the offset at which the next one begins.
            (line, _), _ = items[0]
            is_own_attempt = line > attempt
            items = [item for item in items if not _is_abandoned(item[1], rewind, is_own_attempt, names)]
        return items


def _is_abandoned(record: Record, rewind: Rewind, is_own_attempt: bool, names: KeyNames) -> bool:
    if isinstance(record, Rows) or not isinstance(record, RecordAtStep):
        return False
    if not rewind.abandons(record.key, record.step, record.time, is_own_attempt=is_own_attempt):
        return False
    return not (isinstance(record, Point) and names.counts_own_steps(record.key))


class KeyNaming:
    """Gives stored keys their latest names, also when a name changes after a backend has got the key.

    It begins with the names of the whole journal. So what is sent after a key was renamed has only the new
    name, and only the lines that were sent before need to go again.

    Records that have a step keep their stored keys until means and rewinds have been applied to them. So the
    feed calls `name_entry_without_step` on each entry, and later `name_records_with_step` on its records.
    """

    def __init__(self, journal: JournalReader) -> None:
        self.names = KeyNames()
        self._known_to: float = 0
        """The offset up to which the journal's names are in `names`."""
        for entry, end in journal.read_names():
            self.names.add(entry)
            self._known_to = end

    def frozen(self) -> KeyNaming:
        """Returns a copy that learns no more names, for reading earlier lines again."""
        frozen = copy.copy(self)
        frozen._known_to = math.inf
        return frozen

    def name_entry_without_step(self, entry: Entry) -> Entry:
        """Returns the entry with its names, or as it is if it has a step."""
        return entry if isinstance(entry, PointBatch | AtStep) else self.names.apply(entry)

    def name_records_with_step(self, items: list[Item]) -> list[Item]:
        """Returns records of one kind with their names, or as they are if they have no step."""
        if not items or not isinstance(items[0][1], RecordAtStep):
            return items
        return [(address, self._named(record)) for address, record in items]

    def learn(self, entry: NamesEntry, begin: int) -> None:
        """Adds the names of the entry at the offset `begin`, unless they were known from the start."""
        if begin >= self._known_to:
            self.names.add(entry)

    def outdated_to(self, entry: NamesEntry, begin: int, first_read: int) -> int:
        """Returns the offset before which the backend may have the entry's keys under other names.

        `begin` is the entry's offset, and `first_read` the one at which this uploader began to send.
        """
        if not entry.is_rename:
            return 0
        return min(first_read, begin) if begin < self._known_to else begin

    def renamed_by(self, entry: NamesEntry, records: Iterable[Record]) -> list[list[Record]]:
        """Returns the parts of these named records that have one of the entry's keys, in one list for each
        kind.

        They are about to be sent a second time, so none of them alerts.
        """
        keys = {self.names.name("keys", key) for key in entry.keys}
        params = {self.names.name("params", name) for name in entry.params}
        patterns = {self.names.name("patterns", pattern) for pattern in entry.patterns}
        summary_keys = {*keys, *map(best_name, keys), *map(last_name, keys)}
        by_kind: defaultdict[type, list[Record]] = defaultdict(list)
        for record in records:
            found: Record | None = None
            if isinstance(record, RecordAtStep) and record.key in keys:
                found = record
            elif isinstance(record, Text) and record.name in keys:
                found = dataclasses.replace(record, alert=None)
            elif isinstance(record, Notice) and record.finding.key in keys:
                found = dataclasses.replace(record, alerts=False)
            elif isinstance(record, MetricDefinition) and {record.pattern, record.x} & patterns:
                found = record
            elif isinstance(record, Params) and params & record.values.keys():
                found = Params(values=_only(record.values, params), time=record.time)
            elif isinstance(record, Annotation) and summary_keys & record.summary.keys():
                summary = _only(record.summary, summary_keys)
                found = Annotation(tags=(), notes=None, summary=summary, time=record.time)
            if found:
                by_kind[type(found)].append(found)
        return list(by_kind.values())

    def _named(self, record: Record) -> Record:
        if isinstance(record, Point):
            name = self.names.name("keys", record.key)
            if name == record.key:
                return record
            # This is several times faster than `dataclasses.replace`.
            return Point(key=name, step=record.step, value=record.value, time=record.time)
        assert isinstance(record, RecordAtStep)
        return dataclasses.replace(record, key=record_key(record.key, self.names.name))


def _only(values: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: values[name] for name in sorted(names & values.keys())}


class CurrentLabels:
    """Keeps an old annotation from undoing the labels with which the backend's run was opened.

    It also collects in `tags` all tags that the backend has been given, so that a later uploader can remove
    those that the run has lost.
    """

    def __init__(self, info: RunInfo, journal: JournalReader, offset: int) -> None:
        """Finds the last line, from `offset` on, that states all of the run's labels anew."""
        self.tags = info.tags
        self._info = info
        entries = journal.read(offset, with_points=False)
        restated = (begin for entry, begin, _ in entries if isinstance(entry, LabelsEntry | StartEntry))
        self._restated_at = max(restated, default=0)

    def current(self, item: Item) -> Item:
        """Returns the item without the tags and notes that a later line has replaced."""
        address, record = item
        if not isinstance(record, Annotation):
            return item
        if address[0] < self._restated_at:
            tags = tuple(tag for tag in record.tags if tag in self._info.tags)
            notes = record.notes if self._info.notes is None else None
            record = dataclasses.replace(record, tags=tags, notes=notes)
        self.tags = tuple(dict.fromkeys([*self.tags, *record.tags]))
        return address, record
