"""What is kept of the calls that a full buffer drops, so that later steps and points stay right."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from ranktrack._worker.calls import Calls


class DroppedCalls:
    """The threads that log add to it, until the buffer hands it over to be read."""

    def __init__(self) -> None:
        self._by_key: dict[int, tuple[int, float, float]] = {}  # how many, the first step and the last

    def __bool__(self) -> bool:
        return bool(self._by_key)

    def add(self, keys: Iterable[int], step: float) -> None:
        for key in keys:
            count, first, _ = self._by_key.get(key, (0, step, math.nan))
            self._by_key[key] = count + 1, first, step

    def as_calls(self) -> Calls:
        """A call of weight 0 for each value. Those before a key's last are all put at its first step."""
        keys, (counts, firsts, lasts) = list(self._by_key), np.array(list(self._by_key.values())).T
        counts = counts.astype(np.intp)
        steps = firsts.repeat(counts)
        steps[counts.cumsum() - 1] = lasts
        zeros, places = np.zeros(len(steps)), np.arange(len(steps))
        return Calls(steps, zeros, zeros, places, places, places, np.repeat(keys, counts), zeros)
