"""Background threads, waiting and telling the user: safe in a signal handler and at exit.

A handler can interrupt the main thread while it holds any lock, even the one inside
`threading.Event`. So nothing here takes a lock that the main thread can hold.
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

_PAUSE_AFTER_ERROR = 0.05


class Deadline:
    """When a wait must end. Any thread may move it."""

    def __init__(self) -> None:
        self._at = math.inf
        self._seconds = math.inf

    def shorten_to(self, seconds: float) -> None:
        self._seconds = min(self._seconds, seconds)
        self._at = min(self._at, time.monotonic() + seconds)

    def restart(self) -> None:
        """The shortest time that was given so far counts from now."""
        self._at = time.monotonic() + self._seconds

    def extend_to_now(self) -> None:
        self._at = max(self._at, time.monotonic())

    @property
    def left(self) -> float:
        return self._at - time.monotonic()


class Wakeup:
    """Cuts one thread's sleep short."""

    def __init__(self) -> None:
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()

    def wake(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def sleep(self, seconds: float) -> bool:
        """Returns whether it was woken."""
        try:
            self._wakeups.get(timeout=seconds)
        except queue.Empty:
            return False
        return True


def drain(waiting: deque[T]) -> list[T]:
    """Takes out what is there now. Other threads may append meanwhile, but none may take."""
    return [waiting.popleft() for _ in range(len(waiting))]


def wait_until(condition: Callable[[], object], timeout: float = math.inf) -> bool:
    """Poll, eagerly at first. Returns whether the condition came true in time."""
    end = time.monotonic() + timeout
    pause = 5e-5
    while not condition():
        if time.monotonic() >= end:
            return False
        time.sleep(pause)
        pause = min(pause * 1.5, 0.01)
    return True


def start_thread(name: str, work: Callable[[], object], warn: Warnings | None = None) -> threading.Thread:
    """Run `work` in a daemon thread. If none can be started, that is said, and the result has no `ident`."""
    warn = warn or _process_warnings

    def guarded() -> None:
        with warn.on_error(f"running the {name} thread"):
            work()

    thread = threading.Thread(target=guarded, name=f"ranktrack-{name}", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        if threading.main_thread().is_alive():  # else it is no shortage: Python 3.12 starts no thread at exit
            warn.of_shortage(error)
    return thread


def users_thread() -> int:
    """The id of this thread; or of the main thread, if this is one of ours that acts for it."""
    thread = threading.current_thread()
    return (threading.main_thread() if thread.name.startswith("ranktrack-") else thread).ident or 0


class Loop:
    """Calls `turn` again and again on a thread of its own, whatever it raises.

    `turn` returns the seconds until the next one, or None after the last. If there is no thread,
    those who wait for the loop take its turns, by `run_tick_if_no_thread`. Two turns never overlap.
    """

    def __init__(self, name: str, turn: Callable[[], float | None], warn: Warnings) -> None:
        self._name = name
        self._turn = turn
        self._warn = warn
        self._wakeup = Wakeup()
        self._thread: threading.Thread | None = None
        self._assisting = threading.RLock()
        self._is_in_turn = self._has_ended = False

    @property
    def has_thread(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def has_ended(self) -> bool:
        return self._has_ended and not self.has_thread

    def start(self) -> None:
        self._thread = start_thread(self._name, self._run, self._warn)

    def wake(self) -> None:
        self._wakeup.wake()

    def run_tick_if_no_thread(self) -> None:
        """Take one turn on this thread, unless the loop has its own or is in a turn."""
        if not self.has_thread and self._assisting.acquire(blocking=False):
            try:
                if not (self._is_in_turn or self._has_ended):  # a signal handler may have interrupted one
                    self._take_turn()
            finally:
                self._assisting.release()

    def wait_until(self, condition: Callable[[], object], timeout: float = math.inf) -> bool:
        """Wait for the loop to bring about `condition`, and take its turns if it has no thread."""

        def check() -> object:
            self.run_tick_if_no_thread()
            return condition()

        return wait_until(check, timeout)

    def _run(self) -> None:
        with self._assisting:
            while not self._has_ended:
                with self._warn.on_error(f"running the {self._name} thread"):
                    pause = self._take_turn()
                    if pause:
                        self._wakeup.sleep(pause)

    def _take_turn(self) -> float | None:
        pause: float | None = _PAUSE_AFTER_ERROR
        with self._warn.on_error(f"running the {self._name} thread"):
            try:
                self._is_in_turn = True
                pause = self._turn()
            finally:
                self._is_in_turn = False
        self._has_ended = pause is None
        return pause


_process_warnings = Warnings()
