"""Finds ranks whose values of a key stay apart from the others'.

`OutlierRule` chooses the keys, and a `Series` follows one of them. The test itself is in `gaps.py`. Sums,
counts, timings and resources differ by design, and are not judged.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ranktrack._diagnosis.rules.base import Hosts, JobState
from ranktrack._diagnosis.rules.batches import ValueBatch, ValueRule, is_loss, is_placeholder, may_be_alike
from ranktrack._diagnosis.rules.gaps import EXCEPTIONS, FAR, WINDOW, gaps_of, mean, median, outliers, shares
from ranktrack._diagnosis.rules.lineup import LineUp, Rows
from ranktrack._diagnosis.rules.wording import paragraph, quoted, ranks_on_hosts, some_ranks
from ranktrack._model.aggregations import Reduce
from ranktrack._model.arrays import Floats, Indexes, Mask, widened
from ranktrack._model.records import Finding

_UNEVEN_WEIGHT = 3
"""A value whose weight differs from the median by this factor comes from other work, and is not compared."""
_FIRST_STEPS = 4
"""The first window begins after so many steps, in which a running mean jumps about."""

# These constants bound what the rule costs.
_MOST_KEYS = 16
_MOST_RANKS_TIMES_KEYS = 1 << 10
"""So many losses are watched, and as many other keys. A large job has fewer, down to a single loss."""
_PERIOD = 4.0
_PERIOD_PER_RANK = 1 / 4000
"""Values are judged every so many seconds, which is long enough to hear from each rank."""
_MOST_WAITING = 4
"""While the ranks are together, a key is judged only once in so many periods."""
_STRIDE = 4
_MOST_WINDOWS = 16
"""A period gets one window, if it has so many new steps. A short job has few periods, which get more."""
_PAST_STEPS = 256
_PAST_VALUES = 1 << 16
"""A key keeps so many steps, and fewer in a large job."""


class OutlierRule(ValueRule):
    """Owns the watched keys."""

    def __init__(self, names: Sequence[str], reductions: Sequence[Reduce]) -> None:
        super().__init__(names, reductions)
        self._start_over(world_size=1)

    def _start_over(self, world_size: int) -> None:
        self._world_size = world_size
        self._series: dict[int, Series] = {}
        self._known_keys = 0
        self._line_up = LineUp(world_size)
        self._due_at = 0.0

    def check(self, batches: Sequence[ValueBatch], job: JobState) -> list[Finding]:
        if job.world_size != self._world_size:
            self._start_over(job.world_size)
        if job.world_size == 1:
            return []
        self._watch_new_keys()
        self._line_up.add(batches)
        if job.now < self._due_at and not job.is_final:
            return []
        self._due_at = job.now + _PERIOD + _PERIOD_PER_RANK * job.world_size
        findings = []
        for key, rows in self._line_up.take(is_final=job.is_final):
            series = self._series[key]
            before = series.finding
            with np.errstate(all="ignore"):
                series.add(rows, job)
            if series.finding and series.finding != before:
                findings.append(series.finding)
        return sorted(findings, key=lambda finding: finding.time)

    def distances(self) -> dict[int, tuple[str, float]]:
        """Returns for each rank the key in which it is furthest from the median, and by what share of it."""
        watched = [series for series in self._series.values() if series.is_loss or series.was_alike]
        if not watched:
            return {}
        distances = shares(np.array([series.mean_gaps for series in watched]))
        furthest = np.nan_to_num(abs(distances), nan=-1).argmax(0)
        largest = distances[furthest, np.arange(len(furthest))]
        return {
            rank: (watched[index].key, share)
            for rank, (index, share) in enumerate(zip(furthest.tolist(), largest.tolist(), strict=True))
            if not math.isnan(share)
        }

    def _watch_new_keys(self) -> None:
        if self._known_keys == len(self._names):
            return
        most = min(_MOST_KEYS, _MOST_RANKS_TIMES_KEYS // self._world_size)
        losses = sum(series.is_loss for series in self._series.values())
        self._line_up.is_watched = widened(self._line_up.is_watched, len(self._names), False)
        for key in range(self._known_keys, len(self._names)):
            name = self._names[key]
            if is_loss(name):
                has_room = losses < max(1, most)
            else:
                has_room = len(self._series) - losses < most and may_be_alike(name)
            if has_room and self._reductions[key] != "sum":
                self._series[key] = Series(name, self._world_size)
                self._line_up.is_watched[key] = True
                losses += self._series[key].is_loss
        self._known_keys = len(self._names)


class Series:
    """Owns one key's latest gaps and its finding. The key "" stands for the ranks' own losses."""

    def __init__(self, key: str, world_size: int) -> None:
        self.key = key
        self.is_loss = not key or is_loss(key)
        self.was_alike = False
        """Whether all ranks have been near the median in some window."""
        self.finding: Finding | None = None
        self.mean_gaps: Floats = np.full(world_size, np.nan)
        """This has each rank's mean gap in the latest window."""
        self._gaps: Floats = np.empty((0, world_size))
        self._labels: Floats = np.empty((0, 3))
        """This has the step, the time and the median of each row of gaps."""
        self._waiting: list[Rows] = []
        self._unjudged = 0
        self._has_judged = False
        self._had_placeholder: Mask = np.zeros(world_size, bool)
        self._had_loss: Mask = np.zeros(world_size, bool)
        self._apart: list[int] = []
        self._near = 0.0
        """The finding is resolved when the ranks that are apart have gaps below this."""

    def add(self, rows: Rows, job: JobState) -> None:
        """Takes new steps, and judges the windows that end among them."""
        self._waiting.append(rows)
        if len(self._waiting) < _MOST_WAITING and not job.is_final and self._is_together(rows.values):
            return
        rows = Rows(*map(np.concatenate, zip(*self._waiting, strict=True)))
        self._waiting = []
        if not (self.is_loss or (rows.values % 1 > 0).any()):  # Whole numbers are counts.
            return
        values = self._comparable(rows)
        medians = median(values)
        is_shared = (~np.isnan(rows.values)).sum(1) > 1
        kept = self._unjudged + min(_PAST_STEPS, max(4 * WINDOW, _PAST_VALUES // len(self.mean_gaps)))
        labels = np.array([rows.steps, rows.times, medians]).T
        self._labels = np.concatenate([self._labels[-kept:], labels[is_shared]])
        self._gaps = np.concatenate([self._gaps[-kept:], gaps_of(values, medians)[is_shared]])
        self._unjudged += int(is_shared.sum())

        windows = 1 if self._has_judged and not job.is_final else _MOST_WINDOWS
        stride = max(_STRIDE, self._unjudged // windows)
        while self._unjudged >= stride or (self._unjudged and job.is_final):
            stride = min(stride, self._unjudged)
            self._unjudged -= stride
            end = len(self._gaps) - self._unjudged
            if end >= _FIRST_STEPS + WINDOW:
                self._judge(self._gaps[:end], job.hosts)

    def _is_together(self, values: Floats) -> bool:
        """Returns whether all ranks are so close at enough of the last steps that none can be an outlier."""
        values = values[-WINDOW:]
        close_steps = int(np.count_nonzero(values.max(1) < math.exp(FAR / 2) * values.min(1)))
        return self._has_judged and not self._apart and close_steps > EXCEPTIONS

    def _comparable(self, rows: Rows) -> Floats:
        """Returns the values, with NaN for those that are not like the others'."""
        values = rows.values
        if rows.weights.min() < rows.weights.max():
            ratios = rows.weights / median(np.where(rows.weights > 0, rows.weights, np.nan))[:, None]
            values = np.where(abs(np.log(ratios)) > math.log(_UNEVEN_WEIGHT), np.nan, values)
        # A pipeline's first stages log only placeholders. Once a rank logs both, they count as values.
        is_blank = is_placeholder(values)
        self._had_placeholder |= is_blank.any(0)
        self._had_loss |= (~is_blank & ~np.isnan(values)).any(0)
        if (self._had_placeholder & self._had_loss).any():
            return values
        return np.where(is_blank, np.nan, values)

    def _judge(self, gaps: Floats, hosts: Hosts) -> None:
        """Opens or resolves the finding by the window with which these gaps end."""
        self.mean_gaps = mean(gaps[-WINDOW:])
        self.was_alike |= bool(np.fmax.reduce(abs(self.mean_gaps)) < FAR / 4)
        self._has_judged = True

        medians = self._labels[: len(gaps), 2]
        if np.count_nonzero(~(medians > 0)) > EXCEPTIONS:  # A value around zero has no ratio to speak of.
            self.mean_gaps[:] = np.nan
            return
        # A rank that logs the key at other steps, as one that only evaluates does, is not compared.
        peers = (np.isnan(gaps[-WINDOW:]).sum(0) <= EXCEPTIONS).nonzero()[0]
        if len(peers) < 2:
            return
        of_peers = gaps if len(peers) == gaps.shape[1] else gaps[:, peers]
        apart = peers[outliers(of_peers, medians, is_loss=self.is_loss)].tolist()
        if not self.key:  # Nobody has asked for these to be alike, and a lower one may come of easier data.
            apart = [rank for rank in apart if self.mean_gaps[rank] > 0]
        if not set(apart) <= set(self._apart):
            self._apart = apart
            self._near = min(FAR, abs(self.mean_gaps[apart]).min()) / 2
            self.finding = self._describe(gaps, peers, hosts)
        elif self.finding and self._apart and (abs(self.mean_gaps[self._apart]) < self._near).all():
            self._apart = []
            self.finding = dataclasses.replace(self.finding, resolved=True)

    def _describe(self, gaps: Floats, peers: Indexes, hosts: Hosts) -> Finding:
        apart = self._apart
        others = sorted(set(peers.tolist()) - set(apart))
        # The trouble began where the steps that are near outnumber the others the most.
        votes = np.where(abs(gaps[:-1, apart]) > self._near, 1, -1).sum(1)
        step, time, _ = self._labels[np.append(0, votes.cumsum()).argmin()].tolist()
        latest = (1 + shares(gaps[-_STRIDE:])) * self._labels[: len(gaps)][-_STRIDE:, 2:]
        there = f"{median(latest[:, apart].ravel()):.4g}"
        elsewhere = f"{median(latest[:, others].ravel()):.4g}"
        key = quoted(self.key) if self.key else "the loss"
        suspects = tuple(apart) if len(apart) < len(others) else ()
        if suspects:
            headline = f"{key} on {ranks_on_hosts(suspects, hosts)} stays apart from the others"
            evidence = f"It is about {there} there, and {elsewhere} elsewhere."
        else:
            headline = f"{key} stays apart between the ranks"
            evidence = f"It is about {there} on {some_ranks(apart)}, and {elsewhere} on {some_ranks(others)};"
            evidence += " either may be the wrong one."
        advice = "Compare the ranks' data, and their weights with check_same."
        if not self.key:
            text = paragraph(f"{headline}, since optimizer step {step:.0f}", evidence, advice)
            return Finding(kind="outlier", ranks=suspects, text=text, time=time)
        text = paragraph(f"{headline}, since step {step:.0f}", evidence, advice)
        return Finding(kind="outlier", ranks=suspects, step=int(step), key=self.key, text=text, time=time)
