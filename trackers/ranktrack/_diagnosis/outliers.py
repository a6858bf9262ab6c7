"""Lines up the ranks' values of a few keys step by step, for `Spread` to judge."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from ranktrack._diagnosis.batches import FIELDS, KEY, RANK, ROUND, STEP, TIME, VALUE, VISIT, WEIGHT, Batch
from ranktrack._diagnosis.key_names import is_quality, may_be_alike
from ranktrack._diagnosis.spread import RankValues, Spread
from ranktrack._diagnosis.wording import Hosts
from ranktrack._model.aggregations import Reduce
from ranktrack._model.arrays import Floats, Mask, groups, starts_of
from ranktrack._model.records import Finding

MAX_KEYS = 32
_MAX_RANKS_TIMES_KEYS = 1 << 15
_EVERY = 4.0
_LARGE, _MOST_RESTS = 256, 7
_MAX_WAITING_BYTES = 4 << 20
_ROWS_AT_ONCE = 1024  # of one message from each rank


class OutlierWatch:
    """Watches at most `MAX_KEYS`, and fewer in a large world: losses first, then the earliest keys.

    In a `_LARGE` world it rests for some periods after each one that raised no doubt.
    """

    def __init__(self, names: Sequence[str], reductions: Sequence[Reduce], size: int) -> None:
        self._names, self._reductions, self._size = names, reductions, size
        self._spreads: dict[int, Spread] = {}
        self._is_watched: Mask = np.empty(0, bool)
        self._batches: list[Batch] = []
        self._samples: list[Floats] = []
        self._incomplete: Floats = np.empty((len(FIELDS), 0))
        self._due = self._rests_until = self._waiting_bytes = 0.0

    def take(self, batches: Sequence[Batch], hosts: Hosts, now: float, *, final: bool) -> list[Finding]:
        period = _EVERY + self._size / 4000  # long enough to hear each rank
        if now < self._rests_until and not final:
            return []
        if self._rests_until:
            self._rests_until, self._due = 0.0, now + period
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
        layouts: dict[bytes, list[Batch]] = {}
        for batch in self._batches:
            layouts.setdefault(batch.layout, []).append(batch)
        most_steps = max(4, _ROWS_AT_ONCE // self._size)
        self._samples += [Batch.joined(b).samples(self._is_watched, most_steps) for b in layouts.values()]
        self._batches, self._waiting_bytes = [], 0

    def _choose_keys(self) -> None:
        size = self._size
        most, spreads = min(MAX_KEYS, max(2, _MAX_RANKS_TIMES_KEYS // size)), self._spreads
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
        waited, samples = self._incomplete.shape[1], np.concatenate([self._incomplete, *self._samples], 1)
        self._samples = []
        if not samples.size:
            return
        size = self._size
        firsts, points = groups([samples[KEY], samples[ROUND], samples[VISIT], samples[STEP]])
        cells, shape = points * size + samples[RANK].astype(np.intp), (len(firsts), size)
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
            if spread := self._spreads.get(int(heads[KEY, start])):
                spread.add(rows.part(slice(start, end)))
