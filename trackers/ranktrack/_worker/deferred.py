"""Messages that are made off the training thread, once a GPU has given their values."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

from ranktrack._model.messages import Message
from ranktrack._runtime import Warnings

Later = Callable[[], Sequence[Message] | None]
"""Gives None until the messages can be made. The worker's thread calls it, so it makes no CUDA call."""


class Deferred:
    """Keeps them in order. Any thread may `add`, and the worker's takes."""

    def __init__(self, warn: Warnings) -> None:
        self._waiting: deque[Later] = deque()
        self._warn = warn

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, later: Later) -> None:
        self._waiting.append(later)

    def take(self, *, skip_stuck: bool = False) -> list[Message]:
        found: list[Message] = []
        for _ in range(len(self._waiting)):
            messages: Sequence[Message] | None = ()
            with self._warn.on_error("passing on what was logged"):
                messages = self._waiting[0]()
            if messages is None and not skip_stuck:
                break
            if messages is None:
                self._warn("the GPU never gave some values that were logged, and they are lost", "stuck")
            found += messages or ()
            self._waiting.popleft()
        return found
