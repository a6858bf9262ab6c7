"""Notices the signals that end a job, even while the main thread is stuck in C. Their effect stays.

Python's handlers run only when the main thread gets back to the interpreter. Its wakeup descriptor is
written at once, so a thread waits on that. Our handlers only hold the main thread until it has acted.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

from ranktrack._capture import dispositions
from ranktrack._capture.dispositions import WATCHED, Dispositions
from ranktrack._capture.stacks import main_stack
from ranktrack._model.entries import Cause
from ranktrack._runtime import Warnings, avoid_stream_locks, start_thread, wait_until

OnSignal = Callable[[Cause], None]
"""It runs on the watcher's thread. Unless the cause is `handled`, the process then dies."""

WARNINGS = tuple(number.name for number in dispositions.WARNING)
_PING = 0
_QUIT = 255
_LONGEST_ENDING = 28.0  # launchers send SIGKILL after 30 s
_STACK_TIME = 0.02  # faulthandler writes a stack in many pieces
_FROM_HANDLER = "_ranktrack_from_handler"
_exit = os._exit  # as it is before `exits` wraps it

_watcher: Watcher | None = None
_callbacks: list[OnSignal] = []
_lock = threading.RLock()
_survived = 0.0
_masks = threading.local()


class Watcher:
    """Owns the thread that waits for signals, and the pipe that wakes it."""

    def __init__(self, warn: Warnings) -> None:
        self.is_dying = False
        self._warn = warn
        self._pings = 0
        self._noticed: set[int] = set()
        self._read, self._write = os.pipe()
        os.set_blocking(self._write, False)
        self.dispositions = Dispositions(_handle, self._write, self.catch_up)
        self._thread = start_thread("signals", self._watch, warn)

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def catch_up(self) -> None:
        if threading.current_thread() is not self._thread:
            pings = self._pings
            self._tell(_PING)
            wait_until(lambda: self._pings > pings or not self.is_running, 3)

    def wait_until_noticed(self, number: int) -> None:
        self.catch_up()
        if number not in self._noticed:  # C code has taken the wakeup descriptor
            self._tell(number)
            self.catch_up()
        self._noticed.discard(number)

    def stop(self) -> None:
        self.dispositions.restore()
        self._tell(_QUIT)
        wait_until(lambda: not self.is_running, 3)
        if not self.is_running:
            self.close_pipes()

    def close_pipes(self) -> None:
        for descriptor in (self._read, self._write, *self.dispositions.pipes):
            with contextlib.suppress(OSError):  # the program may have closed all descriptors
                os.close(descriptor)

    def _tell(self, byte: int) -> None:
        with contextlib.suppress(OSError):
            os.write(self._write, bytes([byte]))

    def _watch(self) -> None:
        pipes = select.poll()
        for descriptor in (*self.dispositions.pipes, self._read):
            pipes.register(descriptor, select.POLLIN)
        while True:
            with self._warn.on_error("watching for signals"):
                descriptor, event = pipes.poll()[0]
                if not event & select.POLLIN:  # it has been closed
                    if descriptor == self._read:
                        return
                    pipes.unregister(descriptor)
                elif descriptor != self._read:
                    time.sleep(_STACK_TIME)
                    os.read(descriptor, 1 << 16)
                    self._take(self.dispositions.pipes[descriptor])
                elif not self._take(os.read(self._read, 1)[0]):
                    return

    def _take(self, byte: int) -> bool:
        """Returns whether to go on."""
        if byte == _PING:
            self._pings += 1
        elif byte in WATCHED and dispositions.is_fatal(byte):
            self._end_process(byte)
        elif byte != _QUIT:
            self._noticed.add(byte)
            self.dispositions.pass_on(byte)
            if byte in WATCHED:
                self._report(byte, is_handled=True)
        return byte != _QUIT

    def _end_process(self, number: int) -> NoReturn:
        try:
            self.is_dying = True
            avoid_stream_locks()
            self._report(number, is_handled=False)
        finally:
            _die(number)

    def _report(self, number: int, *, is_handled: bool) -> None:
        text = f"{signal.Signals(number).name} received at:\n{main_stack()}"
        cause = Cause("killed", text, time.time(), handled=is_handled)
        called: list[OnSignal] = []
        while waiting := [callback for callback in _callbacks if callback not in called]:  # one may add more
            called.append(waiting[0])
            with self._warn.on_error("acting on a signal"):
                waiting[0](cause)


def _handle(theirs: Any, number: int, frame: FrameType | None) -> None:
    """Python's handler for each watched signal. `theirs` is the program's, which may end it on the spot."""
    global _survived
    if watcher := _watcher:
        watcher.wait_until_noticed(number)
    if not callable(theirs):
        wait_if_dying()
        _die(number)
    try:
        theirs(number, frame)
    except BaseException as error:
        vars(error)[_FROM_HANDLER] = True
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # hides this frame
        raise
    _survived = time.time()


def _die(number: int) -> NoReturn:
    dispositions.take_default_action(number)
    time.sleep(1)
    _exit(128 + number)  # process 1 of a container gets no default action


def wait_if_dying() -> None:
    """Holds this thread still if a signal is ending the process, which must not end in another way first."""
    if _watcher and _watcher.is_dying:
        time.sleep(_LONGEST_ENDING)


def last_survived() -> float:
    """When a handler of the program's last returned."""
    return _survived


def is_in_handler() -> bool:
    """Whether this thread is running the program's handler of a signal that is watched."""
    return any(frame.f_code is _handle.__code__ for frame, _ in traceback.walk_stack(sys._getframe()))


def came_from_handler(error: BaseException | None) -> bool:
    return error is not None and _FROM_HANDLER in vars(error)


def watch(on_signal: OnSignal, warn: Warnings) -> None:
    """On any thread. Callbacks are called in the order in which they came, and each is added only once."""
    global _watcher
    with _lock:
        if on_signal not in _callbacks:
            _callbacks.append(on_signal)
        if _watcher is None:
            _watcher = Watcher(warn)
        _watcher.dispositions.install_if_main_thread()
        if not _watcher.is_running:  # without a thread, signals must keep their plain effect
            _stop()


def unwatch(on_signal: OnSignal) -> None:
    """After the last callback, all is as before, unless that takes the main thread and this is another."""
    with _lock:
        if on_signal in _callbacks:
            _callbacks.remove(on_signal)
        if not _callbacks:
            _stop()


def _stop() -> None:
    global _watcher
    if _watcher and _watcher.dispositions.can_restore:
        _watcher.stop()
        _watcher = None


def catch_up() -> None:
    """Returns once the signals so far have been passed to the callbacks."""
    if watcher := _watcher:
        watcher.catch_up()


@contextlib.contextmanager
def ctrl_c_postponed() -> Iterator[None]:
    """A KeyboardInterrupt comes after the block, not inside it. A handler of the user's is left alone."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    received: list[int] = []
    dispositions.set_handler(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        dispositions.set_handler(signal.SIGINT, signal.default_int_handler)
        if received:
            raise KeyboardInterrupt


def _before_fork() -> None:
    # Until the child has dropped the shared pipe, a signal to it would end the parent.
    _masks.previous = signal.pthread_sigmask(signal.SIG_BLOCK, WATCHED) if _watcher else None


def _after_fork() -> None:
    if getattr(_masks, "previous", None) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _masks.previous)


def _in_child() -> None:
    global _watcher, _lock
    _lock = threading.RLock()
    _callbacks.clear()
    if _watcher:
        _watcher.dispositions.restore()
        _watcher.close_pipes()
        _watcher = None
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
