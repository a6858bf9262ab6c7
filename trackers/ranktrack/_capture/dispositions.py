"""Puts ranktrack's signal handlers in place without the program being able to tell.

Programs decide by what `signal.signal` and `signal.getsignal` return: they call the previous handler if there
is one, and install their own only over the default. So the functions under those two are replaced, in the
private module `_signal`, which also reaches a name that was imported earlier. They install our handler in
the place of what the program asks for, and return what it would have found.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import functools
import importlib
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
WARNING = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGQUIT)
"""Schedulers announce the end with these, and programs also use them for harmless requests."""
WATCHED = ENDING + WARNING

_signal: Any = importlib.import_module("_signal")
set_handler = _signal.signal
"""As `signal.signal`, with nothing of ours in between."""
_get_handler = _signal.getsignal
_set_wakeup_fd = _signal.set_wakeup_fd
_libc = ctypes.CDLL(None)
_get_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_SIGACTION_SIZE = 256  # more than the struct takes on any system


class _Ours(functools.partial[None]):
    """A handler of ours. Its first argument is the program's: a function, or SIG_DFL."""


class Dispositions:
    """Owns the process's handlers and its wakeup descriptor, from `__init__` to `restore`.

    Python calls `handle(theirs, number, frame)` on the main thread, and at once writes each signal's number
    to `wakeup`. `catch_up` is called before a change that would alter what an earlier signal meant.
    """

    def __init__(
        self, handle: Callable[[Any, int, FrameType | None], None], wakeup: int, catch_up: Callable[[], None]
    ) -> None:
        self.pipes: dict[int, int] = {}
        """Off the main thread: descriptors that take the place of `wakeup`, each for one signal."""
        self._handle = handle
        self._wakeup = wakeup
        self._catch_up = catch_up
        self._is_installed = False
        self._is_restored = False
        self._pythons_native_handler: int | None = None
        self._fault_pipes: dict[int, int] = {}
        self._their_wakeup = -1
        self._patches: list[tuple[Any, str, Any, Any]] = [
            (_signal, "signal", _signal.signal, self._signal),
            (_signal, "getsignal", _signal.getsignal, _getsignal),
            (signal, "set_wakeup_fd", signal.set_wakeup_fd, self._set_wakeup_fd),
        ]
        for module, name, _, ours in self._patches:
            setattr(module, name, ours)
        if _is_main_thread():
            self.install_if_main_thread()
        else:
            self._listen_through_faulthandler()

    @property
    def can_restore(self) -> bool:
        return _is_main_thread() or not self._is_installed

    def install_if_main_thread(self) -> None:
        """Python lets no other thread set a handler or the wakeup descriptor."""
        if self._is_installed or self._is_restored or not _is_main_thread():
            return
        self._is_installed = True
        self._leave_faulthandler()
        self._their_wakeup = _set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        for number in WATCHED:
            self._replace(number, self._ours_for(number, _get_handler(number)))

    def restore(self) -> None:
        self._is_restored = True
        for module, name, original, ours in self._patches:
            if getattr(module, name) is ours:
                setattr(module, name, original)
        self._leave_faulthandler()
        if self._is_installed:
            for number in WATCHED:
                self._replace(number, _getsignal(number))
            with contextlib.suppress(OSError, ValueError):  # the program has closed its descriptor
                current = _set_wakeup_fd(-1)
                _set_wakeup_fd(self._their_wakeup if current == self._wakeup else current)

    def pass_on(self, number: int) -> None:
        """Tells the program's own wakeup descriptor, such as an event loop's, of a signal."""
        if self._their_wakeup >= 0:
            with contextlib.suppress(OSError):
                os.write(self._their_wakeup, bytes([number]))

    def _ours_for(self, number: int, theirs: Any) -> Any:
        """Ctrl-C needs no handler of ours, and SIGQUIT is meant to end the process on the spot."""
        if self._is_restored or number not in WATCHED or isinstance(theirs, _Ours):
            return theirs
        is_default = isinstance(theirs, int) and theirs == signal.SIG_DFL and number != signal.SIGQUIT
        is_function = callable(theirs) and theirs is not signal.default_int_handler
        return _Ours(self._handle, theirs) if is_default or is_function else theirs

    def _replace(self, number: int, handler: Any) -> None:
        """Changes Python's handler, and keeps one that C code has set over it, such as `faulthandler`'s."""
        if handler is _get_handler(number):
            return
        native = _native_handler(number)
        action = ctypes.create_string_buffer(_SIGACTION_SIZE)
        _libc.sigaction(number, None, action)
        set_handler(number, handler)
        if callable(handler):
            self._pythons_native_handler = _native_handler(number)
        if native is not None and (callable(handler) or native != self._pythons_native_handler):
            _libc.sigaction(number, action, None)

    def _listen_through_faulthandler(self) -> None:
        """It has the one handler that any thread can set. That writes a stack, which we take as the news."""
        for number in ENDING:
            has_handler = callable(_get_handler(number))
            if has_handler or _native_handler(number) is None:
                read, write = os.pipe()
                self.pipes[read] = number
                self._fault_pipes[number] = write
                faulthandler.register(number, write, all_threads=False, chain=has_handler)

    def _leave_faulthandler(self) -> None:
        while self._fault_pipes:
            number, write = self._fault_pipes.popitem()
            faulthandler.unregister(number)
            os.close(write)

    def _signal(self, number: int, handler: Any, /) -> Any:
        self.install_if_main_thread()
        ours = self._ours_for(number, handler)
        if ours is not handler and not callable(handler):
            self._catch_up()
        previous = set_handler(number, ours)
        if ours is not handler:
            self._pythons_native_handler = _native_handler(number)
        return _theirs(previous)

    def _set_wakeup_fd(self, fd: int, /, **options: bool) -> int:
        if self._is_restored:
            return int(_set_wakeup_fd(fd, **options))
        self.install_if_main_thread()
        self._catch_up()
        previous: int = _set_wakeup_fd(fd, **options)  # Python checks the arguments and the thread
        _set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        if previous == self._wakeup:
            previous = self._their_wakeup
        if fd != self._wakeup:
            self._their_wakeup = fd
        return previous


def is_fatal(number: int) -> bool:
    """Whether the program has left the signal its default action."""
    return bool(_getsignal(number) == signal.SIG_DFL)


def take_default_action(number: int) -> None:
    """On any thread."""
    _libc.signal(number, None)
    os.kill(os.getpid(), number)


def _getsignal(number: int, /) -> Any:
    return _theirs(_get_handler(number))


def _theirs(handler: Any) -> Any:
    return handler.args[0] if isinstance(handler, _Ours) else handler


def _native_handler(number: int) -> int | None:
    """The address of the C function that the system calls. None stands for the default action."""
    address: int | None = _get_native_handler(number)
    return address


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
