"""A short-lived file, for SDKs that take only paths."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def file_of(content: bytes, name: str = "content") -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, name)).write_bytes(content)
        yield file
