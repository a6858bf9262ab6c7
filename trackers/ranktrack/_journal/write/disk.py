"""Writing where the file system may be frozen. Such a call cannot be interrupted, only left behind."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from ranktrack._runtime.threads import start_thread
from ranktrack._runtime.warnings import Warnings

T = TypeVar("T")


class StallClock:
    """Times one thread's current call to the file system, for other threads that look often.

    A long gap between two looks counts as one second. The whole process was then stopped, or some
    thread held the GIL, and the file system is not to blame.
    """

    def __init__(self) -> None:
        self._began: float | None = None
        self._look = 0.0, 0.0
        """When the last one was, and the seconds that it found."""

    def restart(self) -> None:
        self._began = time.monotonic()

    def stop(self) -> None:
        self._began = None

    def seconds(self) -> float:
        began, (looked, seconds), now = self._began, self._look, time.monotonic()
        if began is None:
            return 0.0
        seconds = (seconds if looked > began else 0.0) + min(now - max(looked, began), 1.0)
        self._look = now, seconds
        return seconds


def call_unless_stuck(work: Callable[[], T], is_stuck: Callable[[], bool], warn: Warnings) -> Future[T]:
    """Runs `work` on a thread of its own, and waits until it is done or `is_stuck()`."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    thread = start_thread("write", run, warn)
    if thread.ident is None:
        run()
    while not (outcome.done() or is_stuck()):
        thread.join(0.1)
    return outcome
