"""Follows the last value of each key that has abandoned points, for backends that cannot drop those."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from ranktrack._model.blocks import Block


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
        rows, self._rows = self._rows, {}
        for keys, (place, values) in rows.items():
            for key, value in zip(keys, values, strict=True):
                if key not in self._own or self._own[key][0] <= place:
                    self._own[key] = place, value
