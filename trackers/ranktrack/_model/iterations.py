"""How a rank says which iteration a W&B value belongs to, in a row that the script gave no step.

A key's Nth value is its Nth iteration. But an axis such as "epoch" is in rows of several kinds, which only
some ranks may log. So its value belongs to the iteration of the first other key in its row, its anchor.

The iteration travels as the value's weight, which W&B has no other use for. So it takes the usual path from
the call, and stays right if values are dropped on the way.
"""

from __future__ import annotations

import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import TypeVar

from ranktrack._model.text import words_of

T = TypeVar("T")

NOT_COUNTED = 1.0
UNPAIRED_VISITS = 1 << 20
"""A value that is averaged with no lower rank's has this visit, plus its rank."""
_PER_ANCHOR = 1 << 32
_ANCHORS = (1 << 21) - 1  # a weight stays below 2**53, and so exact
_AXIS_WORDS = frozenset(["step", "iter", "iteration", "epoch", "batch", "update", "episode"])


class IterationCounter:
    """Owns the counts of one rank in one run. One thread at a time calls it."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._is_axis: dict[str, bool] = {}

    def declare_axis(self, key: str) -> None:
        self._is_axis[key] = True

    def count(self, row: Mapping[str, T]) -> None:
        self._counts.update(row.keys())

    def by_weight(self, row: Mapping[str, T]) -> dict[float, dict[str, T]]:
        """Counts the row, and gives its values by the weight that each is to be logged with."""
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
        """Its name may say so too. A mistake changes nothing where the ranks' rows begin alike."""
        if key not in self._is_axis:
            words = words_of(key.replace(".", "/").rpartition("/")[2])
            self._is_axis[key] = bool(words) and set(words) - {"global", "train", "num", "idx"} <= _AXIS_WORDS
        return self._is_axis[key]


def weight_of(iteration: int) -> float:
    """Iterations count from 1."""
    return NOT_COUNTED + iteration


def anchor_of(weight: float) -> int:
    """A number that stands for the anchor's key, or 0 if the value has none."""
    return int(weight) // _PER_ANCHOR
