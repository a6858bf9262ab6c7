"""Copies the values of GPU tensors to the host, without making any thread wait for the GPU.

The thread that logs makes a `Snapshot` of a call's scalars, or an `ArraySnapshot` of larger tensors. For each
device and dtype, that queues three operations on the thread's current stream:

1. It joins the tensors into one on the device, so that a later in-place change cannot reach the values.
2. It copies that to a *slot* of pinned host memory.
3. It copies a sequence number to the slot.

A stream keeps their order, so a reader that sees the number has the values. The reader looks only at host
memory, since even querying an event from another thread would break the capture of a CUDA graph.

The order holds only on the current stream. As for any other use, a tensor from another stream needs the
current one to wait for it first. A tensor on an accelerator other than CUDA is read at once, which waits.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import time
from collections import deque
from operator import attrgetter
from typing import Any

from ranktrack._runtime import timeouts

# A pool grows by this many slots at a time, or by fewer if they would hold over this many values.
_BLOCK_SLOTS = 256
_SCALAR_BLOCK_VALUES = 16_384
_ARRAY_BLOCK_VALUES = 1 << 18
# These estimate what a slot's Python objects take on the host, and what each of its scalars adds.
_SLOT_BYTES = 2048
_SCALAR_BYTES = 64
_SEQUENCE_NUMBERS = 16  # A slot's number need only differ from that of its last use, so a few are enough.

is_on_device = attrgetter("is_cuda")


class GraphIsCapturing(Exception):
    """The stream is being captured into a CUDA graph, so nothing that is queued on it runs."""


class Snapshot:
    """A row of numbers and one-element GPU tensors as they are now. It holds none of the tensors.

    The thread that logs makes it, which may raise `GraphIsCapturing`. One thread at a time may `read`.
    """

    def __init__(self, row: list[Any]) -> None:
        import torch

        self.numbers: list[float] = []
        """The row, with 0 for each tensor that has not been read."""
        self.size = 0
        """The bytes that it holds on the host, beside the numbers."""
        groups: dict[tuple[Any, Any], list[int]] = {}
        for index, value in enumerate(row):
            if isinstance(value, torch.Tensor):
                groups.setdefault((value.device, value.dtype), []).append(index)
                value = 0
            self.numbers.append(float(value))
        self.device = next(iter(groups))[0]
        # All streams are found first, so that no slot has been taken if one of them is capturing.
        streams = [_current_stream(device) for device, _ in groups]
        self._unread: list[tuple[_ScalarSlot, list[int]]] = []
        for stream, ((device, dtype), indexes) in zip(streams, groups.items(), strict=True):
            width = 1 << (len(indexes) - 1).bit_length()  # Powers of two need few pools.
            slot = _take_slot(_ScalarPool, device, stream, dtype, width)
            tensors = [row[index].detach() for index in indexes]
            slot.fill([tensor.reshape(()) if tensor.dim() else tensor for tensor in tensors])
            self._unread.append((slot, indexes))
            self.size += _SLOT_BYTES + _SCALAR_BYTES * len(indexes)

    def read(self) -> bool:
        """Put what has arrived into `numbers`, and return whether that is all. It makes no CUDA call."""
        while self._unread:
            slot, indexes = self._unread[-1]
            values = slot.read()
            if values is None:
                return False
            for index, value in zip(indexes, values, strict=True):
                self.numbers[index] = float(value)
            self._unread.pop()
            slot.pool.free.append(slot)
        return True


class ArraySnapshot:
    """Tensors of one device and dtype as they are now, joined into one flat array. It holds none of them.

    The thread that logs makes it, which may raise `GraphIsCapturing`. One thread at a time may `read`.
    """

    def __init__(self, tensors: list[Any]) -> None:
        import torch

        stream = _current_stream(tensors[0].device)
        flat = for_numpy(torch.cat([tensor.detach().reshape(-1) for tensor in tensors]))
        width = _rounded_width(len(flat))
        self._slot: _ArraySlot = _take_slot(_ArrayPool, flat.device, stream, flat.dtype, width)
        self._slot.fill(flat)
        self._values: Any = None
        self.size: int = _SLOT_BYTES + width * flat.element_size()
        """The bytes that it holds on the host."""

    def read(self) -> Any:
        """Return the values as a NumPy array, or None until they have arrived. It makes no CUDA call."""
        if self._values is None:
            self._values = self._slot.read()
            if self._values is not None:
                self._slot.pool.free.append(self._slot)
        return self._values


def _rounded_width(count: int) -> int:
    """Round up by at most a quarter or 64 values, so that there are few widths and slots are used again."""
    unit = 1 << max(count.bit_length() - 3, 6)
    return (count // unit + 1) * unit


def is_device_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(value, torch.Tensor) and is_on_device(value))


def for_numpy(tensor: Any) -> Any:
    """Widen small floats. NumPy lacks bfloat16 and the 8-bit floats, and float32 holds them all exactly."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def check_not_capturing(tensor: Any) -> None:
    """Raise `GraphIsCapturing` if work on `tensor` would now be captured into a graph."""
    _current_stream(tensor.device)


def check_for_failure() -> None:
    """Ask CUDA whether values that this thread has logged, and that are overdue, can still arrive."""
    for pool in list(_pools.values()):
        pool.check()


def has_failed() -> bool:
    """Return whether `check_for_failure` has met a CUDA error. It lasts, so no more values will arrive."""
    return any(pool.has_failed for pool in list(_pools.values()))


# Slots and their pools


class _ScalarSlot:
    """Room for one call's scalars of one dtype, on the device and on the host."""

    def __init__(self, pool: _Pool, staged: Any, pinned: Any, arrived: Any) -> None:
        self.pool = pool
        self._all_staged = staged
        self._all_pinned = pinned
        # These are views of the first `_count` values. They are kept, since slicing a tensor is slow.
        self._staged = staged
        self._pinned = pinned
        self._count = len(staged)
        self._arrived = arrived  # The sequence number is copied here.
        self._arrived_array = arrived.numpy()
        self._sequence = 0

    def fill(self, scalars: list[Any]) -> None:
        import torch

        if len(scalars) != self._count:
            self._count = len(scalars)
            self._staged = self._all_staged[: self._count]
            self._pinned = self._all_pinned[: self._count]
        self._sequence = (self._sequence + 1) % _SEQUENCE_NUMBERS
        torch.stack(scalars, out=self._staged)
        _send(self._pinned, self._staged)
        _send(self._arrived, self.pool.sequence_numbers[self._sequence])

    def read(self) -> list[float] | None:
        return self._pinned.tolist() if self._arrived_array[0] == self._sequence else None


class _ArraySlot:
    """Room on the host for one flat tensor. It needs none on the device, since that tensor is a copy."""

    def __init__(self, pool: _Pool, pinned: Any, arrived: Any) -> None:
        self.pool = pool
        self._pinned = pinned
        self._pinned_array = pinned.numpy()
        self._count = 0
        self._arrived = arrived
        self._arrived_array = arrived.numpy()
        self._sequence = 0

    def fill(self, flat: Any) -> None:
        self._count = len(flat)
        self._sequence = (self._sequence + 1) % _SEQUENCE_NUMBERS
        _send(self._pinned[: self._count], flat)
        _send(self._arrived, self.pool.sequence_numbers[self._sequence])

    def read(self) -> Any:
        return self._pinned_array[: self._count].copy() if self._arrived_array[0] == self._sequence else None


class _Pool:
    """Owns the slots of one stream, dtype and width. Threads that log take them, and readers give them back.

    It grows when all are in use, since waiting for one would be waiting for the GPU. It never frees any,
    because freeing pinned memory is a CUDA call, which any thread's garbage collection might then make.
    """

    def __init__(self, device: Any, stream: Any, dtype: Any, width: int) -> None:
        import torch

        self.free: deque[Any] = deque()
        self.has_failed = False
        self.sequence_numbers = torch.arange(_SEQUENCE_NUMBERS, dtype=torch.int32, device=device).split(1)
        self._device = device
        self._stream = stream
        self._dtype = dtype
        self._width = width
        self._blocks: list[tuple[Any, ...]] = []  # This keeps the memory of all slots alive.
        self._slot_count = 0
        self._last_taker = threading.get_ident()
        self._last_taken_at = time.monotonic()

    def take(self) -> Any:
        self._last_taker = threading.get_ident()
        self._last_taken_at = time.monotonic()
        while True:
            try:
                return self.free.popleft()
            except IndexError:
                self._grow()

    def check(self) -> None:
        """Ask CUDA whether the stream has failed, if a slot is overdue and no graph is being captured."""
        is_overdue = time.monotonic() - self._last_taken_at > timeouts.WORKER_GPU_HEALTH_CHECK
        is_in_use = len(self.free) < self._slot_count
        if not (is_overdue and is_in_use and self._last_taker == threading.get_ident()):
            return
        try:
            _current_stream(self._device)
            self._stream.query()
        except GraphIsCapturing:
            pass
        except RuntimeError:  # A CUDA error is sticky, so the training still gets it from its next call.
            self.has_failed = True

    def _grow(self) -> None:
        import torch

        with torch.inference_mode(False):  # Otherwise the slots could be written only in inference mode.
            slots = self._new_slots()
        self._slot_count += len(slots)
        self.free.extend(slots)

    def _new_slots(self) -> list[Any]:
        raise NotImplementedError


class _ScalarPool(_Pool):
    def _new_slots(self) -> list[_ScalarSlot]:
        import torch

        count = max(1, min(_BLOCK_SLOTS, _SCALAR_BLOCK_VALUES // self._width))
        staged = torch.empty((count, self._width), dtype=self._dtype, device=self._device)
        pinned = _pinned((count, self._width), self._dtype, self._device)
        arrived = _pinned((count, 1), torch.int32, self._device)
        self._blocks.append((staged, pinned, arrived))
        return [_ScalarSlot(self, *rows) for rows in zip(staged, pinned, arrived, strict=True)]


class _ArrayPool(_Pool):
    def _new_slots(self) -> list[_ArraySlot]:
        import torch

        count = max(1, min(_BLOCK_SLOTS, _ARRAY_BLOCK_VALUES // self._width))
        pinned = _pinned((count, self._width), self._dtype, self._device)
        arrived = _pinned((count, 1), torch.int32, self._device)
        self._blocks.append((pinned, arrived))
        return [_ArraySlot(self, *rows) for rows in zip(pinned, arrived, strict=True)]


_pools: dict[tuple[Any, ...], _Pool] = {}
"""All trackers share the pools, until the process ends."""


def _take_slot(kind: type[_Pool], device: Any, stream: Any, dtype: Any, width: int) -> Any:
    # Each stream has its own pools, since new device memory is safe only on the stream that allocated it.
    name = kind, device, stream, dtype, width
    pool = _pools.get(name) or _pools.setdefault(name, kind(device, stream, dtype, width))
    return pool.take()


# The calls into CUDA


def _current_stream(device: Any) -> Any:
    import torch

    # torch.cuda's own ways to switch the device and to get its stream take longer than the copies do.
    if device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return _current_stream(device)
    if torch.cuda.is_current_stream_capturing():
        raise GraphIsCapturing
    return torch.accelerator.current_stream(device.index)


def _pinned(shape: tuple[int, int], dtype: Any, device: Any) -> Any:
    import torch

    with torch.cuda.device(device):  # Otherwise pinning might open a context on device 0.
        return torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=True)


def _send(pinned: Any, source: Any) -> None:
    pinned.copy_(source, non_blocking=True)


# Forked children


def never_free(objects: list[Any]) -> None:
    """Leak `objects` on purpose. Freeing CUDA's memory or events aborts a forked child, even at its exit."""
    if objects:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


def _abandon_pools() -> None:
    never_free(list(_pools.values()))
    _pools.clear()


os.register_at_fork(after_in_child=_abandon_pools)
