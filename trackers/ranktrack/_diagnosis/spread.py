"""Judges whether a few ranks' values of one key stay far from the others'."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from ranktrack._diagnosis.batches import is_placeholder
from ranktrack._diagnosis.key_names import is_quality, quoted
from ranktrack._diagnosis.wording import Hosts, ranks_on_hosts
from ranktrack._model.arrays import Floats, Indexes, Mask
from ranktrack._model.records import Finding

WINDOW = 10
"""The fewest steps that are judged together."""
LASTING_STEPS = 30
FAR, NEAR = 0.2, 0.1
"""Shares of the median."""
_TIMES_NOISE, _TIMES_SCATTER = 2, 7  # of a rank from step to step, and of the ranks about their median
_MOST_CROSSINGS = 0.1  # the share of steps at which an outlier may be on the other side
_UNEVEN_WEIGHT = 3
_USUAL_WINDOWS, _MAX_WINDOWS = 3, 16
_COMMON_STEPS = 20


class RankValues(NamedTuple):
    """A row for each step. `values` and `weights` have a column for each rank."""

    steps: Floats
    times: Floats
    medians: Floats
    values: Floats
    """NaN where a rank has no finite value."""
    weights: Floats

    @classmethod
    def of(cls, steps: Floats, times: Floats, values: Floats, weights: Floats) -> RankValues:
        values = np.where(np.isfinite(values), values, np.nan)
        return cls(steps, times, _median(values), values, weights)

    def part(self, rows: slice | Mask) -> RankValues:
        return RankValues(*[array[rows] for array in self])


class Spread:
    """Owns one key's finding, and how long each rank has been apart. It judges a window of steps at a time.

    A loss may be apart from the start. Any other key must first have been alike on all ranks.
    """

    def __init__(self, key: str, size: int) -> None:
        self.key, self.is_quality = key, is_quality(key)
        self.distances: Floats | None = None
        """Each rank's from the median, as a share of that, or NaN."""
        self._waiting: list[RankValues] = []
        self._common: list[float] = []  # the last two levels at which the ranks were alike
        self._was_alike: Mask = np.zeros(size, bool)
        self._apart_for: Floats = np.zeros(size)  # steps in a row
        self._apart_since: Floats = np.zeros((size, 2))  # the step, and its time
        self._has_common_past, self._signs = False, set[float]()
        self._alike_for = self._windows_since_alike = self._back_for = 0
        self._is_new, self._usual_scatter = True, 0.0
        self._leaver: int | None = None  # of only two ranks, the one that moved away
        self._finding: Finding | None = None

    @property
    def is_reported(self) -> bool:
        return self._finding is not None

    @property
    def is_in_doubt(self) -> bool:
        """Whether more steps may soon bring a finding, or resolve one."""
        may_be_leaving = (self._apart_for > 0) & (self._apart_for < LASTING_STEPS)
        return bool(may_be_leaving.any()) or 0 < self._back_for < LASTING_STEPS

    @property
    def has_window(self) -> bool:
        return sum(len(rows.steps) for rows in self._waiting) >= WINDOW

    def add(self, rows: RankValues) -> None:
        self._waiting.append(rows)

    def judge(self, hosts: Hosts, *, final: bool) -> Finding | None:
        """If it `has_window`. Gives the finding, if that is new or has changed."""
        waiting, before = self._waiting, self._finding
        rows = RankValues(*map(np.concatenate, zip(*waiting, strict=True))) if waiting[1:] else waiting[0]
        self._waiting, count = [], len(rows.steps)
        with np.errstate(all="ignore"):
            if not self._is_plainly_alike(rows) and np.count_nonzero(rows.weights.any(0)) > 1:
                # A key that has always differed needs no close look, and a short job has only these.
                most = _USUAL_WINDOWS if self.is_quality or self._has_common_past else 1
                windows = min(count // WINDOW, _MAX_WINDOWS if final or self._is_new else most)
                for window in range(windows):
                    part = slice(window * count // windows, (window + 1) * count // windows)
                    self._judge_window(rows.part(part), hosts)
        self._is_new = False
        return self._finding if self._finding != before else None

    def _is_plainly_alike(self, rows: RankValues) -> bool:
        """The usual case, in few NumPy calls."""
        level = float(rows.medians.sum())
        total = rows.values.sum(0) - level
        if not abs(total).max() < NEAR / 4 * abs(level) or (self._finding and not self._finding.resolved):
            return False
        last = float(rows.medians[-WINDOW:].sum()) / WINDOW
        if is_placeholder(last):
            return False
        self.distances = total / abs(level)
        self._note_alike(slice(None), len(rows.steps), level / len(rows.steps), last)
        self._apart_for[:] = 0
        return True

    def _note_alike(self, ranks: Indexes | slice, steps: int, *levels: float) -> None:
        self._common, self._windows_since_alike = [*self._common, *levels][-2:], 0
        self._was_alike[ranks] = True
        self._alike_for += steps
        self._has_common_past |= self._alike_for >= _COMMON_STEPS

    def _judge_window(self, rows: RankValues, hosts: Hosts) -> None:
        values = rows.values
        is_absent = np.isnan(values)
        is_real = (~is_absent & ~is_placeholder(values)).any(0) | self._was_alike
        weights = _mean(np.where(is_absent, np.nan, rows.weights))
        ratios = weights / _median(np.where(is_real, weights, np.nan))
        is_peer = is_real & (is_absent.mean(0) <= 0.5) & (abs(np.log(ratios)) < np.log(_UNEVEN_WEIGHT))
        ranks, values = is_peer.nonzero()[0], values[:, is_peer]
        values = values[np.isnan(values).sum(1) <= len(ranks) // 4]
        is_count = not self.is_quality and not (values % 1 > 0).any()
        if len(ranks) < 2 or len(values) < WINDOW // 2 or is_count:
            return
        medians = _median(values)
        offsets = values - medians[:, None]
        offsets -= (pull := float(_median(_mean(offsets))))  # an outlier pulls each step's median its way
        means, level, scale = _mean(offsets), float(medians.mean()) + pull, float(abs(medians + pull).mean())
        if is_placeholder(level) or not np.isfinite(means).all():
            return
        gaps = means * 2 if len(ranks) == 2 else means  # the median of two lies halfway between them
        if abs(gaps).max() < NEAR * scale:
            self._note_alike(ranks, len(rows.steps), level)
        else:
            self._windows_since_alike, self._alike_for = self._windows_since_alike + 1, 0
        # Around zero, as an advantage is, any distance is a large share of the median.
        self._signs.update(np.sign(medians).tolist())
        if not (self.is_quality or self._has_common_past) or self._signs >= {-1, 1}:
            self.distances = None
            return
        self.distances = np.full(len(is_peer), np.nan)
        self.distances[ranks] = means / scale

        noise = float(_median(np.sqrt(_mean((offsets - means) ** 2))))
        is_far = self._far(offsets / scale, means / scale, noise / scale)
        if len(ranks) == 2 and is_far.all() and not self._apart_for.any():
            leaver = self._who_left(level + means)
            self._leaver = None if leaver is None else int(ranks[leaver])
        self._apart_since[ranks[is_far & (self._apart_for[ranks] == 0)]] = rows.steps[0], rows.times[0]
        self._apart_for[ranks] = (self._apart_for[ranks] + len(rows.steps)) * is_far

        if (is_lasting := self._apart_for[ranks] >= LASTING_STEPS).any():
            self._back_for = 0
            self._report(ranks.tolist(), is_lasting, level + means, hosts)
        elif self._finding and not self._finding.resolved:
            suspects = list(self._finding.ranks) or ranks
            limit = max(NEAR, noise / scale) / (2 if len(ranks) == 2 else 1)
            is_back = (abs(self.distances[suspects]) < limit).all()
            self._back_for = (self._back_for + len(rows.steps)) * bool(is_back)
            if self._back_for >= LASTING_STEPS:
                self._finding = dataclasses.replace(self._finding, resolved=True)

    def _far(self, offsets: Floats, means: Floats, noise: float) -> Mask:
        """For each rank, whether it is one of a few that stand out in this window. All are shares."""
        scatter, is_pair = float(_median(abs(means))), len(means) == 2
        # A smoothed loss has little noise in one window, and drifts apart and back over many.
        usual = max(self._usual_scatter, 0 if is_pair else scatter)
        least = max(FAR / 2 if is_pair else FAR, _TIMES_NOISE * noise, _TIMES_SCATTER * usual)
        is_far: Mask = (abs(means) > least) & ((offsets * means <= 0).mean(0) <= _MOST_CROSSINGS)
        if is_pair:
            is_far &= self._has_common_past
        elif is_far.sum() > max(1, len(means) // 4):
            is_far[:] = False
        if not (is_pair and scatter > FAR / 2):
            self._usual_scatter += (scatter - self._usual_scatter) / 10
        return is_far

    def _who_left(self, levels: Floats) -> int | None:
        """Of two ranks, the one that has just jumped from their common level while the other stayed.

        One that goes on as both went before may be the healthy one, beside one that is stuck.
        """
        if len(self._common) < 2 or self._windows_since_alike > 2:
            return None
        before, last = self._common
        moves = levels - last
        leaver = int(abs(moves).argmax())
        follows_trend = moves[leaver] * (last - before) > 0 and abs(moves[leaver]) < 8 * abs(last - before)
        return leaver if abs(moves[leaver]) > 3 * abs(moves[1 - leaver]) and not follows_trend else None

    def _report(self, ranks: list[int], is_apart: Mask, levels: Floats, hosts: Hosts) -> None:
        is_pair = len(ranks) == 2
        if is_pair:
            is_apart = np.equal(ranks, -1 if self._leaver is None else self._leaver)
        suspects = tuple(np.compress(is_apart, ranks).tolist())
        earlier = self._finding if self._finding and not self._finding.resolved else None
        if earlier and set(suspects) <= set(earlier.ranks):
            return
        since, began = self._apart_since[list(suspects) or ranks].min(0).tolist()
        step, key = int(since), quoted(self.key)
        if suspects:
            head = f"{key} on {ranks_on_hosts(suspects, hosts)} stays far from the others, since step {step}"
            theirs, usual = _median(levels[is_apart]), _median(levels[~is_apart])
            evidence = f"It is about {theirs:.4g} there, and {usual:.4g} elsewhere."
        else:
            head = f"{key} stays far apart on {ranks_on_hosts(ranks, hosts)}, since step {step}"
            evidence = f"It is about {levels[0]:.4g} and {levels[1]:.4g}; either may be the wrong one."
        advice = "Compare the ranks' data, and their weights with check_same."
        self._finding = Finding(
            kind="outlier",
            ranks=suspects,
            step=step,
            key=self.key,
            text="\n  ".join([head, evidence, advice]),
            time=began,
        )


def _mean(values: Floats) -> Floats:
    """Of each column, without its NaNs."""
    is_there = ~np.isnan(values)
    found: Floats = np.where(is_there, values, 0).sum(0) / is_there.sum(0)
    return found


def _median(values: Floats) -> Floats:
    """Along the last axis, without NaNs. `np.nanmedian` is slow, warns, and first imports `numpy.ma`."""
    ordered = np.sort(values).reshape(-1, values.shape[-1])
    counts, rows = (ordered == ordered).sum(1), np.arange(len(ordered))
    found: Floats = ordered[rows, (counts - 1) // 2] / 2 + ordered[rows, counts // 2] / 2
    return found.reshape(values.shape[:-1])
