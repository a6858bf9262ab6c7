"""Keeps each rank's waiting and memory over time, for the map in `ranktrack report`.

Each attempt has a file in rank-curves/, which gains a sample whenever ranks.json is saved. Older samples are
thinned, and a large job keeps only its odd ranks, so the file's size is bounded.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from ranktrack._journal.layout import RANK_CURVES
from ranktrack._journal.rank_curves import MOST_WHOLE_RANKS, ODD_RANKS, Values
from ranktrack._model.evidence import RankState

QUANTITIES = "waiting", "host_memory", "gpu_memory"
SILENT = -1.0
"""This stands in for the share of waiting while a rank does not answer."""
_KEPT = 100
"""So many of the latest samples are kept as they are, and the older ones are thinned to so many."""


class Reading(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """One quantity on the ranks at one time."""

    median: float
    furthest: float
    """This is the largest distance of any rank from the median."""
    ranks: bytes
    values: bytes
    """These two are little-endian arrays of uint32 and float32, without the ranks that have no value."""


class Sample(msgspec.Struct, frozen=True, gc=False, array_like=True):
    time: float
    readings: list[Reading]
    """There is one for each of `QUANTITIES`."""


class RankHistory:
    """Owns one attempt's samples, and the name of their file in the run folder."""

    def __init__(self) -> None:
        self.name = f"{RANK_CURVES}/{int(time.time() * 1000)}.history"
        self._samples: list[Sample] = []

    def add(self, states: Sequence[RankState], now: float) -> bytes:
        """Takes a sample, and returns the file's new contents."""
        self._samples.append(sample_of(states, now))
        if len(self._samples) > 3 * _KEPT:
            self._samples[:-_KEPT] = thinned(self._samples[:-_KEPT], _KEPT)
        return msgspec.msgpack.encode(self._samples)


def read_history(folder: Path) -> list[Sample]:
    """Returns the samples of all attempts, in order."""
    samples = []
    for path in sorted(folder.glob(f"{RANK_CURVES}/[0-9]*.history")):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            samples += msgspec.msgpack.decode(path.read_bytes(), type=list[Sample])
    return samples


def sample_of(states: Sequence[RankState], now: float) -> Sample:
    ranks = np.array([state.rank for state in states], "<u4")
    memory = {key: [math.nan] * len(states) for key in QUANTITIES[1:]}
    for index, state in enumerate(states):
        for gauge in state.usage.gauges if state.usage else ():
            if gauge.key in memory:
                memory[gauge.key][index] = gauge.own
    columns = np.array([list(map(_waiting, states)), *memory.values()], "<f4")
    return Sample(now, [_reading(ranks, values) for values in columns])


def thinned(samples: Sequence[Sample], count: int) -> list[Sample]:
    """Returns a sample for each of `count` equal spans of time, with the readings that differ most."""
    start = min(sample.time for sample in samples)
    seconds = max(sample.time for sample in samples) - start + 1
    spans: dict[int, list[Sample]] = defaultdict(list)
    for sample in samples:
        spans[int((sample.time - start) / seconds * count)].append(sample)
    kept = []
    for span in spans.values():
        by_quantity = zip(*(sample.readings for sample in reversed(span)), strict=True)
        oddest = [max(readings, key=lambda reading: reading.furthest) for readings in by_quantity]
        kept.append(Sample(span[-1].time, oddest))
    return kept


def _waiting(state: RankState) -> float:
    if state.is_silent:
        return SILENT
    heartbeat = state.heartbeat
    if state.ending or not heartbeat:
        return math.nan
    if heartbeat.is_idle:  # The profile would still tell of the time before.
        return float(heartbeat.is_waiting)
    return max(0.0, 1 - heartbeat.profile.busy.share) if heartbeat.profile else math.nan


def _reading(ranks: NDArray[np.uint32], values: Values) -> Reading:
    known = ~np.isnan(values)
    ranks = ranks[known]
    values = values[known]
    if not len(values):
        return Reading(math.nan, -1.0, b"", b"")
    median = np.sort(values)[len(values) // 2]
    distances = np.abs(values - median)
    if len(values) > MOST_WHOLE_RANKS:
        odd = np.argpartition(distances, -ODD_RANKS)[-ODD_RANKS:]
        ranks = ranks[odd]
        values = values[odd]
    return Reading(float(median), float(distances.max()), ranks.tobytes(), values.tobytes())
