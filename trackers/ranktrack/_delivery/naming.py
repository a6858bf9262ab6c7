"""Gives a backend the names of keys, also when a name changes after the backend has got records under it."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable

from ranktrack._delivery.translate import Item
from ranktrack._journal.lines import JournalReader
from ranktrack._model.definitions import best_name
from ranktrack._model.entries import AtStep, Entry, NamesEntry, Tables
from ranktrack._model.history import last_name
from ranktrack._model.names import Names, record_key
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
    Text,
)

_AtStep = Rows | Distribution | Image | Media


class Naming:
    """Owns the latest names that one uploader knows. For the follower's thread.

    It begins with those of the whole journal. So what is sent after a key was renamed has only the new name,
    and only the lines that were sent before need to go again.

    Records that have a step keep their stored keys until rewinds and means have been applied to them.
    """

    def __init__(self, journal: JournalReader) -> None:
        self.names = Names()
        self._known_to: float = 0
        for entry, end in journal.read_names():
            self.names.add(entry)
            self._known_to = end

    def settled(self) -> Naming:
        """For reading earlier lines once more. It has these names, and learns no others."""
        settled = copy.copy(self)
        settled._known_to = math.inf
        return settled

    def unless_at_step(self, entry: Entry) -> Entry:
        return entry if isinstance(entry, Tables | AtStep) else self.names.apply(entry)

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
