"""Finds the first NaN of each key, and ranks whose values stay apart."""

from __future__ import annotations

from ranktrack._diagnosis.wording import Hosts
from ranktrack._model.entries import TextEntry
from ranktrack._model.records import Finding


class ValueWatch:
    def take(self, hosts: Hosts, now: float, *, final: bool) -> list[Finding | TextEntry]:
        """New findings, changes to earlier ones with the same kind and key, and the values behind them."""
        return []

    def distances(self) -> dict[int, tuple[str, float]]:
        """For each rank, the key in which it is furthest from the median, and by what share of the median."""
        return {}
