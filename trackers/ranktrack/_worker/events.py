"""Times work on a CUDA stream with pairs of events, and never makes the caller wait for the GPU."""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from typing import Any

from ranktrack._worker.device import never_free

_events: list[Any] = []
"""None is ever freed: that is a CUDA call, which any thread's garbage collection might then make."""
_free: defaultdict[int, list[tuple[Any, Any]]] = defaultdict(list)
"""By device. All trackers share them."""


def has_context(device: int) -> bool:
    """Private to torch. An event on a GPU that the program does not use would take memory there."""
    return bool(sys.modules["torch"]._C._cuda_hasPrimaryContext(device))


def used_device() -> int | None:
    """The current GPU, if the program uses it."""
    cuda: Any = sys.modules.get("torch.cuda")
    try:
        if cuda and cuda.is_initialized() and has_context(device := cuda.current_device()):
            return int(device)
    except (AttributeError, RuntimeError):  # another thread is importing torch, or the GPU has failed
        pass
    return None


def is_capturing() -> bool:
    return bool(sys.modules["torch.cuda"].is_current_stream_capturing())


class Span:
    """From now until `end`, on the device's current stream. Not for use while a graph is captured.

    Each method but `release` raises a RuntimeError once the GPU has failed.
    """

    def __init__(self, device: int) -> None:
        cuda = sys.modules["torch.cuda"]
        self._stream, self._free = cuda.current_stream(device), _free[device]
        try:
            self._first, self._last = self._free.pop()
        except IndexError:
            self._first, self._last = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
            _events.extend((self._first, self._last))
        self._first.record(self._stream)

    def end(self) -> None:
        self._last.record(self._stream)

    def seconds(self) -> float | None:
        """None until the GPU has got to the end."""
        return self._first.elapsed_time(self._last) / 1000 if self._last.query() else None

    def release(self) -> None:
        self._free.append((self._first, self._last))


def _abandon_events() -> None:
    never_free(list(_events))
    _events.clear()
    _free.clear()


os.register_at_fork(after_in_child=_abandon_events)
