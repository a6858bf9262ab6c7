"""Runs a callback as the process ends, with the exception that is ending it."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing
import multiprocessing.util
import pickle
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ranktrack._rules.endings import Cause
from ranktrack._rules.text import cut

_MAX_TRACEBACK = 200_000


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
    text = "".join(traceback.format_exception(error))
    if len(text) > _MAX_TRACEBACK:
        text = cut(text, _MAX_TRACEBACK // 2) + "\n" + text[-_MAX_TRACEBACK // 2 :]
    return Cause("killed" if isinstance(error, KeyboardInterrupt) else "failed", text, time.time())


class ExitHook:
    def __init__(self, callback: Callable[[BaseException | None], None]) -> None:
        self._callback = callback
        self._earlier_error = getattr(sys, "last_value", None)
        self._error_file = caller_variable("torch.multiprocessing.spawn", "_wrap", "error_file")
        atexit.register(self._run)
        # In a multiprocessing child, sys.excepthook never runs, nor atexit after a fork.
        self._finalizer = (
            multiprocessing.util.Finalize(None, self._run, exitpriority=100) if is_child() else None
        )

    def cancel(self) -> None:
        atexit.unregister(self._run)
        if self._finalizer:
            self._finalizer.cancel()

    def _run(self) -> None:
        uncaught = None if is_interactive() else getattr(sys, "last_value", None)
        error = sys.exc_info()[1] or (None if uncaught is self._earlier_error else uncaught)
        # Newer Pythons get here after the child's exception is gone.
        if error is None and (code := caller_variable("multiprocessing.process", "_bootstrap", "exitcode")):
            error = SystemExit(code)
            with contextlib.suppress(OSError, TypeError, EOFError):
                error.__cause__ = ChildProcessError(pickle.loads(Path(self._error_file).read_bytes()))
        self._callback(error)


def caller_variable(module: str, function: str, name: str) -> Any:
    """A local variable of a function up the stack: private to torch or Python, so None if it has moved."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == module:
            return frame.f_locals.get(name)
    return None
