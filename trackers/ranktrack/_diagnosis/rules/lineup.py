"""Lines up the ranks' values of a few keys step by step, so that a rule can compare them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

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
    no_samples,
)
from ranktrack._model.arrays import Floats, Mask, groups, starts_of

_ROWS_AT_ONCE = 1024
"""Fast logging is thinned, so that one message from each rank has about this many rows in all."""
_MOST_WAITING_BYTES = 4 << 20
"""Beyond this size, the waiting batches are reduced to the watched keys' samples early."""


class Rows(NamedTuple):
    """One key's values, with a row for each step. `values` and `weights` have a column for each rank."""

    steps: Floats
    times: Floats
    values: Floats
    """This has NaN where a rank has no finite value."""
    weights: Floats


class LineUp:
    """Owns the samples that wait for the other ranks' at their step."""

    def __init__(self, world_size: int) -> None:
        self.is_watched: Mask = np.empty(0, bool)
        """This says which keys to line up. It must have an item for each key before a batch is added."""
        self._world_size = world_size
        self._batches: dict[bytes, list[ValueBatch]] = {}
        self._batch_bytes = 0
        self._samples: list[Floats] = []
        self._incomplete = no_samples()

    def add(self, batches: Sequence[ValueBatch]) -> None:
        for batch in batches:
            if self.is_watched[batch.keys].any():
                self._batches.setdefault(batch.layout, []).append(batch)
                self._batch_bytes += batch.nbytes
        if self._batch_bytes > _MOST_WAITING_BYTES:
            self._extract_samples()

    def take(self, *, is_final: bool) -> Iterator[tuple[int, Rows]]:
        """Gives each key's number and its new steps. A step that lacks a rank waits for the next call."""
        self._extract_samples()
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
        values[np.isinf(values)] = np.nan
        is_ready = weights.all(1) | (first_samples < waited_count) | is_final
        self._incomplete = samples.compress(~is_ready[points], 1)

        heads = samples.take(first_samples[is_ready], 1)
        columns = heads[STEP], heads[TIME], values[is_ready], weights[is_ready]
        for start, end in itertools.pairwise([*starts_of(heads[KEY]).tolist(), heads.shape[1]]):
            yield int(heads[KEY, start]), Rows(*[column[start:end] for column in columns])

    def _extract_samples(self) -> None:
        """Takes the watched keys' samples out of the waiting batches, and lets the batches go."""
        most_steps = max(2, _ROWS_AT_ONCE // self._world_size)
        for batches in self._batches.values():
            self._samples.append(ValueBatch.joined(batches).samples(self.is_watched, most_steps))
        self._batches = {}
        self._batch_bytes = 0
