"""Learns of the `SystemExit` that ends the process. Python tells no hook of it, and has dropped it by then.

The interpreter does one thing that can be seen: it reads the exception's `code`, with no Python code running.
It never does so for an exit that was caught, or raised in a thread. So `code` is made a property. This needs
two changes to CPython's own objects, which are made here and nowhere else, and are never undone.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import sys
import threading
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType, TracebackType
from typing import Any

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
def watch(on_exit: Callable[[SystemExit], None]) -> None:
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
