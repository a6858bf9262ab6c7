"""Times the parts of a step, for `Tracker.phase`.

Each use of a phase is logged as one step of `time/NAME`, and added to a total that diagnosis reads. Once the
program uses CUDA, a phase is timed by two events on the current stream. Nothing waits for the GPU: the events
are read when a later phase ends.

`Phase` is what the user holds, `Phases` does the bookkeeping, and `GpuTimer` wraps the events.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from collections import defaultdict, deque
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from typing import Any, ParamSpec, TypeVar

from ranktrack._model.profiles import PhaseTotal
from ranktrack._model.records import TrackerError
from ranktrack._model.sources import PHASES
from ranktrack._model.text import checked_key
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import wait_until
from ranktrack._worker.compiling import never_traced
from ranktrack._worker.device import never_free
from ranktrack._worker.metrics.buffer import Buffer
from ranktrack._worker.metrics.calls import Layout

P = ParamSpec("P")
T = TypeVar("T")

MAX_UNREAD = 4096
"""When the GPU has yet to give more times than this, the oldest is given up, which bounds the events."""
_MOST_TOTALS = 100
"""Only the first so many phases are evidence for diagnosis. All are logged."""

_events: list[Any] = []
"""No event is ever freed. That is a CUDA call, which any thread's garbage collection might then make."""
_free: defaultdict[int, list[tuple[Any, Any]]] = defaultdict(list)
"""These pairs of events are ready for reuse, by device. All trackers share them."""


class _PhaseTally:
    """The sum of all uses of one phase. It has no layout if there are too many keys to log another."""

    def __init__(self, name: str, layout: Layout | None) -> None:
        self.name = name
        self.layout = layout
        self.seconds = 0.0
        self.count = 0
        self.is_device_time = False


class Phase:
    """A context manager and a decorator. It may be entered again, from any thread, before it is left."""

    __slots__ = ("_open_uses", "_phases", "_tally")

    def __init__(self, phases: Phases, tally: _PhaseTally) -> None:
        self._phases = phases
        self._tally = tally
        self._open_uses: list[tuple[int, float | GpuTimer | None]] = []
        """Each has its thread and its start."""

    @never_traced
    def __enter__(self) -> None:
        thread = get_ident()
        self._open_uses.append((thread, self._phases.begin(thread)))

    @never_traced
    def __exit__(self, *error: object) -> None:
        thread = get_ident()
        # This finds the thread's latest use. If it has none, a generator has moved to this thread inside the
        # phase, and the oldest use is taken. The slice is a copy, since other threads may change the list.
        for use in self._open_uses[::-1]:
            if use[0] == thread:
                break
        self._open_uses.remove(use)
        _, start = use
        self._phases.end(thread, self._tally, start)

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        tests: Any = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
        if any(test(function) for test in tests):
            raise TrackerError(
                f"the phase {self._tally.name!r} cannot decorate a generator or coroutine, which returns "
                "before it has done its work: put a `with` block inside it"
            )

        @functools.wraps(function)
        def timed(*args: P.args, **kwargs: P.kwargs) -> T:
            with self:
                return function(*args, **kwargs)

        return timed


class Phases:
    """Owns the phases' totals, and the timers that a GPU has yet to finish. Any thread may time a phase.

    Only the thread that made the tracker uses the GPU's clock. A CUDA call on another, such as a loader's,
    could break a graph capture that it knows nothing of.
    """

    def __init__(self, buffer: Buffer, *, uses_gpu: bool) -> None:
        self._buffer = buffer
        self._gpu_thread = get_ident() if uses_gpu else None
        self._tallies: dict[str, _PhaseTally] = {}
        self._unread: deque[tuple[_PhaseTally, GpuTimer]] = deque()
        self._is_reading = False

    @never_traced
    def time(self, name: str) -> Phase:
        """Returns the phase with this name. The name is checked only the first time."""
        try:
            tally = self._tallies[name]
        except (KeyError, TypeError):
            checked = checked_key(name, "phase name")
            layout = self._buffer.keys.layout_of_phase(PHASES + checked_key(f"time/{checked}", "phase's key"))
            tally = _PhaseTally(checked, layout)
            if layout:
                tally = self._tallies.setdefault(name, tally)
        return Phase(self, tally)

    def collect(self, *, wait: float | None = None) -> None:
        """Logs the times that the GPU gives within `wait` seconds. On other threads it does nothing."""
        if self._unread and get_ident() == self._gpu_thread:
            with contextlib.suppress(RuntimeError):
                if not (self._is_reading or is_capturing()):
                    wait_until(self._read_timers, timeouts.WORKER_PHASE_TIMES if wait is None else wait)

    def totals(self) -> dict[str, PhaseTotal]:
        """Returns each phase's total since the start. Any thread may ask."""
        return {
            tally.name: PhaseTotal(tally.seconds, tally.count, tally.is_device_time)
            for tally in list(self._tallies.values())[:_MOST_TOTALS]
            if tally.count
        }

    def leave_gpu(self) -> None:
        """Stops using the GPU in a forked child, where the events are the parent's."""
        self._gpu_thread = None
        self._unread.clear()

    def begin(self, thread: int) -> float | GpuTimer | None:
        """Starts a use. It returns the host's time, or a GPU's timer, or None if the use cannot be timed."""
        device = used_gpu() if thread == self._gpu_thread else None
        if device is None:
            return perf_counter()
        try:
            return None if is_capturing() else GpuTimer(device)
        except RuntimeError:  # A CUDA error lasts, so the training gets it too, from its own next call.
            return None

    def end(self, thread: int, tally: _PhaseTally, start: float | GpuTimer | None) -> None:
        """Ends the use for which `begin` returned `start`."""
        if isinstance(start, float):
            self._log(tally, perf_counter() - start, is_device_time=False)
        elif start:
            with contextlib.suppress(RuntimeError):
                if thread != self._gpu_thread or is_capturing():
                    start.release()
                    return
                start.end()
                self._unread.append((tally, start))
                self._read_timers()

    def _read_timers(self) -> bool:
        """Logs the times that the GPU has given, in order. It returns whether none is left."""
        if self._is_reading:  # A signal handler has interrupted this method.
            return False
        try:
            self._is_reading = True
            while self._unread:
                tally, timer = self._unread[0]
                seconds = timer.seconds()
                if seconds is None and len(self._unread) < MAX_UNREAD:
                    return False
                self._unread.popleft()
                timer.release()
                self._log(tally, seconds, is_device_time=True)
            return True
        finally:
            self._is_reading = False

    def _log(self, tally: _PhaseTally, seconds: float | None, *, is_device_time: bool) -> None:
        """Logs one use. One whose time was given up still takes its step, so that the ranks stay in line."""
        if seconds is not None:
            tally.seconds += seconds
            tally.count += 1
            tally.is_device_time = is_device_time
        if tally.layout:
            self._buffer.log_phase(tally.layout, seconds)


class GpuTimer:
    """Times the device's current stream from now until `end`. It must not be used while a graph is captured.

    Each method but `release` raises a RuntimeError once the GPU has failed.
    """

    def __init__(self, device: int) -> None:
        cuda = sys.modules["torch.cuda"]
        self._stream = cuda.current_stream(device)
        self._free = _free[device]
        try:
            self._first, self._last = self._free.pop()
        except IndexError:
            self._first = cuda.Event(enable_timing=True)
            self._last = cuda.Event(enable_timing=True)
            _events.extend((self._first, self._last))
        self._first.record(self._stream)

    def end(self) -> None:
        self._last.record(self._stream)

    def seconds(self) -> float | None:
        """Returns the time, or None until the GPU has got to the end."""
        return self._first.elapsed_time(self._last) / 1000 if self._last.query() else None

    def release(self) -> None:
        """Lets another timer reuse the events."""
        self._free.append((self._first, self._last))


def used_gpu() -> int | None:
    """Returns the current GPU, if the program uses it. An event on any other would take memory there."""
    cuda: Any = sys.modules.get("torch.cuda")
    try:
        if cuda and cuda.is_initialized():
            device = int(cuda.current_device())
            if has_context(device):
                return device
    except (AttributeError, RuntimeError):  # Another thread is importing torch, or the GPU has failed.
        pass
    return None


def has_context(device: int) -> bool:
    """Returns whether this process has a CUDA context on the device. It uses a private part of torch."""
    return bool(sys.modules["torch"]._C._cuda_hasPrimaryContext(device))


def is_capturing() -> bool:
    """Returns whether a CUDA graph is being captured on the current stream."""
    return bool(sys.modules["torch.cuda"].is_current_stream_capturing())


def _abandon_events() -> None:
    never_free(list(_events))
    _events.clear()
    _free.clear()


os.register_at_fork(after_in_child=_abandon_events)
