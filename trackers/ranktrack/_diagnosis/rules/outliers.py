"""Finds a few ranks whose values of a key stay far from the others'.

Outliers are at most a quarter of the ranks, whose value stays over 20% from the median, and well beyond the
noise, for 30 logged steps. Of two ranks, one is named only if it jumps away from their common past. Sums,
counts, timings, resources, placeholders, keys that change sign and very uneven weights are ignored. A heavily
smoothed value, such as a moving average over hundreds of steps, can give a false finding.

`OutlierRule` chooses the keys and lines up the ranks' values step by step. A `_KeySpread` judges one key.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ranktrack._diagnosis.rules.base import Hosts, JobState
from ranktrack._diagnosis.rules.batches import (
    KEY,
    RANK,
    ROUND,
    STEP,
    TIME,
    VALUE,
    VISIT,
    WEIGHT,
    ValueBatch,
    ValueRule,
    is_placeholder,
    is_quality,
    may_be_alike,
    no_samples,
)
from ranktrack._diagnosis.rules.wording import paragraph, quoted, ranks_on_hosts
from ranktrack._model.aggregations import Reduce
from ranktrack._model.arrays import Floats, Indexes, Mask, groups, starts_of
from ranktrack._model.records import Finding

# These constants bound what the rule costs.
_MOST_KEYS = 32
_MOST_RANKS_TIMES_KEYS = 1 << 15
"""So many keys are watched, and fewer in a large job, down to two at 16,384 ranks."""
_PERIOD = 4.0
_PERIOD_PER_RANK = 1 / 4000
"""Values are judged every so many seconds, which is long enough to hear from each rank."""
_LARGE_JOB = 256
_MOST_SKIPPED_PERIODS = 7
"""After a period that raised no doubt, the rule skips one for each so many ranks, up to a limit."""
_MOST_WAITING_BYTES = 4 << 20
"""Beyond this size, the batches of a period are reduced to the watched keys' samples early."""
_ROWS_AT_ONCE = 1024
"""Fast logging is thinned, so that one message from each rank has about this many rows in all."""
_USUAL_WINDOWS = 3
_MOST_WINDOWS = 16
"""A period's steps are judged in so many windows; at the first and the last check, in more."""

# These constants say what an outlier is.
_WINDOW_STEPS = 10
"""At least this many steps are judged together, so that noise averages out."""
_LASTING_STEPS = 30
"""A rank must be far for this many steps in a row to be named, and near for as many to be cleared."""
_FAR = 0.2
_NEAR = 0.1
"""These are distances from the median, as shares of it."""
_TIMES_NOISE = 2
_TIMES_SCATTER = 7
"""A far rank is also so many times a rank's noise from step to step, and the ranks' scatter, away."""
_MOST_CROSSINGS = 0.1
"""An outlier may be on the other side of the median at this share of the steps."""
_UNEVEN_WEIGHT = 3
"""A rank whose weight differs from the median by this factor has other data, and is not compared."""
_COMMON_PAST_STEPS = 20
"""The ranks have a common past in a key once they have been alike for this many steps in a row."""


class OutlierRule(ValueRule):
    """Owns the watched keys, and the samples that wait for the other ranks' at their step."""

    def __init__(self, names: Sequence[str], reductions: Sequence[Reduce]) -> None:
        super().__init__(names, reductions)
        self._start_over(world_size=1)

    def _start_over(self, world_size: int) -> None:
        self._world_size = world_size
        self._spreads: dict[int, _KeySpread] = {}
        self._is_watched: Mask = np.empty(0, bool)
        self._batches: list[ValueBatch] = []
        self._batch_bytes = 0
        self._samples: list[Floats] = []
        self._incomplete = no_samples()
        self._due_at = 0.0
        self._skips_until = 0.0

    def check(self, batches: Sequence[ValueBatch], job: JobState) -> list[Finding]:
        size = job.world_size
        if size != self._world_size:
            self._start_over(size)
        if size == 1 or (job.now < self._skips_until and not job.is_final):
            return []
        period = _PERIOD + _PERIOD_PER_RANK * size
        if self._skips_until:
            self._skips_until = 0.0
            self._due_at = job.now + period

        self._batches += batches
        self._batch_bytes += sum(batch.nbytes for batch in batches)
        is_due = job.is_final or job.now >= self._due_at
        if is_due or self._batch_bytes > _MOST_WAITING_BYTES:
            self._extract_samples()
        if not is_due:
            return []
        self._due_at = job.now + period

        self._line_up(is_final=job.is_final)
        spreads = self._spreads.values()
        ready = [spread for spread in spreads if spread.has_window]
        findings = list(filter(None, (spread.judge(job) for spread in ready)))
        if ready and size >= _LARGE_JOB and not any(spread.is_in_doubt for spread in spreads):
            self._skips_until = job.now + period * min(size // _LARGE_JOB, _MOST_SKIPPED_PERIODS)
        return sorted(findings, key=lambda finding: finding.time)

    def distances(self) -> dict[int, tuple[str, float]]:
        """Returns for each rank the key in which it is furthest from the median, and by what share of it."""
        spreads = [spread for spread in self._spreads.values() if spread.distances is not None]
        if not spreads:
            return {}
        shares = np.array([spread.distances for spread in spreads])
        furthest = np.nan_to_num(abs(shares), nan=-1).argmax(0)
        largest = shares[furthest, np.arange(len(furthest))]
        return {
            rank: (spreads[index].key, share)
            for rank, (index, share) in enumerate(zip(furthest.tolist(), largest.tolist(), strict=True))
            if not math.isnan(share)
        }

    def _extract_samples(self) -> None:
        """Takes the watched keys' samples out of the waiting batches, and lets the batches go."""
        if len(self._is_watched) < len(self._names):
            self._choose_among_new_keys()
        by_layout: dict[bytes, list[ValueBatch]] = {}
        for batch in self._batches:
            by_layout.setdefault(batch.layout, []).append(batch)
        most_steps = max(4, _ROWS_AT_ONCE // self._world_size)
        for batches in by_layout.values():
            self._samples.append(ValueBatch.joined(batches).samples(self._is_watched, most_steps))
        self._batches = []
        self._batch_bytes = 0

    def _choose_among_new_keys(self) -> None:
        """Watches the earliest keys. A loss takes the place of another key if there is no room."""
        spreads = self._spreads
        most = min(_MOST_KEYS, max(2, _MOST_RANKS_TIMES_KEYS // self._world_size))
        replaceable = [
            key for key, spread in spreads.items() if not (spread.is_quality or spread.is_reported)
        ]
        for key in range(len(self._is_watched), len(self._names)):
            name = self._names[key]
            is_full = len(spreads) >= most
            if self._reductions[key] == "sum" or (is_full and not replaceable):
                continue
            if is_quality(name):
                if is_full:
                    del spreads[replaceable.pop()]
                spreads[key] = _KeySpread(name, self._world_size)
            elif not is_full and may_be_alike(name):
                spreads[key] = _KeySpread(name, self._world_size)
                replaceable.append(key)
        self._is_watched = np.zeros(len(self._names), bool)
        self._is_watched[list(spreads)] = True

    def _line_up(self, *, is_final: bool) -> None:
        """Gives each spread its key's new points, by rank. One that lacks a rank waits one more period."""
        waited_count = self._incomplete.shape[1]
        samples = np.concatenate([self._incomplete, *self._samples], axis=1)
        self._samples = []
        if not samples.size:
            return
        first_samples, points = groups([samples[KEY], samples[ROUND], samples[VISIT], samples[STEP]])
        shape = len(first_samples), self._world_size
        cells = points * self._world_size + samples[RANK].astype(np.intp)
        with np.errstate(all="ignore"):
            weights = np.bincount(cells, samples[WEIGHT], math.prod(shape)).reshape(shape)
            sums = np.bincount(cells, samples[WEIGHT] * samples[VALUE], math.prod(shape)).reshape(shape)
            values = sums / weights
        is_ready = weights.all(1) | (first_samples < waited_count) | is_final
        self._incomplete = samples.compress(~is_ready[points], 1)

        heads = samples.take(first_samples[is_ready], 1)
        rows = _ValuesByRank.of(heads[STEP], heads[TIME], values[is_ready], weights[is_ready])
        for start, end in itertools.pairwise([*starts_of(heads[KEY]).tolist(), heads.shape[1]]):
            spread = self._spreads.get(int(heads[KEY, start]))
            if spread:
                spread.add(rows.part(slice(start, end)))


class _ValuesByRank(NamedTuple):
    """Points with a row for each step. `values` and `weights` have a column for each rank."""

    steps: Floats
    times: Floats
    medians: Floats
    values: Floats
    """This has NaN where a rank has no finite value."""
    weights: Floats

    @classmethod
    def of(cls, steps: Floats, times: Floats, values: Floats, weights: Floats) -> _ValuesByRank:
        values = np.where(np.isfinite(values), values, np.nan)
        return cls(steps, times, _median(values), values, weights)

    @classmethod
    def joined(cls, parts: Sequence[_ValuesByRank]) -> _ValuesByRank:
        return cls(*map(np.concatenate, zip(*parts, strict=True))) if len(parts) > 1 else parts[0]

    def part(self, rows: slice) -> _ValuesByRank:
        return _ValuesByRank(*[array[rows] for array in self])


class _KeySpread:
    """Owns one key's finding, and for how long each rank has been far. It judges a window of steps at a time.

    A rank's loss may be far from the start. Any other key must first have been alike on all ranks.
    """

    def __init__(self, key: str, world_size: int) -> None:
        self.key = key
        self.is_quality = is_quality(key)
        self.distances: Floats | None = None
        """This has each rank's distance from the median, as a share of that, or NaN."""
        self._waiting: list[_ValuesByRank] = []
        self._finding: Finding | None = None
        self._is_first_check = True
        self._signs: set[float] = set()
        self._usual_scatter = 0.0

        # These fields describe the times when the ranks were alike.
        self._was_alike: Mask = np.zeros(world_size, bool)
        self._alike_steps = 0
        self._has_common_past = False
        self._last_common_levels: list[float] = []
        self._windows_since_alike = 0

        # These fields describe the ranks that are far.
        self._far_steps: Floats = np.zeros(world_size)
        self._far_since: Floats = np.zeros((world_size, 2))
        """This has a step and its time for each rank."""
        self._near_again_steps = 0
        self._leaver: int | None = None
        """Of only two ranks, this is the one that moved away."""

    @property
    def is_reported(self) -> bool:
        return self._finding is not None

    @property
    def is_in_doubt(self) -> bool:
        """Returns whether more steps may soon bring a finding, or resolve one."""
        may_be_leaving = (self._far_steps > 0) & (self._far_steps < _LASTING_STEPS)
        return bool(may_be_leaving.any()) or 0 < self._near_again_steps < _LASTING_STEPS

    @property
    def has_window(self) -> bool:
        return sum(len(rows.steps) for rows in self._waiting) >= _WINDOW_STEPS

    @property
    def _open_finding(self) -> Finding | None:
        return self._finding if self._finding and not self._finding.resolved else None

    def add(self, rows: _ValuesByRank) -> None:
        self._waiting.append(rows)

    def judge(self, job: JobState) -> Finding | None:
        """Judges the waiting steps, which must fill a window. It returns the finding if that has changed."""
        before = self._finding
        rows = _ValuesByRank.joined(self._waiting)
        self._waiting = []
        count = len(rows.steps)
        with np.errstate(all="ignore"):
            if not self._accept_if_plainly_alike(rows) and np.count_nonzero(rows.weights.any(0)) > 1:
                windows = min(count // _WINDOW_STEPS, self._most_windows(job))
                for window in range(windows):
                    part = slice(window * count // windows, (window + 1) * count // windows)
                    self._judge_window(rows.part(part), job.hosts)
        self._is_first_check = False
        return self._finding if self._finding != before else None

    def _most_windows(self, job: JobState) -> int:
        if job.is_final or self._is_first_check:  # A short job has no other checks than these.
            return _MOST_WINDOWS
        # A key that has always differed between the ranks needs no close look.
        return _USUAL_WINDOWS if self.is_quality or self._has_common_past else 1

    def _accept_if_plainly_alike(self, rows: _ValuesByRank) -> bool:
        """Handles the usual case, in which all ranks are well within `_NEAR`, in few NumPy calls."""
        total = float(rows.medians.sum())
        offsets = rows.values.sum(0) - total
        is_alike = abs(offsets).max() < _NEAR / 4 * abs(total)  # A rank without a value makes this false.
        if not is_alike or self._open_finding:
            return False
        last_level = float(rows.medians[-_WINDOW_STEPS:].sum()) / _WINDOW_STEPS
        if is_placeholder(last_level):
            return False
        self.distances = offsets / abs(total)
        self._note_alike(slice(None), len(rows.steps), total / len(rows.steps), last_level)
        self._far_steps[:] = 0
        return True

    def _note_alike(self, ranks: Indexes | slice, steps: int, *levels: float) -> None:
        self._was_alike[ranks] = True
        self._alike_steps += steps
        self._has_common_past |= self._alike_steps >= _COMMON_PAST_STEPS
        self._last_common_levels = [*self._last_common_levels, *levels][-2:]
        self._windows_since_alike = 0

    def _peers(self, rows: _ValuesByRank) -> Indexes:
        """Returns the ranks to compare: those with real values at most steps, and with usual weights."""
        is_absent = np.isnan(rows.values)
        is_real = (~is_absent & ~is_placeholder(rows.values)).any(0) | self._was_alike
        weights = _mean(np.where(is_absent, np.nan, rows.weights))
        ratios = weights / _median(np.where(is_real, weights, np.nan))
        is_peer = is_real & (is_absent.mean(0) <= 0.5) & (abs(np.log(ratios)) < np.log(_UNEVEN_WEIGHT))
        peers: Indexes = is_peer.nonzero()[0]
        return peers

    def _judge_window(self, rows: _ValuesByRank, hosts: Hosts) -> None:
        """Finds the ranks that are far in these steps, and opens or resolves the finding if that lasts."""
        ranks = self._peers(rows)
        values = rows.values[:, ranks]
        values = values[np.isnan(values).sum(1) <= len(ranks) // 4]
        is_count = not self.is_quality and not (values % 1 > 0).any()
        if len(ranks) < 2 or len(values) < _WINDOW_STEPS // 2 or is_count:
            return

        medians = _median(values)
        offsets = values - medians[:, None]
        pull = float(_median(_mean(offsets)))  # An outlier pulls each step's median its way.
        offsets -= pull
        mean_offsets = _mean(offsets)
        level = float(medians.mean()) + pull
        scale = float(abs(medians + pull).mean())
        if is_placeholder(level) or not np.isfinite(mean_offsets).all():
            return

        # The median of two ranks lies halfway between them, so all limits are halved for a pair.
        is_pair = len(ranks) == 2
        if abs(mean_offsets).max() < (_NEAR / 2 if is_pair else _NEAR) * scale:
            self._note_alike(ranks, len(rows.steps), level)
        else:
            self._alike_steps = 0
            self._windows_since_alike += 1
        # Around zero, as an advantage is, any distance is a large share of the median.
        self._signs.update(np.sign(medians).tolist())
        if not (self.is_quality or self._has_common_past) or self._signs >= {-1, 1}:
            self.distances = None
            return
        self.distances = np.full(len(self._far_steps), np.nan)
        self.distances[ranks] = mean_offsets / scale

        noise = float(_median(np.sqrt(_mean((offsets - mean_offsets) ** 2)))) / scale
        is_far = self._which_are_far(offsets / scale, mean_offsets / scale, noise)
        if is_pair and is_far.all() and not self._far_steps.any():
            leaver = self._which_one_left(level + mean_offsets)
            self._leaver = None if leaver is None else int(ranks[leaver])
        newly_far = ranks[is_far & (self._far_steps[ranks] == 0)]
        self._far_since[newly_far] = rows.steps[0], rows.times[0]
        self._far_steps[ranks] = np.where(is_far, self._far_steps[ranks] + len(rows.steps), 0)

        is_lasting = self._far_steps[ranks] >= _LASTING_STEPS
        finding = self._open_finding
        if is_lasting.any():
            self._near_again_steps = 0
            self._report(ranks.tolist(), is_lasting, level + mean_offsets, hosts)
        elif finding:
            limit = max(_NEAR, noise) / (2 if is_pair else 1)
            is_near = (abs(self.distances[list(finding.ranks) or ranks]) < limit).all()
            self._near_again_steps = self._near_again_steps + len(rows.steps) if is_near else 0
            if self._near_again_steps >= _LASTING_STEPS:
                self._finding = dataclasses.replace(finding, resolved=True)

    def _which_are_far(self, offsets: Floats, mean_offsets: Floats, noise: float) -> Mask:
        """Returns whether each rank is one of a few that stand out in this window. All inputs are shares."""
        is_pair = len(mean_offsets) == 2
        scatter = float(_median(abs(mean_offsets)))
        # A smoothed loss has little noise in one window, but drifts apart and back over many.
        usual_scatter = max(self._usual_scatter, 0 if is_pair else scatter)
        least = max(_FAR / 2 if is_pair else _FAR, _TIMES_NOISE * noise, _TIMES_SCATTER * usual_scatter)
        crossings = (offsets * mean_offsets <= 0).mean(0)
        is_far: Mask = (abs(mean_offsets) > least) & (crossings <= _MOST_CROSSINGS)
        if is_pair:
            is_far &= self._has_common_past
        elif is_far.sum() > max(1, len(mean_offsets) // 4):
            is_far[:] = False
        # The usual scatter is a mean over about ten windows. A pair that is far apart does not raise it.
        if not (is_pair and scatter > _FAR / 2):
            self._usual_scatter += (scatter - self._usual_scatter) / 10
        return is_far

    def _which_one_left(self, levels: Floats) -> int | None:
        """Returns which of two ranks has just jumped from their common level, while the other stayed.

        A rank that goes on as both went before may be the healthy one, beside one that is stuck.
        """
        if len(self._last_common_levels) < 2 or self._windows_since_alike > 2:
            return None
        before, last = self._last_common_levels
        trend = last - before
        moves = levels - last
        mover = int(abs(moves).argmax())
        has_moved_alone = abs(moves[mover]) > 3 * abs(moves[1 - mover])
        follows_trend = moves[mover] * trend > 0 and abs(moves[mover]) < 8 * abs(trend)
        return mover if has_moved_alone and not follows_trend else None

    def _report(self, ranks: list[int], is_far: Mask, levels: Floats, hosts: Hosts) -> None:
        """Makes a new finding, unless the open one already names these suspects."""
        if len(ranks) == 2:
            is_far = np.array([rank == self._leaver for rank in ranks])
        suspects = tuple(np.compress(is_far, ranks).tolist())
        earlier = self._open_finding
        if earlier and set(suspects) <= set(earlier.ranks):
            return
        first_step, began = self._far_since[list(suspects) or ranks].min(0).tolist()
        step = int(first_step)
        key = quoted(self.key)
        if suspects:
            headline = f"{key} on {ranks_on_hosts(suspects, hosts)} stays far from the others"
            evidence = f"It is about {_median(levels[is_far]):.4g} there, "
            evidence += f"and {_median(levels[~is_far]):.4g} elsewhere."
        else:
            headline = f"{key} stays far apart on {ranks_on_hosts(ranks, hosts)}"
            evidence = f"It is about {levels[0]:.4g} and {levels[1]:.4g}; either may be the wrong one."
        advice = "Compare the ranks' data, and their weights with check_same."
        text = paragraph(f"{headline}, since step {step}", evidence, advice)
        self._finding = Finding(
            kind="outlier", ranks=suspects, step=step, key=self.key, text=text, time=began
        )


def _mean(values: Floats) -> Floats:
    """Returns the mean of each column, without its NaNs."""
    is_there = ~np.isnan(values)
    means: Floats = np.where(is_there, values, 0).sum(0) / is_there.sum(0)
    return means


def _median(values: Floats) -> Floats:
    """Returns the median along the last axis, without NaNs.

    `np.nanmedian` is slow, warns, and first imports `numpy.ma`.
    """
    ordered = np.sort(values).reshape(-1, values.shape[-1])  # Sorting puts the NaNs last.
    counts = (~np.isnan(ordered)).sum(1)
    rows = np.arange(len(ordered))
    medians: Floats = ordered[rows, (counts - 1) // 2] / 2 + ordered[rows, counts // 2] / 2
    return medians.reshape(values.shape[:-1])
