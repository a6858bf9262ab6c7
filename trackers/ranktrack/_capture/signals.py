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
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

from ranktrack._capture.stacks import main_stack
from ranktrack._model.entries import CauseEntry
from ranktrack._runtime.threads import start_thread, wait_until
from ranktrack._runtime.warnings import Warnings, avoid_stream_locks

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


# MERGED from signals: Notices the signals that end a job, even while the main thread is stuck in C. Their
# effect stays.
# MERGED from signals: Python's handlers run only when the main thread gets back to the interpreter. Its
# wakeup descriptor is
# MERGED from signals: written at once, so a thread waits on that. Our handlers only hold the main thread
# until it has acted.


OnSignal = Callable[[CauseEntry], None]
"""It runs on the watcher's thread. Unless the cause is `handled`, the process then dies."""

WARNING_NAMES = tuple(number.name for number in WARNING)
_PING = 0
_QUIT = 255
_LONGEST_ENDING = 28.0  # launchers send SIGKILL after 30 s
_STACK_TIME = 0.02  # faulthandler writes a stack in many pieces
_FROM_HANDLER = "_ranktrack_from_handler"
_exit = os._exit  # as it is before `exits` wraps it

_watcher: SignalWatcher | None = None
_callbacks: list[OnSignal] = []
_lock = threading.RLock()
_survived = 0.0
_masks = threading.local()


class SignalWatcher:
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
        elif byte in WATCHED and is_fatal(byte):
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
        cause = CauseEntry("killed", text, time.time(), handled=is_handled)
        called: list[OnSignal] = []
        while waiting := [callback for callback in _callbacks if callback not in called]:  # one may add more
            called.append(waiting[0])
            with self._warn.on_error("acting on a signal"):
                waiting[0](cause)


def _handle(theirs: Any, number: int, frame: FrameType | None) -> None:
    """Python's handler for each watched signal. `theirs` is the program's, which may end it on the spot."""
    global _survived
    watcher = _watcher
    if watcher:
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
    take_default_action(number)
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
            _watcher = SignalWatcher(warn)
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
    watcher = _watcher
    if watcher:
        watcher.catch_up()


@contextlib.contextmanager
def ctrl_c_postponed() -> Iterator[None]:
    """A KeyboardInterrupt comes after the block, not inside it. A handler of the user's is left alone."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    received: list[int] = []
    set_handler(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        set_handler(signal.SIGINT, signal.default_int_handler)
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
