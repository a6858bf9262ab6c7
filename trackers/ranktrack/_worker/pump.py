"""Moves what was logged into the totals and the outbox.

While a thread runs `turn`, only it touches them, and others ask it with `call`. So a signal handler or
a KeyboardInterrupt can never find them half changed. Without such a thread, the callers do the work.
"""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from ranktrack._model.tables import TIME
from ranktrack._runtime import Wakeup
from ranktrack._worker.buffer import Buffer
from ranktrack._worker.outbox import Outbox
from ranktrack._worker.totals import Totals

T = TypeVar("T")


class Pump:
    def __init__(self, warn: Callable[..., None]) -> None:
        self.buffer = Buffer(warn, self._on_full)
        self.totals = Totals()
        self.outbox: Outbox | None = None
        self.thread: threading.Thread | None = None
        self.wakeup = Wakeup()
        self.first_logged: float | None = None
        self.last_logged = 0.0
        self._epoch = 0
        self._requests: deque[Callable[[], object]] = deque()
        self._inline = threading.Lock()
        self._complaint: str | None = None
        self._warn = warn

    def complain(self, message: str) -> None:
        """Have the next `log_metrics` say that it is in vain."""
        self._complaint, self.buffer.limit = message, 0

    def forget(self) -> None:
        """In a forked child, where the thread is gone and what was logged is the parent's."""
        self.thread = self.outbox = None
        self._inline = threading.Lock()
        self._requests.clear()
        self.buffer.clear()

    def post(self, work: Callable[[], object]) -> None:
        """Have `work` done after all that has been logged so far."""
        self._requests.append(work)
        self.wakeup.wake()

    def call(self, work: Callable[[], T]) -> T:
        answer: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def reply() -> None:
            try:
                answer.put(work())
            except Exception as error:  # or the caller would wait for ever
                answer.put(error)

        self.post(reply)
        while True:
            if not (self.thread and self.thread.is_alive()):
                with self._inline:
                    self.turn()
            try:
                result: T = answer.get(timeout=0.05)
            except queue.Empty:
                continue
            if isinstance(result, Exception):
                raise result
            return result

    def turn(self, between: Callable[[], None] = lambda: None, *, skip_stuck: bool = False) -> None:
        requests = [self._requests.popleft() for _ in range(len(self._requests))]
        try:
            if chunks := self.buffer.take(skip_stuck=skip_stuck):
                self.first_logged = self.first_logged or float(chunks[0].rows[0, TIME])
                self.last_logged = max(float(chunk.rows[-1, TIME]) for chunk in chunks)
                for chunk in chunks:
                    self.totals.add(chunk)
                if self.outbox:
                    self.outbox.put_values(chunks, self._epoch)
            between()
        finally:
            for work in requests:
                work()

    def next_epoch(self) -> None:
        self._epoch += 1
        if self.outbox:
            self.outbox.put_mark({"kind": "epoch", "epoch": self._epoch})

    def _on_full(self) -> None:
        if self._complaint:
            self._warn(self._complaint)
            self._complaint, self.buffer.limit = None, Buffer.limit
        elif self.thread and self.thread.is_alive():
            self.wakeup.wake()
        elif self._inline.acquire(blocking=False):
            try:
                self.turn()
            finally:
                self._inline.release()
