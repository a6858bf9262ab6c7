"""Gives each row its step, and tells a rank's first visit to a step from later ones."""

from __future__ import annotations

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ranktrack._model.tables import REDUCTIONS, STEP, Header, Partition, Rows, Table, with_columns
from ranktrack._worker.buffer import Chunk

_REMEMBERED_RUNS = 256


class Cursor:
    """Where one rank is with some keys. Past steps are kept as ranges, so regular ones cost nothing."""

    def __init__(self) -> None:
        self.next = 0
        self.start_epoch()

    def start_epoch(self) -> None:
        self._lap = self._visit = self._start = self._stride = 0
        self._last: int | None = None
        self._highest = self._forgotten = -math.inf
        self._runs: Counter[range] = Counter()

    def stamp(self, steps: list[float]) -> list[tuple[int, int, int]]:
        """Fill in missing steps. Returns (index, lap, visit) for each place where the two change."""
        changes: list[tuple[int, int, int]] = []
        lap, visit = -1, 0
        for index, given in enumerate(steps):
            step = steps[index] = self.next if given != given else int(given)
            self.next = step + 1
            if step != self._last:
                self._move(step)
            if self._lap != lap or self._visit != visit:
                lap, visit = self._lap, self._visit
                changes.append((index, lap, visit))
        return changes

    def _move(self, step: int) -> None:
        last, self._last = self._last, step
        if last is None:
            self._start = step
        elif step > last and self._stride in (0, step - last):
            self._stride = step - last
        else:
            self._runs[range(self._start, last + 1, self._stride or 1)] += 1
            self._start, self._stride = step, 0
            self._lap += step < last
            if len(self._runs) > _REMEMBERED_RUNS:
                oldest = next(iter(self._runs))
                self._forgotten = max(self._forgotten, oldest[-1])
                del self._runs[oldest]
        if step > self._highest:
            self._highest, self._visit = step, 0
        elif step <= self._forgotten:
            self._visit = -self._lap  # no longer countable, but no other visit to this step has this lap
        else:
            self._visit = sum(count for run, count in self._runs.items() if step in run)


class Stamper:
    """Turns the buffer's chunks into tables. `next_steps` says where a resumed run's keys go on."""

    def __init__(self, next_steps: Mapping[str, int]) -> None:
        self._next_steps = next_steps
        self._cursors: dict[str, Partition[Cursor]] = {
            reduce: Partition(Cursor, lambda cursor, _: copy.deepcopy(cursor)) for reduce in REDUCTIONS
        }
        self._epochs: dict[tuple[str, str], int] = {}

    def tables(self, chunks: Sequence[Chunk], epoch: int) -> Iterator[Table]:
        for layout, _, _ in chunks:  # first all the splitting, so that the groups below are final
            self._start(layout.keys, layout.reduce, epoch)
            self._cursors[layout.reduce].cover(layout.keys)
        parts: dict[tuple[tuple[str, ...], str, Cursor], list[tuple[list[int], Rows]]] = defaultdict(list)
        for layout, order, rows in chunks:
            for keys, cursor, columns in self._cursors[layout.reduce].cover(layout.keys):
                parts[keys, layout.reduce, cursor].append((order, with_columns(rows, columns)))
        for (keys, reduce, cursor), found in parts.items():
            rows = np.concatenate([rows for _, rows in found])
            if len(found) > 1:
                rows = rows[np.argsort([index for order, _ in found for index in order])]
            steps = rows[:, STEP].tolist()
            changes = cursor.stamp(steps)
            rows[:, STEP] = steps
            ends = [start for start, _, _ in changes[1:]] + [len(rows)]
            for (start, lap, visit), end in zip(changes, ends, strict=True):
                yield Table(Header(keys, reduce, epoch, lap, visit), rows[start:end].tobytes())

    def _start(self, keys: Sequence[str], reduce: str, epoch: int) -> None:
        """Prepare the cursors of keys that are new to the run, or to the epoch."""
        stale: dict[int | None, list[str]] = defaultdict(list)
        for key in keys:
            seen = self._epochs.get((key, reduce))
            if seen != epoch:
                self._epochs[key, reduce] = epoch
                stale[self._next_steps.get(key, 0) if seen is None else None].append(key)
        for next_step, some in stale.items():
            for _, cursor, _ in self._cursors[reduce].cover(some):
                cursor.start_epoch()
                if next_step is not None:
                    cursor.next = next_step
