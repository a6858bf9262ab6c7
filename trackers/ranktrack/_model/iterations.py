"""How a rank says which iteration a W&B value belongs to, in a row that the script gave no step.

A key's Nth value is its Nth iteration. But an axis such as "epoch" is in rows of several kinds, which only
some ranks may log. So its value belongs to the iteration of the first other key in its row, its anchor.

The iteration travels as the value's weight, which W&B has no other use for. So it takes the usual path from
the call, and stays right if values are dropped on the way. `_coordinator/reducer/iterations.py` reads it.
"""

from __future__ import annotations

import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import TypeVar

from ranktrack._model.text import words_of

T = TypeVar("T")

NOT_COUNTED = 1.0
"""The weight of a value that says no iteration, as in a row with a step."""
UNPAIRED_VISITS = 1 << 20
"""A value that is averaged with no lower rank's has this visit, plus its rank."""
_PER_ANCHOR = 1 << 32
"""An anchored value's weight has the iteration in its low 32 bits, and a number for the anchor above."""
_ANCHORS = (1 << 21) - 1
"""With this many numbers for anchors, a weight stays below 2**53, and so is exact as a float."""
_AXIS_WORDS = frozenset(["step", "iter", "iteration", "epoch", "batch", "update", "episode"])
_FILLER_WORDS = frozenset(["global", "train", "num", "idx"])
"""A key is taken for an axis if its last part has only words of these two sets, as "global_step" has."""


class IterationCounter:
    """Counts how many values each key has had, on one rank in one run. One thread at a time calls it."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._is_axis: dict[str, bool] = {}

    def declare_axis(self, key: str) -> None:
        """Notes a key that `define_metric` has made an x axis."""
        self._is_axis[key] = True

    def count(self, row: Mapping[str, T]) -> None:
        """Only counts the row. A process that is alone needs no weights, but may yet join a group."""
        self._counts.update(row.keys())

    def by_weight(self, row: Mapping[str, T]) -> dict[float, dict[str, T]]:
        """Counts the row, and returns its values by the weight that each is to be logged with."""
        self.count(row)
        anchor = next((key for key in row if not self._counts_as_axis(key)), None)
        found: defaultdict[float, dict[str, T]] = defaultdict(dict)
        for key, value in row.items():
            if anchor is not None and self._counts_as_axis(key):
                number = 1 + zlib.crc32(anchor.encode(errors="replace")) % _ANCHORS
                found[weight_of(number * _PER_ANCHOR + self._counts[anchor])][key] = value
            else:
                found[weight_of(self._counts[key])][key] = value
        return found

    def _counts_as_axis(self, key: str) -> bool:
        """Returns whether the key is declared as an axis, or is named like one.

        A wrong guess changes nothing where the ranks' rows begin with the same key.
        """
        if key not in self._is_axis:
            words = words_of(key.replace(".", "/").rpartition("/")[2])
            self._is_axis[key] = bool(words) and set(words) - _FILLER_WORDS <= _AXIS_WORDS
        return self._is_axis[key]


def weight_of(iteration: int) -> float:
    """Returns the weight that stands for an iteration. Iterations count from 1."""
    return NOT_COUNTED + iteration


def anchor_of(weight: float) -> int:
    """Returns a number that stands for the anchor's key, or 0 if the value has none."""
    return int(weight) // _PER_ANCHOR
