"""Turns every node's hardware sample into a fixed set of series."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Mapping

_WAIT_FOR_NODES = 2.0


class SystemSeries:
    """Owns the samples since the last `take`. Only the coordinator's thread calls it."""

    def __init__(self) -> None:
        self._fresh: dict[int, Mapping[str, float]] = {}
        self._nodes: set[int] = set()
        self._since = 0.0

    def add(self, rank: int, sample: Mapping[str, float], now: float) -> None:
        """One rank's sample covers its node. Other ranks may add a GPU that only they can see."""
        if "cpu_percent" in sample:
            self._since = self._since if self._nodes else now
            self._nodes.add(rank)
        self._fresh[rank] = sample

    def take(self, nodes: int, now: float, *, final: bool) -> dict[str, float]:
        """Means over the nodes, and the extremes that a mean would hide; empty until all have reported."""
        if not self._nodes or not (final or len(self._nodes) >= nodes or now - self._since > _WAIT_FOR_NODES):
            return {}
        found: dict[str, list[float]] = defaultdict(list)
        for sample in self._fresh.values():
            for name, value in sample.items():
                found[name].append(value)
        values = {"nodes": float(len(self._nodes))} | {name: statistics.fmean(v) for name, v in found.items()}
        self._fresh, self._nodes = {}, set()
        for name in ("cpu_percent", "memory_percent"):
            values[f"{name}_max"] = max(found[name])
        for name, pick in (("load_percent", min), ("memory_percent", max)):
            if of_all := [v for key, some in found.items() if key.endswith(f"/{name}") for v in some]:
                values[f"gpu/{name}_{pick.__name__}"] = pick(of_all)
        return values
