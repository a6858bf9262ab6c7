"""Lets any thread have work done on the one thread that may touch a rank's totals and steps."""

from __future__ import annotations

import queue
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from ranktrack._runtime.threads import Loop
from ranktrack._runtime.warnings import Warnings

T = TypeVar("T")


class Tasks:
    """Any thread may `post` and `call`. The turns of a loop call `run`."""

    def __init__(self, warn: Warnings) -> None:
        self._waiting: deque[Callable[[], object]] = deque()
        self._warn = warn

    def __len__(self) -> int:
        return len(self._waiting)

    def clear(self) -> None:
        self._waiting.clear()

    def post(self, task: Callable[[], object], loop: Loop) -> None:
        self._waiting.append(task)
        loop.wake()

    def call(self, task: Callable[[], T], loop: Callable[[], Loop]) -> T:
        """As `post`, but waits for the result. `loop` gives the present one, since it may end meanwhile."""
        answer: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def reply() -> None:
            try:
                answer.put(task())
            except Exception as error:  # or the caller would wait for ever
                answer.put(error)

        self.post(reply, loop())
        while True:
            loop().run_tick_if_no_thread()
            try:
                result: T = answer.get(timeout=0.05)
            except queue.Empty:
                continue
            if isinstance(result, Exception):
                raise result
            return result

    def run(self, count: int) -> None:
        for _ in range(count):
            with self._warn.on_error("passing on what was logged"):
                self._waiting.popleft()()
