"""Background threads, waiting and telling the user: safe in a signal handler and at exit.

A handler can interrupt the main thread while it holds any lock, even the one inside
`threading.Event`. So nothing here takes a lock that the main thread can hold.
"""

from __future__ import annotations

import contextlib
import math
import os
import queue
import sys
import threading
import time
from collections.abc import Callable

from ranktrack._rules.text import printable

MAX_WARNINGS = 1000
_unbuffered = False


def say(message: str) -> None:
    """Print to stderr, past console capture. A closed or full stream is not the training's problem."""
    line = f"ranktrack: {printable(message)}\n"
    with contextlib.suppress(Exception):
        if _unbuffered:
            os.write(2, line.encode())
        else:
            getattr(sys.stderr.write, "uncaptured", sys.stderr.write)(line)
            sys.stderr.flush()


def avoid_stream_locks() -> None:
    """From now on `say` bypasses `sys.stderr`, in which the main thread may have been stopped."""
    global _unbuffered
    _unbuffered = True


class Warnings:
    """Says each thing once, and hands it to `keep`, so that the run's log has it too."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._topics: set[str] = set()
        self.keep: Callable[[str], None] = lambda line: None

    def __call__(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._topics and len(self._topics) < MAX_WARNINGS:
            self._topics.add(topic or message)
            self.keep(f"ranktrack: {message}")
            say(message)


class Deadline:
    """A moment that is shared between threads."""

    def __init__(self) -> None:
        self._at = math.inf

    def within(self, seconds: float) -> None:
        self._at = min(self._at, time.monotonic() + seconds)

    def not_before_now(self) -> None:
        self._at = max(self._at, time.monotonic())

    @property
    def left(self) -> float:
        return self._at - time.monotonic()


class Bell:
    """Cuts one thread's sleep short."""

    def __init__(self) -> None:
        self._rings: queue.SimpleQueue[None] = queue.SimpleQueue()

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)

    def sleep(self, seconds: float) -> bool:
        """Returns whether it was rung."""
        try:
            self._rings.get(timeout=seconds)
        except queue.Empty:
            return False
        return True


def wait_until(condition: Callable[[], object], timeout: float = math.inf) -> bool:
    """Poll, eagerly at first. Returns whether the condition came true in time."""
    end, pause = time.monotonic() + timeout, 5e-5
    while not condition():
        if time.monotonic() >= end:
            return False
        time.sleep(pause)
        pause = min(pause * 1.5, 0.01)
    return True


def start_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    """Run `work` in a daemon thread; an error in it is reported and ends only that thread."""

    def guarded() -> None:
        try:
            work()
        except Exception as error:
            say(f"the {name} thread stopped on {error!r}; training goes on")

    thread = threading.Thread(target=guarded, name=f"ranktrack-{name}", daemon=True)
    with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread at exit
        thread.start()
    return thread
