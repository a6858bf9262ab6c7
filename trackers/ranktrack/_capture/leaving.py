"""Follows an error on its way out of the program, from where it is raised to where Python prints it.

That way may be long, since `finally` blocks and context managers run first. Meanwhile the other ranks fail
for want of this one, the launcher sends SIGTERM, and after a CUDA error NCCL's watchdog aborts the process.
So the error is dated, recognised and printed before it arrives.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import linecache
import sys
import time
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType

from ranktrack._capture import stacks
from ranktrack._model.causes import classify

_PRINTED = "_ranktrack_printed"  # This attribute marks an exception that is on the terminal already.
_LOOK_INTERVAL = 0.5  # A look takes up to 80 microseconds on a thread that has just woken.

_first_seen: dict[tuple[int, type], float] = {}
"""This dates the main thread's errors. They are not kept, since a traceback holds on to every variable."""
_look_due = 0.0


def note_errors() -> None:
    """Dates the errors that the main thread has now. Python itself does not say when one was raised."""
    global _first_seen, _look_due
    if time.monotonic() < _look_due:
        return
    _look_due = time.monotonic() + _LOOK_INTERVAL
    error = stacks.main_error() or getattr(sys, "last_value", None)
    seen = {}
    while error is not None and _identity(error) not in seen:
        seen[_identity(error)] = _first_seen.get(_identity(error), time.time())
        error = error.__context__
    _first_seen = seen


def raised_at(error: BaseException) -> float:
    """Returns when `error` was first seen, which for a new one is now."""
    return _first_seen.get(_identity(error), time.time())


def main_error_if_leaving() -> BaseException | None:
    """Returns the error that is passing through a cleanup of the main thread. Any thread may ask."""
    error = stacks.main_error()
    return error if isinstance(error, Exception | SystemExit) and is_leaving(error) else None


def is_leaving(error: BaseException) -> bool:
    """Returns whether the block that is handling `error` will pass it on."""
    frame = error.__traceback__.tb_frame if error.__traceback__ else None
    return frame is not None and is_cleanup(frame.f_code.co_filename, frame.f_lineno)


@functools.lru_cache(16)
def is_cleanup(file: str, line: int) -> bool:
    """Returns whether a line runs `finally`, the exit of a `with`, or an `except` that ends in `raise`.

    A `with` that is inside some other `except` does not count, since it may be that block's error.
    """
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return False
    is_exit = False
    passes_on = None
    for node in ast.walk(tree):  # Outer blocks come first, so the innermost decides.
        if isinstance(node, ast.With):
            is_exit |= node.lineno <= line < node.body[0].lineno or node.lineno == line
        elif isinstance(node, ast.Try) and _holds(node.finalbody, line):
            passes_on = True
        elif isinstance(node, ast.ExceptHandler) and _holds(node.body, line):
            passes_on = isinstance(node.body[-1], ast.Raise)
    return is_exit if passes_on is None else passes_on


def print_early(error: BaseException | None, *, has_peers: bool) -> None:
    """Prints the traceback now, if the process could be killed while it waits for its tracker.

    Python's later printing is then left out, unless the program has an `excepthook` of its own.
    """
    if not isinstance(error, Exception) or _PRINTED in vars(error):
        return
    if not (has_peers or classify("".join(traceback.format_exception_only(error))).reason == "cuda_error"):
        return
    vars(error)[_PRINTED] = True
    hook = sys.excepthook
    trace = error.__traceback__
    try:
        error.__traceback__ = _from_main_module(trace)
        with contextlib.suppress(OSError, ValueError, AttributeError):  # The stream is closed or gone.
            (hook if _only_prints(hook) else sys.__excepthook__)(type(error), error, error.__traceback__)
            sys.stderr.flush()
    finally:
        error.__traceback__ = trace

    def print_once(kind: type[BaseException], value: BaseException, trace: TracebackType | None) -> None:
        if _PRINTED not in vars(value):
            hook(kind, value, trace)

    if _only_prints(hook):
        sys.excepthook = print_once


def _only_prints(hook: Callable[..., object]) -> bool:
    """Returns whether an `excepthook` is Python's, or that under ours or torch's, which adds the rank."""
    if getattr(hook, "__module__", None) not in (__name__, "torch.distributed.distributed_c10d"):
        return hook is sys.__excepthook__
    wrapped = inspect.getclosurevars(hook).nonlocals
    return _only_prints(wrapped.get("old_hook") or wrapped.get("hook") or print)


def _from_main_module(trace: TracebackType | None) -> TracebackType | None:
    """Returns the traceback as it will be at the top of the script, without what has started that."""
    while trace and trace.tb_frame.f_back and not any(_is_main(each) for each, _ in traceback.walk_tb(trace)):
        frame = trace.tb_frame.f_back
        trace = TracebackType(trace, frame, frame.f_lasti, frame.f_lineno)
    return trace


def _is_main(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"


def _holds(block: list[ast.stmt], line: int) -> bool:
    return bool(block) and block[0].lineno <= line <= (block[-1].end_lineno or 0)


def _identity(error: BaseException) -> tuple[int, type]:
    return id(error), type(error)
