"""Follows every key's lowest and highest point, since `define_metric` may come after them. No I/O."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ranktrack._coordinator.run_keys import RunKeys
from ranktrack._journal.points import Ints, Numbering
from ranktrack._journal.segments import Pages
from ranktrack._model.arrays import widened
from ranktrack._model.blocks import Block
from ranktrack._model.definitions import best_of
from ranktrack._model.entries import DefinitionEntry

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
        self._rewound, self._read_totals = set(keys), totals

    def define(self, definition: DefinitionEntry) -> None:
        self._definitions.append(definition)
        self._sides.clear()

    def add(self, block: Block) -> None:
        keys = self._numbers.of(block.keys)
        self._kept = widened(self._kept, len(self._numbers), np.nan)
        self._bounds = widened(self._bounds, len(self._numbers), np.nan)
        low, high, step = self._bounds.take(keys, axis=1)
        is_within = (block.values.min(axis=0) >= low) & (block.values.max(axis=0) <= -high)
        if len(columns := np.flatnonzero(~(is_within & (step < block.steps[0])))):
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
        if new := keys[len(self._sides) :]:
            names = self._keys.names
            definitions = list(map(names.apply, self._definitions))
            self._sides += [
                _SIDES.get(best_of(names.name("keys", key), definitions) or "", -1) for key in new
            ]

    def _read_earlier_attempts(self) -> None:
        read, self._read_totals = self._read_totals, None
        if read:
            totals = read()
            self._earlier = np.full((3, len(_SIDES), 1, len(self._numbers)), np.nan)
            for name, side in _SIDES.items():
                self._earlier[_VALUE, side, 0, totals["key"]] = totals[name] * _SIGNS[side, 0]
                self._earlier[_STEP, side, 0, totals["key"]] = totals[f"{name}_step"]

    def _choose(self, keys: Ints, block: Block) -> None:
        kept, this_pass = self._kept[..., keys], hash((block.round, block.lap, block.visit)) % 2**53
        if (may_come_again := (kept[_STEP] >= block.steps[0]) & (kept[_PASS] == this_pass)).any():
            kept[_VALUE][may_come_again & np.isin(kept[_STEP], block.steps)] = np.nan
        values = np.concatenate([kept[_VALUE], block.values * _SIGNS], axis=1)
        chosen = values.argpartition(_KEPT - 1, axis=1)[:, :_KEPT]  # NaN comes last
        is_new = chosen >= _KEPT
        kept = np.take_along_axis(kept, np.where(is_new, 0, chosen)[None], axis=2)
        kept[_VALUE] = np.take_along_axis(values, chosen, axis=1)
        kept[_STEP][is_new], kept[_PASS][is_new] = block.steps[chosen[is_new] - _KEPT], this_pass
        self._kept[..., keys] = kept
        self._bounds[:, keys] = *kept[_VALUE].max(axis=1), kept[_STEP].max(axis=(0, 1))
