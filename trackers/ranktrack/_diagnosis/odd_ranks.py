"""The ranks that are worth a row of their own. This is far weaker evidence than a finding needs."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence

from ranktrack._diagnosis.stalls import SHORTEST, idle_seconds
from ranktrack._model.evidence import RankState

_BUSIER_BY = 0.25
_FURTHER_BY, _SMALLEST_DISTANCE = 10, 0.1


def odd_ranks(states: Sequence[RankState]) -> list[int]:
    """Those that are silent or have failed, unlike most; then the idle, the busy and the distant ones."""
    found = [
        *_beyond(states, lambda state: state.is_silent, lambda usual: usual),
        *_beyond(states, lambda state: state.ending in ("failed", "killed"), lambda usual: usual),
        *_beyond(states, _idle, lambda usual: max(SHORTEST, 2 * usual)),
        *_beyond(states, _busy, lambda usual: usual + _BUSIER_BY),
        *_beyond(states, _distance, lambda usual: max(_SMALLEST_DISTANCE, _FURTHER_BY * usual)),
    ]
    return list(dict.fromkeys(found))


def _beyond(
    states: Sequence[RankState], measure: Callable[[RankState], float | None], limit: Callable[[float], float]
) -> list[int]:
    """The ranks beyond the `limit` that goes with the median, the furthest first."""
    values = {state.rank: value for state in states if (value := measure(state)) is not None}
    most = limit(statistics.median(values.values())) if values else 0
    return sorted((rank for rank in values if values[rank] > most), key=lambda rank: -values[rank])


def _idle(state: RankState) -> float | None:
    return None if state.ending else idle_seconds(state)


def _busy(state: RankState) -> float | None:
    return state.pulse.profile.busy.share if state.pulse and state.pulse.profile else None


def _distance(state: RankState) -> float | None:
    return abs(state.distance[1]) if state.distance else None
