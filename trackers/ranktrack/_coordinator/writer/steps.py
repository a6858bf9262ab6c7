"""Automatic steps, and the places of rows and pictures, over all attempts of a run."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from ranktrack._journal.read import scanning
from ranktrack._journal.read.replay import Replay
from ranktrack._model.entries import HistogramEntry, ImageEntry, MediaEntry, RewindEntry, RowsEntry


class RecordCounters:
    """Each kind of entry has keys of its own."""

    def __init__(self, row_counts: Mapping[str, int] | None = None) -> None:
        self.rows = Counter(row_counts)
        """How many each table has, with the abandoned ones."""
        self._first_steps: dict[tuple[type, str], int] = {}
        self._next_steps: dict[tuple[type, str, int], int] = {}
        self._earlier_files: Counter[tuple[type, str, int]] = Counter()
        self._files: dict[tuple[type, str, int], int] = {}

    def continue_from(self, history: Replay) -> None:
        """For the keys that this attempt has yet to log: they go on from what survives."""
        contents = history.contents
        self._earlier_files = Counter()
        extents = scanning.extents(history, exact=True)
        highest = (RowsEntry, extents.table_steps), (HistogramEntry, extents.histogram_steps)
        self._first_steps = {(kind, key): step + 1 for kind, steps in highest for key, step in steps.items()}
        files: list[Sequence[ImageEntry | MediaEntry]] = [*contents.images.values(), *contents.media.values()]
        for entry in itertools.chain.from_iterable(files):
            name = type(entry), entry.key
            self._first_steps[name] = max(entry.step + 1, self._first_steps.get(name, entry.step))
            self._earlier_files[type(entry), entry.key, entry.step] += 1

    def step(self, kind: type, key: str, rank: int, given: int | None, *, has_more: bool = False) -> int:
        """As with metrics, each rank counts for itself, so that ranks that call alike share their steps."""
        if given is None:
            given = self._next_steps.get((kind, key, rank), self._first_steps.get((kind, key), 0))
        self._next_steps[kind, key, rank] = given if has_more else given + 1
        return given

    def index(self, kind: type[ImageEntry | MediaEntry], key: str, step: int) -> int:
        index = self._files.get((kind, key, step), self._earlier_files[kind, key, step])
        self._files[kind, key, step] = index + 1
        return index


# MERGED from purges: Finds the moment at which a source went back within one attempt, as a writer with
# `purge_step` does.


WAIT_FOR_RANKS = 5.0


class Purges:
    """Each rank's Nth rewind of a source is the same one, and the earliest of their times is its moment.

    A point or histogram has the time of its first value, so none that a rank began after its rewind is older
    than that moment. A row or file is one rank's, and goes by that rank's own time.

    It owns the rewinds that wait for the other ranks. No I/O, and no clock of its own.
    """

    def __init__(self) -> None:
        self._times: defaultdict[str, dict[int, list[float]]] = defaultdict(dict)  # by source and rank
        self._waiting: dict[tuple[str, int], tuple[float, RewindEntry]] = {}  # by source and count
        self._ranks_with_records: set[int] = set()

    def add(self, entry: RewindEntry, source: str, before: float, now: float) -> None:
        """A rank that comes after the wait makes it due once more."""
        times = self._times[source].setdefault(entry.rank, [])
        times.append(before)
        self._waiting.setdefault((source, len(times)), (now + WAIT_FOR_RANKS, entry))

    def note_record(self, rank: int) -> None:
        """The rank has logged a row or a file."""
        self._ranks_with_records.add(rank)

    def count_before(self, source: str, rank: int, time: float) -> int:
        """How often the rank had rewound the source by then."""
        return bisect.bisect(self._times[source].get(rank, ()), time)

    def take(self, now: float) -> list[RewindEntry]:
        found = []
        for source, count in [name for name, (due, _) in self._waiting.items() if due <= now]:
            _, entry = self._waiting.pop((source, count))
            times = {rank: own[count - 1] for rank, own in self._times[source].items() if len(own) >= count}
            own_times = tuple((rank, times[rank]) for rank in sorted(self._ranks_with_records & times.keys()))
            found.append(replace(entry, before=min(times.values()), before_on_ranks=own_times))
        return found
