"""Reads the records that a replay does not hold, above all rows and histograms, from the journal itself.

The functions named `all_...` collect everything of their kind. Those named `last_...` read the journal
`backwards` from its end, so that showing a long run's latest rows costs no more than a short run's. The index
does not list the offsets of these entries instead, because its state is read whole whenever a run is opened,
and would then grow with every call of `log_table`.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from ranktrack._journal.lines import JournalReader
from ranktrack._journal.read.contents import note_highest_step
from ranktrack._journal.read.replay import Replay
from ranktrack._model import buckets, cells
from ranktrack._model.entries import AtStep, Entry, HistogramEntry, RowsEntry, StartEntry
from ranktrack._model.records import Histogram

NEARBY = 16 << 20
"""Ranks send at different moments. What they log at one step is taken to lie within this many bytes.

A journal of this size can also be read whole without a noticeable wait.
"""

_FIRST_READ_BYTES = 1 << 13
"""Reads from the end begin small, since the last lines often suffice, and grow up to the next constant."""
_LARGEST_READ_BYTES = 1 << 22


# Everything of one kind.


def all_tables(entries: Iterable[Entry]) -> dict[str, list[dict[str, Any]]]:
    """Returns each table's rows, by step, then by rank, and then in the order of logging."""
    found: dict[str, list[dict[str, Any]]] = {}
    for entry in entries:
        if isinstance(entry, RowsEntry):
            found.setdefault(entry.key, []).extend(rows_of(entry))
    return {key: sorted(rows, key=lambda row: (row["step"], row["rank"])) for key, rows in found.items()}


def rows_of(entry: RowsEntry) -> list[dict[str, Any]]:
    """Returns the entry's rows as users see them, with their step and rank."""
    return [{"step": entry.step, "rank": entry.rank, **cells.restored(row)} for row in entry.rows]


def all_histograms(entries: Iterable[Entry]) -> dict[str, list[tuple[int, Histogram]]]:
    """Returns each key's steps and histograms, by attempt and step, with the provisional ones."""
    # For each key, attempt and step, a later entry replaces one with its id, and different ids add up.
    encoded: dict[str, dict[tuple[int, int], dict[int, bytes]]] = {}
    attempt = 0
    for entry in entries:
        if isinstance(entry, StartEntry):
            attempt += 1
        elif isinstance(entry, HistogramEntry):
            by_id = encoded.setdefault(entry.key, {}).setdefault((attempt, entry.step or 0), {})
            by_id[entry.id] = entry.buckets
    return {
        key: [(step, _added_up(by_id.values())) for (_, step), by_id in sorted(of_key.items())]
        for key, of_key in encoded.items()
    }


def _added_up(encoded: Iterable[bytes]) -> Histogram:
    return buckets.merged(list(map(buckets.decoded, encoded))).histogram()


def provisional_histograms(entries: Iterable[Entry]) -> list[HistogramEntry]:
    """Returns the histograms that never became complete, among the entries of one attempt."""
    found: dict[int, HistogramEntry] = {}
    for entry in entries:
        if isinstance(entry, HistogramEntry):
            if entry.whole:
                found.pop(entry.id, None)
            else:
                found[entry.id] = entry
    return list(found.values())


class Extents(NamedTuple):
    """How far a run's tables and histograms go. The first three fields are as in `Contents`."""

    row_counts: dict[str, int]
    table_steps: dict[str, int]
    histogram_steps: dict[str, int]
    with_abandoned: bool
    """Whether the figures may count entries that a rewind has abandoned."""


def extents(replay: Replay, *, exact: bool = False) -> Extents:
    """Returns the extents of what survives.

    After a rewind, that takes a scan of the journal. Unless `exact`, a long journal is spared that, and the
    result is marked as `with_abandoned`.
    """
    contents = replay.contents
    may_differ = replay.metrics.is_rewound and bool(contents.row_counts or contents.histogram_steps)
    if not may_differ or (contents.offset > NEARBY and not exact):
        return Extents(contents.row_counts, contents.table_steps, contents.histogram_steps, may_differ)
    found = Extents({}, {}, {}, with_abandoned=False)
    for entry in replay.entries():
        if isinstance(entry, RowsEntry):
            found.row_counts[entry.key] = found.row_counts.get(entry.key, 0) + len(entry.rows)
            note_highest_step(found.table_steps, entry)
        elif isinstance(entry, HistogramEntry):
            note_highest_step(found.histogram_steps, entry)
    return found


# The latest of one kind.


def backwards(replay: Replay, reach: float = math.inf, *, with_points: bool) -> Iterator[tuple[Entry, int]]:
    """Yields entries from the last to the first, each with its distance from the end in bytes.

    It stops at a distance of about `reach`. Abandoned rows, histograms and files are left out.
    """
    attempts = list(replay.contents.attempts)
    end_of_journal = replay.contents.offset
    stop = end_of_journal
    size = _FIRST_READ_BYTES
    ends_of_damaged: dict[int, int] = {}
    with contextlib.closing(JournalReader(replay.folder, ends_of_damaged.__setitem__)) as journal:
        while stop and end_of_journal - stop < reach:
            start = max(0, stop - size)
            for entry, _, end in reversed(list(journal.read(start, stop, with_points=with_points))):
                if isinstance(entry, StartEntry):
                    del attempts[-1:]
                if not (attempts and isinstance(entry, AtStep) and attempts[-1].abandons(entry)):
                    yield replay.named(entry), end_of_journal - end

            # A read that begins inside a line takes its rest for a damaged one. The next read stops after it.
            next_stop = ends_of_damaged.pop(start, start) if start else 0
            is_line_longer_than_read = next_stop == stop
            size = 2 * size if is_line_longer_than_read else min(2 * size, _LARGEST_READ_BYTES)
            stop = next_stop


def last_rows(replay: Replay, key: str, count: int) -> list[dict[str, Any]]:
    """Returns a table's last rows, by attempt and then in the order of `all_tables`."""
    found: list[tuple[int, RowsEntry]] = []
    attempt = 0  # The last attempt is 0, and earlier ones are negative.
    row_count = 0
    reach = math.inf
    for entry, distance in backwards(replay, with_points=False):
        if distance > reach:
            break
        if isinstance(entry, StartEntry):
            attempt -= 1
        elif isinstance(entry, RowsEntry) and entry.key == key:
            found.append((attempt, entry))
            row_count += len(entry.rows)
            if row_count >= count:  # Rows that sort later may still lie a little earlier in the journal.
                reach = min(reach, distance + NEARBY)
            if entry.offset == 0:  # These are the table's first rows.
                break

    def order(pair: tuple[int, RowsEntry]) -> tuple[int, ...]:
        attempt, entry = pair
        return attempt, entry.step or 0, entry.rank, entry.offset

    latest_first: list[dict[str, Any]] = []
    for _, entry in sorted(found, key=order, reverse=True):
        if len(latest_first) >= count:
            break
        latest_first += reversed(rows_of(entry))
    return latest_first[:count][::-1]


def last_histograms(replay: Replay, keys: Collection[str], reach: float) -> dict[str, tuple[int, Histogram]]:
    """Returns the last step and histogram of each key that has one within `reach` bytes of the end."""
    if not keys:
        return {}
    found: dict[str, list[HistogramEntry]] = {}
    wanted = set(keys)
    for entry, distance in backwards(replay, reach, with_points=False):
        if distance > reach or not wanted:
            break
        if isinstance(entry, StartEntry):  # Only the last attempt that has a key counts for it.
            wanted -= found.keys()
        elif isinstance(entry, HistogramEntry) and entry.key in wanted:
            found.setdefault(entry.key, []).append(entry)
            if len(found) == len(keys):  # Other parts of these histograms may lie a little earlier.
                reach = min(reach, distance + NEARBY)

    last = {}
    for key, entries in found.items():
        step = max(entry.step or 0 for entry in entries)
        at_step = [entry for entry in reversed(entries) if (entry.step or 0) == step]
        last[key] = all_histograms(at_step)[key][0]
    return last
