"""Turns samples of a rank's location into where its time goes."""

from __future__ import annotations

import bisect
import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ranktrack._diagnosis.pace import Pace
from ranktrack._model.evidence import Busy, Location, PhaseTotal, Profile

RECURRING = 3
"""With this many pauses in one profile, they count as a pattern."""
_MOST_PLACES, _MOST_PHASES = 6, 16
_LONG_PAUSE = 5.0  # from here on it is a matter for the stall rules, and in no profile


class Sample(NamedTuple):
    time: float
    seconds: float
    """Since the sample before, which is long ago if the GIL was held meanwhile."""
    location: Location


def profile(
    samples: Sequence[Sample],
    pace: Pace,
    phases: Mapping[str, PhaseTotal],
    earlier: Mapping[str, PhaseTotal],
) -> Profile | None:
    """`phases` and `earlier` are the totals at the last sample and at the first."""
    if not samples:
        return None
    pauses = [pause for pause in pace.pauses if pause[1] > samples[0].time]
    if samples[-1].time - pace.last > pace.longest_without_pause:
        pauses.append((pace.last, samples[-1].time + 1e-6))
    times, kept, steady, start = [sample.time for sample in samples], list[Sample](), list[Sample](), 0
    for begin, end in pauses:
        first, last = bisect.bisect(times, begin), bisect.bisect(times, end)
        steady += samples[start:first]
        kept += samples[start : last if end - begin < _LONG_PAUSE else first]
        start = last
    kept, steady = [*kept, *samples[start:]], [*steady, *samples[start:]]
    if not any(sample.seconds for sample in steady):
        return None
    working, waiting = defaultdict[str, float](float), defaultdict[str, float](float)
    # Places in a pause that happens only now and then would explain nothing.
    shown = kept if len(pauses) >= RECURRING else steady
    total = sum(sample.seconds for sample in shown)
    for _, seconds, location in shown:
        (working if location.activity == "working" else waiting)[location.place] += seconds
    busy = _busy(kept)
    return Profile(
        seconds=times[-1] - times[0],
        busy=busy,
        steady=_busy(steady) if pauses else busy,
        pauses=len(pauses),
        places={
            place: round(working[place] / total, 3)
            for place in heapq.nlargest(_MOST_PLACES, working, working.__getitem__)
        },
        waits_in=max(waiting, key=waiting.__getitem__, default=None),
        phases=_since(phases, earlier),
    )


def _busy(samples: Sequence[Sample]) -> Busy:
    total = squares = working = 0.0
    for _, seconds, location in samples:
        total += seconds
        squares += seconds * seconds
        working += seconds * (location.activity == "working")
    return Busy(working / total, total * total / squares) if squares else Busy(0, 0)


def _since(phases: Mapping[str, PhaseTotal], earlier: Mapping[str, PhaseTotal]) -> dict[str, PhaseTotal]:
    found = dict(phases)
    for name in found.keys() & earlier.keys():
        total, old = found[name], earlier[name]
        found[name] = replace(total, seconds=total.seconds - old.seconds, count=total.count - old.count)
    longest = sorted(found, key=lambda name: -found[name].seconds)[:_MOST_PHASES]
    return {name: found[name] for name in longest if found[name].count}
