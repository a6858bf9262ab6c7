"""Lines up the ranks' values of a few keys step by step, for `Spread` to judge."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ranktrack._diagnosis.rules.batches import (
    FIELDS,
    KEY,
    RANK,
    ROUND,
    STEP,
    TIME,
    VALUE,
    VISIT,
    WEIGHT,
    ValueBatch,
    is_placeholder,
    is_quality,
    may_be_alike,
)
from ranktrack._diagnosis.rules.wording import Hosts, quoted, ranks_on_hosts
from ranktrack._model.aggregations import Reduce
from ranktrack._model.arrays import Floats, Indexes, Mask, groups, starts_of
from ranktrack._model.records import Finding

MAX_KEYS = 32
_MAX_RANKS_TIMES_KEYS = 1 << 15
_EVERY = 4.0
_LARGE = 256
_MOST_RESTS = 7
_MAX_WAITING_BYTES = 4 << 20
_ROWS_AT_ONCE = 1024  # of one message from each rank


class OutlierRule:
    """Watches at most `MAX_KEYS`, and fewer in a large world: losses first, then the earliest keys.

    In a `_LARGE` world it rests for some periods after each one that raised no doubt.
    """

    def __init__(self, names: Sequence[str], reductions: Sequence[Reduce], size: int) -> None:
        self._names = names
        self._reductions = reductions
        self._size = size
        self._spreads: dict[int, Spread] = {}
        self._is_watched: Mask = np.empty(0, bool)
        self._batches: list[ValueBatch] = []
        self._samples: list[Floats] = []
        self._incomplete: Floats = np.empty((len(FIELDS), 0))
        self._due = self._rests_until = self._waiting_bytes = 0.0

    def take(self, batches: Sequence[ValueBatch], hosts: Hosts, now: float, *, final: bool) -> list[Finding]:
        period = _EVERY + self._size / 4000  # long enough to hear each rank
        if now < self._rests_until and not final:
            return []
        if self._rests_until:
            self._rests_until = 0.0
            self._due = now + period
        self._batches += batches
        self._waiting_bytes += sum(batch.nbytes for batch in batches)
        is_due = final or now >= self._due
        if is_due or self._waiting_bytes > _MAX_WAITING_BYTES:
            self._sample()
        if not is_due:
            return []
        self._due = now + period
        self._line_up(final)
        spreads = self._spreads.values()
        ready = [spread for spread in spreads if spread.has_window]
        findings = [finding for spread in ready if (finding := spread.judge(hosts, final=final))]
        if ready and self._size >= _LARGE and not any(spread.is_in_doubt for spread in spreads):
            self._rests_until = now + period * min(self._size // _LARGE, _MOST_RESTS)
        return sorted(findings, key=lambda finding: finding.time)

    def distances(self) -> dict[int, tuple[str, float]]:
        spreads = [spread for spread in self._spreads.values() if spread.distances is not None]
        if not spreads:
            return {}
        shares = np.array([spread.distances for spread in spreads])
        furthest = np.nan_to_num(abs(shares), nan=-1).argmax(0)
        pairs = zip(furthest.tolist(), shares[furthest, np.arange(len(furthest))].tolist(), strict=True)
        return {rank: (spreads[at].key, share) for rank, (at, share) in enumerate(pairs) if share == share}

    def _sample(self) -> None:
        if len(self._is_watched) < len(self._names):
            self._choose_keys()
        layouts: dict[bytes, list[ValueBatch]] = {}
        for batch in self._batches:
            layouts.setdefault(batch.layout, []).append(batch)
        most_steps = max(4, _ROWS_AT_ONCE // self._size)
        self._samples += [
            ValueBatch.joined(b).samples(self._is_watched, most_steps) for b in layouts.values()
        ]
        self._batches = []
        self._waiting_bytes = 0

    def _choose_keys(self) -> None:
        size = self._size
        most = min(MAX_KEYS, max(2, _MAX_RANKS_TIMES_KEYS // size))
        spreads = self._spreads
        others = [key for key, spread in spreads.items() if not (spread.is_quality or spread.is_reported)]
        for key in range(len(self._is_watched), len(self._names)):
            name = self._names[key]
            if self._reductions[key] == "sum" or (len(spreads) >= most and not others):
                continue
            if is_quality(name):
                if len(spreads) >= most:
                    del spreads[others.pop()]
                spreads[key] = Spread(name, size)
            elif len(spreads) < most and may_be_alike(name):
                spreads[key] = Spread(name, size)
                others.append(key)
        self._is_watched = np.zeros(len(self._names), bool)
        self._is_watched[list(spreads)] = True

    def _line_up(self, final: bool) -> None:
        """A point that lacks some rank waits for one more turn."""
        waited = self._incomplete.shape[1]
        samples = np.concatenate([self._incomplete, *self._samples], 1)
        self._samples = []
        if not samples.size:
            return
        size = self._size
        firsts, points = groups([samples[KEY], samples[ROUND], samples[VISIT], samples[STEP]])
        cells = points * size + samples[RANK].astype(np.intp)
        shape = (len(firsts), size)
        with np.errstate(all="ignore"):
            weights = np.bincount(cells, samples[WEIGHT], len(firsts) * size).reshape(shape)
            values = (
                np.bincount(cells, samples[WEIGHT] * samples[VALUE], weights.size).reshape(shape) / weights
            )
        is_ready = weights.all(1) | (firsts < waited) | final
        self._incomplete = samples.compress(~is_ready[points], 1)
        heads = samples.take(firsts[is_ready], 1)
        rows = RankValues.of(heads[STEP], heads[TIME], values[is_ready], weights[is_ready])
        for start, end in itertools.pairwise([*starts_of(heads[KEY]).tolist(), heads.shape[1]]):
            spread = self._spreads.get(int(heads[KEY, start]))
            if spread:
                spread.add(rows.part(slice(start, end)))


# MERGED from spread: Judges whether a few ranks' values of one key stay far from the others'.


WINDOW = 10
"""The fewest steps that are judged together."""
LASTING_STEPS = 30
FAR = 0.2
NEAR = 0.1
"""Shares of the median."""
_TIMES_NOISE, _TIMES_SCATTER = 2, 7  # of a rank from step to step, and of the ranks about their median
_MOST_CROSSINGS = 0.1  # the share of steps at which an outlier may be on the other side
_UNEVEN_WEIGHT = 3
_USUAL_WINDOWS = 3
_MAX_WINDOWS = 16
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
        self.key = key
        self.is_quality = is_quality(key)
        self.distances: Floats | None = None
        """Each rank's from the median, as a share of that, or NaN."""
        self._waiting: list[RankValues] = []
        self._common: list[float] = []  # the last two levels at which the ranks were alike
        self._was_alike: Mask = np.zeros(size, bool)
        self._apart_for: Floats = np.zeros(size)  # steps in a row
        self._apart_since: Floats = np.zeros((size, 2))  # the step, and its time
        self._has_common_past = False
        self._signs = set[float]()
        self._alike_for = self._windows_since_alike = self._back_for = 0
        self._is_new = True
        self._usual_scatter = 0.0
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
        waiting = self._waiting
        before = self._finding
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
        self._common = [*self._common, *levels][-2:]
        self._windows_since_alike = 0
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
        ranks = is_peer.nonzero()[0]
        values = values[:, is_peer]
        values = values[np.isnan(values).sum(1) <= len(ranks) // 4]
        is_count = not self.is_quality and not (values % 1 > 0).any()
        if len(ranks) < 2 or len(values) < WINDOW // 2 or is_count:
            return
        medians = _median(values)
        offsets = values - medians[:, None]
        offsets -= (pull := float(_median(_mean(offsets))))  # an outlier pulls each step's median its way
        means = _mean(offsets)
        level = float(medians.mean()) + pull
        scale = float(abs(medians + pull).mean())
        if is_placeholder(level) or not np.isfinite(means).all():
            return
        gaps = means * 2 if len(ranks) == 2 else means  # the median of two lies halfway between them
        if abs(gaps).max() < NEAR * scale:
            self._note_alike(ranks, len(rows.steps), level)
        else:
            self._windows_since_alike = self._windows_since_alike + 1
            self._alike_for = 0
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

        is_lasting = self._apart_for[ranks] >= LASTING_STEPS
        if is_lasting.any():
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
        scatter = float(_median(abs(means)))
        is_pair = len(means) == 2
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
        step = int(since)
        key = quoted(self.key)
        if suspects:
            head = f"{key} on {ranks_on_hosts(suspects, hosts)} stays far from the others, since step {step}"
            theirs = _median(levels[is_apart])
            usual = _median(levels[~is_apart])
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
    counts = (ordered == ordered).sum(1)
    rows = np.arange(len(ordered))
    found: Floats = ordered[rows, (counts - 1) // 2] / 2 + ordered[rows, counts // 2] / 2
    return found.reshape(values.shape[:-1])
