"""Keeps a job's step times, and finds the stretches in which they have been lastingly longer than before.

A stretch ends with the first step after a second. So a pause ends its stretch, and the next one is as fast as
ever. Eight stretches make one of the next *scale*, and each scale is searched in the same way. The coarser
ones show a creep over days, and steps that have become slower only on average.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ranktrack._diagnosis.rules.base import JobState
from ranktrack._model import training
from ranktrack._model.profiles import STRETCH_SECONDS

SLOWER = 1.3
"""A stretch is slow if its steps take this many times as long as in three quarters of the earlier ones."""
LATEST = 5
_FEWEST_EARLIER = 3
_FEWEST_STEPS = 10
"""It takes so many slow stretches in a row, so many before them, and so many steps on each side."""
_SAME = 1.1
"""Step times, or numbers of backward passes, count as equal within this factor."""
_MERGED = 8
_KEPT = 128
"""So many stretches make one of the next scale, and so many of each scale are kept."""
_MOST_PLACES = 32
_OTHER_STEPS = 200
"""Once other optimizers have made so many steps and the timed one none, another training has begun."""


class Position(NamedTuple):
    """The latest steps of both kinds at a Unix time."""

    optimizer_step: int | None
    logged_step: int | None
    time: float


@dataclass
class Stretch:
    """Some consecutive steps, and what the ranks' samples showed at about that time."""

    began: Position
    steps: int = 0
    seconds: float = 0.0
    backwards: float = 0.0
    sampled: float = 0.0
    """The next three fields are totals over this many seconds of samples."""
    collectives: float = 0.0
    places: Counter[str] = field(default_factory=Counter)
    phases: Counter[str] = field(default_factory=Counter)

    @property
    def step_seconds(self) -> float:
        return self.seconds / self.steps


class Rise(NamedTuple):
    """The stretches of one scale before the steps became slower, and those at its end that are slow."""

    scale: int
    before: Sequence[Stretch]
    slow: Sequence[Stretch]
    """These leave out the first slow one, which may have begun with fast steps."""
    usual: float
    """Three quarters of the stretches before had at most this step time."""
    onset: Position
    """The steps were last as fast as usual at about this point."""


def merged(stretches: Sequence[Stretch]) -> Stretch:
    total = Stretch(stretches[0].began)
    for each in stretches:
        total.steps += each.steps
        total.seconds += each.seconds
        total.backwards += each.backwards
        total.sampled += each.sampled
        total.collectives += each.collectives
        total.places.update(each.places)
        total.phases.update(each.phases)
    total.places = Counter(dict(total.places.most_common(_MOST_PLACES)))
    return total


class PaceHistory:
    """Owns the latest stretches of each scale, of which a run of a year has eight.

    The ranks keep step with each other, so it follows one: the lowest that has an optimizer, or else logs.
    """

    def __init__(self) -> None:
        self._optimizer_rank: float = math.inf
        self._optimizer: float | None = None
        self._other_steps = 0
        self._logging_rank: int | None = None
        self._mark = (0, 0.0)
        self.restart()

    def restart(self) -> None:
        self.scales: list[deque[Stretch]] = []
        self.current: Stretch | None = None
        """This stretch has yet to end, and gets the samples."""
        self._counts: Counter[int] = Counter()
        self._grown: set[int] = set()

    def add_optimizer_steps(self, rank: int, message: training.OptimizerSteps) -> None:
        if rank > self._optimizer_rank:
            return
        for row in np.frombuffer(message.rows).reshape(-1, len(training.FIELDS)).tolist():
            if rank < self._optimizer_rank or self._other_steps > _OTHER_STEPS:
                self._optimizer_rank = rank
                self._optimizer = row[training.OPTIMIZER]
                self.restart()
            if self.current:
                self.current.backwards += row[training.BACKWARDS]
            if row[training.OPTIMIZER] != self._optimizer:
                self._other_steps += 1
                continue
            self._other_steps = 0
            if math.isnan(row[training.SECONDS]):  # The rank has begun to count anew.
                self.restart()
            if self._has_ended_with(1, row[training.SECONDS]):
                logged = row[training.LOGGED_STEP]
                logged_step = None if math.isnan(logged) else int(logged)
                self.current = Stretch(Position(int(row[training.STEP]), logged_step, row[training.TIME]))

    def add_logged_steps(self, job: JobState) -> None:
        """Times the logged steps, unless the job has shown an optimizer."""
        if self._optimizer is not None:
            return
        spendings = ((state.rank, state.heartbeat.spending) for state in job.states if state.heartbeat)
        rank, marks = next(((rank, each.marks) for rank, each in spendings if each and each.marks), (0, ()))
        if marks and rank != self._logging_rank:
            self._logging_rank = rank
            self._mark = (0, -math.inf)
            self.restart()
        for step, moment in marks:
            last_step, last_moment = self._mark
            if moment <= last_moment:
                continue
            self._mark = (step, moment)
            if step <= last_step:  # This may be another trial.
                self.restart()
            if self._has_ended_with(step - last_step, moment - last_moment):
                self.current = Stretch(Position(None, step, job.wall_time - (marks[-1][1] - moment)))

    def take_rises(self) -> list[Rise]:
        """Searches the scales that have grown since the last time, the finest first."""
        rises = [_find_rise(scale, self.scales[scale]) for scale in sorted(self._grown)]
        self._grown.clear()
        return [rise for rise in rises if rise]

    def _has_ended_with(self, steps: int, seconds: float) -> bool:
        """Adds steps to the current stretch, and returns whether a new one is needed."""
        if self.current is None:
            return True
        self.current.steps += steps
        self.current.seconds += seconds
        if self.current.seconds < STRETCH_SECONDS:
            return False
        self._store(self.current, 0)
        return True

    def _store(self, stretch: Stretch, scale: int) -> None:
        if scale == len(self.scales):
            self.scales.append(deque(maxlen=_KEPT))
        self.scales[scale].append(stretch)
        self._grown.add(scale)
        self._counts[scale] += 1
        if self._counts[scale] % _MERGED == 0:
            self._store(merged(list(self.scales[scale])[-_MERGED:]), scale + 1)


def _find_rise(scale: int, history: Sequence[Stretch]) -> Rise | None:
    # Steps with more backward passes are meant to take longer, so only those like the latest are compared.
    passes = history[-1].backwards / history[-1].steps
    stretches = [each for each in history if passes / _SAME <= each.backwards / each.steps <= passes * _SAME]
    if len(stretches) < _FEWEST_EARLIER + LATEST:
        return None
    times = [each.step_seconds for each in stretches]
    fastest = sorted(times)[_FEWEST_EARLIER - 1]
    latest = min(times[-LATEST:])
    if latest < SLOWER * fastest:
        return None

    before = stretches[: _last_run(times, above=math.sqrt(fastest * latest))]
    if len(before) < _FEWEST_EARLIER or _count_steps(before) < _FEWEST_STEPS:
        return None
    usual = sorted(times[: len(before)])[len(before) * 3 // 4 - 1]
    slow = stretches[_last_run(times, above=SLOWER * usual) + 1 :]
    if len(slow) < LATEST or _count_steps(slow) < _FEWEST_STEPS:
        return None
    first, second, *_ = stretches[_last_run(times, above=_SAME * usual) :]
    # The share of fast steps in the first stretch follows from its mean, which lies between the two paces.
    fast = max(latest - first.step_seconds, 0) / (latest - usual)
    onset = Position(
        _between(first.began.optimizer_step, second.began.optimizer_step, fast),
        _between(first.began.logged_step, second.began.logged_step, fast),
        first.began.time + fast * first.steps * usual,
    )
    return Rise(scale, before, slow, usual, onset)


def _between(step: int | None, later: int | None, share: float) -> int | None:
    return step if step is None or later is None else round(step + share * (later - step))


def _last_run(times: Sequence[float], *, above: float) -> int:
    """Returns the index from which all times are above a limit."""
    return len(times) - len(list(itertools.takewhile(lambda time: time > above, reversed(times))))


def _count_steps(stretches: Iterable[Stretch]) -> int:
    return sum(each.steps for each in stretches)
