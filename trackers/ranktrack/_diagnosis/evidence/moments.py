"""Judges each sample as work or as waiting for other ranks, and adds such moments up to a `Profile`.

With a GPU, the thread's line says nothing about waiting, since the host runs ahead. So a rank waits while its
GPU is in a collective. Without one, it waits while its thread is blocked by a collective.
"""

from __future__ import annotations

import bisect
import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ranktrack._diagnosis.evidence.collectives import Counters
from ranktrack._diagnosis.evidence.progress import ProgressHistory
from ranktrack._diagnosis.evidence.sampling import Sample
from ranktrack._model.evidence import Location
from ranktrack._model.profiles import BusyShare, Measure, PhaseTotal, Profile

PhaseTotals = Mapping[str, PhaseTotal]
"""This maps the name of each phase to its total since the tracker was made."""

LONG_PAUSE = 0.7
"""A pause of this length holds several samples, and is judged by itself. Shorter ones are part of a step."""
_PAUSES_OF_A_NEW_PACE = 3
"""So many pauses with no ordinary step between them are no pauses: the steps have become longer."""
_MOSTLY = 0.9
"""A GPU's waits count as known if they are for this share of the samples."""
_MOST_CODE_LINES = 6
_MOST_PHASES = 16
"""A profile names only the largest lines and phases, so that a heartbeat stays small."""


class Moment(Struct, frozen=True, gc=False):
    """A sample, and the time that it stands for."""

    time: float
    seconds: float
    """This is the time since the sample before, which is long if the GIL was held meanwhile."""
    location: Location
    counters: Counters
    is_waiting: bool | None
    """This is None if the thread held the GIL beside a GPU, which may be work or a wait for that GPU."""
    is_collecting: bool
    was_held_up: bool


class Pause(NamedTuple):
    begin: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.begin


def judge(sample: Sample, seconds: float, *, was_held_up: bool, has_collected: bool) -> Moment:
    """Makes a moment of a sample. One that `was_held_up` came late, as when another thread had the GIL."""
    location = sample.location
    counters = sample.counters
    is_collecting = was_held_up and has_collected
    is_waiting: bool | None
    if is_collecting:
        is_waiting = False
    elif not counters.has_gpu_group:
        is_waiting = _is_thread_waiting(location, counters)
    elif was_held_up:
        is_waiting = None
    elif counters.gpu_is_in_collective is not False:
        is_waiting = True
    else:  # A wait in a gloo group costs nothing while the GPU has work.
        is_blocked = location.activity == "communicating" and bool(counters.cpu_is_pending)
        is_waiting = is_blocked and not counters.gpu_is_pending
    return Moment(sample.time, seconds, location, counters, is_waiting, is_collecting, was_held_up)


def _is_thread_waiting(location: Location, counters: Counters) -> bool:
    if location.activity == "synchronizing":  # A backward pass waits only if it has begun a collective.
        return counters.cpu_is_pending is not False
    return location.activity == "communicating"


def is_work(moment: Moment) -> bool:
    """Returns whether the rank is known not to have waited for others, even if it held the GIL."""
    if moment.is_waiting is None:
        # torch learns late that a collective has ended, so a thread that waited for one finds it pending.
        return not moment.counters.gpu_is_pending
    return not moment.is_waiting


def measured(moments: Sequence[Moment]) -> tuple[Measure, Sequence[Moment]]:
    """Returns how these moments show waiting. If the counters show none, the host has to tell."""
    counters = moments[-1].counters
    if not counters.has_gpu_group:
        return "thread", moments
    if counters.completed == moments[0].counters.completed and not counters.gpu_is_pending:
        return "host", [replace(each, is_waiting=each.location.activity != "working") for each in moments]
    known = sum(each.counters.gpu_is_in_collective is not None for each in moments)
    return "gpu" if known >= _MOSTLY * len(moments) else "queue", moments


def pauses_during(moments: Sequence[Moment], progress: ProgressHistory) -> list[Pause]:
    """Returns the pauses that these moments touch, in order. The last may still be going on."""
    longest = progress.longest_without_pause
    pauses = [Pause(begin, end) for begin, end in progress.pauses if end > moments[0].time]
    if moments[-1].time - progress.last > longest:
        pauses.append(Pause(progress.last, moments[-1].time))
    rows: list[list[Pause]] = []
    for pause in pauses:
        if rows and _is_same_pace(rows[-1][-1], pause, longest):
            rows[-1].append(pause)
        else:
            rows.append([pause])
    return [pause for row in rows if len(row) < _PAUSES_OF_A_NEW_PACE for pause in row]


def _is_same_pace(before: Pause, pause: Pause, longest_without_pause: float) -> bool:
    """Returns whether a pause directly follows one of about its length."""
    is_adjacent = pause.begin - before.end < longest_without_pause
    return is_adjacent and before.seconds / 2 < pause.seconds < before.seconds * 2


def within(moments: Sequence[Moment], pause: Pause) -> Sequence[Moment]:
    return moments[_index_after(moments, pause.begin) : _index_after(moments, pause.end)]


def outside(moments: Sequence[Moment], pauses: Iterable[Pause]) -> list[Moment]:
    kept: list[Moment] = []
    start = 0
    for pause in pauses:
        kept += moments[start : _index_after(moments, pause.begin)]
        start = _index_after(moments, pause.end)
    kept += moments[start:]
    return kept


def _index_after(moments: Sequence[Moment], time: float) -> int:
    return bisect.bisect(moments, time, key=lambda moment: moment.time)


def build_profile(
    moments: Sequence[Moment], pauses: Sequence[Pause], phases: dict[str, PhaseTotal]
) -> Profile:
    """Adds the moments up to where the time went."""
    working: dict[str, float] = defaultdict(float)
    waiting: dict[str, float] = defaultdict(float)
    for moment in moments:
        by_line = working if moment.location.activity == "working" else waiting
        by_line[moment.location.where] += moment.seconds
    total = sum(working.values()) + sum(waiting.values())
    largest = heapq.nlargest(_MOST_CODE_LINES, working, working.__getitem__) if total else []

    busy = busy_share(moments)
    return Profile(
        seconds=moments[-1].time - moments[0].time if moments else 0,
        busy=busy,
        steady=busy_share(outside(moments, pauses)) if pauses else busy,
        pauses=len(pauses),
        code_lines={where: round(working[where] / total, 3) for where in largest},
        waits_in=max(waiting, key=waiting.__getitem__, default=None),
        phases=phases,
    )


def busy_share(moments: Iterable[Moment]) -> BusyShare:
    """Returns the share of the time without waiting, among the moments of which that is known."""
    total = 0.0
    squares = 0.0
    busy = 0.0
    for moment in moments:
        if moment.is_waiting is not None:
            seconds = moment.seconds
            total += seconds
            squares += seconds * seconds
            if not moment.is_waiting:
                busy += seconds
    if not squares:
        return BusyShare(0, 0)
    # Samples of uneven weight are worth fewer even ones. This is Kish's effective sample size.
    return BusyShare(busy / total, total * total / squares)


def phases_since(phases: PhaseTotals, at_start: PhaseTotals) -> dict[str, PhaseTotal]:
    """Returns by how much the longest phases have grown."""
    grown = dict(phases)
    for name in grown.keys() & at_start.keys():
        new = grown[name]
        old = at_start[name]
        grown[name] = replace(new, seconds=new.seconds - old.seconds, count=new.count - old.count)
    longest = sorted(grown, key=lambda name: -grown[name].seconds)[:_MOST_PHASES]
    return {name: grown[name] for name in longest if grown[name].count}
