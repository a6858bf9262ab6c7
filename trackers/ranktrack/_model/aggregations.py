"""How values are reduced, for points and for `all_reduce` alike."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ranktrack._model.arrays import Floats, Indexes, Mask, flat_indexes

Reduce = Literal["mean", "sum", "min", "max"]


class Partials(NamedTuple):
    """Partial results, one in each row."""

    total: Floats
    """It has a column for each key if several keys share the row's weight and rank."""
    weight: Floats
    rank: Floats
    """The lowest rank that gave a value, by which a late one is named."""

    def select(self, rows: Indexes | Mask) -> Partials:
        return Partials(self.total[rows], self.weight[rows], self.rank[rows])


@dataclass(frozen=True)
class Aggregation:
    """`start` turns values into partial results, `merge` combines those, and `finish` gives the numbers."""

    combine: np.ufunc
    identity: float
    is_weighted: bool = False

    def empty(self, rows: int, *keys: int) -> Partials:
        return Partials(np.full((rows, *keys), self.identity), np.zeros(rows), np.full(rows, np.inf))

    def start(self, values: Floats, weights: Floats, ranks: Floats) -> Partials:
        """`weights` must be positive, and `ranks` says where each row of `values` came from."""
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
        """As `start` and `merge`, several times faster, for spans of values that each go to adjacent rows."""
        is_weighted = self.is_weighted and (weights != 1).any()
        start = 0
        with np.errstate(all="ignore"):
            for values in spans:
                first, end = rows.item(start), start + len(values)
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
    """Holds each key to its first reduction: values with another one are named `key:reduction`.

    Rank 0's coordinator and its `all_reduce` share one, from their own threads, and so agree.
    """

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._first: dict[str, Reduce] = {}
        self._warn = warn

    def name(self, key: str, reduce: Reduce) -> str:
        while (first := self._first.setdefault(key, reduce)) != reduce:
            self._warn(
                f"{key!r} is logged with both reduce={first!r} and reduce={reduce!r}; "
                f"the latter is kept as '{key}:{reduce}'. Use one reduction per key"
            )
            key = f"{key}:{reduce}"
        return key
