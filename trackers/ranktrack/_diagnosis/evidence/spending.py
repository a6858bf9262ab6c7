"""Says where a rank's last few seconds have gone, so that rank 0 can tell which part of a step has grown.

A profile cannot, since it blends half a minute, and gives a wait for the GPU to the line that waits.
"""

from __future__ import annotations

from collections import Counter, deque

from msgspec import Struct

from ranktrack._diagnosis.evidence.collectives import Counters
from ranktrack._model.evidence import Location
from ranktrack._model.profiles import COMMUNICATION, GPU, GPU_OR_COMMUNICATION, STRETCH_SECONDS, Spending

_WINDOW = 3.0
"""Rank 0 looks at a healthy job about this often."""
_MOST_PLACES = 6
_MOST_MARKS = 6
"""These bound the size of a heartbeat."""


class _Entry(Struct, gc=False):
    time: float
    seconds: float
    place: str
    collectives: int


def place_of(location: Location, counters: Counters, *, has_gpu: bool, may_wait_for_gpu: bool) -> str:
    """Returns the line in which the thread works, or else what it waits for."""
    if location.activity == "working" and not may_wait_for_gpu:
        return location.where
    if counters.gpu_is_in_collective or (
        location.activity == "communicating" and not counters.gpu_is_pending
    ):
        return COMMUNICATION
    if not has_gpu:  # The thread is in a backward pass, which waits only if it has begun a collective.
        return COMMUNICATION if counters.queued and counters.cpu_is_pending is not False else location.where
    is_hidden = counters.gpu_is_in_collective is None or (counters.has_gpu_group and counters.replays > 0)
    return GPU_OR_COMMUNICATION if is_hidden else GPU


class SpendingLog:
    """Owns the places of a rank's latest samples, and some of its logged steps. One thread calls it."""

    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque()
        self._marks: deque[tuple[int, float]] = deque(maxlen=_MOST_MARKS)

    def add(self, now: float, place: str, counters: Counters) -> None:
        seconds = now - self._entries[-1].time if self._entries else 0.0
        collectives = counters.completed if counters.has_gpu_group else counters.queued
        self._entries.append(_Entry(now, seconds, place, collectives))
        while len(self._entries) > 2 and self._entries[1].time < now - _WINDOW:
            self._entries.popleft()

    def add_step(self, step: int, moment: float) -> None:
        if not self._marks or (step != self._marks[-1][0] and moment >= self._marks[-1][1] + STRETCH_SECONDS):
            self._marks.append((step, moment))

    def forget_samples(self) -> None:
        self._entries.clear()

    def summary(self) -> Spending | None:
        if len(self._entries) < 2:
            return None
        first, *entries = self._entries
        places: Counter[str] = Counter()
        for entry in entries:
            places[entry.place] += round(1000 * entry.seconds)
        return Spending(
            milliseconds=places.total(),
            places=dict(places.most_common(_MOST_PLACES)),
            collectives=max(entries[-1].collectives - first.collectives, 0),
            marks=tuple(self._marks),
        )
