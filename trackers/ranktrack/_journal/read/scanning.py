"""What is too much to hold in a replay, and is read from the journal on demand: rows and histograms."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from ranktrack._journal import diagnosis_files
from ranktrack._journal.lines import JournalReader
from ranktrack._journal.read.replay import Replay
from ranktrack._model import buckets, cells
from ranktrack._model.entries import AtStep, Entry, FindingEntry, HistogramEntry, RowsEntry, StartEntry
from ranktrack._model.records import Histogram


def rows_of(entry: RowsEntry) -> list[dict[str, Any]]:
    return [{"step": entry.step, "rank": entry.rank, **cells.restored(row)} for row in entry.rows]


def all_tables(entries: Iterable[Entry]) -> dict[str, list[dict[str, Any]]]:
    """Each table's rows by step and rank, and then in the order of logging."""
    found: dict[str, list[dict[str, Any]]] = {}
    for entry in entries:
        if isinstance(entry, RowsEntry):
            found.setdefault(entry.key, []).extend(rows_of(entry))
    return {key: sorted(rows, key=lambda row: (row["step"], row["rank"])) for key, rows in found.items()}


def all_histograms(entries: Iterable[Entry]) -> dict[str, list[tuple[int, Histogram]]]:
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


# MERGED from recent: The latest rows, histograms and steps. The journal is read from its end, so its length
# does not matter.


NEARBY = 16 << 20
"""Ranks send at different moments. What they log at one step is taken to lie within this many bytes."""
_FIRST_READ = 1 << 13
_LARGEST_READ = 1 << 22


class Extents(NamedTuple):
    """As in `Contents`."""

    row_counts: dict[str, int]
    table_steps: dict[str, int]
    histogram_steps: dict[str, int]
    with_abandoned: bool


def extents(replay: Replay, *, exact: bool = False) -> Extents:
    """Of what survives. Unless `exact`, not if a long journal would have to be read for that."""
    contents = replay.contents
    logged = contents.row_counts, contents.table_steps, contents.histogram_steps
    may_differ = replay.metrics.is_rewound and any(logged)
    if not may_differ or (contents.offset > NEARBY and not exact):
        return Extents(*logged, may_differ)
    counts, table_steps, histogram_steps, _ = found = Extents({}, {}, {}, False)
    for entry in replay.entries():
        if isinstance(entry, RowsEntry):
            counts[entry.key] = counts.get(entry.key, 0) + len(entry.rows)
        if isinstance(entry, RowsEntry | HistogramEntry):
            steps = table_steps if isinstance(entry, RowsEntry) else histogram_steps
            step = entry.step or 0
            steps[entry.key] = max(step, steps.get(entry.key, step))
    return found


def backwards(replay: Replay, reach: float = math.inf, *, with_points: bool) -> Iterator[tuple[Entry, int]]:
    """Entries with their distance from the end, in bytes, until about `reach`. The latest comes first.

    Abandoned rows, histograms and files are left out.
    """
    attempts = list(replay.contents.attempts)
    stop = replay.contents.offset
    size = _FIRST_READ
    damaged = dict[int, int]()
    with contextlib.closing(JournalReader(replay.folder, damaged.__setitem__)) as journal:
        while stop and replay.contents.offset - stop < reach:
            start = max(0, stop - size)
            for entry, _, end in reversed(list(journal.read(start, stop, with_points=with_points))):
                if isinstance(entry, StartEntry):
                    del attempts[-1:]
                if not (attempts and isinstance(entry, AtStep) and attempts[-1].abandons(entry)):
                    yield replay.named(entry), replay.contents.offset - end
            # A line that was entered in its middle counts as damaged. The next read has it whole.
            rest = damaged.pop(start, start) if start else 0
            size = 2 * size if rest == stop else min(2 * size, _LARGEST_READ)
            stop = rest


def last_rows(replay: Replay, key: str, count: int) -> list[dict[str, Any]]:
    """The table's last rows, in the order of `Run.tables`. A later attempt's come later."""
    found: list[tuple[int, RowsEntry]] = []
    attempt = 0
    missing = count
    enough_at = math.inf
    for entry, distance in backwards(replay, with_points=False):
        if distance > enough_at:
            break
        attempt -= isinstance(entry, StartEntry)
        if isinstance(entry, RowsEntry) and entry.key == key:
            found.append((attempt, entry))
            missing -= len(entry.rows)
            if missing <= 0:
                enough_at = min(enough_at, distance + NEARBY)
            if not entry.offset:
                break
    last: list[dict[str, Any]] = []
    for _, entry in sorted(found, key=lambda f: (f[0], f[1].step, f[1].rank, f[1].offset), reverse=True):
        if len(last) < count:
            last += reversed(rows_of(entry))
    return last[:count][::-1]


def last_histograms(replay: Replay, keys: Collection[str], reach: float) -> dict[str, tuple[int, Histogram]]:
    """The last step and histogram of those keys that have one within `reach` bytes of the end."""
    found: dict[str, list[HistogramEntry]] = {}
    wanted = set(keys)
    enough_at = reach
    for entry, distance in backwards(replay, reach, with_points=False) if keys else ():
        if distance > enough_at or not wanted:
            break
        if isinstance(entry, StartEntry):
            wanted -= found.keys()
        elif isinstance(entry, HistogramEntry) and entry.key in wanted:
            is_new = entry.key not in found
            found.setdefault(entry.key, []).append(entry)
            if is_new and len(found) == len(keys):
                enough_at = min(reach, distance + NEARBY)
    last = {}
    for key, entries in found.items():
        step = max(entry.step or 0 for entry in entries)
        (last[key],) = all_histograms(e for e in reversed(entries) if (e.step or 0) == step)[key]
    return last


# MERGED from findings: A run's findings, from its journal and from a rank that stood in for rank 0.


def all_findings(replay: Replay) -> list[FindingEntry]:
    """The latest version of each, in the order in which they were found."""
    versions = [*replay.contents.findings.values(), *diagnosis_files.read_stalls(replay.folder)]
    latest = {entry.id: entry for entry in versions}
    latest |= {entry.id: entry for entry in versions if entry.time > latest[entry.id].time}
    return sorted(latest.values(), key=lambda entry: entry.found)
