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
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from ranktrack._model.text import encodable

Frame = tuple[str, int, str]
"""A frame is a file, a line number and the name of a function."""

DEEPEST = 200
"""A sample reads at most this many frames, which bounds its cost in a deep recursion."""
TRAINING_HOOKS = str(Path(__file__).parents[1] / "_worker" / "training" / "hooks.py")
"""Its wrappers lie between the script and torch, and say nothing of where a thread is."""
_SIGNAL_HANDLERS = str(Path(__file__).with_name("signals.py"))
_WAITING_MODULES = ("torch.distributed.distributed_c10d", "ranktrack._worker.all_reduce.collective")
"""A thread whose innermost frame is in one of these modules waits for other ranks.

Diagnosis counts more modules as communicating. This list is short because it applies to every thread, and
because rank 0 stops waiting for the late values of a rank that it wrongly believes to be waiting.
"""
_MUST_PAUSE_GC = (3, 11) <= sys.version_info < (3, 12)
"""Before Python 3.11.9, a garbage collection while another thread's frames are read can deadlock."""


@dataclass(frozen=True)
class Stack:
    """What one thread was doing at one moment. It holds no frame object, and so keeps no tensor alive."""

    frames: tuple[Frame, ...]
    """The innermost frame comes first."""
    code: CodeType | None = field(default=None, compare=False)
    offset: int = 0
    """The innermost frame was at this offset in the bytecode of `code`, if that is known."""
    threads: frozenset[int] = field(default=frozenset(), compare=False)
    """These are all the threads that had Python frames at that moment."""


def stack_of(thread: int | None) -> Stack | None:
    """Returns the thread's stack, or None if it has ended or runs no Python code."""
    # It runs at every sample with cold caches, where `_gc_paused` and generators would double its cost.
    pauses = _MUST_PAUSE_GC and gc.isenabled()
    try:
        if pauses:
            gc.disable()
        by_thread = sys._current_frames()
        frame = by_thread.get(thread or 0)
        threads = frozenset(by_thread)
        del by_thread  # It holds this very frame, and that cycle would keep all the others alive.
        if frame is None:
            return None
        innermost = frame.f_code
        offset = frame.f_lasti
        frames: list[Frame] = []
        while frame and len(frames) < DEEPEST:
            code = frame.f_code
            frames.append((code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_name))
            frame = frame.f_back
    finally:
        if pauses:
            gc.enable()
    return Stack(tuple(frames), innermost, offset, threads)


def main_error() -> BaseException | None:
    """Returns the exception that the main thread is handling. Any thread may ask."""
    with _gc_paused():
        found: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
    error: BaseException | None = found[1] if isinstance(found, tuple) else found  # A tuple before 3.12.
    return error


def owner_of_method(thread: int, method: str) -> Any:
    """Returns the `self` of the thread's innermost call of a method, or None if it is in no such call."""
    with _gc_paused():
        for frame, _ in _walk(thread):
            if frame.f_code.co_name == method:
                return frame.f_locals.get("self")
    return None


def locals_of(module: str, function: str) -> dict[str, Any] | None:
    """Returns the local variables of a call of this function, if another thread is in one."""
    with _gc_paused():
        threads = sys._current_frames().keys() - {threading.get_ident()}
    for thread in threads:
        for frame, _ in _walk(thread):
            if frame.f_code.co_name == function and frame.f_globals.get("__name__") == module:
                return dict(frame.f_locals)
    return None


def main_stack() -> str:
    """Formats where the user's program is, without the frames of our own hooks and signal handlers."""
    programs = [pair for pair in _program_frames() if pair[0].f_code.co_filename != TRAINING_HOOKS]
    frames = itertools.takewhile(lambda pair: pair[0].f_code.co_filename != _SIGNAL_HANDLERS, programs)
    return encodable("".join(traceback.StackSummary.extract(frames).format()))


def is_calling_other_ranks() -> bool:
    """Returns whether any thread is inside a blocking call to other ranks."""
    with _gc_paused():
        modules = [frame.f_globals.get("__name__") for frame in sys._current_frames().values()]
    return any(module in _WAITING_MODULES for module in modules)


def is_any_thread_in(function: str) -> bool:
    """Returns whether some thread's innermost frame is that of a function with this name."""
    with _gc_paused():
        return function in [frame.f_code.co_name for frame in sys._current_frames().values()]


def _program_frames() -> list[tuple[FrameType, int]]:
    """Returns the main thread's frames from `__main__` inwards, which leaves out `ranktrack run`."""
    frames = _walk(threading.main_thread().ident)[::-1]
    main_globals = getattr(sys.modules.get("__main__"), "__dict__", None)
    for index, (frame, _) in enumerate(frames):
        if frame.f_globals is main_globals:
            return frames[index:]
    return frames


def _walk(thread: int | None) -> list[tuple[FrameType, int]]:
    with _gc_paused():
        innermost = sys._current_frames().get(thread or 0)
        return list(traceback.walk_stack(innermost)) if innermost else []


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
