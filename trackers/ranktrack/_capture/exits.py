"""Runs a callback as the process ends, with the exception that is ending it."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import gc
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
from types import BuiltinFunctionType, ModuleType, TracebackType
from typing import Any

from ranktrack._model.entries import CauseEntry
from ranktrack._model.text import encodable, head
from ranktrack._runtime.threads import start_thread, wait_until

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


def cause_of(error: BaseException | None) -> CauseEntry | None:
    """None for no exception, and for one that is a normal end."""
    if error is None or not is_failure(error):
        return None
    text = encodable(vars(error).get(_TEXT) or "".join(traceback.format_exception(error)))
    if len(text) > _MAX_TRACEBACK:
        start = head(text, _MAX_TRACEBACK // 2)
        end = head(text[::-1], _MAX_TRACEBACK // 2)[::-1]
        text = f"{start}... [cut from {len(text)} characters]\n{end}"
    return CauseEntry("killed" if isinstance(error, KeyboardInterrupt) else "failed", text, time.time())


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
    _watch_final_exit(_note_final_exit)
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


# MERGED from exit_status: Learns of the `SystemExit` that ends the process. Python tells no hook of it, and
# has dropped it by then.
# MERGED from exit_status: The interpreter does one thing that can be seen: it reads the exception's `code`,
# with no Python code running.
# MERGED from exit_status: It never does so for an exit that was caught, or raised in a thread. So `code` is
# made a property. This needs
# MERGED from exit_status: two changes to CPython's own objects, which are made here and nowhere else, and
# are never undone.


_METH_VARARGS_AND_KEYWORDS = 3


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


@functools.cache
def _watch_final_exit(on_exit: Callable[[SystemExit], None]) -> None:
    """`on_exit` gets the exception, with its traceback, before threads are joined and exit hooks run."""
    if sys.implementation.name != "cpython":
        return
    member = vars(SystemExit)["code"]

    def code(error: SystemExit) -> Any:
        value = member.__get__(error)
        if sys._getframe().f_back is None and threading.current_thread() is threading.main_thread():
            try:
                on_exit(error.with_traceback(_traceback_of_program() or error.__traceback__))
            except Exception:  # Python would take it for a missing code, and change the exit status
                return value
        return value

    (attributes,) = gc.get_referents(vars(SystemExit))
    attributes["code"] = property(code, member.__set__, member.__delete__, member.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    if sys.version_info < (3, 12):
        # A wrapper that someone has put in `sys.exit` still ends in the original.
        for each in gc.get_referrers(sys) if not _is_exit(sys.exit) else [sys.exit]:
            if _is_exit(each):
                _make_it_raise_an_instance(each)


def _is_exit(function: object) -> bool:
    return type(function) is BuiltinFunctionType and function.__name__ == "exit" and function.__self__ is sys


def _traceback_of_program() -> TracebackType | None:
    """Before Python 3.12, an exception that no handler has seen does not know its traceback."""
    if sys.version_info >= (3, 12):
        return None
    for each in gc.get_objects():
        if type(each) is TracebackType and each.tb_lasti == each.tb_frame.f_lasti:
            frame = each.tb_frame
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
                return each
    return None


def _make_it_raise_an_instance(builtin: Any) -> None:
    """Before Python 3.12, `sys.exit` makes no exception object unless a handler needs one.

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
                error.__traceback__ = None  # hides this frame
                raise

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
    # One copy that keeps the GIL, so that no thread finds the function half changed.
    memoryview(fields).cast("B")[start:] = bytes(changed)[start:]


# MERGED from held: Collects what a tap holds back, such as W&B's uncommitted row, when another rank's fault
# ends the run.
# MERGED from held: This rank's tracker finishes only later, when rank 0 no longer takes values.


_TIME_LIMIT = 1.0

value_holders: list[Callable[[], object]] = []
"""Each logs what it holds. Any thread may call it."""


def release_held_values() -> None:
    """A holder may need a lock that the training has, so it gets a thread and a time limit."""
    threads = [start_thread("release", holder) for holder in value_holders]
    wait_until(lambda: not any(thread.is_alive() for thread in threads), _TIME_LIMIT)
