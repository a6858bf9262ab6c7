"""All of a run's points: taken in as the journal has them, and given out key by key."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import msgspec
import numpy as np

from ranktrack._journal.read import segments
from ranktrack._journal.read.index import Scratch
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
from ranktrack._model.arrays import Mask, is_last
from ranktrack._model.blocks import Ints, Numbering
from ranktrack._model.entries import PointBatch
from ranktrack._model.history import Attempt, Cut
from ranktrack._model.names import KeyNames
from ranktrack._model.records import Point

SEGMENT_POINTS = 1 << 20
NO_LIMIT = 2**63 - 1
_ENTRY_COST = 40  # an entry that waits takes the memory of this many points


class SavedPoints(msgspec.Struct):
    """What the index keeps of `PointStore`."""

    keys: list[str] = []
    segments: list[Segment] = []
    last: tuple[bytes, ...] = (b"",) * 4
    provisional: tuple[bytes, ...] = (b"",) * 4


class PointStore:
    """Owns the segments, and keeps two things in memory: each key's last point, and the provisional points.

    The provisional ones stay out of the segments until their attempt ends, since nearly all are replaced.
    So pages overlap only where a whole point was corrected. Reading may raise `Damaged`.
    """

    def __init__(
        self,
        saved: SavedPoints,
        attempts: Sequence[Attempt],
        names: KeyNames,
        read: Read,
        write: Callable[[bytes], int | None],
    ) -> None:
        """`attempts` and `names` are the replay's own. Points number the attempts from 1.

        `read` and `write` reach the index. `write` returns the offset, or None if it takes nothing.
        """
        self._numbers = Numbering(saved.keys)
        self._names = names
        self._shown: KeyNames | None = None
        self._keys: dict[str, int] | None = None
        self._stored: dict[str, str] = {}
        self._read = read
        self._write = write
        self._scratch = Scratch()
        self._segments = [(segment, read) for segment in saved.segments]
        self._attempts = attempts
        self._last = _loaded(saved.last)
        self._provisional = _loaded(saved.provisional)
        self._waiting: list[PointBatch] = []
        self._waiting_count = 0

    @property
    def keys(self) -> dict[str, int]:
        """Each key's number, in the order of their first points. All methods take and give these keys."""
        if self._keys is None:
            stored = list(self._numbers)
            shown = self._shown.of_metrics(stored) if self._shown else stored
            self._keys = dict(zip(shown, self._numbers.values(), strict=True))
            self._stored = dict(zip(shown, stored, strict=True))
        return self._keys

    def show(self, names: KeyNames | None) -> None:
        """From now on `keys` has these names, or with None, the stored keys."""
        self._shown = names
        self._keys = None

    def counts_own_steps(self, key: str) -> bool:
        """Whether it is a system metric or a phase, whose steps are not the training's."""
        return self._names.counts_own_steps(self.stored_key(key))

    def stored_key(self, key: str) -> str:
        return self._stored[key] if key in self.keys else key

    @property
    def is_in_index(self) -> bool:
        """Whether the index has all segments."""
        return not self._scratch.size

    def saved(self) -> SavedPoints:
        stored = [segment for segment, _ in self._segments]
        last, provisional = (tuple(a.tobytes() for a in p) for p in (self._last, self._provisional))
        return SavedPoints(list(self._numbers), stored, last, provisional)

    def add(self, entry: PointBatch) -> None:
        self._waiting.append(entry)
        self._waiting_count += len(entry.values) // 8 + len(entry.steps) * 4 + _ENTRY_COST
        if self._waiting_count > SEGMENT_POINTS:
            self.store()

    def end_attempt(self) -> None:
        self.store()
        self._add_segment(self._provisional)
        self._provisional = PointArrays.none()

    def store(self) -> None:
        """Makes a segment of what was added. Call it before reading."""
        self._keys = None
        if not self._waiting:
            return
        added = PointArrays.of(self._waiting, len(self._attempts), self._numbers)
        self._waiting = []
        self._waiting_count = 0
        points = PointArrays.joined([self._provisional, added]).resolved()
        self._last = PointArrays.joined([self._last, points.last_of_each_key()]).resolved().last_of_each_key()
        is_whole = (points.rows[:, COMPLETE] == 1)[points.at]
        self._provisional = points.take(~is_whole).trimmed()
        self._add_segment(points if is_whole.all() else points.take(is_whole))

    def last(self) -> dict[str, tuple[int, float]]:
        """Each key's last step and value that survive. A key of which nothing does is left out."""
        pairs = zip(self._last.column(STEP).tolist(), self._last.values.tolist(), strict=True)
        return dict(zip(map(list(self.keys).__getitem__, self._last.keys.tolist()), pairs, strict=True))

    def replace_abandoned_last(self) -> None:
        """Call it after `store`, if there may have been a rewind."""
        names = list(self.keys)
        last = self._last
        if self.is_rewound and (is_gone := self.is_abandoned(last, names)).any():
            numbers = last.keys[is_gone]
            pages = self.pages([names[number] for number in numbers.tolist()])
            pages = pages[is_last(pages["key"])] if len(pages) else pages
            rows = np.column_stack([pages["last"], pages["last_us"], np.ones(len(pages), np.int64)])
            found = PointArrays(numbers[pages["key"]], pages["last_value"].copy(), np.arange(len(rows)), rows)
            self._last = PointArrays.joined([last.take(~is_gone), found]).resolved().trimmed()

    @property
    def is_rewound(self) -> bool:
        return any(attempt.kept_to is not None or attempt.cuts_of_keys for attempt in self._attempts)

    def is_abandoned(self, points: PointArrays, keys: Sequence[str], kept_to: int = NO_LIMIT) -> Mask:
        """For points whose key numbers are indexes into `keys`."""
        attempts = points.column(ATTEMPT)
        steps = points.column(STEP)
        is_cut = self._is_cut(attempts, points.keys, keys, steps, points.column(US))
        return is_cut | (steps > self._limits(attempts, points.keys, keys, kept_to))

    def provisional(self) -> list[Point]:
        """The last attempt's points that have not become whole, by place and then by key."""
        points = self._provisional
        names = list(self.keys)
        keys = [names[number] for number in points.keys.tolist()]
        found = zip(points.rows[points.at].tolist(), keys, points.values.tolist(), strict=True)
        return [
            Point(key=key, step=row[STEP], value=value, time=row[US] / 1e6)
            for row, key, value in sorted(found, key=lambda point: (point[0][SORT_KEY], point[1]))
        ]

    def batches(self, keys: Sequence[str], size: int) -> Iterator[PointArrays]:
        """All points in order, about `size` at a time. Their key numbers are indexes into `keys`."""
        sources = self._sources()
        pages, groups = self._pages(keys, sources)
        before = pages["count"].cumsum() - pages["count"]
        batch_of_page = before[groups.searchsorted(groups)] // size  # pages that overlap stay together
        for some in np.split(pages, np.flatnonzero(np.diff(batch_of_page)) + 1):
            yield _points(some, sources)

    def pages(self, keys: Sequence[str], *, with_abandoned: bool = False, kept_to: int = NO_LIMIT) -> Pages:
        """In order, and without overlaps. Their key numbers are indexes into `keys`.

        A page's points are of one attempt, and all survive or all are abandoned. So is all beyond the
        step `kept_to`, in any attempt.
        """
        sources = self._sources()
        pages, groups = self._pages(keys, sources)
        is_mixed = np.bincount(groups)[groups] > 1
        limits = self._limits(pages["first"][:, ATTEMPT], pages["key"], keys, kept_to)
        pages["abandoned"] = pages["low_step"] > limits
        is_mixed |= (pages["low_step"] <= limits) & (limits < pages["high_step"])
        is_mixed |= self._is_cut(pages["first"][:, ATTEMPT], pages["key"], keys, pages["high_step"], 0)
        if is_mixed.any():
            points = _points(pages[is_mixed], sources)
            remade = segments.pages_of(points, self.is_abandoned(points, keys, kept_to))
            pages = np.concatenate([pages[~is_mixed], remade])
            pages = pages[row_numbers(np.column_stack([pages["key"], pages["first"]])).argsort()]
        return pages if with_abandoned or not pages["abandoned"].any() else pages[pages["abandoned"] == 0]

    def _limits(self, attempts: Ints, numbers: Ints, keys: Sequence[str], kept_to: int) -> Ints:
        """The highest step that survives, for each pair of an attempt and a key's number."""
        limits = [kept_to if each.kept_to is None else min(each.kept_to, kept_to) for each in self._attempts]
        is_exempt = np.fromiter(map(self.counts_own_steps, keys), bool, len(keys))
        return np.where(is_exempt[numbers], NO_LIMIT, np.array([kept_to, *limits])[attempts])

    def _is_cut(
        self, attempts: Ints, numbers: Ints, keys: Sequence[str], steps: Ints, us: Ints | int
    ) -> Mask:
        """Whether a rewind of the key's source alone abandons each of these."""
        found = np.zeros(len(steps), bool)
        for number, attempt in enumerate(self._attempts, 1):
            keys_by_cut: defaultdict[Cut, list[int]] = defaultdict(list)
            for index, key in enumerate(keys) if attempt.cuts_of_keys else ():
                for cut in attempt.cuts_of_keys.get(self.stored_key(key), ()):
                    keys_by_cut[cut].append(index)
            for cut, indexes in keys_by_cut.items():
                is_beyond = (steps > cut.step) & (us / 1e6 < cut.before)
                found |= is_beyond & (attempts == number) & np.isin(numbers, indexes)
        return found

    def _add_segment(self, points: PointArrays) -> None:
        if len(points.keys):
            segment, data = segments.encode_segment(points)
            offset = self._write(data) if self.is_in_index else None
            read = self._read
            if offset is None:
                offset = self._scratch.write(data)
                read = self._scratch.read
            self._segments.append((segment._replace(offset=offset), read))

    def _sources(self) -> list[tuple[Segment, Read]]:
        """Oldest first. The provisional points count as the newest segment."""
        if not len(self._provisional.keys):
            return self._segments
        segment, data = segments.encode_segment(self._provisional)
        return [*self._segments, (segment, lambda offset, size: data[offset : offset + size])]

    def _pages(self, keys: Sequence[str], sources: Sequence[tuple[Segment, Read]]) -> tuple[Pages, Ints]:
        """The keys' pages by their first place, and a number for each, which those that overlap share."""
        wanted = np.full(len(self.keys), -1)
        wanted[[self.keys[key] for key in keys]] = range(len(keys))
        found = [np.empty(0, segments.PAGE)]
        for index, (segment, read) in enumerate(sources):
            pages = segment.pages(read)
            found.append(pages.compress(wanted[pages["key"]] >= 0))
            found[-1]["key"], found[-1]["segment"] = wanted[found[-1]["key"]], index
        pages = np.frombuffer(b"".join(map(np.ndarray.tobytes, found)), segments.PAGE)  # concatenate is slow
        ends = np.concatenate([np.column_stack([pages["key"], pages[end]]) for end in ("first", "last")])
        firsts, lasts = row_numbers(ends).reshape(2, -1)
        order = firsts.argsort(kind="stable")
        groups = np.zeros(len(pages), np.int64)
        groups[1:] = (firsts[order][1:] > np.maximum.accumulate(lasts[order])[:-1]).cumsum()
        return pages.take(order), groups


def _points(pages: Pages, sources: Sequence[tuple[Segment, Read]]) -> PointArrays:
    pages = pages.take(pages["segment"].argsort(kind="stable"))
    parts = []
    for some in np.split(pages, np.flatnonzero(np.diff(pages["segment"])) + 1) if len(pages) else ():
        segment, read = sources[some["segment"][0]]
        parts.append(segment.points(read, some))
    return PointArrays.joined(parts).resolved()


def _loaded(arrays: Sequence[bytes]) -> PointArrays:
    keys, at, rows = (np.frombuffer(arrays[index], np.int64) for index in (0, 2, 3))
    return PointArrays(keys, np.frombuffer(arrays[1], np.float64), at, rows.reshape(-1, WIDTH))
