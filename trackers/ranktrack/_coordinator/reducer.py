"""Reduces all ranks' tables to points, and decides when a point is whole. No I/O, and no clock of its own."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ranktrack._coordinator.series import LAP, TOUCHED, UNWRITTEN, Series
from ranktrack._model.tables import (
    STEP,
    TIME,
    WEIGHT,
    Batch,
    Header,
    Partition,
    Reductions,
    Rows,
    stacked,
    with_columns,
)

PATIENCE = 30.0
"""A point with no new value for this long is whole."""
NEW_KEY_GRACE = 5.0
"""For this long after a key's first value, any rank may still turn out to log it."""
MAX_OPEN_CELLS = 8_000_000
MAX_SETTLED_CELLS = 2_000_000
_SERIES_CELLS = 200  # what an empty series costs


class Block(NamedTuple):
    """Points for the journal."""

    where: tuple[int, int, int]
    """Epoch, lap and visit."""
    keys: tuple[str, ...]
    steps: Rows
    times: Rows
    values: Rows
    whole: bool


class Position(NamedTuple):
    """A rank's latest row for a group of keys."""

    series: tuple[int, int]
    step: float
    time: float
    flushes: int


@dataclass
class Group:
    born: float
    series: dict[tuple[int, int], Series] = field(default_factory=dict)
    """By epoch and visit."""
    positions: dict[int, Position] = field(default_factory=dict)
    review_at: float = -math.inf
    """Until then nothing about its points can change, unless a rank sends news."""

    def part(self, columns: list[int]) -> Group:
        series = {name: series.part(columns) for name, series in self.series.items()}
        return Group(self.born, series, dict(self.positions))


class Reducer:
    def __init__(self, warn: Callable[..., None]) -> None:
        self.world_size: int | None = None
        self.dropped = 0
        self.groups = Partition(lambda: Group(self._now), Group.part)
        self._warn = warn
        self._names = Reductions(warn)
        self._epochs: dict[int, float] = {}  # inf once a rank has finished
        self._flushes: Counter[int] = Counter()
        self._now = self._oldest_epoch = 0.0
        self._settled_cells = 0  # an upper bound
        self._has_news = False

    def add(self, batches: Sequence[Batch], now: float) -> None:
        """At most one batch per rank. Equal headers from many ranks are reduced in one go."""
        self._now = now
        alike: dict[tuple[int, Header], dict[int, bytes | memoryview]] = defaultdict(dict)
        for rank, tables, _ in batches:
            for index, (header, data) in enumerate(tables):
                alike[index, header][rank] = data
        with np.errstate(all="ignore"):
            for index, header in sorted(alike, key=lambda name: name[0]):  # keeps each rank's order
                self._add(header, alike[index, header])
        for rank, _, events in batches:
            for event in events:
                self._has_news |= event["kind"] in ("flush", "epoch", "done")
                if event["kind"] == "flush":
                    self._flushes[rank] += 1
                elif event["kind"] == "epoch":
                    self._epochs[rank] = event["epoch"]
                elif event["kind"] == "done":
                    self._epochs[rank] = math.inf

    def _add(self, header: Header, parts: dict[int, bytes | memoryview]) -> None:
        ranks, rows = list(parts), stacked(list(parts.values()), header.keys)
        counts = np.array(list(map(len, parts.values()))) // (8 * rows.shape[1])
        last_steps, last_times = rows[counts.cumsum() - 1, :WEIGHT].T.tolist()
        name = header.epoch, header.visit
        positions = {
            rank: Position(name, step, time, self._flushes[rank])
            for rank, step, time in zip(ranks, last_steps, last_times, strict=True)
        }
        keys = [self._names.key(key, header.reduce) for key in header.keys]
        for own_keys, group, columns in self.groups.cover(keys):
            series = group.series.get(name) or group.series.setdefault(
                name, Series(header.reduce, len(columns))
            )
            reached = [series.reached.get(rank, -math.inf) for rank in ranks]
            usable = rows[:, WEIGHT] > 0
            if min(reached) <= series.forgotten > -math.inf:
                steps = rows[:, STEP]
                late = usable & (steps <= series.forgotten) & (steps >= np.repeat(reached, counts))
                self._drop(int(late.sum()) * len(columns), own_keys[0])
                usable &= ~late
            if usable.any():
                series.add(
                    with_columns(rows if usable.all() else rows[usable], columns), header.lap, self._now
                )
            series.reached.update(zip(ranks, map(max, reached, last_steps), strict=True))
            group.positions.update(positions)
            group.review_at = -math.inf

    def has_finished(self, rank: int) -> bool:
        return self._epochs.get(rank) == math.inf

    def _drop(self, count: int, key: str) -> None:
        if count:
            self.dropped += count
            self._warn(f"values of {key!r} came too late to correct their points, and are dropped", "late")

    def collect(self, now: float, *, hold: float = 0.0, final: bool = False) -> list[Block]:
        """The points that have become whole, and the others that changed at least `hold` seconds ago."""
        crowded = sum(s.open.size for _, group in self.groups for s in group.series.values()) > MAX_OPEN_CELLS
        review_all, self._has_news = self._has_news or crowded or final or not hold, False
        blocks: list[Block] = []
        for keys, group in self.groups:
            if not review_all and now < group.review_at:
                continue
            group.review_at = math.inf if now >= group.born + NEW_KEY_GRACE else group.born + NEW_KEY_GRACE
            for name, series in group.series.items():
                if not len(series.open):
                    continue
                passed, held = (math.inf, set()) if final else self._progress(group, name, now)
                if crowded:
                    passed = max(passed, series.open[len(series.open) // 2, STEP])
                if len(rows := series.settle(passed, held, now - PATIENCE)):
                    self._settled_cells += rows.size + _SERIES_CELLS
                    blocks += _blocks(keys, name, series, rows, whole=True)
                if len(rows := series.take_unwritten(now - hold)):
                    blocks += _blocks(keys, name, series, rows, whole=False)
                touched, unwritten = series.open[:, TOUCHED : UNWRITTEN + 1].min(0, initial=math.inf)
                group.review_at = min(group.review_at, touched + PATIENCE, unwritten + hold)
        self._forget()
        return sorted(blocks, key=lambda block: (block.where[:2], block.steps[0]))

    def _progress(self, group: Group, name: tuple[int, int], now: float) -> tuple[float, set[float]]:
        """The step that every rank with these keys has reached, and the steps at which ranks still are."""
        epoch, reached, lowest = name[0], group.series[name].reached, group.series[name].open[0, STEP]
        passed, held = math.inf, set[float]()
        if now - group.born < NEW_KEY_GRACE:
            beyond = {rank for rank, its_epoch in self._epochs.items() if its_epoch > epoch}
            if len(beyond | group.positions.keys()) < (self.world_size or math.inf):
                return -math.inf, held
        for rank, (series, step, _, flushes) in group.positions.items():
            if self._epochs.get(rank, 0) <= epoch and series[0] <= epoch:
                if (its := reached.get(rank, -math.inf)) < passed:
                    passed = its
                    if passed < lowest:
                        break
                if series == name and flushes == self._flushes[rank]:
                    held.add(step)
        return passed, held

    def _forget(self) -> None:
        """Drop the epochs that all ranks have left and, over the bound, the oldest whole points."""
        everyone = len(self._epochs) >= (self.world_size or math.inf)
        oldest = min(self._epochs.values()) if everyone else 0
        if oldest == self._oldest_epoch and self._settled_cells <= MAX_SETTLED_CELLS:
            return
        self._oldest_epoch = oldest
        for _, group in self.groups:
            group.series = {name: series for name, series in group.series.items() if name[0] >= oldest}
        kept = [(group, *item) for _, group in self.groups for item in group.series.items()]
        self._settled_cells = sum(
            c.size for *_, series in kept for c in series.settled
        ) + _SERIES_CELLS * len(kept)
        if self._settled_cells <= MAX_SETTLED_CELLS:
            return
        chunks = [(c[-1, TOUCHED], i) for i, (*_, series) in enumerate(kept) for c in series.settled]
        for _, index in sorted(chunks):
            group, name, series = kept[index]
            self._settled_cells -= series.forget_oldest()
            # Ranks that go back over their steps again and again leave a series each time.
            is_past = all(abs(at.series[1]) > abs(name[1]) > 0 for at in group.positions.values())
            if is_past and not series.settled and not len(series.open):
                del group.series[name]
            if self._settled_cells < 0.75 * MAX_SETTLED_CELLS:
                break


def _blocks(
    keys: tuple[str, ...], name: tuple[int, int], series: Series, rows: Rows, *, whole: bool
) -> Iterator[Block]:
    laps = set(rows[:, LAP].tolist())
    for lap in laps:
        part = rows if len(laps) == 1 else rows[rows[:, LAP] == lap]
        with np.errstate(all="ignore"):
            values = series.values(part)
        yield Block((name[0], int(lap), name[1]), keys, part[:, STEP], part[:, TIME], values, whole)
