"""Counts any values that a user may hold into buckets. On a GPU it only queues the work."""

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

_FEW = 1 << 14  # so many values take less room than their buckets would, and travel as they are
_CHUNK = 1 << 22  # bounds the memory that the work takes
_ALL_CODES = range(PER_OCTAVE, SIGN - PER_OCTAVE)
_FLOAT32_CODES = range((1023 - 149) * PER_OCTAVE, (1023 + 128) * PER_OCTAVE)


def checked_parts(values: Any, key: str) -> list[Any]:
    """The arrays, tensors and buckets that `values` is made of. Nothing is copied yet."""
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
    numbers = [*histogram.edges, histogram.min, histogram.max]
    if len(histogram.edges) != len(histogram.counts) + 1 or min(histogram.counts, default=0) < 0:
        raise TrackerError(f"{what} needs one more edge than counts, and no count below 0")
    if any(histogram.counts) and not np.isfinite(numbers).all():
        raise TrackerError(f"{what} needs finite edges: count the rest in `nans` and `infinities`")
    return buckets.of_histogram(histogram)


def _own_shard(tensor: Any, what: str) -> list[Any]:
    """Of the ranks that hold the same shard, the first one counts it."""
    if any(placement.is_partial() for placement in tensor.placements):
        raise TrackerError(f"{what} is a partial DTensor: call .full_tensor() on it first, on every rank")
    place = tensor.device_mesh.get_coordinate()
    is_copy = place is None or any(
        index and placement.is_replicate() for index, placement in zip(place, tensor.placements, strict=True)
    )
    return [] if is_copy else [tensor.detach().to_local()]


class PendingHistogram:
    """The buckets of some arrays and tensors as they are now. It holds none of them.

    The thread that logs makes it, which raises `Capturing` during a graph capture. The worker's may `read`.
    """

    def __init__(self, parts: list[Any]) -> None:
        self._counted: list[Buckets] = []
        self._owed: list[ArraySnapshot | _DeviceCounts] = []
        few = [np.empty(0)]
        few_on_device = defaultdict(list)
        for part in parts:
            if isinstance(part, Buckets):
                self._counted.append(part)
            elif device.is_device_tensor(part):
                if part.numel() > _FEW:
                    self._owed.append(_DeviceCounts(part))
                else:
                    few_on_device[part.device, part.dtype].append(part)
            elif math.prod(part.shape) > _FEW:
                self._counted += map(buckets.of_values, _arrays(part))
            else:
                few += _arrays(part)
        # Copying a few values is far quicker than counting them, which can wait for the worker.
        self._values = np.concatenate(few)
        self._owed += map(ArraySnapshot, few_on_device.values())
        counted = sum(16 * len(part.numbers) for part in self._counted)
        self.size = self._values.nbytes + counted + sum(owed.size for owed in self._owed)
        """The bytes that it holds on the host."""

    def read(self) -> Buckets | None:
        """None until the GPUs have given all. It makes no CUDA call."""
        while self._owed:
            found = self._owed[-1].read()
            if found is None:
                return None
            self._counted.append(found if isinstance(found, Buckets) else buckets.of_values(found))
            self._owed.pop()
        return buckets.merged([*self._counted, buckets.of_values(self._values)])


def _arrays(part: Any) -> Iterator[Any]:
    if isinstance(part, np.ndarray):
        yield np.asarray(part).reshape(-1)
    else:
        for chunk in part.reshape(-1).split(_CHUNK):
            yield device.for_numpy(chunk.cpu()).numpy()


class _DeviceCounts:
    """Counts into a table of all buckets that the dtype can reach.

    `bincount`, `unique` and a boolean index would each wait for the GPU, to learn the size of their result.
    For each sign the table has a place for zero, one for each code, and one for what is not finite.
    """

    def __init__(self, tensor: Any) -> None:
        import torch

        device.check_not_capturing(tensor)
        self._codes = _ALL_CODES if tensor.dtype == torch.float64 else _FLOAT32_CODES
        width = len(self._codes) + 2
        kind = torch.int32 if tensor.numel() < 2**31 else torch.int64
        table = torch.zeros(2 * width, dtype=kind, device=tensor.device)
        one = table.new_ones(1)
        figures = []
        for chunk in tensor.reshape(-1).split(_CHUNK):
            values = chunk.double()
            bits = values.view(torch.int64)
            places = (bits >> SHIFT).bitwise_and_(SIGN - 1).sub_(self._codes.start - 1).clamp_(0, width - 1)
            table.scatter_add_(0, places.add_(bits < 0, alpha=width), one.expand(len(places)))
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
        if figures is None or (table := self._table.read()) is None:
            return None
        sums, lows, highs, nans = figures.reshape(-1, 4).T.tolist()
        table = table.reshape(2, -1).astype(np.int64)
        signs, places = np.nonzero(table[:, :-1])
        codes = signs * SIGN + np.where(places, places + self._codes.start - 1, 0)
        return Buckets(
            *buckets.of_codes(codes, table[signs, places]),
            sum(sums),
            min(lows),
            max(highs),
            int(sum(nans)),
            int(table[:, -1].sum() - sum(nans)),
        )
