"""The arithmetic of `mean`, `sum`, `min` and `max`, which points and `all_reduce` share.

All of it is in float64, and works on many keys or points at once. A NaN makes its result NaN. NumPy's
warnings are silenced, since an overflow or a NaN is the user's data and no fault of ours.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ranktrack._model.arrays import Floats, Indexes, Mask, flat_indexes

Reduce = Literal["mean", "sum", "min", "max"]


class Partials(NamedTuple):
    """Partial results, one in each row. Merging two gives the partial result of both their values."""

    total: Floats
    """The combined values, weighted for a mean. Keys that share weight and rank have a column each."""
    weight: Floats
    rank: Floats
    """The lowest rank that gave a value, by which a warning names a late value."""

    def select(self, rows: Indexes | Mask) -> Partials:
        return Partials(self.total[rows], self.weight[rows], self.rank[rows])


@dataclass(frozen=True)
class Aggregation:
    """One kind of reduction.

    `start` turns values into partial results, `merge` combines those, and `finish` gives the final numbers.
    """

    combine: np.ufunc
    identity: float
    is_weighted: bool = False

    def empty(self, rows: int, *keys: int) -> Partials:
        """Make partial results of no values. With a count of `keys`, each row has so many columns."""
        return Partials(np.full((rows, *keys), self.identity), np.zeros(rows), np.full(rows, np.inf))

    def start(self, values: Floats, weights: Floats, ranks: Floats) -> Partials:
        """Make a partial result of each row of `values`. It has a positive weight, and came from a rank."""
        if self.is_weighted and (weights != 1).any():
            with np.errstate(all="ignore"):
                values = (values.T * weights).T
        return Partials(values, weights, ranks)

    def merge(self, into: Partials, rows: Indexes, parts: Partials) -> None:
        """Add each of `parts`, in order, to the row of `into` that `rows` names."""
        cells = flat_indexes(rows, into.total.shape[1]) if into.total.ndim == 2 else rows
        with np.errstate(all="ignore"):
            self.combine.at(into.total.reshape(-1), cells, parts.total.ravel())
            np.add.at(into.weight, rows, parts.weight)
        np.minimum.at(into.rank, rows, parts.rank)

    def merge_spans(
        self, into: Partials, rows: Indexes, spans: Iterable[Floats], weights: Floats, ranks: Floats
    ) -> None:
        """Do `start` and `merge` in one, several times faster, for values that go to adjacent rows.

        Each of `spans` is a table of such values. The other arguments have an item for each of their rows.
        """
        is_weighted = self.is_weighted and (weights != 1).any()
        start = 0
        with np.errstate(all="ignore"):
            for values in spans:
                first = rows.item(start)
                end = start + len(values)
                total = into.total[first : first + len(values)]
                self.combine(total, values * weights[start:end, None] if is_weighted else values, out=total)
                start = end
            np.add.at(into.weight, rows, weights)
        np.minimum.at(into.rank, rows, ranks)

    def finish(self, total: Floats, weight: Floats) -> Floats:
        with np.errstate(all="ignore"):
            return total / weight if self.is_weighted else total


AGGREGATIONS: dict[Reduce, Aggregation] = {
    "mean": Aggregation(np.add, 0.0, is_weighted=True),
    "sum": Aggregation(np.add, 0.0),
    "min": Aggregation(np.minimum, np.inf),
    "max": Aggregation(np.maximum, -np.inf),
}


class MetricNames:
    """Holds each key to its first reduction. Values with another one are named `key:reduction`.

    Rank 0's coordinator and its `all_reduce` share one, from their own threads, and so agree on the names.
    """

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._first: dict[str, Reduce] = {}
        self._warn = warn

    def name(self, key: str, reduce: Reduce) -> str:
        """Return the name under which values of `key` with this reduction are kept."""
        while True:
            first = self._first.setdefault(key, reduce)  # This is atomic, so no lock is needed.
            if first == reduce:
                return key
            self._warn(
                f"{key!r} is logged with both reduce={first!r} and reduce={reduce!r}; "
                f"the latter is kept as '{key}:{reduce}'. Use one reduction per key"
            )
            key = f"{key}:{reduce}"
