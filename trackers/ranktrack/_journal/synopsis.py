"""synopsis: a run's params and last values, so that a search reads no journal. It is only a cache."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from ranktrack._journal import rewrites, series, summary
from ranktrack._journal.lines import JOURNAL
from ranktrack._journal.replay import Replay
from ranktrack._model.entries import Summary

SYNOPSIS = "synopsis"
LONGEST_LAG = 30.0
"""Seconds by which a live run's synopsis may be older than its journal, and still be used."""
SHORT_JOURNAL = 1 << 16
"""A live run this short is read instead: that is quick, and its params may still be arriving."""
_VERSION = 1


class Synopsis(msgspec.Struct, frozen=True, gc=False):
    version: int
    size: int
    """Of the journal that it was made from."""
    modified: float
    """When that journal had last been written."""
    last_step: int | None
    params: dict[str, Any]
    summary: dict[str, Any]


_decode = msgspec.msgpack.Decoder(Synopsis).decode  # unlike JSON, it has NaN and infinity


def load(folder: Path, run: Summary, skipped: Callable[[str], None]) -> Synopsis:
    """The saved one if it is good, or else a new one from the journal."""
    saved, journal = _saved(folder), os.stat(f"{folder}/{JOURNAL}")  # noqa: PTH116 (a search makes thousands)
    if saved and (saved.size == journal.st_size or _is_kept_fresh(saved, journal, run, folder)):
        return saved
    mark = rewrites.mark(folder)
    return renew(Replay(folder, skipped), mark)


def renew(replay: Replay, mark: str) -> Synopsis:
    """Advances the replay, and saves the result if the folder takes it.

    `mark` is `rewrites.mark` from before the replay began.
    """
    journal = (replay.folder / JOURNAL).stat()  # first: it may grow while it is read
    replay.advance()
    values = series.last_step(replay), replay.contents.params, replay.summary()
    made = Synopsis(_VERSION, journal.st_size, journal.st_mtime, *values)
    with contextlib.suppress(OSError, UnicodeEncodeError, OverflowError):
        body = msgspec.msgpack.encode(made)
        summary.replace_file(replay.folder / SYNOPSIS, _checksum(body) + body)
        if rewrites.mark(replay.folder) != mark:  # the params may hold a secret that is masked by now
            (replay.folder / SYNOPSIS).unlink()
    return made


def _is_kept_fresh(saved: Synopsis, journal: os.stat_result, run: Summary, folder: Path) -> bool:
    return (
        SHORT_JOURNAL <= saved.size < journal.st_size
        and journal.st_mtime - saved.modified <= LONGEST_LAG
        and not run.ended
        and summary.writer_is_alive(run, folder)
    )


def _saved(folder: Path) -> Synopsis | None:
    try:
        data = summary.read_file(folder, SYNOPSIS)
        found = _decode(data[4:]) if data[:4] == _checksum(data[4:]) else None
    except (OSError, msgspec.DecodeError):
        return None
    return found if found and found.version == _VERSION else None


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "little")
