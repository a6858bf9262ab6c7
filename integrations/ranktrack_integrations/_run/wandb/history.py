"""W&B's rules for which values make a row, and which step that has."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any

Row = dict[str, Any]


class History:
    """Owns the row that is not committed yet. Any thread may call it.

    A row waits here because a later value for its key and step replaces the earlier one.
    """

    def __init__(self, send: Callable[[Row, int], None]) -> None:
        self.step, self.last_logged_step = 0, -1
        self.latest: Row = {}
        self._send, self._lock = send, threading.RLock()
        self._is_resuming = False
        self._row: Row = {}
        self._other_keys: set[str] = set()  # of the row's tables, images and so on
        self._axes: dict[str, str | None] = {}  # by the name or pattern that was defined
        self._axis_of: dict[str, str | None] = {}

    def resume_at(self, step: int) -> None:
        """The first row may have an earlier step, as after a checkpoint: it is kept, as by W&B offline."""
        self.step, self.last_logged_step, self._is_resuming = step, step - 1, True

    def add(
        self, numbers: Row, other_keys: Iterable[str], step: int | None, commit: bool | None
    ) -> int | None:
        """Returns the step that they have, or None if it has passed and they are dropped."""
        with self._lock:
            if self._is_resuming:
                self.step, self._is_resuming = self.step if step is None else step, False
            if step is not None and step < self.step:
                return None
            if step is not None and step > self.step:
                self.release()
                self.step = step
            self._row.update(numbers)
            self._other_keys.update(other_keys)
            self.latest.update(numbers)
            at = self.last_logged_step = self.step
            if commits(step, commit):
                self.release()
                self.step += 1
            return at

    def release(self) -> None:
        """Sends the row as it is."""
        with self._lock:
            row, self._row = self._row, {}
            for axis in {*map(self._axis, row), *map(self._axis, self._other_keys)} if self._axes else ():
                if axis is not None:
                    row.setdefault(axis, self.latest.get(axis, 0))
            self._other_keys.clear()
            if row:
                self._send(row, self.step)

    def sync(self, pattern: str, axis: str | None) -> None:
        """From now on, a row that has a matching key gets the axis's latest value too, or 0."""
        with self._lock:
            self._axes[pattern] = axis
            self._axis_of.clear()

    def _axis(self, key: str) -> str | None:
        if key not in self._axis_of:
            patterns = [name for name in self._axes if name.endswith("*") and key.startswith(name[:-1])]
            self._axis_of[key] = self._axes.get(
                key if key in self._axes else max(patterns, key=len, default="")
            )
        return self._axis_of[key]


def commits(step: int | None, commit: bool | None) -> bool:
    return step is None if commit is None else commit
