"""Finds the rank that logs its steps last."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from ranktrack._model.arrays import Floats
from ranktrack._model.messages import STEP, TIME

_IN_TRANSIT = 3.0  # a value may be this old without its rank being behind
_MAX_KEY_SETS, _MAX_ARRIVALS = 16, 600


@dataclass
class _KeySet:
    latest: dict[int, list[float]] = field(default_factory=dict)
    """Each rank's last step, and its time."""
    earliest: deque[Floats] = field(default_factory=lambda: deque(maxlen=_MAX_ARRIVALS))
    """Steps, and when they were first logged."""


class Lag:
    """Goes by the set of keys that most ranks log together."""

    def __init__(self) -> None:
        self._key_sets: dict[bytes, _KeySet] = {}

    def add(self, key_ids: bytes, ranks: list[int], latest_rows: Floats, earliest_rows: Floats) -> None:
        key_set = self._key_sets[key_ids] = self._key_sets.pop(key_ids, _KeySet())
        key_set.latest.update(zip(ranks, latest_rows[[STEP, TIME]].T.tolist(), strict=True))
        key_set.earliest.append(earliest_rows[[STEP, TIME], -1000:])
        if len(self._key_sets) > _MAX_KEY_SETS:
            del self._key_sets[next(iter(self._key_sets))]

    def forget(self, rank: int) -> None:
        for key_set in self._key_sets.values():
            key_set.latest.pop(rank, None)

    def metrics(self, now: float) -> dict[str, float]:
        """How much later than the first rank the slowest one logged its last step, or is overdue."""
        shared = max(reversed(self._key_sets.values()), key=lambda key_set: len(key_set.latest), default=None)
        if shared is None or len(shared.latest) < 2:
            return {}
        known = np.concatenate(list(shared.earliest), axis=1)
        steps, times = known[:, np.lexsort(known[::-1])]
        at, when = np.array(list(shared.latest.values())).T
        here, beyond = steps.searchsorted(at), steps.searchsorted(at, "right")
        lags = np.where(here < beyond, when - times.take(here, mode="clip"), 0)
        overdue = np.where(beyond < len(steps), now - times.take(beyond, mode="clip"), 0)
        lags = np.maximum(lags, np.where(overdue > _IN_TRANSIT, overdue, 0))
        return {"lag_seconds": float(lags.max()), "slowest_rank": float(list(shared.latest)[lags.argmax()])}
