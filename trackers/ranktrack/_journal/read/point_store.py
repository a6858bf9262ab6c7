"""Stores all of a run's points: it takes them in as the journal has them, and gives them out key by key.

New points wait in a list until there are enough for a segment (see `segments`), which goes into the index or
else into a temporary file. So a run of any length is read in bounded memory. Segments are never changed:
a corrected point is resolved, and an abandoned one is marked, only when it is read.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from ranktrack._journal.read import segments
from ranktrack._journal.read.index import Index, Scratch
from ranktrack._journal.read.segments import (
    ATTEMPT,
    COMPLETE,
    SORT_KEY,
    STEP,
    US,
    WIDTH,
    Pages,
    PointArrays,
    Read,
    Segment,
    row_numbers,
)
from ranktrack._model.arrays import Floats, Mask
from ranktrack._model.blocks import Ints, Numbering
from ranktrack._model.entries import PointBatch
from ranktrack._model.history import Attempt, Cut
from ranktrack._model.names import KeyNames
from ranktrack._model.records import Point

SEGMENT_POINTS = 1 << 20
"""A segment is made when what waits takes the memory of this many points."""

# A line that waits, and each step in it, take as much memory as this many points.
_COST_OF_LINE = 40
_COST_OF_STEP = 4

_NO_LIMIT = 2**63 - 1
"""No step can be higher than this."""

_StoredSegment = tuple[Segment, Read]


class SavedPoints(msgspec.Struct):
    """What the index's state keeps of a `PointStore`."""

    keys: list[str] = []
    segments: list[Segment] = []
    last: tuple[bytes, ...] = (b"",) * 4
    """This and the next field are the four arrays of a `PointArrays`."""
    provisional: tuple[bytes, ...] = (b"",) * 4


class PointStore:
    """Owns a replay's segments. In memory it keeps each key's last point, and the provisional points.

    Provisional points stay out of the segments until their attempt ends, since nearly all are replaced. So
    pages overlap only where a complete point was corrected.

    Whatever reads a segment may raise `DamagedIndex`. Use `Replay.pages` and `Replay.batches`, which mend it.
    """

    def __init__(
        self, saved: SavedPoints, attempts: Sequence[Attempt], names: KeyNames, index: Index
    ) -> None:
        """`attempts` and `names` belong to the replay's `Contents`, which keeps them up to date."""
        self._attempts = attempts
        self._journal_names = names
        self._index = index
        self._scratch = Scratch()
        self._segments: list[_StoredSegment] = [(segment, index.read) for segment in saved.segments]
        self._last = _from_bytes(saved.last)
        self._provisional = _from_bytes(saved.provisional)
        self._waiting: list[PointBatch] = []
        self._waiting_cost = 0
        self._numbers = Numbering(saved.keys)
        """The number of each stored key."""
        self._names_in_use: KeyNames | None = None
        self._keys: dict[str, int] | None = None
        """This caches `keys`, and `_stored_keys` is made with it."""
        self._stored_keys: dict[str, str] = {}

    # Taking points in.

    def add(self, batch: PointBatch) -> None:
        """Takes in the points of the next line. They can be read after `store`."""
        self._waiting.append(batch)
        self._waiting_cost += len(batch.values) // 8 + len(batch.steps) * _COST_OF_STEP + _COST_OF_LINE
        if self._waiting_cost > SEGMENT_POINTS:
            self.store()

    def store(self) -> None:
        """Makes a segment of the complete points that wait, and keeps the provisional ones."""
        self._keys = None
        if not self._waiting:
            return
        added = PointArrays.of(self._waiting, len(self._attempts), self._numbers)
        self._waiting = []
        self._waiting_cost = 0
        points = PointArrays.joined([self._provisional, added]).resolved()
        self._last = PointArrays.joined([self._last, points.last_of_each_key()]).resolved().last_of_each_key()
        is_complete = (points.rows[:, COMPLETE] == 1)[points.row_indexes]
        self._provisional = points.take(~is_complete).trimmed()
        self._add_segment(points if is_complete.all() else points.take(is_complete))

    def end_attempt(self) -> None:
        """Stores the provisional points too, since nothing can replace them any more."""
        self.store()
        self._add_segment(self._provisional)
        self._provisional = PointArrays.none()

    def replace_abandoned_last(self) -> None:
        """Looks up the last surviving point of each key whose last point a rewind has abandoned.

        Call it after `store`, and after a rewind.
        """
        if not self.is_rewound:
            return
        keys = list(self.keys)
        is_abandoned = self.is_abandoned(self._last, keys)
        if not is_abandoned.any():
            return
        numbers = self._last.keys[is_abandoned]
        pages = segments.last_pages(self.pages([keys[number] for number in numbers.tolist()]))
        found = PointArrays(
            keys=numbers[pages["key"]],
            values=pages["last_value"].copy(),
            row_indexes=np.arange(len(pages)),
            rows=np.column_stack([pages["last"], pages["last_us"], np.ones(len(pages), np.int64)]),
        )
        self._last = PointArrays.joined([self._last.take(~is_abandoned), found]).resolved().trimmed()

    def _add_segment(self, points: PointArrays) -> None:
        if not len(points.keys):
            return
        segment, data = segments.encode_segment(points)
        # Once the index lacks one segment, it cannot be saved, so it gets no further ones.
        offset = self._index.write(data) if self.is_in_index else None
        if offset is None:
            self._segments.append((segment._replace(offset=self._scratch.write(data)), self._scratch.read))
        else:
            self._segments.append((segment._replace(offset=offset), self._index.read))

    @property
    def is_in_index(self) -> bool:
        """Whether the index has all segments."""
        return not self._scratch.size

    def saved(self) -> SavedPoints:
        """Returns what the index must save, beside the segments, to go on from here."""
        return SavedPoints(
            keys=list(self._numbers),
            segments=[segment for segment, _ in self._segments],
            last=_to_bytes(self._last),
            provisional=_to_bytes(self._provisional),
        )

    # Keys.

    @property
    def keys(self) -> dict[str, int]:
        """Each key's number, in the order of their first points. All methods take and give these keys."""
        if self._keys is None:
            stored = list(self._numbers)
            keys = self._names_in_use.of_metrics(stored) if self._names_in_use else stored
            self._keys = dict(zip(keys, self._numbers.values(), strict=True))
            self._stored_keys = dict(zip(keys, stored, strict=True))
        return self._keys

    def use_names(self, names: KeyNames | None) -> None:
        """Makes `keys` have these names or, with None, the stored keys."""
        self._names_in_use = names
        self._keys = None

    def stored_key(self, key: str) -> str:
        return self._stored_keys[key] if key in self.keys else key

    def counts_own_steps(self, key: str) -> bool:
        """Returns whether this is a system metric or a phase, whose steps are not the training's."""
        return self._journal_names.counts_own_steps(self.stored_key(key))

    # Giving points out.

    def last(self) -> dict[str, tuple[int, float]]:
        """Returns each key's last surviving step and value. A key of which nothing survives is left out."""
        keys = map(list(self.keys).__getitem__, self._last.keys.tolist())
        pairs = zip(self._last.column(STEP).tolist(), self._last.values.tolist(), strict=True)
        return dict(zip(keys, pairs, strict=True))

    def provisional(self) -> list[Point]:
        """Returns the last attempt's points that have not become complete, in order and then by key."""
        points = self._provisional
        all_keys = list(self.keys)
        keys = [all_keys[number] for number in points.keys.tolist()]
        found = zip(points.rows[points.row_indexes].tolist(), keys, points.values.tolist(), strict=True)
        return [
            Point(key=key, step=row[STEP], value=value, time=row[US] / 1e6)
            for row, key, value in sorted(found, key=lambda point: (point[0][SORT_KEY], point[1]))
        ]

    def batches(self, keys: Sequence[str], size: int) -> Iterator[PointArrays]:
        """Yields all points of the keys in order, about `size` at a time, with the abandoned ones.

        Their key numbers are indexes into `keys`.
        """
        stored = self._all_segments()
        pages, overlap_groups = self._sorted_pages(keys, stored)
        points_before = pages["count"].cumsum() - pages["count"]
        # Pages that overlap must be resolved together, so each goes with the first page of its group.
        first_of_group = overlap_groups.searchsorted(overlap_groups)
        batch_of_page = points_before[first_of_group] // size
        for batch in np.split(pages, np.flatnonzero(np.diff(batch_of_page)) + 1):
            yield _read_points(batch, stored)

    def pages(
        self, keys: Sequence[str], *, with_abandoned: bool = False, kept_to: int | None = None
    ) -> Pages:
        """Returns the keys' pages in order. Their key numbers are indexes into `keys`.

        No two overlap, and in each either all points survive or none does. With `kept_to`, all points beyond
        that step count as abandoned too, as they would for a fork.
        """
        stored = self._all_segments()
        pages, overlap_groups = self._sorted_pages(keys, stored)
        attempts = pages["first"][:, ATTEMPT]
        limits = self._last_kept_steps(keys, pages["key"], attempts, kept_to)
        pages["abandoned"] = pages["low_step"] > limits

        # Only the pages that overlap, or that a cut may run through, are made again from their points. No
        # point of a page has a higher step than `high_step`, or a time before 0.
        is_mixed = np.bincount(overlap_groups)[overlap_groups] > 1
        is_mixed |= (pages["low_step"] <= limits) & (limits < pages["high_step"])
        is_mixed |= self._is_cut_by_source(
            keys, pages["key"], attempts, pages["high_step"], np.zeros(len(pages))
        )
        if is_mixed.any():
            points = _read_points(pages[is_mixed], stored)
            remade = segments.pages_of(points, self.is_abandoned(points, keys, kept_to))
            pages = np.concatenate([pages[~is_mixed], remade])
            pages = pages[row_numbers(np.column_stack([pages["key"], pages["first"]])).argsort()]
        if with_abandoned or not pages["abandoned"].any():
            return pages
        surviving: Pages = pages[pages["abandoned"] == 0]
        return surviving

    def _all_segments(self) -> list[_StoredSegment]:
        """Returns the segments, oldest first, and then one in memory for the provisional points."""
        if not len(self._provisional.keys):
            return self._segments
        segment, data = segments.encode_segment(self._provisional)
        return [*self._segments, (segment, lambda offset, size: data[offset : offset + size])]

    def _sorted_pages(self, keys: Sequence[str], stored: Sequence[_StoredSegment]) -> tuple[Pages, Ints]:
        """Reads the keys' pages, and sorts them by key and first point.

        It also returns an ascending group number for each page. Pages that overlap share theirs.
        """
        index_of_number = np.full(len(self.keys), -1)
        index_of_number[[self.keys[key] for key in keys]] = range(len(keys))
        parts = []
        for segment_number, (segment, read) in enumerate(stored):
            pages = segment.pages(read)
            pages = pages.compress(index_of_number[pages["key"]] >= 0)
            pages["key"] = index_of_number[pages["key"]]
            pages["segment"] = segment_number
            parts.append(pages.tobytes())
        pages = np.frombuffer(b"".join(parts), segments.PAGE)  # np.concatenate is slow with such a dtype.

        # Numbering all first and last points in their order turns each page into an interval of integers.
        ends = np.concatenate([np.column_stack([pages["key"], pages[end]]) for end in ("first", "last")])
        firsts, lasts = row_numbers(ends).reshape(2, -1)
        order = firsts.argsort(kind="stable")
        begins_group = firsts[order][1:] > np.maximum.accumulate(lasts[order])[:-1]
        overlap_groups = np.zeros(len(pages), np.int64)
        overlap_groups[1:] = begins_group.cumsum()
        return pages.take(order), overlap_groups

    # Rewinds.

    @property
    def is_rewound(self) -> bool:
        return any(attempt.is_rewound for attempt in self._attempts)

    def is_abandoned(self, points: PointArrays, keys: Sequence[str], kept_to: int | None = None) -> Mask:
        """Returns whether each point is abandoned. The key numbers must be indexes into `keys`."""
        if kept_to is None and not self.is_rewound:
            return np.zeros(len(points.keys), bool)
        attempts = points.column(ATTEMPT)
        steps = points.column(STEP)
        found = steps > self._last_kept_steps(keys, points.keys, attempts, kept_to)
        if any(attempt.cuts_of_keys for attempt in self._attempts):
            found |= self._is_cut_by_source(keys, points.keys, attempts, steps, points.column(US) / 1e6)
        return found

    def _last_kept_steps(
        self, keys: Sequence[str], key_indexes: Ints, attempts: Ints, kept_to: int | None
    ) -> Ints:
        """Returns the highest step that survives the rewinds of all keys, for each pair of key and attempt.

        Such rewinds have no time, so they come down to `Attempt.kept_to`. One lookup of that serves all
        attempts at once, where applying each attempt's `Cut` would take a pass over the points for each.
        """
        of_attempts = [_NO_LIMIT if each.kept_to is None else each.kept_to for each in self._attempts]
        limits = np.array([_NO_LIMIT, *of_attempts])  # Attempts count from 1.
        if kept_to is not None:
            limits = np.minimum(limits, kept_to)
        is_exempt = np.fromiter(map(self.counts_own_steps, keys), bool, len(keys))
        return np.where(is_exempt[key_indexes], _NO_LIMIT, limits[attempts])

    def _is_cut_by_source(
        self, keys: Sequence[str], key_indexes: Ints, attempts: Ints, steps: Ints, times: Floats
    ) -> Mask:
        """Returns whether a rewind of one source alone abandons each point. The points are four arrays."""
        found = np.zeros(len(steps), bool)
        for number, attempt in enumerate(self._attempts, 1):
            for cut, indexes in self._keys_by_cut(attempt, keys).items():
                found |= cut.abandons(steps, times) & (attempts == number) & np.isin(key_indexes, indexes)
        return found

    def _keys_by_cut(self, attempt: Attempt, keys: Sequence[str]) -> dict[Cut, list[int]]:
        """Returns the attempt's cuts in single keys, each with the indexes of the keys that it applies to."""
        found: defaultdict[Cut, list[int]] = defaultdict(list)
        if attempt.cuts_of_keys:
            for index, key in enumerate(keys):
                for cut in attempt.cuts_of_keys.get(self.stored_key(key), ()):
                    found[cut].append(index)
        return found


def _read_points(pages: Pages, stored: Sequence[_StoredSegment]) -> PointArrays:
    """Reads and resolves the points of some pages. Newer segments come later, so their points win."""
    if not len(pages):
        return PointArrays.none()
    pages = pages.take(pages["segment"].argsort(kind="stable"))
    parts = []
    for of_segment in np.split(pages, np.flatnonzero(np.diff(pages["segment"])) + 1):
        segment, read = stored[of_segment["segment"][0]]
        parts.append(segment.points(read, of_segment))
    return PointArrays.joined(parts).resolved()


def _to_bytes(points: PointArrays) -> tuple[bytes, ...]:
    return tuple(array.tobytes() for array in points)


def _from_bytes(arrays: Sequence[bytes]) -> PointArrays:
    keys, values, row_indexes, rows = arrays
    return PointArrays(
        np.frombuffer(keys, np.int64),
        np.frombuffer(values, np.float64),
        np.frombuffer(row_indexes, np.int64),
        np.frombuffer(rows, np.int64).reshape(-1, WIDTH),
    )
