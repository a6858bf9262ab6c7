"""Writing where the file system may be frozen. Such a call cannot be interrupted, only left behind."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from ranktrack._runtime import Warnings, start_thread

T = TypeVar("T")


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
