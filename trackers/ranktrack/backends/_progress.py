"""Lets a record that takes many requests go on where its last try stopped."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


class Progress:
    """Without it, a record that takes more requests than a rate limit allows at once would never arrive."""

    def __init__(self) -> None:
        self._done: dict[Hashable, int] = {}

    def has_begun(self, task: Hashable) -> bool:
        return task in self._done

    def remaining(self, task: Hashable, parts: Sequence[T]) -> Iterator[T]:
        """A part counts as done once the loop asks for the next one."""
        for part in parts[self._done.setdefault(task, 0) :]:
            yield part
            self._done[task] += 1
        del self._done[task]


def files_in(path: Path) -> list[Path]:
    """The files below a folder, always in the same order; or the file itself."""
    return [file for file in (path, *sorted(path.rglob("*"))) if file.is_file()]
