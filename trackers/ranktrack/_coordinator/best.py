"""Follows every key's lowest and highest point, since `define_metric` may come after them. No I/O."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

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
_EARLIER_ATTEMPT = -1


class BestValues:
    """Owns the definitions, and which best values have been given out."""

    def __init__(self) -> None:
        self._definitions: list[DefinitionEntry] = []
        self._numbers = Numbering()
        self._kept = np.empty((3, len(_SIDES), _KEPT, 0))
        """Value, step and pass; by side, candidate and key. The highest are negated, so the least is best."""
        self._bounds = np.empty((3, 0))
        """For each key, its worst candidate on either side, and the highest step among them."""
        self._sides: list[int] = []  # of each key, or -1
        self._given: dict[str, tuple[int, float]] = {}

    def resume(self, definitions: Sequence[DefinitionEntry], keys: Sequence[str], totals: Pages) -> None:
        """`totals` has a page for each of the keys."""
        self._definitions = list(definitions)
        self._numbers = Numbering(keys)
        self._kept = widened(self._kept, len(keys), np.nan)
        for name, side in _SIDES.items():
            first = self._kept[:, side, 0]
            first[_VALUE, totals["key"]] = totals[name] * _SIGNS[side, 0]
            first[_STEP, totals["key"]], first[_PASS] = totals[f"{name}_step"], _EARLIER_ATTEMPT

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
        if not self._definitions:
            return {}
        names = list(self._numbers)
        self._sides += [
            _SIDES.get(best_of(key, self._definitions) or "", -1) for key in names[len(self._sides) :]
        ]
        all_sides = np.array(self._sides, np.intp)
        keys = np.flatnonzero(all_sides >= 0)
        sides = all_sides[keys]
        first = self._kept[_VALUE, sides, :, keys].argsort(axis=1)[:, 0]
        values, steps, _ = self._kept[:, sides, first, keys]
        found = zip(keys.tolist(), steps.tolist(), (values * _SIGNS[sides, 0, 0]).tolist(), strict=True)
        changes = {
            names[key]: (int(step), value)
            for key, step, value in found
            if not math.isnan(value) and value != self._given.get(names[key], (0, math.nan))[1]
        }
        self._given.update(changes)
        return changes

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
