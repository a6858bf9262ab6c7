"""Background threads, and waiting for them. All of it is safe in a signal handler and at exit.

A handler can interrupt the main thread while that holds any lock, even the one inside `threading.Event`. So
nothing here blocks on a lock that the main thread can hold: a thread is woken through a `SimpleQueue`, which
is reentrant, and a wait for a thread polls.
"""

from __future__ import annotations

import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from ranktrack._runtime.warnings import Warnings

T = TypeVar("T")

_PAUSE_AFTER_ERROR = 0.05  # A tick that keeps raising must not take a whole core.
# Most waits are over within a millisecond, so the pause between two polls starts small and grows.
_FIRST_POLL_PAUSE = 5e-5
_LONGEST_POLL_PAUSE = 0.01
_POLL_PAUSE_GROWTH = 1.5
_THREAD_PREFIX = "ranktrack-"

_process_warnings = Warnings()


class Loop:
    """Calls `tick` again and again on a thread of its own. An error in a tick is one warning.

    `tick` returns the seconds until the next one, or None after the last. If no thread can be started, as
    at exit or when the process is short of them, whoever waits for the loop runs its ticks instead. Two
    ticks never overlap, so what only the ticks touch needs no lock.
    """

    def __init__(self, name: str, tick: Callable[[], float | None], warn: Warnings) -> None:
        self._name = name
        self._tick = tick
        self._warn = warn
        self._wakeup = Wakeup()
        self._thread: threading.Thread | None = None
        self._ticking = threading.RLock()  # Whichever thread runs the ticks holds it.
        self._is_in_tick = False
        self._has_ended = False

    @property
    def has_thread(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def has_ended(self) -> bool:
        """Whether the last tick is over, and the thread is gone."""
        return self._has_ended and not self.has_thread

    def start(self) -> None:
        self._thread = start_thread(self._name, self._run, self._warn)

    def wake(self) -> None:
        """Has the next tick begin at once."""
        self._wakeup.wake()

    def run_tick_if_no_thread(self) -> None:
        """Runs one tick on the calling thread, unless the loop has a thread of its own or is in a tick."""
        if not self.has_thread and self._ticking.acquire(blocking=False):
            try:
                # The lock is reentrant, and a signal handler may have interrupted a tick on this thread.
                if not (self._is_in_tick or self._has_ended):
                    self._run_tick()
            finally:
                self._ticking.release()

    def wait_until(self, condition: Callable[[], object], timeout: float = math.inf) -> bool:
        """Waits for the loop to bring about `condition`, and runs its ticks if it has no thread."""

        def check() -> object:
            self.run_tick_if_no_thread()
            return condition()

        return wait_until(check, timeout)

    def _run(self) -> None:
        self._thread = threading.current_thread()  # The first tick may come before `start` has returned.
        with self._ticking:
            while not self._has_ended:
                with self._warn.on_error(f"running the {self._name} thread"):
                    pause = self._run_tick()
                    if pause:
                        self._wakeup.sleep(pause)

    def _run_tick(self) -> float | None:
        pause: float | None = _PAUSE_AFTER_ERROR
        with self._warn.on_error(f"running the {self._name} thread"):
            try:
                self._is_in_tick = True
                pause = self._tick()
            finally:
                self._is_in_tick = False
        self._has_ended = pause is None
        return pause


class Wakeup:
    """Lets any thread or signal handler cut one thread's sleep short. A wake-up before the sleep counts."""

    def __init__(self) -> None:
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()

    def wake(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def sleep(self, seconds: float) -> bool:
        """Sleeps for up to `seconds`, and returns whether it was woken."""
        try:
            self._wakeups.get(timeout=seconds)
        except queue.Empty:
            return False
        return True


class Deadline:
    """The moment at which a wait must end. It is infinitely far away until a limit is set."""

    def __init__(self) -> None:
        self._at = math.inf
        self.limit = math.inf
        """This is the shortest time that `shorten_to` was given, in seconds."""

    @property
    def left(self) -> float:
        """The seconds until the deadline. They are negative once it has passed."""
        return self._at - time.monotonic()

    def shorten_to(self, seconds: float) -> None:
        """Moves the deadline to `seconds` from now, unless it comes sooner already."""
        self.limit = min(self.limit, seconds)
        self._at = min(self._at, time.monotonic() + seconds)

    def restart(self) -> None:
        """Grants the whole limit anew, from now."""
        self._at = time.monotonic() + self.limit

    def extend_to_now(self) -> None:
        """Moves a deadline that has passed to the present, so that no overtime is used up yet."""
        self._at = max(self._at, time.monotonic())


def start_thread(name: str, work: Callable[[], object], warn: Warnings | None = None) -> threading.Thread:
    """Runs `work` on a daemon thread, and turns its error into a warning.

    If no thread can be started, it warns too, and the thread that it returns is never alive.
    """
    warn = warn or _process_warnings

    def guarded() -> None:
        with warn.on_error(f"running the {name} thread"):
            work()

    thread = threading.Thread(target=guarded, name=_THREAD_PREFIX + name, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        # Python 3.12 starts no thread at exit, which is no shortage.
        if threading.main_thread().is_alive():
            warn.of_shortage(error)
    return thread


def is_ours(thread: threading.Thread) -> bool:
    return thread.name.startswith(_THREAD_PREFIX)


def users_thread() -> int:
    """Returns the id of the calling thread or, if that is one of ranktrack's, the id of the main thread."""
    thread = threading.current_thread()
    if is_ours(thread):
        thread = threading.main_thread()
    return thread.ident or 0


def wait_until(condition: Callable[[], object], timeout: float = math.inf) -> bool:
    """Polls `condition`, and returns whether it came true within `timeout` seconds."""
    end = time.monotonic() + timeout
    pause = _FIRST_POLL_PAUSE
    while not condition():
        if time.monotonic() >= end:
            return False
        time.sleep(pause)
        pause = min(pause * _POLL_PAUSE_GROWTH, _LONGEST_POLL_PAUSE)
    return True


def drain(waiting: deque[T]) -> list[T]:
    """Takes out what a deque holds now. Other threads may append meanwhile, but none may take."""
    return [waiting.popleft() for _ in range(len(waiting))]
