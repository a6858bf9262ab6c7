"""Reads the stacks of the program's threads, from another thread.

Diagnosis samples the training thread through it, a signal's report says where the main thread was, and the
worker asks whether its rank is waiting for the others.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from ranktrack._model.text import encodable

Frame = tuple[str, int, str]
"""A frame is a file, a line number and the name of a function."""

_DEEPEST = 200
"""A sample reads at most this many frames, which bounds its cost in a deep recursion."""
_SIGNAL_HANDLERS = str(Path(__file__).with_name("signals.py"))
_WAITING_MODULES = ("torch.distributed.distributed_c10d", "ranktrack._worker.all_reduce.collective")
"""A thread whose innermost frame is in one of these modules waits for other ranks.

Diagnosis counts more modules as communicating. This list is short because it applies to every thread, and
because rank 0 stops waiting for the late values of a rank that it wrongly believes to be waiting.
"""
_MUST_PAUSE_GC = (3, 11) <= sys.version_info < (3, 12)
"""Before Python 3.11.9, a garbage collection while another thread's frames are read can deadlock."""


def frames_of(thread: int | None) -> list[Frame]:
    """Returns the thread's frames, the innermost first. There are none if the thread has ended."""
    return [
        (frame.f_code.co_filename, line or frame.f_code.co_firstlineno, frame.f_code.co_name)
        for frame, line in _walk(thread, _DEEPEST)
    ]


def main_stack() -> str:
    """Formats where the user's program is, without the frames of our own signal handlers."""
    frames = itertools.takewhile(
        lambda pair: pair[0].f_code.co_filename != _SIGNAL_HANDLERS, _program_frames()
    )
    return encodable("".join(traceback.StackSummary.extract(frames).format()))


def is_calling_other_ranks() -> bool:
    """Returns whether any thread is inside a blocking call to other ranks."""
    with _gc_paused():
        frames = sys._current_frames().values()
    return any(frame.f_globals.get("__name__") in _WAITING_MODULES for frame in frames)


def _program_frames() -> list[tuple[FrameType, int]]:
    """Returns the main thread's frames from `__main__` inwards, which leaves out `ranktrack run`."""
    frames = _walk(threading.main_thread().ident)[::-1]
    main_globals = getattr(sys.modules.get("__main__"), "__dict__", None)
    for index, (frame, _) in enumerate(frames):
        if frame.f_globals is main_globals:
            return frames[index:]
    return frames


def _walk(thread: int | None, limit: int | None = None) -> list[tuple[FrameType, int]]:
    with _gc_paused():
        innermost = sys._current_frames().get(thread or 0)
        return list(itertools.islice(traceback.walk_stack(innermost), limit)) if innermost else []


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    pauses = _MUST_PAUSE_GC and gc.isenabled()
    try:
        if pauses:
            gc.disable()
        yield
    finally:
        if pauses:
            gc.enable()
