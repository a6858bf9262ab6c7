"""Counts the values of `log_histogram` into the buckets of `_model/buckets.py`.

`checked_parts` checks the input, and `HistogramInTransit` counts it. Each part takes the cheapest way:

- A few values are copied, and the worker's thread counts them later.
- Many values on the host are counted at once, since a copy would take too much memory.
- Many values on a GPU are counted there. The caller only queues that work, and the counts are copied.
"""

from __future__ import annotations

import math
import reprlib
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ranktrack._model import buckets
from ranktrack._model.buckets import PER_OCTAVE, SHIFT, SIGN, Buckets
from ranktrack._model.records import Histogram, TrackerError
from ranktrack._worker import checks, device
from ranktrack._worker.device import ArraySnapshot

_FEW_VALUES = 1 << 14  # So few values take less room than the table that would count them.
_CHUNK_VALUES = 1 << 22  # A tensor is converted in chunks of this size, which bounds the memory needed.
_BUCKET_BYTES = 16  # A bucket's number and its count are an int64 each.

# These are the codes of the finite values other than zero. A float64's exponent has a bias of 1023, and the
# exponents of a float32, which holds all smaller types too, run from -149 to 127.
_FLOAT64_CODES = range(PER_OCTAVE, SIGN - PER_OCTAVE)
_FLOAT32_CODES = range((1023 - 149) * PER_OCTAVE, (1023 + 128) * PER_OCTAVE)


def checked_parts(values: Any, key: str) -> list[Any]:
    """Check `values`, and return the arrays, tensors and `Buckets` that it is made of. It copies no array."""
    torch = sys.modules.get("torch")
    what = f"the histogram {key!r}"
    if isinstance(values, Histogram):
        return [_checked_bins(values, what)]
    if torch and isinstance(values, torch.Tensor):
        if values.is_complex() or values.layout != torch.strided or values.is_meta or values.is_nested:
            raise TrackerError(
                f"{what} needs a dense tensor of real numbers: use .abs(), .to_dense() or .values() first"
            )
        return _own_shard(values, what) if checks.is_dtensor(values) else [values.detach()]
    if isinstance(values, Iterable) and not (
        hasattr(values, "__array__") or isinstance(values, str | bytes | Mapping)
    ):
        values = list(values)
        if not checks.NUMBERS.issuperset(map(type, values)):
            return [part for item in values for part in checked_parts(item, key)]
    array = values.compressed() if isinstance(values, np.ma.MaskedArray) else np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TrackerError(
            f"{what} got the {type(values).__name__} {reprlib.repr(values)}: "
            "pass a tensor, an array or a list of real numbers"
        )
    return [array]


def _checked_bins(histogram: Histogram, what: str) -> Buckets:
    """Check and convert a histogram that was counted elsewhere."""
    numbers = [*histogram.edges, histogram.min, histogram.max]
    if len(histogram.edges) != len(histogram.counts) + 1 or min(histogram.counts, default=0) < 0:
        raise TrackerError(f"{what} needs one more edge than counts, and no count below 0")
    if any(histogram.counts) and not np.isfinite(numbers).all():
        raise TrackerError(f"{what} needs finite edges: count the rest in `nans` and `infinities`")
    return buckets.of_histogram(histogram)


def _own_shard(tensor: Any, what: str) -> list[Any]:
    """Return this rank's shard of a DTensor. Of the ranks that hold the same shard, only one gets it."""
    if any(placement.is_partial() for placement in tensor.placements):
        raise TrackerError(f"{what} is a partial DTensor: call .full_tensor() on it first, on every rank")
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:  # This rank is not in the mesh.
        return []
    for index, placement in zip(coordinate, tensor.placements, strict=True):
        if index > 0 and placement.is_replicate():
            return []
    return [tensor.detach().to_local()]


class HistogramInTransit:
    """Owns the copies and the counts of one call's values, and holds none of the caller's tensors.

    The thread that logs makes it, which may raise `GraphIsCapturing`. The worker's thread calls `read`.
    """

    def __init__(self, parts: list[Any]) -> None:
        self._counted: list[Buckets] = []
        self._on_gpu: list[ArraySnapshot | _GpuCounts] = []
        few_on_host = [np.empty(0)]
        few_on_gpu = defaultdict(list)
        for part in parts:
            if isinstance(part, Buckets):
                self._counted.append(part)
            elif device.is_device_tensor(part):
                if part.numel() > _FEW_VALUES:
                    self._on_gpu.append(_GpuCounts(part))
                else:
                    few_on_gpu[part.device, part.dtype].append(part)
            elif math.prod(part.shape) > _FEW_VALUES:
                self._counted += map(buckets.of_values, _flat_arrays(part))
            else:
                few_on_host += _flat_arrays(part)
        self._uncounted = np.concatenate(few_on_host)
        self._on_gpu += map(ArraySnapshot, few_on_gpu.values())
        counted_bytes = sum(_BUCKET_BYTES * len(part.numbers) for part in self._counted)
        self.size = self._uncounted.nbytes + counted_bytes + sum(part.size for part in self._on_gpu)
        """The bytes that it holds on the host."""

    def read(self) -> Buckets | None:
        """Return the buckets of all parts, or None while a GPU has yet to deliver. It makes no CUDA call."""
        while self._on_gpu:
            found = self._on_gpu[-1].read()
            if found is None:
                return None
            self._counted.append(found if isinstance(found, Buckets) else buckets.of_values(found))
            self._on_gpu.pop()
        return buckets.merged([*self._counted, buckets.of_values(self._uncounted)])


def _flat_arrays(part: Any) -> Iterator[Any]:
    """Yield the values of an array or a CPU tensor as flat NumPy arrays."""
    if isinstance(part, np.ndarray):
        yield np.asarray(part).reshape(-1)
    else:
        for chunk in part.reshape(-1).split(_CHUNK_VALUES):
            yield device.for_numpy(chunk.cpu()).numpy()


class _GpuCounts:
    """Counts a tensor on its GPU, into a table of all the buckets that its dtype can reach.

    The table has a fixed size, since `bincount`, `unique` and a boolean index would each wait for the GPU to
    learn the size of their result. It has a row for each sign. A row has one column for zero, one for each
    code, and a last one for the values that are not finite.
    """

    def __init__(self, tensor: Any) -> None:
        import torch

        device.check_not_capturing(tensor)
        self._codes = _FLOAT64_CODES if tensor.dtype == torch.float64 else _FLOAT32_CODES
        width = len(self._codes) + 2
        count_type = torch.int32 if tensor.numel() < 2**31 else torch.int64
        table = torch.zeros(2 * width, dtype=count_type, device=tensor.device)
        one = table.new_ones(1)
        figures = []
        for chunk in tensor.reshape(-1).split(_CHUNK_VALUES):
            values = chunk.double()
            bits = values.view(torch.int64)
            unsigned_codes = (bits >> SHIFT).bitwise_and_(SIGN - 1)
            columns = unsigned_codes.sub_(self._codes.start - 1).clamp_(0, width - 1)
            indexes = columns.add_(bits < 0, alpha=width)  # Negative values go to the second row.
            table.scatter_add_(0, indexes, one.expand(len(indexes)))
            # These are the sum, the minimum and the maximum of the finite values, and the number of NaNs.
            figures += [
                values.nan_to_num(0, 0, 0).sum(),
                values.nan_to_num(math.inf, math.inf, math.inf).amin(),
                values.nan_to_num(-math.inf, -math.inf, -math.inf).amax(),
                values.isnan().sum(dtype=torch.float64),
            ]
        self._table = ArraySnapshot([table])
        self._figures = ArraySnapshot(figures)
        self.size = self._table.size + self._figures.size

    def read(self) -> Buckets | None:
        figures = self._figures.read()
        table = None if figures is None else self._table.read()
        if table is None:
            return None
        sums, lows, highs, nans = figures.reshape(-1, 4).T.tolist()
        table = table.reshape(2, -1).astype(np.int64)
        signs, columns = np.nonzero(table[:, :-1])
        codes = signs * SIGN + np.where(columns, columns + self._codes.start - 1, 0)
        numbers, counts = buckets.of_codes(codes, table[signs, columns])
        return Buckets(
            numbers,
            counts,
            sum=sum(sums),
            min=min(lows),
            max=max(highs),
            nans=int(sum(nans)),
            infinities=int(table[:, -1].sum() - sum(nans)),
        )
