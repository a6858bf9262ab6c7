"""Finds a rank that logs its steps well after the others, as one may if no collective holds them together."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from ranktrack._coordinator.reducing.cells import RANK, STEP, TIME
from ranktrack._model.arrays import Floats, Indexes, widened

_IN_TRANSIT = 3.0  # a value may be this old without its rank being behind
_SMALLEST_LAG = 0.5  # less is chance, since a collective has often just aligned the ranks
_MAX_KEY_SETS, _MAX_ARRIVALS, _MAX_STEPS = 16, 300, 200


@dataclass
class _KeySet:
    latest: Floats = field(default_factory=lambda: np.empty((2, 0)))
    """Each rank's last step and its time, or NaN."""
    earliest: deque[Floats] = field(default_factory=lambda: deque(maxlen=_MAX_ARRIVALS))
    """Steps, and when they were first logged."""

    def ranks(self) -> Indexes:
        return np.flatnonzero(~np.isnan(self.latest[0]))


class Lag:
    """Goes by the set of keys that most ranks log together."""

    def __init__(self) -> None:
        self._key_sets: dict[bytes, _KeySet] = {}

    def add(self, key_ids: bytes, arrived: Floats, merged: Floats) -> None:
        """The cells of a table's rows: as the ranks sent them, and one for each step."""
        key_set = self._key_sets[key_ids] = self._key_sets.pop(key_ids, _KeySet())
        last = np.flatnonzero(np.append(arrived[RANK, 1:] != arrived[RANK, :-1], True))
        ranks = arrived[RANK, last].astype(np.intp)
        key_set.latest = widened(key_set.latest, ranks.max() + 1, np.nan)
        key_set.latest[:, ranks] = arrived[STEP, last], arrived[TIME, last]
        key_set.earliest.append(merged[[STEP, TIME], -_MAX_STEPS:])
        if len(self._key_sets) > _MAX_KEY_SETS:
            del self._key_sets[next(iter(self._key_sets))]

    def forget(self, rank: int) -> None:
        for key_set in self._key_sets.values():
            key_set.latest[:, rank : rank + 1] = np.nan

    def slowest_rank_metrics(self, now: float) -> dict[str, float]:
        """How much later than the first rank the slowest one logged its last step, or is overdue."""
        shared = max(
            reversed(self._key_sets.values()), key=lambda key_set: len(key_set.ranks()), default=None
        )
        if shared is None or len(ranks := shared.ranks()) < 2:
            return {}
        known = np.concatenate(list(shared.earliest), axis=1)
        steps, times = known[:, np.lexsort(known[::-1])]
        at, when = shared.latest[:, ranks]
        here, beyond = steps.searchsorted(at), steps.searchsorted(at, "right")
        lags = np.where(here < beyond, when - times.take(here, mode="clip"), 0)
        overdue = np.where(beyond < len(steps), now - times.take(beyond, mode="clip"), 0)
        lags = np.maximum(lags, np.where(overdue > _IN_TRANSIT, overdue, 0))
        if lags.max() < _SMALLEST_LAG:
            return {}
        return {"lag_seconds": float(lags.max()), "slowest_rank": float(ranks[lags.argmax()])}
