"""Uploads files beside the other records, for a backend that allows it."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

from ranktrack._delivery.translate import Item
from ranktrack._runtime import start_thread


class FileThread:
    """Owns the files that wait, and the thread that gives them to `send`. The follower's thread calls it."""

    def __init__(self, send: Callable[[Item], None]) -> None:
        self._send = send
        self._waiting: deque[Item] = deque()
        self._arrivals = threading.Semaphore(0)
        self._error: Exception | None = None
        self._is_closed = False
        self.has_started = start_thread("files", self._run).ident is not None

    def put(self, item: Item) -> None:
        self._waiting.append(item)
        self._arrivals.release()

    def is_idle(self) -> bool:
        """Raises what has ended the thread, if anything has."""
        if self._error:
            raise self._error
        return not self._waiting

    def close(self) -> None:
        """An upload that is under way cannot be interrupted, but no other begins."""
        self._is_closed = True
        self._arrivals.release()

    def _run(self) -> None:
        try:
            while self._arrivals.acquire() and not self._is_closed:
                self._send(self._waiting[0])
                self._waiting.popleft()
        except Exception as error:
            self._error = error
