"""Points in bulk. The rule that the later point wins is `PointArrays.resolved`, and nowhere else."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ranktrack._model.arrays import Floats, Indexes, Mask, groups, is_last
from ranktrack._model.entries import Tables

Ints = NDArray[np.int64]

ATTEMPT, ROUND, LAP, STEP, VISIT, US, WHOLE = range(7)
"""The columns of `rows`. The first five are a place: with a key it names a point, and it orders points."""
PLACE = slice(ATTEMPT, US)
WIDTH = WHOLE + 1


class Numbering(dict[str, int]):
    """Numbers keys in the order in which they are first looked up."""

    def __init__(self, keys: Sequence[str] = ()) -> None:
        super().__init__(zip(keys, itertools.count()))
        self._recent: dict[tuple[str, ...], Ints] = {}
        self._last: tuple[tuple[str, ...], Ints] = (), np.empty(0, np.int64)

    def __missing__(self, key: str) -> int:
        self[key] = number = len(self)
        return number

    def of(self, keys: tuple[str, ...]) -> Ints:
        """Most runs log the same few sets of keys again and again, so those are remembered."""
        if keys is self._last[0]:  # even hashing thousands of keys takes time
            return self._last[1]
        if (numbers := self._recent.get(keys)) is None:
            if len(self._recent) >= 32:
                self._recent.clear()
            numbers = self._recent[keys] = np.fromiter(map(self.__getitem__, keys), np.int64, len(keys))
        self._last = keys, numbers
        return numbers


class PointArrays(NamedTuple):
    """Each point has a key's number, a value and the index of a row, which it may share with others."""

    keys: Ints
    values: Floats
    at: Ints
    rows: Ints

    @classmethod
    def none(cls) -> PointArrays:
        return cls(np.empty(0, np.int64), np.empty(0), np.empty(0, np.int64), np.empty((0, WIDTH), np.int64))

    @classmethod
    def of(cls, entries: Sequence[Tables], attempt: int, numbers: Numbering) -> PointArrays:
        """In the order of the journal."""
        chain = itertools.chain.from_iterable
        shapes = np.fromiter(chain(chain(entry.shapes for entry in entries)), np.int64).reshape(-1, 5)
        widths, heights = shapes[:, 3], shapes[:, 4]
        rows = np.empty((heights.sum(), WIDTH), np.int64)
        rows[:, ATTEMPT] = attempt
        rows[:, [ROUND, LAP, VISIT]] = shapes[:, :3].repeat(heights, axis=0)
        rows[:, STEP] = np.fromiter(chain(entry.steps for entry in entries), np.int64)
        rows[:, US] = np.fromiter(chain(entry.us for entry in entries), np.int64)
        rows[:, WHOLE] = np.repeat([e.whole for e in entries], [len(e.steps) for e in entries])
        keys = np.concatenate([numbers.of(entry.keys) for entry in entries])
        row_widths = widths.repeat(heights)
        columns = stretches((widths.cumsum() - widths).repeat(heights), row_widths)
        values = np.frombuffer(b"".join([entry.values for entry in entries]), "<f8")
        return cls(keys[columns], values, np.arange(len(rows)).repeat(row_widths), rows)

    @classmethod
    def joined(cls, parts: Sequence[PointArrays]) -> PointArrays:
        parts = [part for part in parts if len(part.keys)] or [cls.none()]
        if len(parts) == 1:
            return parts[0]
        firsts = itertools.accumulate((len(part.rows) for part in parts), initial=0)
        return cls(
            np.concatenate([part.keys for part in parts]),
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.at + first for part, first in zip(parts, firsts, strict=False)]),
            np.concatenate([part.rows for part in parts]),
        )

    def column(self, column: int) -> Ints:
        return self.rows[:, column][self.at]

    def take(self, chosen: Ints | Mask | slice) -> PointArrays:
        return PointArrays(self.keys[chosen], self.values[chosen], self.at[chosen], self.rows)

    def trimmed(self) -> PointArrays:
        """Without the rows that no point uses."""
        is_used = np.zeros(len(self.rows), bool)
        is_used[self.at] = True
        if is_used.all():
            return self
        return self._replace(at=(is_used.cumsum() - 1)[self.at], rows=self.rows[is_used])

    def resolved(self) -> PointArrays:
        """Sorted by key and place. Of the points that have both in common, the last one stays."""
        names = self.keys << 32 | row_numbers(self.rows[:, PLACE])[self.at]
        if (names[1:] > names[:-1]).all():
            return self
        # NumPy sorts 16 bits in linear time, and that leaves little to do for the full sort.
        order = self.keys.astype(np.uint16).argsort(kind="stable")
        order = order[names[order].argsort(kind="stable")]
        return self.take(order[is_last(names[order])])

    def last_of_each_key(self) -> PointArrays:
        """For resolved points."""
        return self.take(is_last(self.keys)).trimmed()


def row_numbers(table: Ints) -> Indexes:
    """Each row's index among the distinct rows, in their order."""
    return groups(table.T)[1]


def stretches(firsts: Ints, counts: Ints) -> Ints:
    """`range(first, first + count)` for each pair, in one array."""
    found: Ints = (firsts - (counts.cumsum() - counts)).repeat(counts)
    found += np.arange(len(found))
    return found
