"""Messages that are made off the training thread, once a GPU has given their values."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ranktrack._model.messages import Message
from ranktrack._runtime import Warnings

Later = Callable[[], Sequence[Message] | None]
"""Gives None until the messages can be made. The worker's thread calls it, so it makes no CUDA call."""

BUDGET = 0.05
"""Seconds for each of the two queues in a turn, so that the worker soon gets back to metrics and pulses."""
LAST_BUDGET = 0.5


class Slice(NamedTuple):
    """Some of the rows of one call."""

    make: Later
    key: str
    rows: int


class LaterMessages:
    """Owns two queues, each in order, so that nothing else waits behind rows.

    Any thread may add, and the worker's sends.
    """

    def __init__(self, put: Callable[[Message], None], warn: Warnings) -> None:
        self.is_behind = False
        """Whether the last `send` left anything for lack of time or room, rather than for a GPU."""
        self._waiting: deque[Later] = deque()
        self._slices: deque[Slice] = deque()
        self._put, self._warn = put, warn

    @property
    def is_owed(self) -> bool:
        """Whether a GPU holds anything up."""
        return bool(self._waiting or self._slices) and not self.is_behind

    def add(self, later: Later) -> None:
        self._waiting.append(later)

    def add_rows(self, slices: Sequence[Slice]) -> None:
        """In one step, so that no other call's rows come between them."""
        self._slices.extend(slices)

    def send(self, has_room_for_rows: Callable[[], bool]) -> None:
        is_behind, end = False, time.monotonic() + BUDGET
        while self._waiting and self._send(self._waiting[0]):
            self._waiting.popleft()
            if is_behind := bool(self._waiting) and time.monotonic() >= end:
                break
        end = time.monotonic() + BUDGET
        while self._slices:
            if time.monotonic() >= end or not has_room_for_rows():
                is_behind = True
                break
            if not self._send(self._slices[0].make):
                break
            self._slices.popleft()
        self.is_behind = is_behind

    def send_last(self) -> None:
        """What cannot be sent now is given up, with a warning."""
        while self._waiting:
            if not self._send(self._waiting.popleft()):
                self._warn_of_gpu()
        lost, end = Counter[str](), time.monotonic() + LAST_BUDGET
        while self._slices:
            make, key, rows = self._slices.popleft()
            if time.monotonic() >= end:
                lost[key] += rows
            elif not self._send(make):
                self._warn_of_gpu()
        self.is_behind = False
        for key, rows in lost.items():
            self._warn(
                f"the run ended before this rank could store {rows:,} rows of {key!r}, and they are lost: "
                "log fewer or smaller ones, or less often"
            )

    def _send(self, later: Later) -> bool:
        """Returns False if it must be asked again."""
        messages: Sequence[Message] | None = ()
        with self._warn.on_error("passing on what was logged"):
            messages = later()
            for message in messages or ():
                self._put(message)
        return messages is not None

    def _warn_of_gpu(self) -> None:
        self._warn("the GPU never gave some values that were logged, and they are lost", "stuck")
