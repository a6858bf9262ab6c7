"""The histogram that users and backends get."""

from __future__ import annotations

import bisect
import itertools
import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True, slots=True)
class Histogram:
    """Of all ranks' values. The NaN and the infinities are counted apart, and are in no other field."""

    count: int
    sum: float
    min: float
    """NaN if `count` is 0, as are `max` and every quantile."""
    max: float
    edges: tuple[float, ...]
    """Ascending, from `min` to `max`, and one more than `counts`. There may be thousands.

    A bucket may have no width, as that of the zeros has none.
    """
    counts: tuple[int, ...]
    nans: int = 0
    infinities: int = 0

    def quantile(self, q: float) -> float:
        """Within 1% of the value at `q` in the sorted values, or the one before it if `q` falls between."""
        if not 0 <= q <= 1:
            raise ValueError(f"q={q!r} must be from 0 to 1, as 0.5 is for the median")
        if not self.count or q in (0, 1):
            return self.max if q else self.min
        at = bisect.bisect_right(list(itertools.accumulate(self.counts)), math.floor(q * (self.count - 1)))
        return self.edges[at] + (self.edges[at + 1] - self.edges[at]) / 2
