"""Takes the values of GPU tensors without making the training thread wait for the GPU.

The thread that logs queues three operations on its current stream for each device and dtype in a call: it
stacks the tensors into a slot on the device, copies that to pinned memory, and then copies a sequence number
there. A stream keeps their order, so a reader that sees the number has the values. The reader only looks at
host memory: even an event's query from another thread would break a graph capture.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections import deque
from operator import attrgetter
from typing import Any

_BLOCK_SLOTS, _BLOCK_VALUES = 256, 16_384  # a ring grows by the smaller of the two
_ARRAY_BLOCK_VALUES = 1 << 18
_SLOT_BYTES = 2048  # what the objects of a slot take on the host
_SEQUENCE = 16  # a slot's numbers come round after this many uses

is_on_device = attrgetter("is_cuda")


class GraphIsCapturing(Exception):
    """The stream is being captured into a graph, so nothing that is queued on it runs."""


def is_device_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(value, torch.Tensor) and is_on_device(value))


def for_numpy(tensor: Any) -> Any:
    """NumPy lacks bfloat16 and the 8-bit floats, and float32 holds them all exactly."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def check_not_capturing(tensor: Any) -> None:
    _current_stream(tensor.device)


def _current_stream(device: Any) -> Any:
    import torch

    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            raise GraphIsCapturing
        return torch.cuda.current_stream()


def _pinned(shape: tuple[int, int], dtype: Any, device: Any) -> Any:
    import torch

    with torch.cuda.device(device):  # or pinning might open a context on device 0
        return torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=True)


def _send(pinned: Any, source: Any) -> None:
    pinned.copy_(source, non_blocking=True)


class _Slot:
    """Room for one call's tensors of one dtype. It belongs to one snapshot, or to its ring."""

    def __init__(self, ring: _Ring, staged: Any, pinned: Any, arrived: Any) -> None:
        self.ring = ring
        self._whole = self._staged, self._pinned = staged, pinned
        self._arrived = arrived
        self._arrived_array = arrived.numpy()
        self._count = len(staged)
        self._sequence = 0

    def fill(self, scalars: list[Any]) -> None:
        import torch

        if len(scalars) != self._count:
            self._count = len(scalars)
            self._staged, self._pinned = (whole[: self._count] for whole in self._whole)
        self._sequence = (self._sequence + 1) % _SEQUENCE
        torch.stack(scalars, out=self._staged)  # in stream order, so later in-place changes come too late
        _send(self._pinned, self._staged)
        _send(self._arrived, self.ring.sequence_numbers[self._sequence])

    def read(self) -> list[float] | None:
        return self._pinned.tolist() if self._arrived_array[0] == self._sequence else None


class _ArraySlot:
    """Room for one flat tensor. It needs none on the device, since the tensor is a copy already."""

    def __init__(self, ring: _ArrayRing, pinned: Any, arrived: Any) -> None:
        self.ring = ring
        self._pinned = pinned
        self._pinned_array = pinned.numpy()
        self._arrived = arrived
        self._arrived_array = arrived.numpy()
        self._count = self._sequence = 0

    def fill(self, flat: Any) -> None:
        self._count, self._sequence = len(flat), (self._sequence + 1) % _SEQUENCE
        _send(self._pinned[: self._count], flat)
        _send(self._arrived, self.ring.sequence_numbers[self._sequence])

    def read(self) -> Any:
        return self._pinned_array[: self._count].copy() if self._arrived_array[0] == self._sequence else None


class _Ring:
    """Owns the slots of one stream, dtype and width. Threads that log take them; the reader gives them back.

    It grows when all are in use, since waiting for one would be waiting for the GPU. It never frees any,
    because freeing pinned memory is a CUDA call, which any thread's garbage collection might then make.
    """

    def __init__(self, device: Any, stream: Any, dtype: Any, width: int) -> None:
        import torch

        self.free: deque[Any] = deque()
        self.has_failed = False
        self.sequence_numbers = torch.arange(_SEQUENCE, dtype=torch.int32, device=device).split(1)
        self._device = device
        self._stream = stream
        self._dtype = dtype
        self._width = width
        self._blocks: list[tuple[Any, ...]] = []

    def take(self) -> Any:
        while True:
            try:
                return self.free.popleft()
            except IndexError:
                self._grow()

    def check(self) -> None:
        try:
            _current_stream(self._device)
            self._stream.query()
        except GraphIsCapturing:
            pass
        except RuntimeError:  # it lasts, so the training gets it too, from its next CUDA call
            self.has_failed = True

    def _grow(self) -> None:
        import torch

        count = max(1, min(_BLOCK_SLOTS, _BLOCK_VALUES // self._width))
        with torch.inference_mode(False):  # or the slots could be written only in inference mode
            block = (
                torch.empty((count, self._width), dtype=self._dtype, device=self._device),
                _pinned((count, self._width), self._dtype, self._device),
                _pinned((count, 1), torch.int32, self._device),
            )
            self._blocks.append(block)
            self.free.extend([_Slot(self, *parts) for parts in zip(*block, strict=True)])


class _ArrayRing(_Ring):
    def _grow(self) -> None:
        import torch

        count = max(1, min(_BLOCK_SLOTS, _ARRAY_BLOCK_VALUES // self._width))
        with torch.inference_mode(False):
            block = (
                _pinned((count, self._width), self._dtype, self._device),
                _pinned((count, 1), torch.int32, self._device),
            )
            self._blocks.append(block)
            self.free.extend([_ArraySlot(self, *parts) for parts in zip(*block, strict=True)])


_rings: dict[tuple[Any, ...], _Ring] = {}
"""All trackers share them, until the process ends."""


def _take_slot(kind: type[_Ring], device: Any, stream: Any, dtype: Any, width: int) -> Any:
    name = kind, device, stream, dtype, width
    return (_rings.get(name) or _rings.setdefault(name, kind(device, stream, dtype, width))).take()


class Snapshot:
    """Numbers and one-element tensors as they are now, readable once the devices get that far.

    The thread that logs makes it, and one reader at a time may `read`. It holds none of the tensors.
    """

    def __init__(self, row: list[Any]) -> None:
        import torch

        self.numbers: list[float] = []
        """With 0 for each tensor that has not been read."""
        self.size = 0
        """The bytes that it holds on the host, beside the numbers."""
        alike: dict[tuple[Any, Any], list[int]] = {}
        for place, value in enumerate(row):
            if isinstance(value, torch.Tensor):
                alike.setdefault((value.device, value.dtype), []).append(place)
                value = 0
            self.numbers.append(float(value))
        self.device = next(iter(alike))[0]
        streams = {device: _current_stream(device) for device in {device for device, _ in alike}}
        self._thread = threading.get_ident()
        self._unread: list[tuple[_Slot, list[int]]] = []
        for (device, dtype), places in alike.items():
            # Each stream has its own rings: new device memory is safe only on the stream that allocated it.
            slot = _take_slot(_Ring, device, streams[device], dtype, 1 << (len(places) - 1).bit_length())
            tensors = [row[place].detach() for place in places]
            slot.fill([tensor.reshape(()) if tensor.dim() else tensor for tensor in tensors])
            self._unread.append((slot, places))
            self.size += _SLOT_BYTES + 64 * len(places)

    @property
    def has_failed(self) -> bool:
        return any(slot.ring.has_failed for slot, _ in self._unread)

    def check(self) -> None:
        """Ask CUDA whether the values can still come. Only the thread that logged them does so."""
        if threading.get_ident() == self._thread:
            for slot, _ in list(self._unread):
                slot.ring.check()

    def read(self) -> bool:
        """Put into `numbers` what has arrived, with no CUDA call. Returns whether that is all."""
        while self._unread:
            slot, places = self._unread[-1]
            values = slot.read()
            if values is None:
                return False
            for place, value in zip(places, values, strict=True):
                self.numbers[place] = float(value)
            self._unread.pop()
            slot.ring.free.append(slot)
        return True


class ArraySnapshot:
    """Tensors of one device and dtype as they are now, joined into one flat array. It holds none of them.

    The thread that logs makes it, and one reader at a time may `read`.
    """

    def __init__(self, tensors: list[Any]) -> None:
        import torch

        stream = _current_stream(tensors[0].device)
        flat = for_numpy(torch.cat([tensor.detach().reshape(-1) for tensor in tensors]))
        unit = 1 << max(len(flat).bit_length() - 3, 6)  # few widths, so that slots are used again
        width = (len(flat) // unit + 1) * unit
        self._slot: _ArraySlot = _take_slot(_ArrayRing, flat.device, stream, flat.dtype, width)
        self._slot.fill(flat)
        self._values: Any = None
        self.size: int = _SLOT_BYTES + width * flat.element_size()
        """The bytes that it holds on the host."""

    def read(self) -> Any:
        """A NumPy array, or None until it has arrived. It makes no CUDA call."""
        if self._values is None:
            self._values = self._slot.read()
            if self._values is not None:
                self._slot.ring.free.append(self._slot)
        return self._values


def never_free(objects: list[Any]) -> None:
    """Freeing CUDA's memory or events aborts a forked child, so they must outlive even its interpreter."""
    if objects:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


def _abandon_rings() -> None:
    never_free(list(_rings.values()))
    _rings.clear()


os.register_at_fork(after_in_child=_abandon_rings)
