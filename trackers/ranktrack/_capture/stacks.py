"""Reads the frames of the program's threads, from another thread."""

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

_DEEPEST = 200
_SIGNALS = str(Path(__file__).with_name("signals.py"))
# Fewer than what `Locator` calls communicating, since any thread counts, and a wrong yes loses late values.
_WAITING_MODULES = ("torch.distributed.distributed_c10d", "ranktrack._worker.all_reduce.collective")
# Before 3.11.9, a garbage collection while another thread's frames are read can deadlock.
_MUST_PAUSE_GC = (3, 11) <= sys.version_info < (3, 12)


def frames_of(thread: int | None) -> list[Frame]:
    """The innermost first. There are none if the thread has ended."""
    return [
        (frame.f_code.co_filename, line or frame.f_code.co_firstlineno, frame.f_code.co_name)
        for frame, line in _walk(thread, _DEEPEST)
    ]


def main_stack() -> str:
    """Where the user's program is, without the frames of our own signal handlers."""
    frames = itertools.takewhile(lambda pair: pair[0].f_code.co_filename != _SIGNALS, _program())
    return encodable("".join(traceback.StackSummary.extract(frames).format()))


def is_calling_other_ranks() -> bool:
    """Whether any thread is inside a blocking call to them."""
    with _gc_paused():
        frames = sys._current_frames().values()
    return any(frame.f_globals.get("__name__") in _WAITING_MODULES for frame in frames)


def _program() -> list[tuple[FrameType, int]]:
    """The main thread's frames from `__main__` inwards, so without a launcher such as `ranktrack run`."""
    frames = _walk(threading.main_thread().ident)[::-1]
    main = getattr(sys.modules.get("__main__"), "__dict__", None)
    return frames[next((index for index, (frame, _) in enumerate(frames) if frame.f_globals is main), 0) :]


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


Frame = tuple[str, int, str]
"""A file, a line and a function."""
