"""Notices the signals that end a job, even while the main thread is stuck in C, and keeps their effect.

Python runs a handler only when the main thread gets back to the interpreter, which it may never do inside a
collective. But it writes the signal's number to its *wakeup descriptor* at once. So a signal takes this way:

1. `SignalWatcher`'s thread reads the number from a pipe, and calls the callbacks that `watch` was given.
2. If the program left the signal its default action, that thread then ends the process by the same signal.
3. If the main thread gets to run, our handler `_handle` holds it until the watcher has acted, and then calls
   the program's own handler.

`Dispositions` installs our handlers so that the program cannot tell.

A handler can interrupt the main thread while it holds any lock. So neither `_handle` nor the watcher itself
takes one: they talk through the pipe, and wait by polling with a timeout.

There are two limits. While C code holds the GIL, the watcher cannot run, and SIGTERM takes effect only
afterwards. If `watch` is first called off the main thread, only the `ENDING` signals are watched until the
main thread sets any handler, and the program runs on while they end the run.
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
from ranktrack._model.launchers import is_at_slurms_time_limit
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import start_thread, wait_until
from ranktrack._runtime.warnings import Warnings, avoid_stream_locks

ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
WARNING = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGQUIT)
"""Schedulers announce the end with these, and programs also use them for harmless requests."""
WARNING_NAMES = tuple(number.name for number in WARNING)
WATCHED = ENDING + WARNING

OnSignal = Callable[[CauseEntry], None]
"""A callback, which runs on the watcher's thread. Unless the cause is `handled`, the process then dies."""

# These two bytes go through the watcher's pipe beside the signals' numbers, none of which equals them.
_PING = 0
_QUIT = 255
_FROM_HANDLER = "_ranktrack_from_handler"  # This attribute marks an exception that a handler has raised.
_SIGACTION_SIZE = 256  # This is more than `struct sigaction` takes on any system.
_PIPE_BYTES = 1 << 16  # One read of this size empties a pipe.

# These are the originals, saved before `Dispositions` and `exits.py` replace them.
_signal: Any = importlib.import_module("_signal")
set_handler = _signal.signal
_get_handler = _signal.getsignal
_set_wakeup_fd = _signal.set_wakeup_fd
_exit = os._exit

_libc = ctypes.CDLL(None)
_get_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))

_watcher: SignalWatcher | None = None
_callbacks: list[OnSignal] = []
_lock = threading.RLock()  # It guards `watch` and `unwatch`, which a program's handler may enter again.
_last_survived = 0.0
_masks = threading.local()  # Each thread keeps its own signal mask here while it forks.


def watch(on_signal: OnSignal, warn: Warnings) -> None:
    """Have `on_signal` called for each watched signal. Any thread may call this.

    Callbacks are called in the order in which they were added, and each is added only once.
    """
    global _watcher
    with _lock:
        if on_signal not in _callbacks:
            _callbacks.append(on_signal)
        if _watcher is None:
            _watcher = SignalWatcher(warn)
        _watcher.dispositions.install_if_main_thread()
        if not _watcher.is_running:  # Without a thread, signals must keep their plain effect.
            _stop()


def unwatch(on_signal: OnSignal) -> None:
    """Remove a callback. After the last one, the program's own handlers are put back.

    Only the main thread can put handlers back, so on another thread ours may stay.
    """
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
    """Wait until the signals so far have been passed to the callbacks."""
    watcher = _watcher
    if watcher:
        watcher.catch_up()


def wait_if_dying() -> None:
    """Hold this thread still if a signal is ending the process, so that it ends in no other way first."""
    if _watcher and _watcher.is_dying:
        time.sleep(timeouts.SIGNAL_ENDING)


def last_survived() -> float:
    """Return when one of the program's handlers last returned, as a `time.time()`, or 0."""
    return _last_survived


def is_in_handler() -> bool:
    """Return whether this thread is running the program's handler of a watched signal."""
    return any(frame.f_code is _handle.__code__ for frame, _ in traceback.walk_stack(sys._getframe()))


def came_from_handler(error: BaseException | None) -> bool:
    """Return whether the program's handler of a watched signal raised `error`."""
    return error is not None and _FROM_HANDLER in vars(error)


@contextlib.contextmanager
def ctrl_c_postponed() -> Iterator[None]:
    """Make a KeyboardInterrupt come after the block, not inside it. A program's own handler is left alone."""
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


# Acting on a signal


class SignalWatcher:
    """Owns the thread that waits for signals, and the pipe that wakes it. Any thread may call it."""

    def __init__(self, warn: Warnings) -> None:
        self.is_dying = False
        self._warn = warn
        self._pings = 0
        self._noticed: set[int] = set()
        self._read_end, self._write_end = os.pipe()
        os.set_blocking(self._write_end, False)
        self.dispositions = Dispositions(_handle, self._write_end, self.catch_up)
        self._thread = start_thread("signals", self._watch, warn)

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def catch_up(self) -> None:
        """Wait until the thread has acted on all signals so far, by sending a ping after them."""
        if threading.current_thread() is not self._thread:
            pings = self._pings
            self._send(_PING)
            wait_until(lambda: self._pings > pings or not self.is_running, timeouts.SIGNAL_WATCHER_REPLY)

    def wait_until_noticed(self, number: int) -> None:
        """Wait until the thread has acted on a signal whose handler is about to run."""
        self.catch_up()
        if number not in self._noticed:  # C code has taken the wakeup descriptor.
            self._send(number)
            self.catch_up()
        self._noticed.discard(number)

    def stop(self) -> None:
        self.dispositions.restore()
        self._send(_QUIT)
        wait_until(lambda: not self.is_running, timeouts.SIGNAL_WATCHER_REPLY)
        if not self.is_running:
            self.close_pipes()

    def close_pipes(self) -> None:
        for descriptor in (self._read_end, self._write_end, *self.dispositions.pipes):
            with contextlib.suppress(OSError):  # The program may have closed all descriptors.
                os.close(descriptor)

    def _send(self, byte: int) -> None:
        with contextlib.suppress(OSError):
            os.write(self._write_end, bytes([byte]))

    def _watch(self) -> None:
        pipes = select.poll()
        for descriptor in (*self.dispositions.pipes, self._read_end):
            pipes.register(descriptor, select.POLLIN)
        while True:
            with self._warn.on_error("watching for signals"):
                descriptor, event = pipes.poll()[0]
                if not event & select.POLLIN:  # The pipe has been closed.
                    if descriptor == self._read_end:
                        return
                    pipes.unregister(descriptor)
                elif descriptor != self._read_end:  # Faulthandler is writing a stack for a signal.
                    time.sleep(timeouts.SIGNAL_STACK_WRITTEN)
                    os.read(descriptor, _PIPE_BYTES)
                    self._receive(self.dispositions.pipes[descriptor])
                elif not self._receive(os.read(self._read_end, 1)[0]):
                    return

    def _receive(self, byte: int) -> bool:
        """Act on one byte from the pipe. Returns whether the thread goes on."""
        if byte == _PING:
            self._pings += 1
        elif byte in WATCHED and _is_fatal(byte):
            self._end_process(byte)
        elif byte != _QUIT:
            self._noticed.add(byte)
            self.dispositions.pass_on(byte)
            if byte in WATCHED:
                self._report(byte, is_handled=True)
        return byte != _QUIT

    def _end_process(self, number: int) -> NoReturn:
        """Let the callbacks end the run, and then die of the signal, whatever they raise."""
        try:
            self.is_dying = True
            avoid_stream_locks()
            self._report(number, is_handled=False)
        finally:
            _die(number)

    def _report(self, number: int, *, is_handled: bool) -> None:
        now = time.time()
        is_late = number == signal.SIGTERM and is_at_slurms_time_limit(os.environ, now)
        name = signal.Signals(number).name + (" (Slurm's time limit)" if is_late else "")
        cause = CauseEntry("killed", f"{name} received at:\n{main_stack()}", now, handled=is_handled)
        called: list[OnSignal] = []
        while True:  # The list is searched anew each time, since a callback may add or remove others.
            waiting = [callback for callback in _callbacks if callback not in called]
            if not waiting:
                return
            called.append(waiting[0])
            with self._warn.on_error("acting on a signal"):
                waiting[0](cause)


def _handle(theirs: Any, number: int, frame: FrameType | None) -> None:
    """Handle a watched signal on the main thread. `theirs` is the program's handler, or SIG_DFL.

    The watcher acts first, since the program's handler may end the process on the spot.
    """
    global _last_survived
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
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # This hides our frame.
        raise
    _last_survived = time.time()


def _die(number: int) -> NoReturn:
    """End the process by the signal's default action, so that its exit status is the usual one."""
    _libc.signal(number, None)  # Unlike `signal.signal`, this works on any thread.
    os.kill(os.getpid(), number)
    time.sleep(timeouts.SIGNAL_DEFAULT_ACTION)
    _exit(128 + number)  # Process 1 of a container gets no default action.


# Installing our handlers unnoticed


class _OurHandler(functools.partial[None]):
    """Our handler for one signal. Its first argument is the program's handler: a function, or SIG_DFL."""


class Dispositions:
    """Owns the process's handlers and its wakeup descriptor, from `__init__` to `restore`.

    Programs decide by what `signal.signal` and `signal.getsignal` return: they call the previous handler if
    there is one, and install their own only over the default. So the functions under those two are replaced,
    in the private module `_signal`, which also reaches a name that was imported earlier. The replacements
    wrap what the program asks for in our handler, and return what the program would have found.

    Python calls `handle(theirs, number, frame)` on the main thread, and at once writes each signal's number
    to `wakeup`. `catch_up` is called before a change that would alter what an earlier signal meant.
    """

    def __init__(
        self, handle: Callable[[Any, int, FrameType | None], None], wakeup: int, catch_up: Callable[[], None]
    ) -> None:
        self.pipes: dict[int, int] = {}
        """Until the main thread can set `wakeup`, these descriptors stand in for it, each for one signal."""
        self._handle = handle
        self._wakeup = wakeup
        self._catch_up = catch_up
        self._is_installed = False
        self._is_restored = False
        self._pythons_native_handler: int | None = None  # This C function serves all Python handlers.
        self._fault_pipes: dict[int, int] = {}  # This has the write end of each signal's pipe.
        self._their_wakeup = -1  # This is the wakeup descriptor that the program believes it has.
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
        """Whether this thread may call `restore`."""
        return _is_main_thread() or not self._is_installed

    def install_if_main_thread(self) -> None:
        """Install our handlers and wakeup descriptor, once. Python lets only the main thread do so."""
        if self._is_installed or self._is_restored or not _is_main_thread():
            return
        self._is_installed = True
        self._leave_faulthandler()
        self._their_wakeup = _set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        for number in WATCHED:
            self._replace(number, self._ours_for(number, _get_handler(number)))

    def restore(self) -> None:
        """Put back what the program would have without ranktrack, except where others have patched since."""
        self._is_restored = True
        for module, name, original, ours in self._patches:
            if getattr(module, name) is ours:
                setattr(module, name, original)
        self._leave_faulthandler()
        if self._is_installed:
            for number in WATCHED:
                self._replace(number, _getsignal(number))
            with contextlib.suppress(OSError, ValueError):  # The program has closed its descriptor.
                current = _set_wakeup_fd(-1)
                _set_wakeup_fd(self._their_wakeup if current == self._wakeup else current)

    def pass_on(self, number: int) -> None:
        """Write a signal's number to the program's own wakeup descriptor, such as an event loop's."""
        if self._their_wakeup >= 0:
            with contextlib.suppress(OSError):
                os.write(self._their_wakeup, bytes([number]))

    def _ours_for(self, number: int, theirs: Any) -> Any:
        """Return the handler to install when the program asks for `theirs`.

        Python's own handler for Ctrl-C needs no wrapper, and SIGQUIT by default must end the process at once.
        """
        if self._is_restored or number not in WATCHED or isinstance(theirs, _OurHandler):
            return theirs
        is_default = isinstance(theirs, int) and theirs == signal.SIG_DFL and number != signal.SIGQUIT
        is_function = callable(theirs) and theirs is not signal.default_int_handler
        return _OurHandler(self._handle, theirs) if is_default or is_function else theirs

    def _replace(self, number: int, handler: Any) -> None:
        """Change Python's handler, but keep one that C code has set over it, such as `faulthandler`'s."""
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
        """Watch the `ENDING` signals from another thread than the main one.

        Faulthandler has the only handler that any thread can set. It writes a stack to a pipe, and the
        watcher takes any bytes there as the signal.
        """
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
        """Stand in for `_signal.signal`."""
        self.install_if_main_thread()
        ours = self._ours_for(number, handler)
        if ours is not handler and not callable(handler):
            # A signal that came while the program had a handler must not be taken for a fatal one.
            self._catch_up()
        previous = set_handler(number, ours)
        if ours is not handler:
            self._pythons_native_handler = _native_handler(number)
        return _theirs(previous)

    def _set_wakeup_fd(self, fd: int, /, **options: bool) -> int:
        """Stand in for `signal.set_wakeup_fd`. Ours stays in place, and `pass_on` serves the program's."""
        if self._is_restored:
            return int(_set_wakeup_fd(fd, **options))
        self.install_if_main_thread()
        self._catch_up()
        previous: int = _set_wakeup_fd(fd, **options)  # Python checks the arguments and the thread.
        _set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        if previous == self._wakeup:
            previous = self._their_wakeup
        if fd != self._wakeup:
            self._their_wakeup = fd
        return previous


def _is_fatal(number: int) -> bool:
    """Return whether the program has left the signal its default action."""
    return bool(_getsignal(number) == signal.SIG_DFL)


def _getsignal(number: int, /) -> Any:
    """Stand in for `_signal.getsignal`."""
    return _theirs(_get_handler(number))


def _theirs(handler: Any) -> Any:
    """Return the program's handler, if `handler` is our wrapper around it."""
    return handler.args[0] if isinstance(handler, _OurHandler) else handler


def _native_handler(number: int) -> int | None:
    """Return the address of the C function that the system calls, or None for the default action."""
    address: int | None = _get_native_handler(number)
    return address


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


# Forks


def _before_fork() -> None:
    """Block the signals. Until the child has closed the shared pipe, a signal to it would end the parent."""
    _masks.previous = signal.pthread_sigmask(signal.SIG_BLOCK, WATCHED) if _watcher else None


def _after_fork() -> None:
    if getattr(_masks, "previous", None) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _masks.previous)


def _in_child() -> None:
    """Give a forked child the program's own handlers, since it has no watcher's thread."""
    global _watcher, _lock
    _lock = threading.RLock()
    _callbacks.clear()
    if _watcher:
        _watcher.dispositions.restore()
        _watcher.close_pipes()
        _watcher = None
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
