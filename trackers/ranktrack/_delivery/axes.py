"""Turns a declared x axis into the step, for the backends that have no axes.

A key takes the axis that is declared when it is first logged, and keeps it, so no curve mixes two kinds
of step. An axis counts steps if its first two distinct values are whole numbers; later fractions are
rounded down. Otherwise its keys keep their own steps.

The axis's value for a record may be written after the record. So a record waits for it, up to its
*horizon*: the line at which the journal's own times have moved on by `AXIS_WAIT`, or the end of its attempt.
No answer depends on a line beyond the horizon, or on a clock. That makes the steps the same whether they
are delivered live, after a restart or by `ranktrack sync`.

`AxisSteps` reads ahead in the journal. It keeps each axis's points in an `_AxisPoints`, and each attempt's
times in an `_AttemptClock`. A *line* is the offset at which a line of the journal begins.
"""

from __future__ import annotations

import dataclasses
import math
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ranktrack._delivery.cursors import Item
from ranktrack._journal.lines import JournalReader
from ranktrack._model.entries import (
    AtStep,
    DefinitionEntry,
    EndEntry,
    Entry,
    HistogramEntry,
    ImageEntry,
    MediaEntry,
    PointBatch,
    RewindEntry,
    StartEntry,
)
from ranktrack._model.history import Rewind
from ranktrack._model.names import KeyNames
from ranktrack._model.records import (
    Image,
    Media,
    MetricDefinition,
    Point,
    Record,
    RecordAtStep,
    Rows,
)
from ranktrack._model.sources import TRACKER, is_own, source_of, tag_of
from ranktrack._model.text import matches_pattern

AXIS_WAIT = 40.0
"""The seconds of logging for which a record waits for its axis.

A point is complete 30 s after its last value at the latest.
"""
_LARGEST_STEP = 2**53
"""A float holds every whole number up to this one. An axis's larger values are ignored."""
_ROUNDING = 1e-12
"""The relative error that a mean of equal whole numbers may have."""


class _TooEarly(Exception):
    """The answer depends on lines that have not been written yet."""


class _Moment(NamedTuple):
    """The line at which something was logged, its own step, and its time."""

    line: int
    step: int
    time: float


class AxisSteps:
    """Gives records their axis's value as the step. Only the uploader's thread calls it.

    It owns a second reading of the journal, which runs ahead of the feed. That reading begins only once an
    axis is declared, and keeps 32 bytes for each point of an axis. It knows keys as the journal stores them,
    with their source, whereas records have their names.
    """

    def __init__(self, journal: JournalReader, offset: int, names: KeyNames) -> None:
        """Takes the feed's `offset` and `names`, but a `journal` of its own, since a reader remembers
        its offset.
        """
        self._by_name: dict[str, str] = {}
        self._names = names
        self._journal = journal
        entries = (entry for entry, _, _ in journal.read(0, offset, with_points=False))
        self._is_used = any(isinstance(entry, DefinitionEntry) and entry.x for entry in entries)
        self._begin_reading([])

    def with_steps(self, items: list[Item]) -> list[Item] | None:
        """Returns the records of one line with their new steps, or None if they must wait for later lines."""
        (line, _), record = items[0]
        if isinstance(record, MetricDefinition) and record.x:
            self._is_used = True
        if not (self._is_used and isinstance(record, RecordAtStep)):
            return items
        if line >= self._offset:
            self.read_on()
        steps: dict[tuple[object, ...], int] = {}
        try:
            return [(address, self._with_step(record, line, steps)) for address, record in items]
        except _TooEarly:
            return None

    def read_on(self) -> None:
        """Reads what has been written since the last call."""
        while self._is_used and not self._read_to_the_end():
            self._begin_reading(self._axes)

    def end_attempt(self, offset: int) -> None:
        """Notes that an attempt is over at `offset`, although its writer may have left no end entry."""
        self.read_on()
        if offset == self._offset:
            self._end_attempt()

    def last_values(self, offset: int) -> dict[str, float]:
        """Returns the last value of each key whose steps are its axis's, or none if the run goes past
        `offset`.
        """
        self.end_attempt(offset)
        if offset != self._offset:
            return {}
        return {
            self._names.name("keys", stored): key.last[1]
            for stored, key in self._keys.items()
            if key and key.last and self._axis_step(key, key.last[0]) is not None
        }

    # From records to steps.

    def _with_step(self, record: Record, line: int, steps: dict[tuple[object, ...], int]) -> Record:
        """Returns the record at its new step. `steps` caches the answers for all records of the line."""
        assert isinstance(record, RecordAtStep)
        stored = self._stored_key(record.key)
        key = self._keys.get(stored)
        if key is None:
            return record

        def new_step(step: int) -> int:
            question = key.axis, key.first_line, step, record.time
            if question not in steps:
                found = self._axis_step(key, _Moment(line, step, record.time))
                steps[question] = step if found is None else found
            return steps[question]

        if isinstance(record, Point):
            return Point(key=record.key, step=new_step(record.step), value=record.value, time=record.time)
        if isinstance(record, Rows):
            rows = [{**row, "step": new_step(row["step"])} for row in record.rows]
            return dataclasses.replace(record, rows=rows)
        if not isinstance(record, Image | Media):
            return dataclasses.replace(record, step=new_step(record.step))
        files = self._files[stored, isinstance(record, Image)]
        self._number_files(files, key, line)
        index = files.indexes.get((record.step, record.time, record.index), record.index)
        return dataclasses.replace(record, step=new_step(record.step), index=index)

    def _stored_key(self, name: str) -> str:
        """Returns the stored key that has this name now."""
        stored = self._by_name.get(name)
        if stored is None or self._names.name("keys", stored) != name:
            self._by_name = {self._names.name("keys", each): each for each in self._keys}
        return self._by_name.get(name, name)

    def _number_files(self, files: _FileNumbering, key: _KeyWithAxis, last_line: int) -> None:
        """Gives a new index to each of the key's files up to `last_line`, in the journal's order."""
        while files.unnumbered and files.unnumbered[0][0].line <= last_line:
            at, own_index = files.unnumbered[0]
            step = self._axis_step(key, at)
            step = at.step if step is None else step
            files.indexes[at.step, at.time, own_index] = files.counts[step]
            files.counts[step] += 1
            files.unnumbered.popleft()

    def _axis_step(self, key: _KeyWithAxis, at: _Moment) -> int | None:
        """Returns the step that the axis gives a key at this moment, or None if it keeps its own steps."""
        axis = key.axis
        if not self._is_within_horizon(axis.lines[0] if axis.lines else None, key.first_line):
            return None
        first_value = axis.values[0]
        if not first_value.is_integer():
            return None

        # The second distinct value must be whole too. If it comes too late, the first decides alone.
        change = axis.first_change
        deciding = 0
        if self._is_within_horizon(None if change is None else axis.lines[change], axis.lines[0]):
            deciding = change or 0
        elif first_value == 0:
            # A lone 0 says nothing, and the next value may be hours away. Until then the step is 0.
            is_before_second = len(axis.lines) < 2 or axis.lines[1] > at.line
            if is_before_second and axis.value_at(at, self._attempt_of(at.line)) == 0:
                return 0
            deciding = 1
        if not axis.values[deciding].is_integer():
            return None
        return math.floor(axis.value_at(at, self._attempt_of(at.line)))

    def _is_within_horizon(self, line: int | None, of_line: int) -> bool:
        """Returns whether `line` can matter to `of_line`.

        It is None for something that is not written so far.
        """
        horizon = self._attempt_of(of_line).horizon(of_line)
        if line is None and horizon is None:
            raise _TooEarly
        return line is not None and (horizon is None or line <= horizon)

    def _attempt_of(self, line: int) -> _AttemptClock:
        """Returns a line's attempt. What is salvaged from one has the line at which the next one begins."""
        return self._attempts[max(0, bisect_left(self._attempts, line, key=lambda each: each.begin) - 1)]

    # Reading the journal.

    def _begin_reading(self, axes: Iterable[str]) -> None:
        """Forgets all that was read, to read the journal from its start with these keys as axes."""
        self._axes = {name: _AxisPoints() for name in axes}
        self._offset = 0
        self._attempts: list[_AttemptClock] = []
        self._definitions: list[tuple[str, str]] = []
        """The pattern and the axis of each definition, in the journal's order."""
        self._keys: dict[str, _KeyWithAxis | None] = {}
        """Every key that was logged. One that had no axis then has None."""
        self._files: defaultdict[tuple[str, bool], _FileNumbering] = defaultdict(_FileNumbering)
        self._open_keys: set[str] = set()
        """The keys that have had provisional entries, which count only if the writer dies."""
        self._open_points: dict[tuple[str, int], tuple[_Moment, float]] = {}
        """The axes' provisional points, by key and step, which likewise count only then."""

    def _read_to_the_end(self) -> bool:
        """Reads on, and returns False if it must begin again because a key that it has passed is an axis."""
        for entry, begin, end in self._journal.read(self._offset):
            axis = _axis_key(entry.x) if isinstance(entry, DefinitionEntry) and entry.x else None
            if axis and axis not in self._axes:
                self._axes[axis] = _AxisPoints()
                if axis in self._keys or axis in self._open_keys:
                    return False
            self._read(entry, begin)
            self._offset = end
            if isinstance(entry, EndEntry):
                self._end_attempt()
        return True

    def _read(self, entry: Entry, line: int) -> None:
        if isinstance(entry, StartEntry):
            self._end_attempt()
            self._attempts.append(_AttemptClock(line, entry.time))
        elif not self._attempts:  # The first line is damaged.
            self._attempts.append(_AttemptClock(line - 1, 0))
        self._attempts[-1].note(line, max(entry.us) / 1e6 if isinstance(entry, PointBatch) else entry.time)
        if isinstance(entry, PointBatch):
            self._read_points(entry, line)
        elif isinstance(entry, DefinitionEntry) and entry.x:
            self._definitions.append((entry.pattern, _axis_key(entry.x)))
        elif isinstance(entry, HistogramEntry) and not entry.whole:
            self._open_keys.add(entry.key)
        elif isinstance(entry, AtStep):
            self._add_keys([entry.key], line)
            if isinstance(entry, ImageEntry | MediaEntry) and self._keys[entry.key]:
                files = self._files[entry.key, isinstance(entry, ImageEntry)]
                files.unnumbered.append((_Moment(line, entry.step, entry.time), entry.index))
        elif isinstance(entry, RewindEntry):
            self._forget_abandoned(Rewind.of(entry))

    def _forget_abandoned(self, rewind: Rewind) -> None:
        """Forgets the last points that a rewind goes back over. They all lie before it in the journal."""
        for stored, key in self._keys.items():
            if key and key.last:
                moment, _ = key.last
                if rewind.abandons(stored, moment.step, moment.time, is_own_attempt=False):
                    key.last = None

    def _read_points(self, batch: PointBatch, line: int) -> None:
        if batch.complete:
            self._add_keys(batch.keys, line)
        else:
            self._open_keys.update(batch.keys)
        for keys_in_block, moments, values in _each_block(batch, line):
            for column, name in enumerate(keys_in_block):
                key = self._keys.get(name)
                if key and (key.last is None or key.last[0].time <= moments[-1].time):
                    key.last = moments[-1], values[-1][column]
                if name in self._axes:
                    self._read_axis(name, zip(moments, [row[column] for row in values], strict=True), batch)

    def _read_axis(self, name: str, points: Iterable[tuple[_Moment, float]], batch: PointBatch) -> None:
        for at, value in points:
            if batch.complete:
                self._open_points.pop((name, at.step), None)
                self._axes[name].add(at, value, self._attempts[-1])
            else:
                self._open_points[name, at.step] = at, value

    def _add_keys(self, names: Iterable[str], line: int) -> None:
        """Gives each key that is logged for the first time the axis of the last definition that matches
        it.
        """
        for name in names:
            if name not in self._keys:
                axes = [x for pattern, x in self._definitions if _matches(name, pattern)]
                self._keys[name] = _KeyWithAxis(self._axes[axes[-1]], line) if axes else None

    def _end_attempt(self) -> None:
        """Ends the current attempt, whose provisional points then count as logged at its last byte."""
        if not self._attempts or self._attempts[-1].end is not None:
            return
        attempt = self._attempts[-1]
        attempt.end = self._offset - 1
        self._add_keys(self._open_keys, attempt.end)
        for (name, _), (at, value) in self._open_points.items():
            self._axes[name].add(at._replace(line=attempt.end), value, attempt)
        self._open_keys.clear()
        self._open_points.clear()


class _AxisPoints:
    """The points of one axis, in the journal's order, as parallel arrays that can be bisected."""

    def __init__(self) -> None:
        self.lines = array("q")
        self.values = array("d")
        self._steps = array("q")
        self._times = array("d")
        self._starts: list[int] = []
        """The index at which each stretch of rising steps begins. An attempt begins a new one."""
        self.first_change: int | None = None
        """The index of the first value that differs from the first one."""

    def add(self, at: _Moment, value: float, attempt: _AttemptClock) -> None:
        """Appends a point, unless its value cannot be a step."""
        if not abs(value) < _LARGEST_STEP:  # This covers NaN too.
            return
        if abs(value - round(value)) <= _ROUNDING * abs(value):
            value = round(value)
        is_same_attempt = bool(self.lines) and self.lines[-1] > attempt.begin
        if not is_same_attempt or at.step <= self._steps[-1]:
            self._starts.append(len(self.lines))
        if self.first_change is None and self.values and value != self.values[0]:
            self.first_change = len(self.lines)
        self._times.append(max(at.time, self._times[-1]) if is_same_attempt else at.time)
        self.lines.append(at.line)
        self._steps.append(at.step)
        self.values.append(value)

    def value_at(self, at: _Moment, attempt: _AttemptClock) -> float:
        """Returns the axis's value at the same step, or else at the latest step before that, or else 0.

        Steps may restart, as with each epoch, so the record's time decides which stretch of steps is meant.
        """
        steps = self._steps
        # `later` is the index of the attempt's first point that was logged after the record. Usually the one
        # before it is the answer.
        first = bisect_right(self.lines, attempt.begin)
        later = bisect_right(self._times, at.time, first, bisect_right(self.lines, at.line))
        previous_step = steps[later - 1] if later > first else None
        if previous_step == at.step:
            return self.values[later - 1]

        # The axis's point for this step may come after the record, so `later` moves on through the points up
        # to the horizon. Once the axis has reached or passed the step, no new line can change the answer.
        horizon = attempt.horizon(at.line)
        known = len(steps) if horizon is None else bisect_right(self.lines, horizon)
        has_moved_on = False
        if later < known:
            stretch = bisect_right(self._starts, later)
            stop = min([known, *self._starts[stretch : stretch + 1]])
            if previous_step is not None and previous_step < at.step and self._starts[stretch - 1] == later:
                has_moved_on = True  # The record ends an epoch, and the axis has begun the next.
            else:
                later = bisect_right(steps, at.step, later, stop)
                has_moved_on = later < known or steps[later - 1] == at.step
        if horizon is None and not has_moved_on:
            raise _TooEarly

        # The answer is the last point before `later` whose step is not beyond the record's.
        for stretch in reversed(range(bisect_left(self._starts, later))):
            start = self._starts[stretch]
            index = bisect_right(steps, at.step, start, later)
            if index > start:
                return self.values[index - 1]
            later = start
        return 0


class _AttemptClock:
    """Knows how the journal's times advance within one attempt, to the second, and so each line's horizon."""

    def __init__(self, begin: int, time: float) -> None:
        self.begin = begin
        self.end: int | None = None
        """The offset of the attempt's last byte, once it is over."""
        self._lines = array("q", [begin])
        self._times = array("d", [time])

    def note(self, line: int, time: float) -> None:
        """Notes the time of a line. One line for each second is kept."""
        if time >= self._times[-1] + 1:
            self._lines.append(line)
            self._times.append(time)

    def horizon(self, line: int) -> int | None:
        """Returns the last line that can matter to this one, or None if that has not been written yet."""
        now = self._times[bisect_right(self._lines, line) - 1]
        index = bisect_left(self._times, now + AXIS_WAIT)
        return self._lines[index] if index < len(self._lines) else self.end


@dataclass
class _KeyWithAxis:
    """A key that had an axis declared when it was first logged, at `first_line`."""

    axis: _AxisPoints
    first_line: int
    last: tuple[_Moment, float] | None = None
    """The moment and the value of the point that was logged last."""


@dataclass
class _FileNumbering:
    """Numbers the images, or the media, of one key anew, since several of their steps may become one."""

    unnumbered: deque[tuple[_Moment, int]] = field(default_factory=deque)
    """The moment and the own index of each file that has no new index yet."""
    indexes: dict[tuple[int, float, int], int] = field(default_factory=dict)
    """Each file's index among those at its new step, by its own step, time and index."""
    counts: Counter[int] = field(default_factory=Counter)


def _axis_key(x: str) -> str:
    """Returns the stored key of an axis. One under the prefix of ranktrack's own series is the user's."""
    return TRACKER + x if is_own(x) else x


def _matches(stored: str, pattern: str) -> bool:
    """Returns whether a pattern applies to a key.

    It must be of the key's source, which alone has its steps.
    """
    if is_own(stored) or source_of(stored).removeprefix(TRACKER) != source_of(pattern).removeprefix(TRACKER):
        return False
    return matches_pattern(tag_of(stored), tag_of(pattern))


def _each_block(
    batch: PointBatch, line: int
) -> Iterator[tuple[tuple[str, ...], list[_Moment], list[list[float]]]]:
    """Yields for each block of a batch its keys, the moment of each row, and the values of each row."""
    values = np.frombuffer(batch.values, "<f8")
    key = 0
    row = 0
    cell = 0
    for *_, width, height in batch.shapes:
        moments = [_Moment(line, batch.steps[n], batch.us[n] / 1e6) for n in range(row, row + height)]
        cells = values[cell : cell + width * height].reshape(height, width)
        yield batch.keys[key : key + width], moments, cells.tolist()
        key += width
        row += height
        cell += width * height
