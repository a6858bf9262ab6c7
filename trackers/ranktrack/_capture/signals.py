"""Notices the signals that end a job, even while the main thread is stuck in C. Their effect stays.

Python's handlers run only when the main thread gets back to the interpreter. Its wakeup descriptor is
written at once, and for any handler, even one that the user sets later; a thread waits on that.
"""

from __future__ import annotations

import contextlib
import ctypes
import dis
import functools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NoReturn

from ranktrack._capture.stacks import main_stack, outermost_main_frame
from ranktrack._model.entries import Cause
from ranktrack._runtime import Warnings, avoid_stream_locks, start_thread, wait_until

_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# Schedulers announce the end with these. Their default action is left in place, since Lightning and others
# install a handler only where they find it.
_WARNING = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGQUIT)
_WATCHED = _ENDING + _WARNING
WARNINGS = tuple(number.name for number in _WARNING)
_PING, _QUIT = 0, 255
_LONGEST_ENDING = 28.0  # launchers send SIGKILL after 30 s

_watcher: Watcher | None = None
_survived = 0.0
_program: FrameType | None = None  # the main thread's outermost frame, from the first signal on
_masks = threading.local()


class Watcher:
    """`on_signal(cause)` runs on its thread. Unless the cause is `handled`, the process then dies."""

    def __init__(self, on_signal: Callable[[Cause], None], warn: Warnings) -> None:
        self._on_signal, self._warn = on_signal, warn
        self._pings = 0
        self._read, self._write = os.pipe()
        os.set_blocking(self._write, False)
        self._previous_fd = -1
        self._replaced: dict[signal.Signals, tuple[Any, Any]] = {}
        self._thread = start_thread("signals", self._watch, warn)

    def install(self) -> bool:
        """Returns whether it has a thread. Without one, signals must keep their plain effect."""
        if not self._thread.ident:
            self._close_pipe()
            return False
        self._previous_fd = signal.set_wakeup_fd(self._write, warn_on_full_buffer=False)
        for number in _WATCHED:
            theirs = signal.getsignal(number)
            if theirs == signal.SIG_DFL and number in _ENDING:
                self._replaced[number] = theirs, _stand_in
            elif callable(theirs) and number != signal.SIGINT:
                self._replaced[number] = theirs, functools.partial(_report_before, theirs)
        for number, (_, ours) in self._replaced.items():
            signal.signal(number, ours)
        return True

    def tell(self, byte: int) -> None:
        with contextlib.suppress(OSError):
            os.write(self._write, bytes([byte]))

    def catch_up(self) -> None:
        if threading.current_thread() is not self._thread:
            pings = self._pings
            self.tell(_PING)
            wait_until(lambda: self._pings > pings or not self._thread.is_alive(), 3)

    def restore(self) -> None:
        for number, (theirs, ours) in self._replaced.items():
            if signal.getsignal(number) is ours:
                signal.signal(number, theirs)
        with contextlib.suppress(OSError, ValueError):
            current = signal.set_wakeup_fd(-1)
            signal.set_wakeup_fd(self._previous_fd if current == self._write else current)

    def stop(self) -> None:
        self.tell(_QUIT)
        self._thread.join(3)
        if not self._thread.is_alive():
            self._close_pipe()

    def _close_pipe(self) -> None:
        os.close(self._read)
        os.close(self._write)

    def _watch(self) -> None:
        byte = _PING
        while byte != _QUIT:
            with self._warn.on_error("watching for signals"):
                try:
                    byte = os.read(self._read, 1)[0]
                except (OSError, IndexError):  # the program has closed the pipe
                    return
                if byte == _PING:
                    self._pings += 1
                elif byte != _QUIT:
                    self._notice(byte)

    def _notice(self, number: int) -> None:
        global _program
        if self._previous_fd >= 0:  # an event loop was listening
            with contextlib.suppress(OSError):
                os.write(self._previous_fd, bytes([number]))
        if number in _WATCHED:
            is_fatal = signal.getsignal(number) is _stand_in
            try:
                if is_fatal:
                    avoid_stream_locks()
                _program = _program or outermost_main_frame()
                text = f"{signal.Signals(number).name} received at:\n{main_stack()}"
                self._on_signal(Cause("killed", text, time.time(), handled=not is_fatal))
            finally:
                if is_fatal:
                    _die(number)


def _stand_in(number: int, frame: FrameType | None) -> None:
    """Takes the place of the default action, and holds the main thread still until the watcher takes it."""
    if signal.getsignal(number) is not _stand_in:
        return  # a later handler calls the one that it replaced, which was no handler
    if _watcher:
        _watcher.tell(number)  # in case someone has taken the wakeup descriptor
        time.sleep(_LONGEST_ENDING)
    _die(number)


def _report_before(theirs: Callable[..., Any], number: int, frame: FrameType | None) -> None:
    """The user's handler may end the process on the spot."""
    global _survived
    catch_up()
    theirs(number, frame)
    _survived = time.time()


def last_survived() -> float:
    """When a handler that was there before the tracker last returned."""
    return _survived


def _die(number: int) -> NoReturn:
    ctypes.CDLL(None).signal(number, None)  # SIG_DFL; `signal.signal` works on the main thread only
    os.kill(os.getpid(), number)
    time.sleep(1)
    os._exit(128 + number)  # process 1 of a container gets no default action


def is_in_handler() -> bool:
    """Whether this thread is running the handler of a signal that is watched."""
    return _has_handler(traceback.walk_stack(sys._getframe()))


def came_from_handler(error: BaseException | None) -> bool:
    return error is not None and _has_handler(traceback.walk_tb(error.__traceback__))


def has_run_to_its_end() -> bool:
    """At exit, after a signal: whether the program has returned, as opposed to having called `sys.exit`."""
    return _program is not None and dis.opname[_program.f_code.co_code[_program.f_lasti]].startswith("RETURN")


def _has_handler(frames: Iterable[tuple[FrameType, int]]) -> bool:
    codes = {_report_before.__code__, *(_code_of(signal.getsignal(number)) for number in _WATCHED)}
    return any(frame.f_code in codes for frame, _ in frames)


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    function = handler if hasattr(handler, "__code__") or not callable(handler) else type(handler).__call__
    return getattr(function, "__code__", None)


def watch(on_signal: Callable[[Cause], None], warn: Warnings) -> None:
    """Python allows this on the main thread only; elsewhere signals keep their plain effect."""
    global _watcher
    if _watcher is None and threading.current_thread() is threading.main_thread():
        watcher = Watcher(on_signal, warn)
        _watcher = watcher if watcher.install() else None


def unwatch() -> None:
    global _watcher
    if _watcher and threading.current_thread() is threading.main_thread():
        watcher = _watcher
        watcher.restore()
        _watcher = None
        watcher.stop()


def catch_up() -> None:
    """Return once the signals so far have been passed to `on_signal`."""
    if _watcher:
        _watcher.catch_up()


@contextlib.contextmanager
def ctrl_c_postponed() -> Iterator[None]:
    """A KeyboardInterrupt comes after the block, not inside it. A handler of the user's is left alone."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    received: list[int] = []
    signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if received:
            raise KeyboardInterrupt


def _before_fork() -> None:
    # Until the child has dropped the shared pipe, a signal to it would end the parent.
    _masks.previous = signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED) if _watcher else None


def _after_fork() -> None:
    if getattr(_masks, "previous", None) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _masks.previous)


def _in_child() -> None:
    global _watcher
    if _watcher:
        _watcher.restore()
        _watcher = None
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
