"""Runs a callback as the process ends, and finds the exception that is ending it.

Python has no one hook for this, so `ExitHook` covers each way out:

- `atexit` covers a normal end and an uncaught exception, which `current_error` then finds.
- A child of `multiprocessing` may never run `atexit`, so it gets a finalizer too.
- `os._exit` and `os.exec*` run no hooks, so they are wrapped.
- An uncaught `SystemExit` is gone before any hook runs, so `_watch_final_exit` catches sight of it earlier.

`signals.py` covers the signals. None of this changes the process's exit status.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import gc
import itertools
import math
import multiprocessing
import multiprocessing.util
import os
import pickle
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import BuiltinFunctionType, FrameType, ModuleType, TracebackType
from typing import Any

from ranktrack._capture import leaving
from ranktrack._model.causes import BETWEEN_CHAINED, classify
from ranktrack._model.entries import CauseEntry
from ranktrack._model.records import Status
from ranktrack._model.text import encodable, head
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import start_thread, wait_until

_MAX_TRACEBACK = 200_000  # A longer traceback keeps its start and its end.
_BEFORE_OTHER_FINALIZERS = 100  # A higher priority runs earlier, and those of `multiprocessing` are lower.
_METH_VARARGS_AND_KEYWORDS = 3  # These are CPython's flags for a function that takes any arguments.
# These attributes of an exception hold when it was first seen, and a text in place of its traceback.
_SEEN = "_ranktrack_seen"
_TEXT = "_ranktrack_text"
_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)', re.MULTILINE)

value_holders: list[Callable[[], object]] = []
"""Each of these logs what a tap holds back, such as W&B's uncommitted row. Any thread may call it."""

_hooks: list[ExitHook] = []
_final_exit: SystemExit | None = None
"""A copy of the `SystemExit` that is ending the process."""
# These two are process ids rather than flags, so that a forked child does not inherit them.
_ending_process: int | None = None
_process_with_late_hooks: int | None = None


class ExitHook:
    """Calls `callback(error, is_urgent)` as the process ends, on the thread that ends it.

    `error` is the exception that ends the process, if any. An end is urgent if it is by `os._exit` with a
    status other than 0. That may be the program's way out of a hang, so the callback must not wait long.
    """

    def __init__(self, callback: Callable[[BaseException | None, bool], None]) -> None:
        self._callback = callback
        intercept()
        _hooks.append(self)
        # `torch.multiprocessing.spawn` writes a child's traceback to this file.
        self._error_file = caller_variable("torch.multiprocessing.spawn", "_wrap", "error_file")
        if _process_with_late_hooks == os.getpid():
            return  # The finalizer of `run_hooks_last` runs this hook.
        atexit.register(self._run)
        if is_child():  # A child never runs `sys.excepthook`, and a forked one never runs `atexit`.
            multiprocessing.util.Finalize(None, self._run, exitpriority=_BEFORE_OTHER_FINALIZERS)
            before_threads_are_joined(self._run)

    def call(self, error: BaseException | None, *, is_urgent: bool) -> None:
        """Call the callback now, and note that the process is ending."""
        global _ending_process
        _ending_process = os.getpid()
        self._callback(error, is_urgent)

    def cancel(self) -> None:
        atexit.unregister(self._run)
        if self in _hooks:
            _hooks.remove(self)

    def _run(self) -> None:
        """Call the callback from one of Python's own hooks, unless it has been cancelled."""
        error = current_error()
        # Newer Pythons get here after a child's exception is gone, and only its exit code is left.
        code = caller_variable("multiprocessing.process", "_bootstrap", "exitcode") if error is None else None
        if code:
            error = SystemExit(code)
            with contextlib.suppress(OSError, TypeError, EOFError):
                error.__cause__ = ChildProcessError(pickle.loads(Path(self._error_file).read_bytes()))
        if self in _hooks:
            self.call(error, is_urgent=False)


def run_hooks_last(before: Callable[[], object], after: Callable[[], object]) -> None:
    """Make later hooks run after the program's own, and after its children are joined.

    `multiprocessing` does that joining, and then calls the finalizers of negative priority. `before` and
    `after` are called around the hooks.
    """
    global _process_with_late_hooks
    _process_with_late_hooks = os.getpid()

    def run() -> None:
        before()
        for hook in list(_hooks):
            hook._run()
        after()

    multiprocessing.util.Finalize(None, run, exitpriority=-1)


def is_ending() -> bool:
    """Return whether the program is over, and only exit hooks still run."""
    return _ending_process == os.getpid()


def release_held_values() -> None:
    """Have the taps log what they hold back, because another rank's fault is ending the run.

    This rank's tracker finishes only later, when rank 0 takes no more values. A tap may need a lock that the
    training holds, so each gets a thread, and the wait has a timeout.
    """
    threads = [start_thread("release", holder) for holder in value_holders]
    wait_until(lambda: not any(thread.is_alive() for thread in threads), timeouts.EXIT_RELEASE_HELD_VALUES)


@functools.cache
def intercept() -> None:
    """Make exit hooks see an uncaught `SystemExit`, and run before `os._exit` and `os.exec*`."""
    _watch_final_exit(_note_final_exit)
    original_exit = os._exit

    @functools.wraps(original_exit)
    def _exit(status: int) -> None:
        try:
            if isinstance(status, int):
                error = SystemExit(status)
                if status and _hooks:
                    vars(error)[_TEXT] = _describe_exit(status, sys._getframe().f_back)
                _run_hooks(error, is_urgent=status != 0)
        finally:
            original_exit(status)

    _exit.__module__ = "os"  # Pickle looks for it there.
    vars(os).update(_exit=_exit, execv=_after_hooks(os.execv), execve=_after_hooks(os.execve))


def _describe_exit(status: int, caller: FrameType | None) -> str:
    """Say where `os._exit` was called, and for which error, which may be a mere consequence."""
    text = f"os._exit({status}) was called at:\n{''.join(traceback.format_stack(caller))}"
    handled = sys.exc_info()[1]
    if handled is None:
        return text
    return (
        f"{''.join(traceback.format_exception(handled))}\nDuring handling of the above exception:\n\n{text}"
    )


def _after_hooks(execute: Callable[..., None]) -> Callable[..., None]:
    """Wrap `os.execv` or `os.execve`, which all other `os.exec*` call, so that the hooks run first."""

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


def before_threads_are_joined(hook: Callable[[], None]) -> None:
    """Register a private hook, the only one from Python 3.13 on that can still see a child's exit code."""
    with contextlib.suppress(AttributeError, RuntimeError):
        threading._register_atexit(hook)  # type: ignore[attr-defined]


def caller_variable(module: str, function: str, name: str) -> Any:
    """Return a local variable of a function further up the stack.

    Such a variable is private to torch or to Python, so the result is None if it has moved.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == module:
            return frame.f_locals.get(name)
    return None


# The exception that ends a run


def current_error() -> BaseException | None:
    """Return the exception that is being handled or, in an exit hook, the one that ended the program."""
    has_ended = not threading.main_thread().is_alive() and not is_interactive()
    uncaught = getattr(sys, "last_value", None) if has_ended else None
    return sys.exc_info()[1] or _final_exit or uncaught


def is_failure(error: BaseException | None) -> bool:
    """Return whether `error` is a bad end. An exit with status 0 is not, and nor is a closed generator."""
    if isinstance(error, SystemExit):
        return error.code is not None and not (isinstance(error.code, int) and error.code == 0)
    return error is not None and not isinstance(error, GeneratorExit)


def cause_of(error: BaseException | None) -> CauseEntry | None:
    """Describe `error` as the cause of a run's end. Returns None unless it is a failure."""
    if error is None or not is_failure(error):
        return None
    text = encodable(vars(error).get(_TEXT) or "".join(traceback.format_exception(error)))
    text = _without_broken_cleanup(text)
    if len(text) > _MAX_TRACEBACK:
        start = head(text, _MAX_TRACEBACK // 2)
        end = head(text[::-1], _MAX_TRACEBACK // 2)[::-1]
        text = f"{start}... [cut from {len(text)} characters]\n{end}"
    status: Status = "killed" if isinstance(error, KeyboardInterrupt) else "failed"
    return CauseEntry(status, text, leaving.raised_at(error))


def _without_broken_cleanup(text: str) -> str:
    """Ends a chain of tracebacks at an error whose cleanup, such as a barrier, failed for want of peers.

    It goes by the text, since nothing else is left of the error of a spawned child.
    """
    parts = BETWEEN_CHAINED.split(text)
    for earlier, later in itertools.pairwise(parts):
        if classify(later).is_consequence:
            # A traceback begins with the function that is handling it.
            handlers = [(file, function) for file, _, function in _FRAME.findall(earlier)[:1]]
            lines = [line for file, line, function in _FRAME.findall(later) if (file, function) in handlers]
            if lines and leaving.is_cleanup(handlers[0][0], int(lines[-1])):
                return text[: text.index(earlier) + len(earlier)].rstrip() + "\n"
            break
    return text


def mark_present_errors() -> float:
    """Mark the exceptions that exist now, and return a moment by which `is_older` recognises them.

    A tracker that is made in an `except` block, as in a retry, must not fail for that exception. They are
    marked and not kept, since a traceback holds on to every local variable, such as a batch on a GPU.
    """
    now = time.monotonic()
    for error in (sys.exc_info()[1], getattr(sys, "last_value", None)):
        while error is not None and _SEEN not in vars(error):
            vars(error)[_SEEN] = now
            error = error.__context__
    return now


def is_older(error: BaseException | None, moment: float) -> bool:
    """Return whether `error` existed when `mark_present_errors` returned `moment`."""
    return error is not None and bool(vars(error).get(_SEEN, math.inf) <= moment)


# The kind of process


def ipython_shell() -> Any:
    """Return the running IPython shell, or None. It does not import IPython."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def is_interactive() -> bool:
    """Return whether this is a prompt or a notebook, where an exception does not end the process."""
    return hasattr(sys, "ps1") or ipython_shell() is not None


def is_child() -> bool:
    """Return whether `multiprocessing` started this process."""
    return multiprocessing.parent_process() is not None


# Seeing an uncaught SystemExit


@functools.cache
def _watch_final_exit(on_exit: Callable[[SystemExit], None]) -> None:
    """Have `on_exit` called with the `SystemExit` that ends the process, before any exit hook runs.

    Python tells no hook of that exception. The interpreter does one thing that can be seen: it reads the
    exception's `code` while no Python code is running. It never does so for an exit that was caught, or that
    was raised in a thread. So `code` is made a property.

    That takes two changes to CPython's own objects, here and in `_make_it_raise_an_instance`. They are never
    undone.
    """
    if sys.implementation.name != "cpython":
        return
    member = vars(SystemExit)["code"]

    def code(error: SystemExit) -> Any:
        value = member.__get__(error)
        if sys._getframe().f_back is None and threading.current_thread() is threading.main_thread():
            try:
                on_exit(error.with_traceback(_traceback_of_program() or error.__traceback__))
            except Exception:  # Python would take it for a missing code, and change the exit status.
                return value
        return value

    # A built-in type shows only a read-only view of its attributes. The collector leads to the real dict.
    (attributes,) = gc.get_referents(vars(SystemExit))
    attributes["code"] = property(code, member.__set__, member.__delete__, member.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    if sys.version_info < (3, 12):
        # A wrapper that someone has put in `sys.exit` still ends in the original.
        candidates = [sys.exit] if _is_exit(sys.exit) else gc.get_referrers(sys)
        for each in candidates:
            if _is_exit(each):
                _make_it_raise_an_instance(each)


def _note_final_exit(error: SystemExit) -> None:
    """Keep a copy of the final exit. It has no traceback, which would keep the program's objects alive."""
    global _final_exit
    last = getattr(sys, "last_value", None)
    # `ranktrack run` leaves a copy in `sys.last_value` whose traceback lacks the launcher's frames.
    shown = last if isinstance(last, SystemExit) else error
    _final_exit = SystemExit(error.code)
    vars(_final_exit).update({name: value for name, value in vars(error).items() if "_ranktrack" in name})
    vars(_final_exit)[_TEXT] = "".join(traceback.format_exception(shown))


def _is_exit(function: object) -> bool:
    """Return whether `function` is the built-in `sys.exit`."""
    return type(function) is BuiltinFunctionType and function.__name__ == "exit" and function.__self__ is sys


def _traceback_of_program() -> TracebackType | None:
    """Find the script's traceback, which before Python 3.12 an uncaught exception does not know."""
    if sys.version_info >= (3, 12):
        return None
    for each in gc.get_objects():
        if type(each) is TracebackType and each.tb_lasti == each.tb_frame.f_lasti:
            frame = each.tb_frame
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
                return each
    return None


def _make_it_raise_an_instance(builtin: Any) -> None:
    """Make `sys.exit` create an exception object, which before Python 3.12 it does only for a handler.

    The function is changed in place. A wrapper would miss `from sys import exit`, and `sys.exit(main())`,
    which has looked the function up before `main` makes a tracker.
    """
    fields = _Builtin.from_address(id(builtin))
    if fields.owner != id(sys):
        return
    new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    original = new_builtin(("PyCFunction_NewEx", ctypes.pythonapi))(fields.definition, sys, None)

    class Sys(ModuleType):
        """With a module as its owner, the function is still printed and pickled as a plain one."""

        def __call__(self, *args: Any, **kwargs: Any) -> None:
            try:
                original(*args, **kwargs)
            except BaseException as error:
                error.__traceback__ = None  # This hides our frame.
                raise

    # The function becomes `PyObject_Call` bound to `owner`, so that calling it runs `Sys.__call__`.
    owner = Sys("sys")
    call = ctypes.cast(ctypes.pythonapi.PyObject_Call, ctypes.c_void_p)
    definition = _MethodDefinition(b"exit", call, _METH_VARARGS_AND_KEYWORDS, fields.definition.contents.doc)
    for immortal in (owner, definition):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(immortal))
    changed = _Builtin.from_buffer_copy(fields)
    changed.definition = ctypes.pointer(definition)
    changed.owner = id(owner)
    changed.vectorcall = None
    start = _Builtin.definition.offset
    # This is one copy that keeps the GIL, so no thread can find the function half changed.
    memoryview(fields).cast("B")[start:] = bytes(changed)[start:]


class _MethodDefinition(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _Builtin(ctypes.Structure):
    """CPython's `PyCFunctionObject`, in 3.10 and 3.11."""

    _fields_ = (
        ("header", ctypes.c_byte * object.__basicsize__),
        ("definition", ctypes.POINTER(_MethodDefinition)),
        ("owner", ctypes.c_void_p),
        ("module", ctypes.c_void_p),
        ("weak_references", ctypes.c_void_p),
        ("vectorcall", ctypes.c_void_p),
    )


os.register_at_fork(after_in_child=_hooks.clear)
