""".journal.masked: the file that makes it safe to overwrite lines of the journal while others read it.

The writer puts the new lines here first. A reader that finds a line half overwritten, be it for an
instant or because the writer was killed, takes it from here. The file begins with a mark that changes
with every rewrite, by which the caches know that they may hold what is now masked.
"""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from ranktrack._runtime import is_shortage

MASKED = ".journal.masked"
_MARK_LENGTH = 16


def announce(folder: Path, lines: Mapping[int, bytes]) -> None:
    """`lines` are by their offset, and end in a newline. Call it with none once they are written."""
    listed = b"".join(b"%d %b" % item for item in lines.items())
    draft = folder / f"{MASKED}.new"
    draft.write_bytes(secrets.token_hex(_MARK_LENGTH // 2).encode() + b"\n" + listed)
    draft.replace(folder / MASKED)


def mark(folder: Path) -> str:
    """Empty if no line was ever overwritten."""
    return _read(folder, _MARK_LENGTH).decode(errors="replace")


def announced(folder: Path) -> dict[int, bytes]:
    found = {}
    for item in _read(folder).split(b"\n")[1:-1]:
        offset, _, line = item.partition(b" ")
        with contextlib.suppress(ValueError):
            found[int(offset)] = line + b"\n"
    return found


def settled_line(folder: Path, journal: int, begin: int, size: int) -> bytes:
    """For a line that has failed its checksum. `journal` is a descriptor."""
    while True:
        before = mark(folder)
        line = announced(folder).get(begin, b"")
        if len(line) != size:
            line = os.pread(journal, size, begin)
        if mark(folder) == before:
            return line


def _read(folder: Path, size: int = -1) -> bytes:
    try:
        with (folder / MASKED).open("rb") as file:
            return file.read(size)
    except OSError as error:
        if is_shortage(error):
            raise
        return b""
