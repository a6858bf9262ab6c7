"""Times work on a CUDA stream with pairs of events, and never makes the caller wait for the GPU."""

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

from ranktrack._diagnosis.evidence.collectives import collective_count
from ranktrack._model.evidence import PhaseTotal
from ranktrack._model.records import TrackerError
from ranktrack._model.sources import PHASES
from ranktrack._model.text import checked_key
from ranktrack._runtime.threads import wait_until
from ranktrack._worker.compiling import never_traced
from ranktrack._worker.device import never_free
from ranktrack._worker.metrics.buffer import Buffer
from ranktrack._worker.metrics.calls import Layout

_events: list[Any] = []
"""None is ever freed: that is a CUDA call, which any thread's garbage collection might then make."""
_free: defaultdict[int, list[tuple[Any, Any]]] = defaultdict(list)
"""By device. All trackers share them."""


def has_context(device: int) -> bool:
    """Private to torch. An event on a GPU that the program does not use would take memory there."""
    return bool(sys.modules["torch"]._C._cuda_hasPrimaryContext(device))


def used_gpu() -> int | None:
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


class GpuTimer:
    """From now until `end`, on the device's current stream. Not for use while a graph is captured.

    Each method but `release` raises a RuntimeError once the GPU has failed.
    """

    def __init__(self, device: int) -> None:
        cuda = sys.modules["torch.cuda"]
        self._stream = cuda.current_stream(device)
        self._free = _free[device]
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


# MERGED from phases: Times the parts of a step.


P = ParamSpec("P")
T = TypeVar("T")

MAX_UNREAD = 4096
"""When the GPU owes more times than this, the oldest is given up."""
MAX_TOTALS = 100
"""Only the first so many names are evidence. All are logged."""
# Which uses look for collectives. With a prime, they do not keep missing the last step of an accumulation.
_FIRST_USES = 64
_THEN_EVERY = 17

_Start = float | GpuTimer | None
"""By the host's clock, on a GPU, or not to be timed."""


class _PhaseTally:
    """All uses of one name."""

    def __init__(self, name: str, layout: Layout | None) -> None:
        self.name = name
        self.layout = layout
        self.seconds = 0.0
        self.count = 0
        self.is_device_time = self.has_collectives = False


class Phases:
    """Owns the phases' totals, and the times that a GPU still owes. Any thread may time a phase.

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
        try:
            tally = self._tallies[name]
        except (KeyError, TypeError):
            checked = checked_key(name, "phase name")
            layout = self._buffer.keys.layout_of_phase(PHASES + checked_key(f"time/{checked}", "phase's key"))
            tally = _PhaseTally(checked, layout)
            if layout:
                tally = self._tallies.setdefault(name, tally)
        return Phase(self, tally)

    def collect(self, *, wait: float = 2.0) -> None:
        """Log the times that the GPU has within `wait` seconds. On other threads it does nothing."""
        if self._unread and get_ident() == self._gpu_thread:
            with contextlib.suppress(RuntimeError):
                if not (self._is_reading or is_capturing()):
                    wait_until(self._read, wait)

    def totals(self) -> dict[str, PhaseTotal]:
        """Since the start. Any thread may ask."""
        return {
            tally.name: PhaseTotal(tally.seconds, tally.count, tally.is_device_time, tally.has_collectives)
            for tally in list(self._tallies.values())[:MAX_TOTALS]
            if tally.count
        }

    def leave_gpu(self) -> None:
        """For a forked child, where the events are the parent's."""
        self._gpu_thread = None
        self._unread.clear()

    def begin(self, thread: int) -> _Start:
        if thread != self._gpu_thread or (device := used_gpu()) is None:
            return perf_counter()
        try:
            return None if is_capturing() else GpuTimer(device)
        except RuntimeError:  # it lasts, so the training gets it too, from its next CUDA call
            return None

    def end(self, thread: int, tally: _PhaseTally, start: _Start) -> None:
        if isinstance(start, float):
            self._log(tally, perf_counter() - start, is_device_time=False)
        elif start:
            with contextlib.suppress(RuntimeError):
                if thread != self._gpu_thread or is_capturing():
                    start.release()
                    return
                start.end()
                self._unread.append((tally, start))
                self._read()

    def _read(self) -> bool:
        """Log the times that have come, in order. Returns whether that is all."""
        if self._is_reading:  # a signal handler has interrupted it
            return False
        try:
            self._is_reading = True
            while self._unread:
                tally, span = self._unread[0]
                seconds = span.seconds()
                if seconds is None and len(self._unread) < MAX_UNREAD:
                    return False
                self._unread.popleft()
                span.release()
                self._log(tally, seconds, is_device_time=True)
            return True
        finally:
            self._is_reading = False

    def _log(self, tally: _PhaseTally, seconds: float | None, *, is_device_time: bool) -> None:
        if seconds is not None:
            tally.seconds += seconds
            tally.count += 1
            tally.is_device_time = is_device_time
        if tally.layout:
            self._buffer.log_phase(tally.layout, seconds)


class Phase:
    """A context manager and a decorator. It may be entered again, from any thread, before it is left."""

    __slots__ = ("_open", "_phases", "_tally")

    def __init__(self, phases: Phases, tally: _PhaseTally) -> None:
        self._phases = phases
        self._tally = tally
        self._open: list[tuple[int, int | None, _Start]] = []  # the thread, its collectives, the start

    @never_traced
    def __enter__(self) -> None:
        tally = self._tally
        thread = get_ident()
        looks = not tally.has_collectives and (tally.count < _FIRST_USES or tally.count % _THEN_EVERY == 0)
        self._open.append((thread, collective_count() if looks else None, self._phases.begin(thread)))

    @never_traced
    def __exit__(self, *error: object) -> None:
        thread = get_ident()
        # If none is this thread's, a generator has moved to it inside the phase.
        for use in self._open[::-1]:
            if use[0] == thread:
                break
        self._open.remove(use)
        _, collectives, start = use
        self._phases.end(thread, self._tally, start)
        if collectives is not None and collective_count() > collectives:
            self._tally.has_collectives = True

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        pausing: Any = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
        if any(is_kind(function) for is_kind in pausing):
            raise TrackerError(
                f"the phase {self._tally.name!r} cannot decorate a generator or coroutine, which returns "
                "before it has done its work: put a `with` block inside it"
            )

        @functools.wraps(function)
        def timed(*args: P.args, **kwargs: P.kwargs) -> T:
            with self:
                return function(*args, **kwargs)

        return timed
