"""What a backend must still know after its uploader is restarted."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar


def load_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError):
        return {}


def save_json(path: Path, values: Mapping[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(f".{path.name}.ranktrack-new")
    draft.write_text(json.dumps(values))
    draft.replace(path)


# MERGED from _scratch: A short-lived file, for SDKs that take only paths.


@contextlib.contextmanager
def temporary_file(content: bytes, name: str = "content") -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, name)
        file.write_bytes(content)
        yield file


# MERGED from _progress: Lets a record that takes many requests go on where its last try stopped.


T = TypeVar("T")


class UploadProgress:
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
