"""Helpers for the files that backends keep and upload.

A small JSON file holds what a backend must still know after its uploader is restarted.
"""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


def load_json(path: Path) -> dict[str, Any]:
    """Returns the mapping in a JSON file, or an empty one if the file is missing or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError):
        return {}


def save_json(path: Path, values: Mapping[str, Any]) -> None:
    """Replaces a JSON file in one step, so that a crash leaves the old one or the new one."""
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(f".{path.name}.ranktrack-new")
    draft.write_text(json.dumps(values))
    draft.replace(path)


@contextlib.contextmanager
def temporary_file(content: bytes, name: str = "content") -> Iterator[Path]:
    """Gives the path of a short-lived file with this content, for SDKs that take only paths."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, name)
        file.write_bytes(content)
        yield file


def files_in(path: Path) -> list[Path]:
    """Returns the files below a folder, always in the same order, or the file itself."""
    return [file for file in (path, *sorted(path.rglob("*"))) if file.is_file()]


class UploadProgress:
    """Lets a record that takes many requests go on where its last try stopped.

    Without it, a record that takes more requests than a rate limit allows at once would never arrive.
    """

    def __init__(self) -> None:
        self._done: dict[Hashable, int] = {}
        """The number of parts that are done, for each task that has begun and is not finished."""

    def has_begun(self, task: Hashable) -> bool:
        return task in self._done

    def remaining(self, task: Hashable, parts: Sequence[T]) -> Iterator[T]:
        """Yields the parts of a task that are not done.

        A part counts as done once the loop asks for the next.
        """
        for part in parts[self._done.setdefault(task, 0) :]:
            yield part
            self._done[task] += 1
        del self._done[task]
