"""Holds back what a rewind has abandoned before a backend got it."""

from __future__ import annotations

import copy
import dataclasses
import math
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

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
from ranktrack._model.history import Cut
from ranktrack._model.names import KeyNames, best_name, last_name, record_key
from ranktrack._model.records import (
    Annotation,
    Distribution,
    Image,
    Media,
    MetricDefinition,
    Notice,
    Params,
    Point,
    Record,
    Rows,
    RunInfo,
    Text,
    TrackerError,
)


class _Rewind(NamedTuple):
    attempt: int
    """Where the attempt that made it begins."""
    entry: RewindEntry
    keys: frozenset[str] | None


class RewindFilter:
    """Those that the journal has from `offset` on, at this moment. `attempt` is where that one begins."""

    def __init__(self, journal: JournalReader, offset: int, attempt: int) -> None:
        self._found: list[_Rewind] = []
        for entry, begin, _ in journal.read(offset, with_points=False):
            if isinstance(entry, StartEntry):
                attempt = begin
            elif isinstance(entry, RewindEntry):
                keys = None if entry.keys is None else frozenset(entry.keys)
                self._found.append(_Rewind(attempt, entry, keys))

    def surviving(self, items: list[Item], names: KeyNames) -> list[Item]:
        """For the records of one line, with their stored keys.

        Those salvaged from an attempt have the next one's first line.
        """
        for attempt, entry, keys in self._found:
            before = math.inf if items and items[0][0][0] <= attempt else entry.before
            if before is not None:
                cut = Cut(entry.step, before, entry.before_on_ranks if before < math.inf else ())
                items = [item for item in items if not _is_abandoned(item[1], cut, keys, names)]
        return items


def _is_abandoned(record: Record, cut: Cut, keys: frozenset[str] | None, names: KeyNames) -> bool:
    """`keys` are those that go back, unless all do."""
    if not isinstance(record, Point | Rows | Image | Media | Distribution):
        return False
    before = cut.before
    if isinstance(record, Rows) and record.rows:
        before = dict(cut.before_on_ranks).get(record.rows[0]["rank"], before)
    if record.time >= before or (keys is not None and record.key not in keys):
        return False
    if isinstance(record, Point):
        return record.step > cut.step and not names.counts_own_steps(record.key)
    if isinstance(record, Rows):
        return any(row["step"] > cut.step for row in record.rows[:1])  # they share their step
    return record.step > cut.step


# MERGED from naming: Gives a backend the names of keys, also when a name changes after the backend has got
# records under it.


_AtStep = Rows | Distribution | Image | Media


class KeyNaming:
    """Owns the latest names that one uploader knows. For the follower's thread.

    It begins with those of the whole journal. So what is sent after a key was renamed has only the new name,
    and only the lines that were sent before need to go again.

    Records that have a step keep their stored keys until rewinds and means have been applied to them.
    """

    def __init__(self, journal: JournalReader) -> None:
        self.names = KeyNames()
        self._known_to: float = 0
        for entry, end in journal.read_names():
            self.names.add(entry)
            self._known_to = end

    def settled(self) -> KeyNaming:
        """For reading earlier lines once more. It has these names, and learns no others."""
        settled = copy.copy(self)
        settled._known_to = math.inf
        return settled

    def unless_at_step(self, entry: Entry) -> Entry:
        return entry if isinstance(entry, PointBatch | AtStep) else self.names.apply(entry)

    def at_step(self, items: list[Item]) -> list[Item]:
        """For records of one kind."""
        if not items or not isinstance(items[0][1], Point | _AtStep):
            return items
        return [(address, self._named(record)) for address, record in items]

    def learn(self, entry: NamesEntry, begin: int) -> None:
        if begin >= self._known_to:
            self.names.add(entry)

    def outdated_to(self, entry: NamesEntry, begin: int, first_read: int) -> int:
        """The offset before which the backend may have the entry's keys under other names.

        `begin` is the entry's offset, and `first_read` the one at which this uploader began to send.
        """
        if not entry.is_rename:
            return 0
        return min(first_read, begin) if begin < self._known_to else begin

    def renamed_by(self, entry: NamesEntry, records: Iterable[Record]) -> list[list[Record]]:
        """Of these named records, the parts that have one of the entry's keys. One list for each kind."""
        keys = {self.names.name("keys", key) for key in entry.keys}
        params = {self.names.name("params", name) for name in entry.params}
        patterns = {self.names.name("patterns", pattern) for pattern in entry.patterns}
        summary_keys = {*keys, *map(best_name, keys), *map(last_name, keys)}
        by_kind: defaultdict[type, list[Record]] = defaultdict(list)
        for record in records:
            found: Record | None = None
            if isinstance(record, Point | _AtStep) and record.key in keys:
                found = record
            elif isinstance(record, Text) and record.name in keys:
                found = dataclasses.replace(record, alert=None)
            elif isinstance(record, Notice) and record.finding.key in keys:
                found = dataclasses.replace(record, alerts=False)
            elif isinstance(record, MetricDefinition) and {record.pattern, record.x} & patterns:
                found = record
            elif isinstance(record, Params) and (names := params & record.values.keys()):
                found = Params(values={name: record.values[name] for name in sorted(names)}, time=record.time)
            elif isinstance(record, Annotation) and (names := summary_keys & record.summary.keys()):
                summary = {name: record.summary[name] for name in sorted(names)}
                found = Annotation(tags=(), notes=None, summary=summary, time=record.time)
            if found:
                by_kind[type(found)].append(found)
        return list(by_kind.values())

    def _named(self, record: Record) -> Record:
        if isinstance(record, Point):
            name = self.names.name("keys", record.key)
            is_same = name == record.key
            return (
                record if is_same else Point(key=name, step=record.step, value=record.value, time=record.time)
            )
        assert isinstance(record, _AtStep)
        return dataclasses.replace(record, key=record_key(record.key, self.names.name))


# MERGED from averaging: The `mean_over_steps` setting: a backend gets one point for each key and window of
# steps.


AVERAGING_OPTION = "mean_over_steps"


def averaging_variable(backend: str) -> str:
    return re.sub(r"\W", "_", f"RANKTRACK_{backend}_{AVERAGING_OPTION}").upper()


def mean_over_steps(backend: str, options: Mapping[str, Any]) -> int:
    """The size of the window; 1 if the user set none."""
    given = options.get(AVERAGING_OPTION)
    source = f"the option {AVERAGING_OPTION} of {backend}"
    if given is None:
        given = os.environ.get(averaging_variable(backend), "").strip() or 1
        source = averaging_variable(backend)
    if not (str(given).isdecimal() and int(given) > 0):
        raise TrackerError(f"{source} must be a whole number of steps, 1 or more, not {given!r}")
    return int(given)


class StepAverager:
    """Each key's open window. A mean has the step and the time of the last point in it."""

    def __init__(self, sizes: WindowSizes) -> None:
        self._steps = 1
        self._changes = deque(sizes)
        self._open: dict[str, tuple[Point, float, int]] = {}

    def means(self, points: Iterable[Point], line: int, *, is_last: bool) -> list[Point | None]:
        """What is sent for one line. The index in the list is that of its address, hence the Nones."""
        found: list[Point | None] = []
        for point in points:
            while self._changes and self._changes[0][0] <= (line, len(found)):
                found += self._close()
                self._steps = self._changes.popleft()[1]
            found.append(self._add(point) if self._steps > 1 else point)
        return found + self._close() if is_last else found

    def _add(self, point: Point) -> Point | None:
        """Returns the mean of the window that the key has left with this point, if it has."""
        last, total, count = self._open.get(point.key, (point, 0.0, 0))
        if point.step // self._steps == last.step // self._steps and point.step >= last.step:
            self._open[point.key] = point, total + point.value, count + 1
            return None
        self._open[point.key] = point, point.value, 1
        return _mean(last, total, count)

    def _close(self) -> list[Point]:
        windows = self._open
        self._open = {}
        return [_mean(*window) for window in windows.values()]


def _mean(last: Point, total: float, count: int) -> Point:
    return Point(key=last.key, step=last.step, value=total / count, time=last.time)


# MERGED from labels: Keeps an old annotation from undoing the labels with which a backend's run was opened.


class CurrentLabels:
    """Also knows which tags the backend has been given, so that a later uploader can remove them."""

    def __init__(self, info: RunInfo, journal: JournalReader, offset: int) -> None:
        """`offset` is where the feed begins."""
        self.tags = info.tags
        self._info = info
        entries = journal.read(offset, with_points=False)
        restated = (begin for entry, begin, _ in entries if isinstance(entry, LabelsEntry | StartEntry))
        self._restated_at = max(restated, default=0)

    def current(self, item: Item) -> Item:
        """The item, without the tags and notes that a later line has replaced."""
        address, record = item
        if not isinstance(record, Annotation):
            return item
        if address[0] < self._restated_at:
            tags = tuple(tag for tag in record.tags if tag in self._info.tags)
            notes = record.notes if self._info.notes is None else None
            record = dataclasses.replace(record, tags=tags, notes=notes)
        self.tags = tuple(dict.fromkeys([*self.tags, *record.tags]))
        return address, record
