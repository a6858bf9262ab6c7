"""run.json: what a list of runs needs, so that no journal has to be read for it."""

from __future__ import annotations

import contextlib
import io
import json
import os
import socket
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from ranktrack._journal import diagnosis_files, lines, locks
from ranktrack._journal.layout import JOURNAL, SUMMARY, SYNOPSIS, WRITER_LOCK, is_run, replace_file
from ranktrack._journal.read import series
from ranktrack._journal.read.replay import Replay
from ranktrack._model.entries import RunSummary
from ranktrack._model.records import Status, TrackerError
from ranktrack._runtime.warnings import is_shortage

HEARTBEAT = 5.0
_PRESUMED_DEAD = 60.0


def read_file(folder: Path, name: str) -> bytes:
    """Several times quicker than `Path.read_bytes`, which counts in a list of thousands of runs."""
    with io.FileIO(f"{folder}/{name}") as file:
        return file.readall()


def writer_is_alive(run: RunSummary, folder: Path) -> bool:
    held = locks.is_held(folder / WRITER_LOCK)
    # Some cluster file systems have no locks, or keep them to one host.
    unsure = held is None or run.host != socket.gethostname()
    if held or run.ended or not unsure:
        return bool(held)
    return time.time() - max(run.updated, diagnosis_files.confirmed_alive_at(folder)) < _PRESUMED_DEAD


def status(run: RunSummary, folder: Path) -> Status:
    if run.ended:
        return run.outcome
    # Read again if the writer is gone: it may have ended well since this summary was loaded.
    return "running" if writer_is_alive(run, folder) else load(folder).outcome


def duration(run: RunSummary, status: Status) -> float:
    return max(0.0, (time.time() if status == "running" else run.updated) - run.started)


def load(folder: Path) -> RunSummary:
    """The folder's summary; rebuilt from the journal if a dying node left it empty."""
    if not is_run(folder):
        raise TrackerError(f"{folder} is not a run folder: it has no {JOURNAL}")
    return _load(folder)


def _load(folder: Path) -> RunSummary:
    try:
        fields = json.loads(read_file(folder, SUMMARY))
        lines.check_format(fields["format"], folder)
        return msgspec.convert(fields, RunSummary)
    except (OSError, ValueError, KeyError, TypeError, msgspec.ValidationError) as error:
        if is_shortage(error):
            raise
    replay = Replay(folder).advance()
    changed = (folder / JOURNAL).stat().st_mtime
    fields = {"format": lines.FORMAT, "id": folder.name, "started": changed}
    fields |= msgspec.structs.asdict(start) if (start := replay.contents.start) else {}
    fields |= {
        "updated": changed,
        "ended": bool(replay.contents.end),
        "outcome": replay.contents.status(writer_is_alive=False),
    }
    return msgspec.convert(fields, RunSummary)


def load_all(root: Path, skipped: Callable[[str], None]) -> list[tuple[Path, RunSummary]]:
    """The runs in `root`, oldest first."""
    found = []
    for folder in filter(is_run, root.glob("*")):
        try:
            found.append((folder, _load(folder)))
        except FileNotFoundError:  # it has just been removed
            pass
        except TrackerError as error:
            if not isinstance(error.__cause__, FileNotFoundError):
                skipped(str(error))
    return sorted(found, key=lambda run: (run[1].started, run[1].id))


# MERGED from synopsis: synopsis: a run's params and last values, so that a search reads no journal. It is
# only a cache.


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


def load_synopsis(folder: Path, run: RunSummary, skipped: Callable[[str], None]) -> Synopsis:
    """The saved one if it is good, or else a new one from the journal."""
    saved, journal = _saved_synopsis(folder), os.stat(f"{folder}/{JOURNAL}")  # noqa: PTH116 (a search makes thousands)
    if saved and (saved.size == journal.st_size or _is_kept_fresh(saved, journal, run, folder)):
        return saved
    mark = lines.rewrite_mark(folder)
    return renew_synopsis(Replay(folder, skipped), mark)


def renew_synopsis(replay: Replay, mark: str) -> Synopsis:
    """Advances the replay, and saves the result if the folder takes it.

    `mark` is `rewrites.mark` from before the replay began.
    """
    journal = (replay.folder / JOURNAL).stat()  # first: it may grow while it is read
    replay.advance()
    values = series.last_step(replay), replay.contents.params, replay.summary()
    made = Synopsis(_VERSION, journal.st_size, journal.st_mtime, *values)
    with contextlib.suppress(OSError, UnicodeEncodeError, OverflowError):
        body = msgspec.msgpack.encode(made)
        replace_file(replay.folder / SYNOPSIS, _checksum(body) + body)
        if lines.rewrite_mark(replay.folder) != mark:  # the params may hold a secret that is masked by now
            (replay.folder / SYNOPSIS).unlink()
    return made


def _is_kept_fresh(saved: Synopsis, journal: os.stat_result, run: RunSummary, folder: Path) -> bool:
    return (
        SHORT_JOURNAL <= saved.size < journal.st_size
        and journal.st_mtime - saved.modified <= LONGEST_LAG
        and not run.ended
        and writer_is_alive(run, folder)
    )


def _saved_synopsis(folder: Path) -> Synopsis | None:
    try:
        data = read_file(folder, SYNOPSIS)
        found = _decode(data[4:]) if data[:4] == _checksum(data[4:]) else None
    except (OSError, msgspec.DecodeError):
        return None
    return found if found and found.version == _VERSION else None


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "little")
