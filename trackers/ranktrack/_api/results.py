"""Tables, histograms, definitions and annotations, which count on any rank and are checked in every mode."""

from __future__ import annotations

import bisect
import functools
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ranktrack._api.recording import Accepting
from ranktrack._api.settings import checked_notes, checked_tags, masked_notes
from ranktrack._model import cells as cell_rules
from ranktrack._model.entries import AnnotationEntry, DefinitionEntry, HistogramEntry, Logged, RowsEntry
from ranktrack._model.records import TrackerError
from ranktrack._model.secrets import Masker
from ranktrack._model.text import checked_key
from ranktrack._worker import checks
from ranktrack._worker.pending import Slice
from ranktrack._worker.records.histograms import PendingHistogram, checked_parts
from ranktrack._worker.records.tables import CellCopier, TableRow, column_names, copied_rows

_ROW_BYTES = 200  # what a row takes in memory beside its cells
_SLICE_BYTES = 256 << 10  # masked in one go, which takes some milliseconds


def log_table(accepting: Accepting, masker: Masker, key: str, table: Any, step: int | None) -> None:
    key = checked_key(key, "table key")
    step = checks.optional_step(step, key)
    cells = CellCopier(f"the table {key!r}")
    rows = copied_rows(table, key, cells)
    names = column_names(rows, key)
    recording = accepting(any_rank=True)
    if not recording:
        return
    now = time.time()
    backlog = recording.backlog
    each = _ROW_BYTES + cells.device_bytes // max(len(rows), 1)
    sizes = [0, *itertools.accumulate(each + sum(map(cell_rules.size, row.values())) for row in rows)]
    if not backlog.wait_for_room():
        backlog.drop(len(rows), f"rows of {key!r}")
        rows = []  # Its step still counts.
    count = len(rows)

    def make(part: list[TableRow], size: int, has_more: bool) -> list[Logged] | None:
        if not cells.read():
            return None
        try:
            shown = {column: masker.text(name) for column, name in names.items()}
            stored = [
                {shown[c]: cell_rules.stored(names[c], cells.filled(cell), masker) for c, cell in row.items()}
                for row in part
            ]
        finally:
            backlog.records.remove(size)
        return [RowsEntry(key, step, stored, now, has_more=has_more)]

    with recording.unless_capturing(key):
        if rows:
            cells.start()
        slices = [
            Slice(functools.partial(make, rows[a:b], sizes[b] - sizes[a], b < count), key, b - a)
            for a, b in _slices(sizes, count)
        ]
        backlog.records.add(sizes[count])
        recording.worker.send_rows_later(slices)


def _slices(sizes: Sequence[int], count: int) -> Iterator[tuple[int, int]]:
    """`sizes` is the bytes before each row. No rows give one slice too, since their step counts."""
    first = 0
    while (end := bisect.bisect_left(sizes, sizes[first] + _SLICE_BYTES)) < count:
        yield first, end
        first = end
    yield first, count


def log_histogram(accepting: Accepting, key: str, values: Any, step: int | None) -> None:
    key = checked_key(key, "histogram key")
    step = checks.optional_step(step, key)
    parts = checked_parts(values, key)
    recording = accepting(any_rank=True)
    if not recording:
        return
    now = time.time()
    backlog = recording.backlog
    if not backlog.wait_for_room_for_histogram():
        backlog.drop(1, f"histograms of {key!r}")
        parts = []  # its step still counts

    def make() -> Logged | None:
        found = counting.read()
        if found is None:
            return None
        return HistogramEntry(key, step, b"" if found.is_empty else found.encoded(), now)

    with recording.unless_capturing(key):
        counting = PendingHistogram(parts)
        recording.log_later(make, backlog.histograms, counting.size, any_rank=True)


def define_metric(accepting: Accepting, pattern: str, x: str | None, best: Any) -> None:
    pattern = checked_key(pattern, "metric pattern")
    x = None if x is None else checked_key(x, f"key for the x axis of {pattern!r}")
    if best not in (None, "min", "max"):
        raise TrackerError(f"best={best!r} for {pattern!r} is not known: choose from min, max")
    recording = accepting(any_rank=True)
    if recording and (x or best):
        recording.log(DefinitionEntry(pattern, x, best, time.time()), any_rank=True)


def annotate(accepting: Accepting, masker: Masker, tags: object, notes: object, summary: object) -> None:
    new_tags = tuple(checked_tags(tags, "tags"))
    new_notes = checked_notes(notes, "notes")
    if not isinstance(summary, Mapping | None):
        raise TrackerError(f"summary must be a mapping such as {{'score': 1}}, not {type(summary).__name__}")
    cells = CellCopier("the summary")
    now = time.time()
    values = {
        checked_key(name, "summary key"): cells.copy(value, name)
        for name, value in checks.flatten(summary or {}).items()
    }

    def make() -> Logged | None:
        if not cells.read():
            return None
        stored = {name: cell_rules.stored(name, cells.filled(v), masker) for name, v in values.items()}
        masked_tags = tuple(dict.fromkeys(map(masker.text, new_tags)))
        return AnnotationEntry(masked_tags, masked_notes(new_notes, masker), stored, now)

    recording = accepting(any_rank=True)
    if recording:
        with recording.unless_capturing("the summary"):
            cells.start()
            recording.log_later(make, recording.backlog.records, cell_rules.size(values), any_rank=True)
