"""Writes the keys' best and last values now and then, for the backends' summaries."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from ranktrack._coordinator.writer.keys import RunKeys
from ranktrack._journal.read import segments
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.read.segments import Pages
from ranktrack._model import cells
from ranktrack._model.arrays import widened
from ranktrack._model.blocks import Block, Ints, Numbering
from ranktrack._model.entries import BestEntry, DefinitionEntry, LastEntry, Line
from ranktrack._model.names import best_name, best_of, last_name
from ranktrack._model.secrets import process_masker
from ranktrack._model.sources import TRACKER

BEST_EVERY = 5.0
LAST_EVERY = 30.0


class SummaryValues:
    """Owns when they are due, and which names an annotation has taken. The coordinator's thread calls it."""

    def __init__(self, write: Callable[[Line], object], keys: RunKeys) -> None:
        self._write = write
        self._best = BestValues(keys)
        self._last = LastValues()
        self._best_due = self._last_due = -math.inf
        self._annotated: set[str] = set()
        self._follows_last = False

    def resume(self, history: Replay, rewound: Sequence[str]) -> None:
        """`rewound` has the keys with abandoned points, as for `rewind`."""
        self._follows_last = True
        keys = list(history.metrics.keys)
        self._annotated = set(history.contents.annotated)
        self._last.follow(rewound, history.metrics.last())
        self._best.resume(history.contents.definitions, keys, lambda: segments.totals(history.pages(keys)))

    def rewind(self, history: Replay, rewound: Sequence[str]) -> None:
        self._best_due = self._last_due = -math.inf
        self._last.follow(rewound, history.metrics.last())
        self._best.rewind(rewound, lambda: segments.totals(history.pages(list(history.metrics.keys))))

    def purge(self, keys: Iterable[str]) -> None:
        self._follows_last = True
        self._last.follow_purged(keys)

    def define(self, definition: DefinitionEntry) -> None:
        self._best.define(definition)
        self._best_due = -math.inf

    def leave_annotated(self, names: Iterable[str]) -> None:
        self._annotated.update(names)

    def add(self, block: Block) -> None:
        if block.whole:
            self._best.add(block)
        if self._follows_last:
            self._last.add(block)

    def write_due(self, now: float) -> None:
        if now >= self._best_due:
            self._write_best()
        if now >= self._last_due:
            self._write_last()

    def _is_annotated(self, name: str) -> bool:
        """Of the tracker's keys, only metrics have its id."""
        return name.removeprefix(TRACKER) in self._annotated

    def _write_best(self) -> None:
        changes = self._best.take_changes()
        keys = [key for key in changes if not self._is_annotated(best_name(key))]
        if keys:
            values = {key: cells.stored("", changes[key][1], process_masker) for key in keys}
            self._write(BestEntry(values, {key: changes[key][0] for key in keys}, time.time()))
        self._best_due = time.monotonic() + (BEST_EVERY if keys else BEST_EVERY / 5)

    def _write_last(self) -> None:
        self._last_due = time.monotonic() + LAST_EVERY
        changes = self._last.take_changes()
        keys = [key for key in changes if not self._is_annotated(last_name(key))]
        if keys:
            values = {key: cells.stored("", changes[key], process_masker) for key in keys}
            self._write(LastEntry(values, time.time()))


# MERGED from best: Follows every key's lowest and highest point, since `define_metric` may come after them.
# No I/O.


_KEPT = 3  # a late rank may correct the best point, and then another takes its place
_SIGNS = np.array([1.0, -1.0])[:, None, None]
_SIDES = {"min": 0, "max": 1}
_VALUE, _STEP, _PASS = range(3)


class BestValues:
    """Owns the definitions, and which best values have been given out."""

    def __init__(self, keys: RunKeys) -> None:
        self._keys = keys
        self._renames = 0
        self._definitions: list[DefinitionEntry] = []
        self._numbers = Numbering()
        self._kept = np.empty((3, len(_SIDES), _KEPT, 0))
        """Value, step and pass; by side, candidate and key. The highest are negated, so the least is best."""
        self._bounds = np.empty((3, 0))
        """For each key, its worst candidate on either side, and the highest step among them."""
        self._earlier = np.empty((3, len(_SIDES), 1, 0))  # one more candidate, from earlier attempts
        self._read_totals: Callable[[], Pages] | None = None
        self._sides: list[int] = []  # of each key, or -1
        self._given: dict[str, tuple[int, float]] = {}
        self._rewound: set[str] = set()

    def resume(
        self, definitions: Sequence[DefinitionEntry], keys: Sequence[str], totals: Callable[[], Pages]
    ) -> None:
        """`totals` reads a page for each key that has points. That takes time, so only a `best` calls it."""
        self._definitions, self._numbers, self._read_totals = list(definitions), Numbering(keys), totals

    def rewind(self, keys: Iterable[str], totals: Callable[[], Pages]) -> None:
        """These keys have lost points. If nothing is left of one, its best value becomes NaN."""
        self._rewound = set(keys)
        self._read_totals = totals

    def define(self, definition: DefinitionEntry) -> None:
        self._definitions.append(definition)
        self._sides.clear()

    def add(self, block: Block) -> None:
        keys = self._numbers.of(block.keys)
        self._kept = widened(self._kept, len(self._numbers), np.nan)
        self._bounds = widened(self._bounds, len(self._numbers), np.nan)
        low, high, step = self._bounds.take(keys, axis=1)
        is_within = (block.values.min(axis=0) >= low) & (block.values.max(axis=0) <= -high)
        columns = np.flatnonzero(~(is_within & (step < block.steps[0])))
        if len(columns):
            self._choose(keys[columns], block._replace(values=block.values[:, columns]))

    def take_changes(self) -> dict[str, tuple[int, float]]:
        """The step and the value, for each defined key whose best value is not the one last given."""
        if not any(definition.best for definition in self._definitions):
            return {}
        self._read_earlier_attempts()
        names = list(self._numbers)
        self._find_sides(names)
        all_sides = np.array(self._sides, np.intp)
        keys = np.flatnonzero(all_sides >= 0)
        sides = all_sides[keys]
        parts = (widened(part, len(names), np.nan)[..., : len(names)] for part in (self._earlier, self._kept))
        candidates = np.concatenate(list(parts), axis=2)
        first = candidates[_VALUE, sides, :, keys].argsort(axis=1)[:, 0]
        values, steps, _ = candidates[:, sides, first, keys]
        found = zip(keys.tolist(), steps.tolist(), (values * _SIGNS[sides, 0, 0]).tolist(), strict=True)
        changes = {
            names[key]: (0 if math.isnan(value) else int(step), value)
            for key, step, value in found
            if names[key] in self._rewound
            or (not math.isnan(value) and value != self._given.get(names[key], (0, math.nan))[1])
        }
        self._rewound.clear()
        self._given.update(changes)
        return changes

    def _find_sides(self, keys: list[str]) -> None:
        """Patterns are matched with the names, as a reader does."""
        if self._renames != self._keys.renames:
            self._renames = self._keys.renames
            self._sides.clear()
        new = keys[len(self._sides) :]
        if new:
            names = self._keys.names
            definitions = list(map(names.apply, self._definitions))
            self._sides += [
                _SIDES.get(best_of(names.name("keys", key), definitions) or "", -1) for key in new
            ]

    def _read_earlier_attempts(self) -> None:
        read = self._read_totals
        self._read_totals = None
        if read:
            totals = read()
            self._earlier = np.full((3, len(_SIDES), 1, len(self._numbers)), np.nan)
            for name, side in _SIDES.items():
                self._earlier[_VALUE, side, 0, totals["key"]] = totals[name] * _SIGNS[side, 0]
                self._earlier[_STEP, side, 0, totals["key"]] = totals[f"{name}_step"]

    def _choose(self, keys: Ints, block: Block) -> None:
        kept = self._kept[..., keys]
        this_pass = hash((block.round, block.lap, block.visit)) % 2**53
        may_come_again = (kept[_STEP] >= block.steps[0]) & (kept[_PASS] == this_pass)
        if may_come_again.any():
            kept[_VALUE][may_come_again & np.isin(kept[_STEP], block.steps)] = np.nan
        values = np.concatenate([kept[_VALUE], block.values * _SIGNS], axis=1)
        chosen = values.argpartition(_KEPT - 1, axis=1)[:, :_KEPT]  # NaN comes last
        is_new = chosen >= _KEPT
        kept = np.take_along_axis(kept, np.where(is_new, 0, chosen)[None], axis=2)
        kept[_VALUE] = np.take_along_axis(values, chosen, axis=1)
        kept[_STEP][is_new], kept[_PASS][is_new] = block.steps[chosen[is_new] - _KEPT], this_pass
        self._kept[..., keys] = kept
        self._bounds[:, keys] = *kept[_VALUE].max(axis=1), kept[_STEP].max(axis=(0, 1))


# MERGED from last: Follows the last value of each key that has abandoned points, for backends that cannot
# drop those.


class LastValues:
    """Owns this attempt's latest blocks, and which values have been given out. No I/O."""

    def __init__(self) -> None:
        self._earlier: dict[str, float] = {}
        self._purged: set[str] = set()
        self._rows: dict[tuple[str, ...], tuple[tuple[float, ...], list[float]]] = {}
        """For each set of keys, its latest place and values. So a block costs no work for each key."""
        self._own: dict[str, tuple[tuple[float, ...], float]] = {}
        self._given: dict[str, str] = {}

    def follow(self, keys: Iterable[str], earlier: Mapping[str, tuple[int, float]]) -> None:
        """`earlier` has the last points that survive of earlier attempts."""
        self._earlier = {key: earlier[key][1] if key in earlier else math.nan for key in keys}

    def follow_purged(self, keys: Iterable[str]) -> None:
        """These keys have lost points of this attempt. They count once they have new ones."""
        self._purged.update(keys)

    def add(self, block: Block) -> None:
        place = block.round, block.lap, float(block.steps[-1]), block.visit
        old = self._rows.pop(block.keys, None)  # so that of two for one place, the later comes last
        self._rows[block.keys] = old if old and old[0] > place else (place, block.values[-1].tolist())
        if len(self._rows) > 32:
            self._spread()

    def take_changes(self) -> dict[str, float]:
        """NaN for a key of which nothing survives."""
        if not (self._earlier or self._purged):
            return {}
        self._spread()
        now = {key: self._own[key][1] if key in self._own else value for key, value in self._earlier.items()}
        now |= {key: self._own[key][1] for key in self._purged & self._own.keys()}
        changes = {key: value for key, value in now.items() if repr(value) != self._given.get(key)}
        self._given |= {key: repr(value) for key, value in changes.items()}
        return changes

    def _spread(self) -> None:
        rows = self._rows
        self._rows = {}
        for keys, (place, values) in rows.items():
            for key, value in zip(keys, values, strict=True):
                if key not in self._own or self._own[key][0] <= place:
                    self._own[key] = place, value
