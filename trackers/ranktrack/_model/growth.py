"""Tells from the history of a resource whether it will run out.

The rule: a resource runs short if its peak has risen about equally in each of the last three periods of some
length, each time by more within half a period than is now left, and has not paused for longer than before.

Steady growth is thus warned of when six sevenths of the room are gone, be it after minutes or weeks, and a
staircase when its next step will not fit. An earlier warning could not tell a leak from a cache that fills.
Jumps, sawtooth use and growth that slows down do not rise equally.
"""

from __future__ import annotations

import itertools
import math
from collections import deque

import numpy as np

from ranktrack._model.arrays import Floats
from ranktrack._model.resources import Gauge, Rise, Shortage

SHORTEST_PERIOD = 25.0
"""Growth must last for about three of these."""
_LEAST_NOTICE = 55.0
"""Fast growth is warned of as soon as fewer seconds than these are left."""
_PERIOD_RATIO = 1.15
_SLICES = 8
"""Each period is looked at in so many slices."""
_LEAST_EVENNESS = 0.4
"""The smallest rise must be this part of the largest. One period may hold one step, and another two."""
_RESOLUTION = 40
"""Old readings are merged, until they lie apart by their age divided by this number."""


def find_shortage(history: Floats, *, periods: int = 3, margin: float = 1.0) -> Shortage | None:
    """Applies the rule to rows of a time, the room that was left, and the rank's own use.

    With two `periods`, each must have risen in a single step. The room counts `margin` times less.
    """
    times, rooms, owns = history.T
    if np.ptp(rooms) * margin <= rooms.min():
        return None
    fractions = np.linspace(periods, 0, periods * _SLICES + 1)
    period = SHORTEST_PERIOD
    while (periods - 1) * period < times[-1] - times[0]:
        edges = times[-1] - period * fractions
        # The peaks begin one period earlier, so that a sawtooth's earlier teeth count.
        first = max(0, int(times.searchsorted(edges[0] - period)) - 1)
        least_rooms = np.minimum.accumulate(rooms[first:])
        peaks = -np.interp(edges, times[first:], least_rooms)
        # What has been freed is room again, unless earlier periods show that the use comes back.
        tooth = (rooms[first:] - least_rooms)[times[first:] <= times[-1] - period].max(initial=0)
        room = max(least_rooms[-1], rooms[-1] - tooth)
        # Between two distant readings, a jump would look like steady growth.
        if times[-2 * periods :][0] >= edges[0] and _outgrows(peaks, period, room / margin):
            own_peaks = np.interp(edges[::_SLICES], times[first:], np.maximum.accumulate(owns[first:]))
            rises = np.diff(peaks[::_SLICES])
            share = float(np.median(np.diff(own_peaks) / rises))
            rise = Rise(int(rises.sum()), round(periods * period, 1))
            return Shortage(rise, round(float(period * room / rises[-1]), 1), round(share, 4))
        period *= _PERIOD_RATIO
    return None


def _outgrows(peaks: Floats, period: float, room: float) -> bool:
    rises = [later - earlier for earlier, later in itertools.pairwise(peaks[::_SLICES].tolist())]
    if min(rises) <= max(room / 6, _LEAST_EVENNESS * max(rises)):
        return False
    steps = np.diff(peaks)
    rising = np.flatnonzero(steps > steps.mean() / 4)
    if len(steps) - rising[-1] > 1.5 * np.diff(rising).max() + 1:
        return False
    width = _SLICES // 2 if len(rises) > 2 else _SLICES // 4
    of_periods = (peaks[start : start + _SLICES + 1] for start in range(0, len(steps), _SLICES))
    steepest = min((each[width:] - each[:-width]).max() for each in of_periods)
    if len(rises) == 2:
        return bool(steepest > max(room, 0.7 * max(rises)))
    return bool(room < max(steepest, rises[-1] * _LEAST_NOTICE / period))


def latest_rise(times: Floats, values: Floats, least: float) -> Rise | None:
    """Returns the growth that stands out most for its size and recency, if it is over `least`."""
    amounts = values[-1] - values
    ages = times[-1] - times
    start = np.argmax(amounts / (ages + 1) ** 0.25)
    return Rise(int(amounts[start]), round(float(ages[start]), 1)) if amounts[start] > least else None


class Trend:
    """Owns one resource's history, which stays below a thousand rows, and its present shortage."""

    def __init__(self) -> None:
        self._history: Floats = np.empty((0, 3))
        self._added = 0
        self._shortage: Shortage | None = None
        self._judged = (-math.inf, 0.0)
        """This has the round of time in which the rule was last applied, and the room shortly before."""
        self._least_room = math.inf
        self._survived: deque[float] = deque([math.inf] * 2, maxlen=2)
        """This has the least room during each of the last two shortages, which passed."""

    def add(self, now: float, gauge: Gauge, *, judge: bool) -> None:
        room = gauge.limit - gauge.used
        self._history = np.concatenate([self._history, [(now, room, gauge.own)]])
        self._added += 1
        if self._added % _RESOLUTION == 0:
            self._merge_old_rows(now)
        # The rule costs more than the reading, so it waits for a change or for the next round.
        judged_round, judged_room = self._judged
        this_round = now // (12 * SHORTEST_PERIOD)
        if judge and (self._shortage or room < 0.98 * judged_room or this_round > judged_round):
            times, rooms, _ = self._history.T
            room_before = float(np.interp(now - SHORTEST_PERIOD, times, rooms))
            self._judged = (this_round, room_before)
            self._judge(room, room_before, is_disk=gauge.kind == "disk")

    @property
    def shortage(self) -> Shortage | None:
        return self._shortage

    def described(self, gauge: Gauge) -> Gauge:
        """Returns the latest reading with what its history shows."""
        times, rooms, owns = self._history.T
        rise = latest_rise(times, -rooms, gauge.limit / 50)
        own_rise = latest_rise(times, owns, gauge.own / 10)
        return Gauge(gauge.key, gauge.used, gauge.limit, gauge.own, rise, own_rise, self._shortage)

    def _judge(self, room: int, room_before: float, *, is_disk: bool) -> None:
        if not self._shortage and room > 0.75 * max(self._survived):  # It has come back from here twice.
            return
        margin = 2 if self._shortage else 1  # Noise must not end a warning.
        found = find_shortage(self._history, margin=margin)
        if is_disk and not found:  # A disk may hold only two checkpoints.
            found = find_shortage(self._history, periods=2, margin=margin)
        if is_disk and found and not self._shortage:
            usual = found.rise.amount / found.rise.seconds * SHORTEST_PERIOD
            if room_before - room > 2 * usual:  # Once this checkpoint is written, an old one may be deleted.
                return
        if found:
            self._least_room = min(self._least_room, room)
        elif self._shortage and room > 2 * self._least_room:
            self._survived.append(self._least_room)
        if not found:
            self._least_room = math.inf
        self._shortage = found

    def _merge_old_rows(self, now: float) -> None:
        """Keeps the peaks, since it is a peak that kills."""
        rows: list[list[float]] = []
        for time, room, own in self._history.tolist():
            if len(rows) > 1 and time - rows[-2][0] < (now - time) / _RESOLUTION:
                _, earlier_room, earlier_own = rows[-1]
                rows[-1] = [time, min(room, earlier_room), max(own, earlier_own)]
            else:
                rows.append([time, room, own])
        self._history = np.array(rows)
