"""What is too much to hold in a replay, and is read from the journal on demand: rows and histograms."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ranktrack._model import buckets, cells
from ranktrack._model.entries import Entry, HistogramEntry, RowsEntry, StartEntry
from ranktrack._model.histogram import Histogram


def rows_of(entry: RowsEntry) -> list[dict[str, Any]]:
    return [{"step": entry.step, "rank": entry.rank, **cells.restored(row)} for row in entry.rows]


def tables(entries: Iterable[Entry]) -> dict[str, list[dict[str, Any]]]:
    """Each table's rows by step and rank, and then in the order of logging."""
    found: dict[str, list[dict[str, Any]]] = {}
    for entry in entries:
        if isinstance(entry, RowsEntry):
            found.setdefault(entry.key, []).extend(rows_of(entry))
    return {key: sorted(rows, key=lambda row: (row["step"], row["rank"])) for key, rows in found.items()}


def histograms(entries: Iterable[Entry]) -> dict[str, list[tuple[int, Histogram]]]:
    """Each key's histograms by attempt and step, with those that still wait for a rank."""
    parts: dict[str, dict[tuple[int, int], dict[int, bytes]]] = {}
    attempt = 0
    for entry in entries:
        attempt += isinstance(entry, StartEntry)
        if isinstance(entry, HistogramEntry):
            by_id = parts.setdefault(entry.key, {}).setdefault((attempt, entry.step or 0), {})
            by_id[entry.id] = entry.buckets
    return {
        key: [
            (step, buckets.merged(list(map(buckets.decoded, by_id.values()))).histogram())
            for (_, step), by_id in sorted(by_place.items())
        ]
        for key, by_place in parts.items()
    }


def provisional_histograms(entries: Iterable[Entry]) -> list[HistogramEntry]:
    """Those of one attempt that never became whole."""
    found: dict[int, HistogramEntry] = {}
    for entry in entries:
        if isinstance(entry, HistogramEntry):
            found[entry.id] = entry
            if entry.whole:
                del found[entry.id]
    return list(found.values())
