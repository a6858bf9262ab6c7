"""The histogram that users and backends get."""

from __future__ import annotations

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
    """Ascending, from `min` to `max`, and one more than `counts`. There may be thousands."""
    counts: tuple[int, ...]
    nans: int = 0
    infinities: int = 0

    def quantile(self, q: float) -> float:
        seen = 0
        for low, high, count in zip(self.edges, self.edges[1:], self.counts, strict=False):
            if (seen := seen + count) > q * (self.count - 1):
                return (low + high) / 2
        return float("nan")
