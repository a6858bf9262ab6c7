"""Follows each key's best and last value, and journals them now and then for the backends' summaries.

A backend cannot work these out itself. The best value is that of `define_metric(best=...)`. The last value is
needed only for a key with abandoned points, which a backend that cannot delete points would otherwise show.

Readers derive the same values from a `Replay`, and earlier attempts come from one here too. This attempt's
points are followed as they pass instead. Replaying them would take ten times the CPU at 5,000 keys, would
block the coordinator on the disk, and would miss the points that wait in memory while the disk is full.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from ranktrack._coordinator.writer.keys import RunKeys
from ranktrack._journal.read import segments
from ranktrack._journal.read.replay import Replay
from ranktrack._model import cells
from ranktrack._model.arrays import widened
from ranktrack._model.blocks import Block, Ints, Numbering
from ranktrack._model.entries import BestEntry, DefinitionEntry, LastEntry
from ranktrack._model.names import best_name, best_of, last_name
from ranktrack._model.secrets import process_masker
from ranktrack._model.sources import TRACKER

BEST_EVERY = 5.0
"""The least seconds between two entries of best values, since each is a call to every backend."""
_CHECKS_PER_BEST_ENTRY = 5
"""While nothing has changed, it checks this many times as often, so that the next change is seen soon."""
LAST_EVERY = 30.0
"""The same for last values, which change at every step and matter mostly at the end."""

_CANDIDATES = 3
"""How many points are kept on each side. A late rank may correct the best, and another then takes over."""
_SIDES = {"min": 0, "max": 1}
_NO_SIDE = -1
_SIGNS = np.array([1.0, -1.0])[:, None, None]
"""The candidates for the highest value are negated, so that on either side the least is the best."""
_VALUE, _STEP, _PASS = _CANDIDATE_FIELDS = range(3)
"""The fields of a candidate. Its pass is a hash of its round, lap and visit."""
_LARGEST_EXACT_FLOAT = 2**53
_MAX_KEY_SETS = 32
"""Beyond this many sets of keys, the keys evidently come in changing combinations, and are kept singly."""

_Order = tuple[float, ...]
"""A point's round, lap, step and visit, which is how the journal orders a key's points."""


class SummaryValues:
    """Owns the best and the last values, and decides when each is due. The coordinator's thread calls it."""

    def __init__(self, keys: RunKeys) -> None:
        self._best = BestValues(keys)
        self._last = _LastValues()
        self._best_due = -math.inf
        self._last_due = -math.inf
        self._annotated: set[str] = set()
        """The summary's names that the user has set, which are never overwritten."""
        self._follows_last = False
        """It is False while no point can be abandoned, which spares most runs the work."""

    def resume(self, history: Replay, rewound_keys: Sequence[str]) -> None:
        """Begins with the values of earlier attempts. `rewound_keys` are those with abandoned points."""
        self._follows_last = True
        self._annotated = set(history.contents.annotated)
        self._last.follow(rewound_keys, history.metrics.last())
        self._best.resume(history)

    def rewind(self, history: Replay, rewound_keys: Sequence[str]) -> None:
        """Takes the values of earlier attempts anew, after `history` has been rewound."""
        self._best_due = -math.inf
        self._last_due = -math.inf
        self._last.follow(rewound_keys, history.metrics.last())
        self._best.rewind(history, rewound_keys)

    def purge(self, keys: Iterable[str]) -> None:
        """Notes that these keys have lost points of this attempt."""
        self._follows_last = True
        self._last.follow_purged(keys)

    def define(self, definition: DefinitionEntry) -> None:
        self._best.define(definition)
        self._best_due = -math.inf

    def note_annotated(self, names: Iterable[str]) -> None:
        self._annotated.update(names)

    def add(self, block: Block) -> None:
        if block.complete:
            self._best.add(block)
        if self._follows_last:
            self._last.add(block)

    def take_due(self, now: float) -> Iterator[BestEntry | LastEntry]:
        """Yields an entry for the best and one for the last values that have changed, if each is due."""
        if now >= self._best_due:
            best = self._best.take_changes()
            keys = [key for key in best if not self._is_annotated(best_name(key))]
            self._best_due = time.monotonic() + (BEST_EVERY if keys else BEST_EVERY / _CHECKS_PER_BEST_ENTRY)
            if keys:
                values = {key: cells.stored("", best[key][1], process_masker) for key in keys}
                yield BestEntry(values, {key: best[key][0] for key in keys}, time.time())
        if now >= self._last_due:
            self._last_due = time.monotonic() + LAST_EVERY
            last = self._last.take_changes()
            keys = [key for key in last if not self._is_annotated(last_name(key))]
            if keys:
                yield LastEntry(
                    {key: cells.stored("", last[key], process_masker) for key in keys}, time.time()
                )

    def _is_annotated(self, name: str) -> bool:
        """A metric's stored key may begin with the tracker's id, but an annotation's name never does."""
        return name.removeprefix(TRACKER) in self._annotated


class BestValues:
    """Follows the lowest and the highest points of every key, since `define_metric` may come after them."""

    def __init__(self, keys: RunKeys) -> None:
        self._keys = keys
        self._definitions: list[DefinitionEntry] = []
        self._numbers = Numbering()
        self._candidates = np.empty((len(_CANDIDATE_FIELDS), len(_SIDES), _CANDIDATES, 0))
        """This attempt's best points, indexed by field, side, candidate and key."""
        self._bounds = np.empty((len(_SIDES) + 1, 0))
        """For each key, its worst candidate on either side, and the highest step among its candidates."""
        self._earlier = np.empty((len(_CANDIDATE_FIELDS), len(_SIDES), 1, 0))
        """One more candidate on each side, from earlier attempts."""
        self._unread_history: Replay | None = None
        """Reading it takes time, so that is put off until a definition asks for a best value."""
        self._sides: list[int] = []
        """Which side is the best for each key, as of `_renames_seen` renames."""
        self._renames_seen = 0
        self._reported: dict[str, float] = {}
        self._rewound_keys: set[str] = set()

    def resume(self, history: Replay) -> None:
        self._definitions = list(history.contents.definitions)
        self._numbers = Numbering(list(history.metrics.keys))
        self._unread_history = history

    def rewind(self, history: Replay, rewound_keys: Iterable[str]) -> None:
        """Has these keys reported again. If nothing is left of one, its best value becomes NaN."""
        self._rewound_keys = set(rewound_keys)
        self._unread_history = history

    def define(self, definition: DefinitionEntry) -> None:
        self._definitions.append(definition)
        self._sides.clear()

    def add(self, block: Block) -> None:
        """Takes in complete points. Most keys have no new candidate, and cost only a comparison."""
        keys = self._numbers.of(block.keys)
        self._candidates = widened(self._candidates, len(self._numbers), np.nan)
        self._bounds = widened(self._bounds, len(self._numbers), np.nan)
        low, negated_high, step = self._bounds.take(keys, axis=1)
        is_within = (block.values.min(axis=0) >= low) & (block.values.max(axis=0) <= -negated_high)
        # A block that goes back to a candidate's step may correct that candidate.
        columns = np.flatnonzero(~(is_within & (step < block.steps[0])))
        if len(columns):
            self._choose_candidates(keys[columns], block._replace(values=block.values[:, columns]))

    def take_changes(self) -> dict[str, tuple[int, float]]:
        """Returns the step and the value for each defined key whose best value has changed."""
        if not any(definition.best for definition in self._definitions):
            return {}
        self._read_earlier_attempts()
        changes = {}
        for key, step, value in self._best_points():
            is_new = not math.isnan(value) and value != self._reported.get(key)
            if is_new or key in self._rewound_keys:
                changes[key] = (0 if math.isnan(value) else int(step), value)
                self._reported[key] = value
        self._rewound_keys.clear()
        return changes

    def _best_points(self) -> Iterator[tuple[str, float, float]]:
        """Returns each defined key with the step and the value of its best point, which may be NaN."""
        keys = list(self._numbers)
        self._find_sides(keys)
        all_sides = np.array(self._sides, np.intp)
        numbers = np.flatnonzero(all_sides != _NO_SIDE)
        sides = all_sides[numbers]
        parts = [
            widened(part, len(keys), np.nan)[..., : len(keys)] for part in (self._earlier, self._candidates)
        ]
        candidates = np.concatenate(parts, axis=2)
        best = candidates[_VALUE, sides, :, numbers].argsort(axis=1)[:, 0]  # NaN sorts last.
        signed_values, steps, _ = candidates[:, sides, best, numbers]
        values = signed_values * _SIGNS[sides, 0, 0]
        return zip(map(keys.__getitem__, numbers.tolist()), steps.tolist(), values.tolist(), strict=True)

    def _find_sides(self, keys: list[str]) -> None:
        """Brings `_sides` up to date. Patterns are matched with the keys' names, as a reader does it."""
        if self._renames_seen != self._keys.renames:
            self._renames_seen = self._keys.renames
            self._sides.clear()
        new_keys = keys[len(self._sides) :]
        if new_keys:
            names = self._keys.names
            definitions = list(map(names.apply, self._definitions))
            for key in new_keys:
                side = best_of(names.name("keys", key), definitions)
                self._sides.append(_SIDES[side] if side else _NO_SIDE)

    def _read_earlier_attempts(self) -> None:
        history = self._unread_history
        if history is None:
            return
        self._unread_history = None
        totals = segments.totals(history.pages(list(history.metrics.keys)))
        self._earlier = np.full((len(_CANDIDATE_FIELDS), len(_SIDES), 1, len(self._numbers)), np.nan)
        for name, side in _SIDES.items():
            self._earlier[_VALUE, side, 0, totals["key"]] = totals[name] * _SIGNS[side, 0]
            self._earlier[_STEP, side, 0, totals["key"]] = totals[f"step_of_{name}"]

    def _choose_candidates(self, keys: Ints, block: Block) -> None:
        """Keeps the best of these keys' candidates and the block's points."""
        old = self._candidates[..., keys]
        this_pass = hash((block.round, block.lap, block.visit)) % _LARGEST_EXACT_FLOAT
        may_be_corrected = (old[_STEP] >= block.steps[0]) & (old[_PASS] == this_pass)
        if may_be_corrected.any():
            old[_VALUE][may_be_corrected & np.isin(old[_STEP], block.steps)] = np.nan
        values = np.concatenate([old[_VALUE], block.values * _SIGNS], axis=1)
        chosen = values.argpartition(_CANDIDATES - 1, axis=1)[:, :_CANDIDATES]  # NaN sorts last.
        is_from_block = chosen >= _CANDIDATES
        new = np.take_along_axis(old, np.where(is_from_block, 0, chosen)[None], axis=2)
        new[_VALUE] = np.take_along_axis(values, chosen, axis=1)
        new[_STEP][is_from_block] = block.steps[chosen[is_from_block] - _CANDIDATES]
        new[_PASS][is_from_block] = this_pass
        self._candidates[..., keys] = new
        self._bounds[:-1, keys] = new[_VALUE].max(axis=1)
        self._bounds[-1, keys] = new[_STEP].max(axis=(0, 1))


class _LastValues:
    """Follows the last value of each key that has abandoned points."""

    def __init__(self) -> None:
        self._earlier: dict[str, float] = {}
        """For each rewound key, its last value that survives of earlier attempts, or NaN."""
        self._purged: set[str] = set()
        self._rows: dict[tuple[str, ...], tuple[_Order, list[float]]] = {}
        """The last values of each set of keys, as one row, so that a block costs no work per key."""
        self._own: dict[str, tuple[_Order, float]] = {}
        """Each key's last value in this attempt, apart from those in `_rows`."""
        self._reported: dict[str, str] = {}
        """The values are kept as their `repr`, so that NaN equals NaN."""

    def follow(self, keys: Iterable[str], earlier: Mapping[str, tuple[int, float]]) -> None:
        """Follows these rewound keys. `earlier` has the last points that survive of earlier attempts."""
        self._earlier = {key: earlier[key][1] if key in earlier else math.nan for key in keys}

    def follow_purged(self, keys: Iterable[str]) -> None:
        """Follows these keys too, from their next points on."""
        self._purged.update(keys)

    def add(self, block: Block) -> None:
        order = (block.round, block.lap, float(block.steps[-1]), block.visit)
        # The row is inserted anew, so that of two rows for one point, the later one is split last and wins.
        old = self._rows.pop(block.keys, None)
        if old and old[0] > order:
            self._rows[block.keys] = old
        else:
            self._rows[block.keys] = (order, block.values[-1].tolist())
        if len(self._rows) > _MAX_KEY_SETS:
            self._split_rows()

    def take_changes(self) -> dict[str, float]:
        """Returns the last values that have changed. A key of which nothing survives has NaN."""
        if not (self._earlier or self._purged):
            return {}
        self._split_rows()
        values = dict(self._earlier)
        for key in (self._earlier.keys() | self._purged) & self._own.keys():
            values[key] = self._own[key][1]
        changes = {key: value for key, value in values.items() if repr(value) != self._reported.get(key)}
        self._reported |= {key: repr(value) for key, value in changes.items()}
        return changes

    def _split_rows(self) -> None:
        for keys, (order, values) in self._rows.items():
            for key, value in zip(keys, values, strict=True):
                if key not in self._own or self._own[key][0] <= order:
                    self._own[key] = (order, value)
        self._rows = {}
