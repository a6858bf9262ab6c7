"""Finds spikes and divergence in logged losses and gradient norms, by the test in `levels.py`."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ranktrack._diagnosis.rules.base import FindingUpdate, JobState
from ranktrack._diagnosis.rules.batches import (
    KEY,
    LAP,
    ORDER,
    RANK,
    STEP,
    TIME,
    VALUE,
    VISIT,
    ValueBatch,
    ValueRule,
    is_gradient_norm,
    is_loss,
    no_samples,
)
from ranktrack._diagnosis.rules.levels import Curve
from ranktrack._diagnosis.rules.rises import RiseWatch
from ranktrack._model.aggregations import Reduce
from ranktrack._model.arrays import Floats, Mask, groups, starts_of, widened
from ranktrack._model.iterations import UNPAIRED_VISITS
from ranktrack._model.text import words_of

_MAY_RISE = re.compile(
    r"val|valid|validation|eval|test|dev|ppl|perplexity|reg|aux|z|entropy|ent|penalty|value|vf?|qf?|td|pg"
    r"|[gd]|gen|fake|real|adv"
)
"""A loss with one of these words may rise in a healthy job: by overfitting, or as one term among several."""
_MOVING_GOAL = re.compile(
    r"reward|episod(ic|e.(ret|len))|policy|critic|discrim|generator|curriculum|difficulty"
    r"|(\b|_)(actor|gan|kld?|td|qf\d?|q_values?)(\b|_)"
)
"""A job with such a key changes its own goal, so that any of its losses may rise."""

_MOST_KEYS = 4
_MOST_RANKS_TIMES_KEYS = 1 << 10
"""So many losses are watched, and as many gradient norms. A large job has fewer, down to one of each."""
_PERIOD = 4.0
_PERIOD_PER_RANK = 1 / 4000
"""Values are judged every so many seconds, which is long enough to hear from each rank."""
_ROWS_AT_ONCE = 1 << 15
"""Logging is thinned only beyond so many rows from all ranks, since a spike may last a single step."""
_MOST_WAITING_BYTES = 4 << 20


class SpikeRule(ValueRule):
    """Owns the watched keys.

    A step waits for one period. That brings in the other ranks' values, and lets `SpikeCheck` speak first.
    """

    def __init__(self, names: Sequence[str], reductions: Sequence[Reduce]) -> None:
        super().__init__(names, reductions)
        self.has_moving_goal = False
        self._watches: dict[int, RiseWatch] = {}
        self._known_keys = 0
        self._is_watched: Mask = np.empty(0, bool)
        self._batches: dict[bytes, list[ValueBatch]] = defaultdict(list)
        self._batch_bytes = 0
        self._samples = no_samples()
        self._waited = 0
        """So many of the samples were there a period ago."""
        self._due_at = 0.0
        self._latest: dict[int, list[float]] = {}
        """For each key, this has the fields of the last sample that was judged."""

    def check(self, batches: Sequence[ValueBatch], job: JobState) -> list[FindingUpdate]:
        self._watch_new_keys(job.world_size)
        if not self._watches:
            return []
        for batch in batches:
            self._batches[batch.layout].append(batch)
            self._batch_bytes += batch.nbytes
        is_due = job.now >= self._due_at or job.is_final
        if is_due or self._batch_bytes > _MOST_WAITING_BYTES:
            most_steps = max(2, _ROWS_AT_ONCE // job.world_size)
            joined = map(ValueBatch.joined, self._batches.values())
            new = [batch.samples(self._is_watched, most_steps) for batch in joined]
            paired = [samples[:, samples[VISIT] < UNPAIRED_VISITS] for samples in new]
            self._samples = np.concatenate([self._samples, *paired], axis=1)
            self._batches.clear()
            self._batch_bytes = 0
        if not (is_due and self._samples.size):
            return []
        self._due_at = job.now + _PERIOD + _PERIOD_PER_RANK * job.world_size
        return sorted(self._judge(job), key=lambda update: (not update.finding.ranks, update.began))

    def _watch_new_keys(self, world_size: int) -> None:
        most = max(1, min(_MOST_KEYS, _MOST_RANKS_TIMES_KEYS // world_size))
        self._is_watched = widened(self._is_watched, len(self._names), False)
        for key in range(self._known_keys, len(self._names)):
            name = self._names[key]
            self.has_moving_goal = self.has_moving_goal or bool(_MOVING_GOAL.search(name.lower()))
            is_gradient = is_gradient_norm(name)
            if not (is_gradient or is_loss(name)) or self._reductions[key] == "sum":
                continue
            alike = sum(watch.curves[0].is_loss != is_gradient for watch in self._watches.values())
            if alike < most and not any(map(_MAY_RISE.fullmatch, words_of(name))):
                self._watches[key] = RiseWatch([Curve(is_loss=not is_gradient, may_be_smoothed=True)], name)
                self._is_watched[key] = True
        self._known_keys = len(self._names)

    def _judge(self, job: JobState) -> Iterator[FindingUpdate]:
        """Lines up the samples by key and step, and hands on the steps that have waited."""
        samples = self._samples
        first_samples, points = groups(samples[KEY : VISIT + 1])
        is_ready = (first_samples < self._waited) | job.is_final
        self._samples = samples.compress(~is_ready[points], 1)
        self._waited = self._samples.shape[1]

        ranks = samples[RANK].astype(np.intp)
        values = np.full((len(first_samples), ranks.max() + 1), np.nan)
        values[points, ranks] = samples[VALUE]
        values = values[is_ready]
        heads = samples.take(first_samples[is_ready], 1)
        for start, end in itertools.pairwise([*starts_of(heads[KEY], heads[LAP]).tolist(), len(values)]):
            yield from self._add(heads[:, start:end], values[start:end], job)

    def _add(self, heads: Floats, values: Floats, job: JobState) -> list[FindingUpdate]:
        """Takes a sample from each of a key's new steps, and all ranks' values there."""
        key = int(heads[KEY, 0])
        watch = self._watches[key]
        watch.curves[0].may_wander = self.has_moving_goal
        rows = heads.T.tolist()
        latest = self._latest.get(key)
        if latest:
            rows = [row for row in rows if row[ORDER] > latest[ORDER]]  # A late rank repeats steps.
        if not rows:
            return []
        if latest and rows[0][LAP] != latest[LAP]:  # The steps went back, as at a rewind or a new trial.
            watch.curves[0].forget_level()
        self._latest[key] = rows[-1]
        whens = [(row[STEP], row[STEP], row[TIME]) for row in rows]
        return watch.add(values[None, -len(rows) :], np.arange(values.shape[1]), whens, job)
