"""The one scheme of histogram buckets, which lets histograms from any ranks and devices merge exactly.

Each power of two is cut into 64 equal buckets, so a bucket's middle is within 0.8% of every value in it. No
logarithm is taken, which two devices might round differently. Instead the bucket is read off the float64:

    sign (1 bit)   exponent (11 bits)   first 6 bits of the fraction   the other 46 bits
    |------------------------- the value's code -------------------|

A bucket's *number* is the code without its sign bit, negated for negative values, so numbers ascend as the
values do. Bucket 0 has the zeros, and the values below 2.3e-308 in size. Journals store these numbers.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ranktrack._model.arrays import Floats
from ranktrack._model.records import Histogram

Ints = NDArray[np.int64]

PER_OCTAVE = 64
"""How many buckets each power of two has."""
SHIFT = 46
"""A float64's bits, shifted right by this many, are its code."""
SIGN = 1 << 17
"""A negative value's code is greater by this much."""
_CHUNK = 1 << 16  # This many values stay in the processor's cache.
_NONE: Ints = np.empty(0, np.int64)


class Buckets(NamedTuple):
    """The buckets that hold any value, ascending, and the exact figures of those values."""

    numbers: Ints = _NONE
    counts: Ints = _NONE
    sum: float = 0.0
    min: float = math.inf
    max: float = -math.inf
    nans: int = 0
    infinities: int = 0

    @property
    def is_empty(self) -> bool:
        return not (len(self.numbers) or self.nans or self.infinities)

    def encoded(self) -> bytes:
        """Compress the buckets for a message or the journal. `decoded` reverses this."""
        gaps = np.diff(self.numbers, prepend=0)
        return zlib.compress(msgspec.msgpack.encode([gaps.tolist(), self.counts.tolist(), *self[2:]]), 1)

    def histogram(self) -> Histogram:
        """Convert to the `Histogram` that users and backends get, whose buckets leave no gaps."""
        edges = np.empty(0)
        counts = _NONE
        if len(self.numbers):
            # A bucket's edge nearer to zero is its own number as a float, and the other is the next number.
            inner = np.abs(self.numbers)
            outer = inner + (inner > 0)
            sides = np.copysign((np.array([inner, outer]) << SHIFT).view(np.float64), self.numbers)
            sides += 0.0  # This turns -0.0 into 0.0.
            edges = np.sort(sides, axis=0).T.ravel()
            # An empty bucket is put between each two, and is then left out if those two touch.
            counts = np.column_stack([self.counts, np.zeros_like(self.counts)]).ravel()[:-1]
            is_kept = (counts > 0) | (edges[1:] > edges[:-1])
            edges = edges[np.append(True, is_kept)].clip(self.min, self.max)
            counts = counts[is_kept]
            edges[[0, -1]] = self.min, self.max
        return Histogram(
            count=int(counts.sum()),
            sum=self.sum,
            min=self.min if len(counts) else math.nan,
            max=self.max if len(counts) else math.nan,
            edges=tuple(edges.tolist()) or (math.nan,),
            counts=tuple(counts.tolist()),
            nans=self.nans,
            infinities=self.infinities,
        )


def decoded(data: bytes) -> Buckets:
    gaps, counts, *figures = msgspec.msgpack.decode(zlib.decompress(data))
    return Buckets(np.array(gaps, np.int64).cumsum(), np.array(counts, np.int64), *figures)


def merged(parts: Sequence[Buckets]) -> Buckets:
    """Add up the buckets of one or more parts."""
    if len(parts) == 1:
        return parts[0]
    return Buckets(
        *_added(np.concatenate([p.numbers for p in parts]), np.concatenate([p.counts for p in parts])),
        sum(part.sum for part in parts),
        min(part.min for part in parts),
        max(part.max for part in parts),
        sum(part.nans for part in parts),
        sum(part.infinities for part in parts),
    )


def of_codes(codes: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Turn counts by code into the `numbers` and `counts` of `Buckets`."""
    numbers = codes % SIGN
    numbers[numbers < PER_OCTAVE] = 0  # The subnormal numbers count as zero.
    return _added(np.where(codes < SIGN, numbers, -numbers), counts)


def of_values(values: NDArray[Any]) -> Buckets:
    """Count a flat array of real numbers of any type."""
    # For one chunk a sort is quickest. More are counted into a table of all codes.
    table = np.zeros(2 * SIGN, np.int64) if len(values) > _CHUNK else None
    codes = counts = _NONE
    total = 0.0
    low = math.inf
    high = -math.inf
    nans = 0
    infinities = 0
    with np.errstate(all="ignore"):
        for start in range(0, len(values), _CHUNK):
            chunk: Floats = values[start : start + _CHUNK].astype(np.float64, copy=False)
            subtotal = chunk.sum()
            if not math.isfinite(subtotal):  # The sum shows cheaply whether any value is not finite.
                nans += int(np.isnan(chunk).sum())
                infinities += int(np.isinf(chunk).sum())
                chunk = chunk[np.isfinite(chunk)]
                subtotal = chunk.sum()
            total += float(subtotal)
            low = float(chunk.min(initial=low))
            high = float(chunk.max(initial=high))
            codes = (chunk.view(np.uint64) >> np.uint64(SHIFT)).view(np.int64)
            if table is None:
                codes, counts = np.unique(codes, return_counts=True)
            else:
                np.add.at(table, codes, 1)
    if table is not None:
        codes = np.flatnonzero(table > 0)
        counts = table[codes]
    return Buckets(*of_codes(codes, counts), total, low, high, nans, infinities)


def of_histogram(histogram: Histogram) -> Buckets:
    """Convert values that were counted elsewhere. Those of a bin go into the bucket of its middle."""
    edges = np.array(histogram.edges, np.float64)
    counts = np.array(histogram.counts, np.int64)
    middles = (edges[:-1] / 2 + edges[1:] / 2)[counts > 0].clip(histogram.min, histogram.max)
    codes = (middles.view(np.uint64) >> np.uint64(SHIFT)).view(np.int64)
    figures = (histogram.sum, histogram.min, histogram.max) if len(codes) else (0.0, math.inf, -math.inf)
    return Buckets(*of_codes(codes, counts[counts > 0]), *figures, histogram.nans, histogram.infinities)


def _added(numbers: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Return the distinct numbers, ascending, and the sum of each one's counts."""
    distinct, indexes = np.unique(numbers, return_inverse=True)
    totals = np.zeros(len(distinct), np.int64)
    np.add.at(totals, indexes, counts)
    return distinct, totals
