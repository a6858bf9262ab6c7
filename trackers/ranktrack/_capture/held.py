"""Collects what a tap holds back, such as W&B's uncommitted row, when another rank's fault ends the run.

This rank's tracker finishes only later, when rank 0 no longer takes values.
"""

from __future__ import annotations

from collections.abc import Callable

from ranktrack._runtime import start_thread, wait_until

_TIME_LIMIT = 1.0

holders: list[Callable[[], object]] = []
"""Each logs what it holds. Any thread may call it."""


def release() -> None:
    """A holder may need a lock that the training has, so it gets a thread and a time limit."""
    threads = [start_thread("release", holder) for holder in holders]
    wait_until(lambda: not any(thread.is_alive() for thread in threads), _TIME_LIMIT)
