"""Runs a callback as the process ends, with the exception that is ending it."""

from __future__ import annotations

import atexit
import contextlib
import math
import multiprocessing
import multiprocessing.util
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ranktrack._model.entries import Cause
from ranktrack._model.text import encodable, head

_MAX_TRACEBACK = 200_000
_SEEN = "_ranktrack_seen"


def ipython_shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or ipython_shell() is not None


def is_child() -> bool:
    return multiprocessing.parent_process() is not None


def cause_of(error: BaseException | None) -> Cause | None:
    """None for no exception, and for one that is a normal end."""
    if (
        error is None
        or isinstance(error, GeneratorExit)
        or (isinstance(error, SystemExit) and not error.code)
    ):
        return None
    text = encodable("".join(traceback.format_exception(error)))
    if len(text) > _MAX_TRACEBACK:
        start, end = head(text, _MAX_TRACEBACK // 2), head(text[::-1], _MAX_TRACEBACK // 2)[::-1]
        text = f"{start}... [cut from {len(text)} characters]\n{end}"
    return Cause("killed" if isinstance(error, KeyboardInterrupt) else "failed", text, time.time())


def current_error() -> BaseException | None:
    """The exception being handled or, in an exit hook, the one that ended the program."""
    has_ended = not threading.main_thread().is_alive() and not is_interactive()
    return sys.exc_info()[1] or (getattr(sys, "last_value", None) if has_ended else None)


def mark_present_errors() -> float:
    """Returns a time by which `is_older` knows the exceptions that exist now from later ones.

    They are marked, not kept, since a traceback holds on to every local variable, such as a batch on a GPU.
    """
    now = time.monotonic()
    for error in (sys.exc_info()[1], getattr(sys, "last_value", None)):
        while error is not None and _SEEN not in vars(error):
            vars(error)[_SEEN] = now
            error = error.__context__
    return now


def is_older(error: BaseException | None, moment: float) -> bool:
    return error is not None and bool(vars(error).get(_SEEN, math.inf) <= moment)


class ExitHook:
    def __init__(self, callback: Callable[[BaseException | None], None]) -> None:
        self._callback: Callable[[BaseException | None], None] | None = callback
        self._error_file = caller_variable("torch.multiprocessing.spawn", "_wrap", "error_file")
        atexit.register(self._run)
        if is_child():  # there sys.excepthook never runs, nor atexit after a fork
            multiprocessing.util.Finalize(None, self._run, exitpriority=100)
            _before_threads_are_joined(self._run)

    def cancel(self) -> None:
        atexit.unregister(self._run)
        self._callback = None

    def _run(self) -> None:
        error = current_error()
        # Newer Pythons get here after the child's exception is gone.
        if error is None and (code := caller_variable("multiprocessing.process", "_bootstrap", "exitcode")):
            error = SystemExit(code)
            with contextlib.suppress(OSError, TypeError, EOFError):
                error.__cause__ = ChildProcessError(pickle.loads(Path(self._error_file).read_bytes()))
        if self._callback:
            self._callback(error)


def _before_threads_are_joined(hook: Callable[[], None]) -> None:
    """From Python 3.13 on, only this private hook runs while a child's exit code can still be seen."""
    with contextlib.suppress(AttributeError, RuntimeError):
        threading._register_atexit(hook)  # type: ignore[attr-defined]


def caller_variable(module: str, function: str, name: str) -> Any:
    """A local variable of a function up the stack: private to torch or Python, so None if it has moved."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == module:
            return frame.f_locals.get(name)
    return None
