"""Turns every node's hardware sample into a fixed set of series, and finds the slowest rank."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from ranktrack._coordinator.reducer import Reducer
from ranktrack._model.tables import STEP, TIME

_STRAGGLER_WAIT = 2.0
_IN_TRANSIT = 3.0  # a value may be this old without its rank being behind


class SystemSeries:
    def __init__(self) -> None:
        self._fresh: dict[int, Mapping[str, float]] = {}
        self._since = 0.0

    def add(self, rank: int, sample: Mapping[str, float], now: float) -> None:
        if not self._fresh:
            self._since = now
        self._fresh[rank] = sample

    def take(self, nodes: int, now: float, *, final: bool) -> dict[str, float]:
        """Means over the nodes, and the extremes that a mean would hide; empty until a round is complete."""
        if not self._fresh or not (final or len(self._fresh) >= nodes or now - self._since > _STRAGGLER_WAIT):
            return {}
        found: dict[str, list[float]] = defaultdict(list)
        for sample in self._fresh.values():
            for name, value in sample.items():
                found[name].append(value)
        values = {"nodes": float(len(self._fresh))} | {name: statistics.fmean(v) for name, v in found.items()}
        self._fresh = {}
        for name in ("cpu_percent", "memory_percent"):
            values[f"{name}_max"] = max(found[name])
        for name, pick in (("load_percent", min), ("memory_percent", max)):
            if of_all := [v for key, some in found.items() if key.endswith(f"/{name}") for v in some]:
                values[f"gpu/{name}_{pick.__name__}"] = pick(of_all)
        return values


def lag(reducer: Reducer, now: float) -> dict[str, float]:
    """How much later than the first rank the slowest one logs a step, going by the most shared keys."""
    group = max(
        (group for _, group in reducer.groups),
        key=lambda g: (len(g.positions), max(position.time for position in g.positions.values())),
        default=None,
    )
    if group is None or len(group.positions) < 2:
        return {}
    known = {}
    for name in {position.series for position in group.positions.values()} & group.series.keys():
        series = group.series[name]
        rows = np.concatenate([chunk[:, : TIME + 1] for chunk in (*series.settled, series.open)])
        known[name] = rows[rows[:, STEP].argsort(kind="stable")].T.copy()
    lags = {}
    for rank, position in group.positions.items():
        if position.series in known and not reducer.has_finished(rank):
            steps, firsts = known[position.series]
            after = int(steps.searchsorted(position.step, "right"))
            lags[rank] = (
                position.time - firsts[after - 1] if after and steps[after - 1] == position.step else 0.0
            )
            if after < len(steps) and now - firsts[after] > _IN_TRANSIT:  # it has yet to log that one
                lags[rank] = max(lags[rank], now - firsts[after])
    if not lags:
        return {}
    slowest = max(lags, key=lags.__getitem__)
    return {"lag_seconds": float(lags[slowest]), "slowest_rank": float(slowest)}
