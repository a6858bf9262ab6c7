"""The form in which metric values travel: rows of float64 for keys that were logged together."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float64]
Event = dict[str, Any]
"""Anything else that a rank has to say, as JSON with a "kind"."""

STEP, TIME, WEIGHT, VALUES = range(4)
"""The columns of a row; there is one from VALUES on for each key."""

MAX_GROUP_SIZE = 256  # keeps a table's header below what the store takes in one value
_TABLES_IN_CACHE = 16

# How each reduction combines two partial results, and what it starts from. A mean is a weighted sum.
REDUCTIONS: dict[str, tuple[np.ufunc, float]] = {
    "mean": (np.add, 0.0),
    "sum": (np.add, 0.0),
    "min": (np.minimum, np.inf),
    "max": (np.maximum, -np.inf),
}


class Header(NamedTuple):
    keys: tuple[str, ...]
    reduce: str
    epoch: int
    """How many `all_reduce` calls came before."""
    lap: int
    """How often the rank has gone back to an earlier step in this epoch. It only orders points."""
    visit: int
    """How often the rank has been at these steps before in this epoch. Equal visits make one point."""


class Table(NamedTuple):
    """Rows from one rank, whose steps never decrease."""

    header: Header
    data: bytes | memoryview


class Batch(NamedTuple):
    """What one rank hands over at a time. The events come after the tables."""

    rank: int
    tables: Sequence[Table]
    events: Sequence[Event]


def as_rows(data: bytes | memoryview, keys: Sequence[str]) -> Rows:
    return np.frombuffer(data, "<f8").reshape(-1, VALUES + len(keys))


def stacked(tables: Sequence[bytes | memoryview], keys: Sequence[str]) -> Rows:
    """All their rows, stored column by column: each pass over a column would otherwise read the whole."""
    width = VALUES + len(keys)
    rows, at = np.empty((sum(map(len, tables)) // (8 * width), width), order="F"), 0
    for start in range(0, len(tables), _TABLES_IN_CACHE):
        some = as_rows(b"".join(tables[start : start + _TABLES_IN_CACHE]), keys)
        rows[at : at + len(some)] = some
        at += len(some)
    return rows


def with_columns(rows: Rows, columns: Sequence[int], first: int = VALUES) -> Rows:
    """The rows with only these value columns, in this order."""
    wanted = [*range(first), *(first + column for column in columns)]
    return rows if wanted == list(range(rows.shape[1])) else rows[:, wanted]


class Reductions:
    """Holds each key to its first reduction. Values with another one go to `key:reduction`."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._first: dict[str, str] = {}
        self._warn = warn

    def key(self, key: str, reduce: str) -> str:
        while (first := self._first.setdefault(key, reduce)) != reduce:
            self._warn(
                f"{key!r} is logged with both reduce={first!r} and reduce={reduce!r}; "
                f"the latter is kept as '{key}:{reduce}'. Use one reduction per key"
            )
            key = f"{key}:{reduce}"
        return key


State = TypeVar("State")


class Partition(Generic[State]):
    """Groups the keys that have always come together, so that the work is per group, not per key.

    `new()` makes a group's state, and `part(state, columns)` copies it for some of its keys.
    """

    def __init__(self, new: Callable[[], State], part: Callable[[State, list[int]], State]) -> None:
        self._new, self._part = new, part
        self._group_of: dict[str, _Group[State]] = {}
        self._groups: dict[_Group[State], None] = {}

    def __iter__(self) -> Iterator[tuple[tuple[str, ...], State]]:
        return ((group.keys, group.state) for group in self._groups)

    def cover(self, keys: Sequence[str]) -> list[tuple[tuple[str, ...], State, list[int]]]:
        """Split groups until some make up `keys` exactly. Gives each with its keys' places in `keys`."""
        place = {key: index for index, key in enumerate(keys)}
        found = []
        for group in dict.fromkeys(map(self._group_of.get, keys)):
            if group is None:
                fresh = [key for key in keys if key not in self._group_of]
                starts = range(0, len(fresh), MAX_GROUP_SIZE)
                found += [self._add(fresh[i : i + MAX_GROUP_SIZE], self._new()) for i in starts]
            elif all(key in place for key in group.keys):
                found.append(group)
            else:
                del self._groups[group]
                for wanted in (False, True):
                    columns = [i for i, key in enumerate(group.keys) if (key in place) == wanted]
                    half = self._add([group.keys[i] for i in columns], self._part(group.state, columns))
                found.append(half)
        return [(group.keys, group.state, [place[key] for key in group.keys]) for group in found]

    def _add(self, keys: Sequence[str], state: State) -> _Group[State]:
        group = _Group(tuple(keys), state)
        self._groups[group] = None
        self._group_of.update(dict.fromkeys(keys, group))
        return group


class _Group(Generic[State]):
    def __init__(self, keys: tuple[str, ...], state: State) -> None:
        self.keys, self.state = keys, state
