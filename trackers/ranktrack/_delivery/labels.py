"""Keeps an old annotation from undoing the labels with which a backend's run was opened."""

from __future__ import annotations

import dataclasses

from ranktrack._delivery.translate import Item
from ranktrack._journal.lines import JournalReader
from ranktrack._model.entries import LabelsEntry, StartEntry
from ranktrack._model.records import Annotation, RunInfo


class Labels:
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
