"""Answers a `ProfileRequest`, for which a rank samples faster and also follows each of its process groups."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from ranktrack._capture import gpus
from ranktrack._diagnosis.evidence import moments as judging
from ranktrack._diagnosis.evidence.collectives import GroupPosition
from ranktrack._diagnosis.evidence.moments import LONG_PAUSE, Moment, Pause, PhaseTotals
from ranktrack._diagnosis.evidence.progress import ProgressHistory
from ranktrack._model.profiles import DetailedProfile, GroupUse, ProfileRequest, function_of

_SLICES = 8
"""The time is cut into this many parts, from whose scatter rank 0 learns how far to trust their mean."""
_MOST_UNSEEN = 0.15
"""The slices say nothing if the thread held the GIL beside a GPU for more than this share of the time."""
_RANKS_WITH_DETAIL = 32
"""Only so many ranks send their work before each collective, which is too much from a large job."""
_MOST_FUNCTIONS = 24
_MOST_GROUPS = 12
"""An answer names only the commonest functions and the busiest groups."""


def seconds_without_core() -> float:
    """Returns how long this process's Python threads have waited for a core, as far as Linux says."""
    nanoseconds = 0
    for thread in threading.enumerate():
        with contextlib.suppress(OSError):
            nanoseconds += int(Path(f"/proc/self/task/{thread.native_id}/schedstat").read_text().split()[1])
    return nanoseconds / 1e9


class Survey:
    """Owns the moments for one request. Only the observer's thread calls it."""

    def __init__(self, request: ProfileRequest, rank: int, now: float, phases: PhaseTotals) -> None:
        self.request = request
        self.ends_at = now + request.seconds
        self._began_at = now
        self._sends_detail = rank < _RANKS_WITH_DETAIL
        self._phases_at_start = phases
        self._moments: list[Moment] = []
        self._positions: list[Mapping[str, GroupPosition]] = []

    def add(self, moment: Moment, positions: Mapping[str, GroupPosition]) -> None:
        if not self._moments:  # The first sample also stands for time before the request came.
            moment = replace(moment, seconds=min(moment.seconds, moment.time - self._began_at))
        self._moments.append(moment)
        self._positions.append(positions)

    def _used_groups(self) -> list[str]:
        """Returns the groups in which the rank has got on, the busiest first."""
        first = self._positions[0]
        last = self._positions[-1]
        moved = Counter({name: abs(last[name].number - first[name].number) for name in first if name in last})
        return [name for name, operations in moved.most_common(_MOST_GROUPS) if operations]

    def answer(
        self, progress: ProgressHistory, phases: PhaseTotals, sending: Mapping[str, bool]
    ) -> DetailedProfile | None:
        """Adds the moments up. `sending` has the groups with sends, and whether each has collectives too."""
        if not self._moments:
            return None
        measure, everything = judging.measured(self._moments)
        pauses = judging.pauses_during(everything, progress)
        long_pauses = [pause for pause in pauses if pause.seconds >= LONG_PAUSE]
        moments = judging.outside(everything, long_pauses)
        unseen = _share(everything, lambda moment: moment.is_waiting is None)
        in_collectives = {
            moment.time
            for moment, positions in zip(everything, self._positions, strict=True)
            if moment.is_waiting
            and any(at.is_under_way for name, at in positions.items() if name not in sending)
        }
        profile = judging.build_profile(moments, pauses, judging.phases_since(phases, self._phases_at_start))
        return DetailedProfile(
            number=self.request.number,
            profile=replace(profile, seconds=everything[-1].time - self._began_at),
            measure=measure,
            slices=self._slices(moments if unseen <= _MOST_UNSEEN else []),
            working=_share(moments, lambda moment: moment.location.activity == "working"),
            in_collectives=_share(moments, lambda moment: moment.time in in_collectives),
            drained=_share(moments, lambda moment: not moment.counters.gpu_is_pending),
            collecting=_share(everything, lambda moment: moment.is_collecting),
            functions=_functions(everything),
            groups={name: self._group_use(name, sending) for name in self._used_groups()},
            clock=None if measure == "thread" else gpus.gpu_clock(),
        )

    def _slices(self, moments: Sequence[Moment]) -> tuple[float | None, ...]:
        length = self.request.seconds / _SLICES
        edges = [self._began_at + index * length for index in range(_SLICES + 1)]
        slices = []
        for begin, end in itertools.pairwise(edges):
            inside = judging.within(moments, Pause(begin, end))
            is_covered = sum(moment.seconds for moment in inside) >= length / 2
            is_seen = _share(inside, lambda moment: moment.is_waiting is None) <= _MOST_UNSEEN
            slices.append(round(judging.busy_share(inside).share, 3) if is_covered and is_seen else None)
        return tuple(slices)

    def _group_use(self, name: str, sending: Mapping[str, bool]) -> GroupUse:
        first = self._positions[0][name].number
        last = self._positions[-1][name].number
        if name in sending:
            return GroupUse(first, last, "both" if sending[name] else "sends", None)
        if not self._sends_detail:
            return GroupUse(first, last, "collectives", None)
        work: dict[int, float] = defaultdict(float)
        for moment, positions in zip(self._moments, self._positions, strict=True):
            if judging.is_work(moment) and name in positions:
                work[positions[name].number] += moment.seconds
        return GroupUse(first, last, "collectives", dict(work))


def _share(moments: Sequence[Moment], counts: Callable[[Moment], bool]) -> float:
    total = sum(moment.seconds for moment in moments)
    return sum(moment.seconds for moment in moments if counts(moment)) / total if total else 0.0


def _functions(moments: Sequence[Moment]) -> tuple[str, ...]:
    seen: Counter[str] = Counter()
    for location, count in Counter(moment.location for moment in moments).items():
        for function in map(function_of, {location.where, *location.stack.splitlines()}):
            seen[function] += count
    return tuple(function for function, _ in seen.most_common(_MOST_FUNCTIONS))
