"""The test for a spike or a divergence, on one curve of losses or gradient sizes. It is pure.

A loss has *risen* when it is well above its level, beyond its own noise, and has lost a quarter of what it
had gained since its start. What it does next tells a fault from a design. A fault comes straight back, keeps
growing, or leaves the model little better than untrained. After a change of task or data, the loss is highest
at once and is learned down again, or levels off where it is still good.

All tests are on ratios, so a curve that has been negative, as a policy's loss, is not judged. The *noise* is
the largest ratio between successive values, since losses have tails that no deviation describes.
"""

from __future__ import annotations

import math
import operator
from collections import deque
from dataclasses import dataclass, field
from statistics import median

import numpy as np

When = tuple[float, float, float]
"""This has a value's step, the job's logged step or NaN, and the time."""

_BLOCK = 8
"""The level is the median of two blocks of so many values. It is renewed after each block."""
_JUMP = 1.65
"""A value has jumped beyond so many times the level. A hard batch of a language model reaches 1.55."""
_FAR = 1.5
"""A level that has grown by this factor has not done so by chance."""
_STAIR = 1.1
"""A level that rises by this factor at once, and then no further, has met other data."""
_WILD = 10
"""No change of task makes a loss so many times the highest that it has had."""
_ERRATIC = 5
"""Reinforcement learning and tiny batches have more noise than this."""
_RAW = -0.25
_TREND = 0.5
"""Raw noise undoes itself, and a trend goes on. The persistence of a running mean lies between these."""
_FADING = 0.999
"""The noise fades with each block, so that one odd value does not blind a long run."""
_PATIENCE = 128
"""After so many values, a rise that has neither returned nor grown is judged by where it stands."""


@dataclass(kw_only=True)
class Rise:
    """One excursion of a curve, as far as it has been seen."""

    began: When
    last_good: When
    usual: float
    limit: float
    peak: float
    is_sudden: bool = False
    """If so, the value before the one that passed the limit was ordinary."""
    is_smoothed: bool = False
    """If so, the curve is a running mean, whose noise hides how far single batches scatter."""
    may_be_hard_batch: bool = False
    """If so, the curve is noisy and the value no worse than untrained, as a few hard samples give."""
    is_fault: bool = False
    """If so, no design explains it."""
    has_diverged: bool = False
    last_high: When
    ended: When | None = None
    has_returned: bool = False
    """A rise that has ended without returning has become the curve's new level."""
    values: deque[float] = field(default_factory=lambda: deque(maxlen=_PATIENCE))
    """These follow the passing of the limit. Only a divergence lasts long enough to lose its first ones."""

    @property
    def ordinary(self) -> float:
        """Returns the value up to which the curve does not stand out."""
        return math.sqrt(self.usual) * math.sqrt(self.limit)

    @property
    def latest(self) -> float:
        """Returns the level of the last few values."""
        return median(list(self.values)[-4:])

    @property
    def is_back(self) -> bool:
        """Returns whether it has ended at its old level. One that has returned may still be above that."""
        return self.has_returned and self.latest < _STAIR * self.usual


class Curve:
    """Follows one curve in bounded memory. The values of a rise do not count towards its level and noise."""

    def __init__(self, *, is_loss: bool, may_be_smoothed: bool = False) -> None:
        self.is_loss = is_loss
        self.may_wander = False
        """If so, the curve is known to rise by design, and only an explosion counts."""
        self.is_signed = False
        self.rise: Rise | None = None
        self._may_be_smoothed = may_be_smoothed
        self._has_ramped = False
        """If so, the curve has risen slowly without the noise of raw values."""
        self._blocks = 0
        self._start = 0.0
        self._noise = 1.0
        self._recent_highest = 0.0
        self._highest = 0.0
        """This is the highest value that was no fault."""
        self._recent_rises = 0.0
        self._recent_changes = 0.0
        """This counts the rises that were no fault, and lasted as those after a change of task do."""
        self.forget_level()

    def forget_level(self) -> None:
        """Makes the next values the curve's level, as after a rewind. A rise still has to return."""
        self._values: list[float] = []
        self._whens: list[When] = []
        self._limit = math.inf
        self._creep = _Creep()

    def add(self, value: float, when: When) -> Rise | None:
        """Takes a finite value other than 0. It returns the rise that the value is part of, if any."""
        if value < 0 or self.is_signed:
            self.is_signed = True
            self.rise = None
            return None
        if self.rise or value > self._limit:
            rise = self.rise = self.rise or self._jump(value, when)
            self._follow(rise, value, when)
            return rise
        self._values.append(value)
        self._whens.append(when)
        if len(self._values) % _BLOCK == 0:
            self._end_block()
        return self.rise

    def _end_block(self) -> None:
        del self._values[: -8 * _BLOCK]
        del self._whens[: -8 * _BLOCK]
        latest = self._values[-2 * _BLOCK :]
        self._blocks += 1
        self._recent_rises *= _FADING
        self._recent_changes *= _FADING
        self._recent_highest = max(0.96 * self._recent_highest, *latest)
        self._highest = max(self._highest, self._recent_highest)
        if self._blocks == 1:  # The first values fall too fast to show the noise.
            self._start = median(latest[:5])
            return
        ratios = list(map(operator.truediv, latest[1:], latest))[-_BLOCK:]
        self._noise = min(1e9, max(self._noise**_FADING, max(ratios), 1 / max(1e-9, min(ratios))))
        level = median(latest)
        self._limit = self._limit_above(level)
        if self.is_loss and not self.may_wander:
            rise = self._creep.add(level, self._whens[-len(latest) :][:2], self._start, self._noise)
            # A running mean turns stairs and changes of data into ramps, so only its height tells a fault.
            if rise and self._may_be_smoothed and level < _ruined(rise.usual, self._start):
                self._has_ramped = self._has_ramped or _persistence(self._values) > _RAW
                rise = None if self._has_ramped else rise
            if not self._is_erratic or level > _WILD**2 * self._start:
                self.rise = rise

    def _limit_above(self, level: float) -> float:
        if self.may_wander:
            return _WILD * self._wild
        beyond_noise: float = level * self._noise ** (1.5 + 4 / self._blocks)  # Few values understate it.
        if not self.is_loss:
            return max(beyond_noise, 2 * _WILD * self._recent_highest, self._start)
        unheard_of = max(_WILD * self._recent_highest, 2 * self._start)
        return max(min(beyond_noise, unheard_of), _JUMP * level, level + (self._start - level) / 4)

    @property
    def _is_erratic(self) -> bool:
        """Returns whether only a wild value shows a fault, as with tiny batches or changing tasks."""
        return self._noise > _ERRATIC or self._recent_changes > 1

    @property
    def _wild(self) -> float:
        """Returns the value above which no design explains a rise. A gradient varies more than a loss."""
        return self._highest * (_WILD if self.is_loss else _WILD**2)

    def _jump(self, value: float, when: When) -> Rise:
        usual = median(self._values[-2 * _BLOCK :])
        rise = Rise(
            began=when, last_good=self._whens[-1], last_high=when, usual=usual, limit=self._limit, peak=value
        )
        rise.is_sudden = self._values[-1] <= rise.ordinary
        rise.is_smoothed = self._may_be_smoothed and _RAW < _persistence(self._values) < _TREND
        rise.may_be_hard_batch = self._noise > _JUMP and value < self._start
        if not rise.is_sudden:
            rise.usual = median(self._values)
            index = max(index for index, each in enumerate(self._values) if each <= rise.usual)
            rise.last_good, rise.began = [*self._whens, when][index : index + 2]
        return rise

    def _follow(self, rise: Rise, value: float, when: When) -> None:
        rise.values.append(value)
        rise.peak = max(rise.peak, value)
        if value > rise.ordinary:
            rise.last_high = when
        values = list(rise.values)
        rise.has_returned = max(values[-2 * _BLOCK if rise.has_diverged else -4 :]) <= rise.ordinary
        if not rise.has_diverged:
            rise.is_fault |= self._is_fault(rise, values, when)
            rise.has_diverged = self.is_loss and not rise.has_returned and self._has_diverged(rise, values)
            rise.is_fault |= rise.has_diverged
        if rise.has_returned or (len(values) == _PATIENCE and not rise.has_diverged):
            self._end(rise, when)

    def _is_fault(self, rise: Rise, values: list[float], when: When) -> bool:
        """Returns whether the latest value shows that no design explains the rise."""
        if rise.peak > min(self._wild, _WILD * values[0]):
            return True
        if not self.is_loss or self._is_erratic or rise.is_smoothed:
            return False
        # Other data is at its worst at once, unless a value is the mean of several steps.
        if not self._may_be_smoothed and rise.peak > max(max(_FAR, self._noise) * values[0], self._start):
            return True
        # A spike falls back faster than a task is learned. A single value may be a hard or short batch.
        third = rise.usual + (rise.peak - rise.usual) / 3
        is_brief = when[0] - rise.began[0] <= _BLOCK and sum(value > third for value in values) <= 4
        has_lasted = sum(value > rise.ordinary for value in values) > 1
        has_fallen = len(values) > 2 and max(values[-2:]) <= third
        return is_brief and has_fallen and (has_lasted or rise.peak > 3 * self._start)

    def _has_diverged(self, rise: Rise, values: list[float]) -> bool:
        if len(values) > 2 and values[-1] == rise.peak > _WILD**2 * values[0]:
            return True
        if len(values) < 3 * _BLOCK or (self._is_erratic and not rise.is_fault):
            return False
        level = median(values[-_BLOCK:])
        if level > 2 * max(values[0], median(values[:_BLOCK])):
            return True
        is_stuck = len(values) >= _PATIENCE // 2 and level > 0.9 * median(values[-4 * _BLOCK : -3 * _BLOCK])
        if rise.is_fault and is_stuck and level > _ruined(rise.usual, self._start):
            return True
        if len(values) < _PATIENCE:
            return False
        if rise.is_fault:
            return level > max(rise.ordinary, _FAR * rise.usual) and _FAR * level > median(values[-64:-32])
        return level > max(0.9 * values[0], _ruined(rise.usual, self._start))

    def _end(self, rise: Rise, when: When) -> None:
        rise.ended = when
        self.rise = None
        self._recent_rises += 1
        if not rise.is_fault:
            self._highest = max(self._highest, rise.peak)
            self._recent_changes += len(rise.values) > _BLOCK
        if self._recent_rises > 3:  # What keeps happening is part of the noise.
            self._noise = min(1e9, max(self._noise, rise.peak / rise.usual))
            self._recent_highest = max(self._recent_highest, rise.peak)
            self._limit = self._limit_above(rise.usual)
        if rise.has_diverged or not rise.has_returned:
            self.forget_level()


class _Creep:
    """Finds a divergence that is too slow for any value to jump, in the levels of a loss."""

    def __init__(self) -> None:
        self._best = math.inf
        self._latest: deque[float] = deque(maxlen=7)
        self._left_best_at: list[When] = []
        self._since_best: deque[float] = deque(maxlen=4096)
        self._swing = 1.0
        """The level has fallen by this factor after a rise."""

    def add(self, level: float, whens: list[When], start: float, noise: float) -> Rise | None:
        """Takes a level, and the moments of its first two values. It returns a divergence, or None."""
        latest = self._latest
        latest.append(level)
        self._best = min(self._best, level)
        if level <= self._best * noise ** (1 / 8):
            self._left_best_at = whens
            self._since_best.clear()
        self._since_best.append(level)
        clear_change = max(_STAIR, noise ** (1 / 3))
        if level * clear_change < max(latest) and len(self._since_best) > 1:  # The model is learning again.
            self._swing = max(self._swing, max(latest) / level)
            self._best = math.inf
        if len(latest) < 7 or level < _STAIR * self._best:
            return None

        stair = latest[3] / latest[0]
        if stair > clear_change and level / latest[3] < stair ** (1 / 4):
            self._best *= max(latest) / latest[0]
            latest.clear()
            return None
        factor = max(_FAR, math.sqrt(noise), self._swing**2)
        limit = max(self._best * factor, self._best + (start - self._best) / 4)
        # A rising weight, as of a KL term, raises the loss ever more slowly, since the model adapts to it.
        halfway = self._since_best[len(self._since_best) // 2]
        is_slowing = level - halfway < 0.75 * (halfway - self._since_best[0])
        if min(latest) <= limit or (is_slowing and level < _ruined(self._best, start)):
            return None
        last_good, began = self._left_best_at
        rise = Rise(
            began=began, last_good=last_good, last_high=began, usual=self._best, limit=limit, peak=level
        )
        rise.is_fault = True
        rise.has_diverged = True
        return rise


def _persistence(values: list[float]) -> float:
    """Returns the correlation between successive changes."""
    changes = np.diff(np.log(values))
    changes -= changes.mean()
    return float(changes[1:] @ changes[:-1] / (changes @ changes)) if changes.any() else _TREND


def _ruined(level: float, start: float) -> float:
    """Returns the loss at which a model that had this level is little better than an untrained one."""
    return max(2 * level, (level + start) / 2)
