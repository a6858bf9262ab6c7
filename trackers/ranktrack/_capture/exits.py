"""Runs a callback as the process ends, with the exception that is ending it."""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import multiprocessing
import multiprocessing.util
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ranktrack._capture import exit_status
from ranktrack._model.entries import Cause
from ranktrack._model.text import encodable, head

_MAX_TRACEBACK = 200_000
_SEEN = "_ranktrack_seen"
_TEXT = "_ranktrack_text"

_final_exit: SystemExit | None = None
"""A copy of the one that is ending the process."""
_hooks: list[ExitHook] = []
_ending_process: int | None = None
_ends_last: int | None = None
"""The id of the process that has called `run_hooks_last`."""


def ipython_shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or ipython_shell() is not None


def is_child() -> bool:
    return multiprocessing.parent_process() is not None


def is_ending() -> bool:
    """Whether the program is over, and only exit hooks still run."""
    return _ending_process == os.getpid()


def is_failure(error: BaseException | None) -> bool:
    """Whether `error` is a bad end, which an exit with status 0 is not."""
    if isinstance(error, SystemExit):
        return error.code is not None and not (isinstance(error.code, int) and error.code == 0)
    return error is not None and not isinstance(error, GeneratorExit)


def cause_of(error: BaseException | None) -> Cause | None:
    """None for no exception, and for one that is a normal end."""
    if error is None or not is_failure(error):
        return None
    text = encodable(vars(error).get(_TEXT) or "".join(traceback.format_exception(error)))
    if len(text) > _MAX_TRACEBACK:
        start, end = head(text, _MAX_TRACEBACK // 2), head(text[::-1], _MAX_TRACEBACK // 2)[::-1]
        text = f"{start}... [cut from {len(text)} characters]\n{end}"
    return Cause("killed" if isinstance(error, KeyboardInterrupt) else "failed", text, time.time())


def current_error() -> BaseException | None:
    """The exception being handled or, in an exit hook, the one that ended the program."""
    has_ended = not threading.main_thread().is_alive() and not is_interactive()
    return sys.exc_info()[1] or _final_exit or (getattr(sys, "last_value", None) if has_ended else None)


def _note_final_exit(error: SystemExit) -> None:
    """It keeps no traceback, whose frames would keep the program's objects alive."""
    global _final_exit
    last = getattr(sys, "last_value", None)
    shown = last if isinstance(last, SystemExit) else error  # `ranktrack run` leaves one without its frames
    _final_exit = SystemExit(error.code)
    vars(_final_exit).update({name: value for name, value in vars(error).items() if "_ranktrack" in name})
    vars(_final_exit)[_TEXT] = "".join(traceback.format_exception(shown))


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


@functools.cache
def intercept() -> None:
    """From now on, exit hooks see an uncaught `SystemExit`, and run before `os._exit` and `os.exec*` too."""
    exit_status.watch(_note_final_exit)
    leave = os._exit

    @functools.wraps(leave)
    def _exit(status: int) -> None:
        try:
            if isinstance(status, int):
                error = SystemExit(status)
                stack = "".join(traceback.format_stack(sys._getframe().f_back)) if status and _hooks else ""
                vars(error)[_TEXT] = f"os._exit({status}) was called at:\n{stack}"
                _run_hooks(error, is_urgent=status != 0)
        finally:
            leave(status)

    _exit.__module__ = "os"  # where pickle finds it
    vars(os).update(_exit=_exit, execv=_after_hooks(os.execv), execve=_after_hooks(os.execve))


def _after_hooks(execute: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(execute)
    def wrapper(path: Any, *args: Any, **kwargs: Any) -> None:
        # A call that is bound to fail ends nothing: `os.execvp` tries each folder of PATH.
        if isinstance(path, int) or (os.access(path, os.X_OK) and not os.path.isdir(path)):  # noqa: PTH112
            _run_hooks(None, is_urgent=False)
        execute(path, *args, **kwargs)

    wrapper.__module__ = "os"
    return wrapper


def _run_hooks(error: SystemExit | None, *, is_urgent: bool) -> None:
    for hook in _hooks[::-1]:
        hook.call(error, is_urgent=is_urgent)


class ExitHook:
    """Calls `callback(error, is_urgent)` as the process ends. An urgent end is a way out of a hang."""

    def __init__(self, callback: Callable[[BaseException | None, bool], None]) -> None:
        self._callback = callback
        intercept()
        _hooks.append(self)
        self._error_file = caller_variable("torch.multiprocessing.spawn", "_wrap", "error_file")
        if _ends_last == os.getpid():
            return
        atexit.register(self._run)
        if is_child():  # there sys.excepthook never runs, nor atexit after a fork
            multiprocessing.util.Finalize(None, self._run, exitpriority=100)
            _before_threads_are_joined(self._run)

    def call(self, error: BaseException | None, *, is_urgent: bool) -> None:
        global _ending_process
        _ending_process = os.getpid()
        self._callback(error, is_urgent)

    def cancel(self) -> None:
        atexit.unregister(self._run)
        if self in _hooks:
            _hooks.remove(self)

    def _run(self) -> None:
        error = current_error()
        # Newer Pythons get here after the child's exception is gone.
        if error is None and (code := caller_variable("multiprocessing.process", "_bootstrap", "exitcode")):
            error = SystemExit(code)
            with contextlib.suppress(OSError, TypeError, EOFError):
                error.__cause__ = ChildProcessError(pickle.loads(Path(self._error_file).read_bytes()))
        if self in _hooks:
            self.call(error, is_urgent=False)


def run_hooks_last(before: Callable[[], object], after: Callable[[], object]) -> None:
    """Hooks that are made from now on run after the program's own, and after its children are joined.

    `multiprocessing` does that joining, and then calls the finalizers of negative priority.
    """
    global _ends_last
    _ends_last = os.getpid()

    def run() -> None:
        before()
        for hook in list(_hooks):
            hook._run()
        after()

    multiprocessing.util.Finalize(None, run, exitpriority=-1)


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


os.register_at_fork(after_in_child=_hooks.clear)
