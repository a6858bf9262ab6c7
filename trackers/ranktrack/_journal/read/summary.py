"""Reads the two small files that let a list or a search of thousands of runs open no journal.

run.json holds a `RunSummary`: the run's labels and status. The writer replaces it every few seconds, so its
age also shows whether that writer lives. The *synopsis* holds the params and the last values. The writer
renews it now and then, and so does any reader that finds it outdated. If either is lost, a replay of the
journal stands in.
"""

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

from ranktrack._journal import causes, diagnosis_files, lines, locks
from ranktrack._journal.layout import JOURNAL, SUMMARY, SYNOPSIS, WRITER_LOCK, is_run, replace_file
from ranktrack._journal.read import series
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.read.results import Results, results_of
from ranktrack._model.entries import RunSummary
from ranktrack._model.records import Status, TrackerError
from ranktrack._runtime.warnings import is_shortage

_PRESUMED_DEAD_AFTER = 60.0
"""Where no lock can tell, a writer counts as dead once run.json is this many seconds old."""
_LONGEST_LAG = 30.0
"""A live run's synopsis is still used when it is this many seconds older than the journal."""
_SHORT_JOURNAL = 1 << 16
"""A live run of fewer bytes is replayed instead. That is quick, and its params may still be arriving."""
_SYNOPSIS_VERSION = 2
_CHECKSUM_BYTES = 4


# run.json.


def load(folder: Path) -> RunSummary:
    """Returns a run's summary. Raises `TrackerError` if the folder is no run, or has a newer format."""
    if not is_run(folder):
        raise TrackerError(f"{folder} is not a run folder: it has no {JOURNAL}")
    return _load(folder)


def load_all(root: Path, skipped: Callable[[str], None]) -> list[tuple[Path, RunSummary]]:
    """Returns the runs in `root`, oldest first. `skipped` gets a message for each unreadable one."""
    found = []
    for folder in filter(is_run, root.glob("*")):
        try:
            found.append((folder, _load(folder)))
        except FileNotFoundError:  # The run has just been removed.
            pass
        except TrackerError as error:
            if not isinstance(error.__cause__, FileNotFoundError):
                skipped(str(error))
    return sorted(found, key=lambda pair: (pair[1].started, pair[1].id))


def _load(folder: Path) -> RunSummary:
    try:
        fields = json.loads(read_file(folder, SUMMARY))
        lines.check_format(fields["format"], folder)
        return msgspec.convert(fields, RunSummary)
    except (OSError, ValueError, KeyError, TypeError, msgspec.ValidationError) as error:
        if is_shortage(error):
            raise
    return _from_journal(folder)


def _from_journal(folder: Path) -> RunSummary:
    """Makes the summary again, since a dying node has left run.json empty, or the script has replaced it."""
    contents = Replay(folder).advance().contents
    modified = (folder / JOURNAL).stat().st_mtime
    fields = {"format": lines.FORMAT, "id": folder.name, "started": modified}
    if contents.start:
        fields |= msgspec.structs.asdict(contents.start)
    fields["updated"] = modified
    fields["ended"] = contents.end is not None
    fields["outcome"] = contents.status(writer_is_alive=False)
    return msgspec.convert(fields, RunSummary)


def read_file(folder: Path, name: str) -> bytes:
    """Reads a small file several times quicker than `Path.read_bytes`, which counts with many runs."""
    with io.FileIO(f"{folder}/{name}") as file:
        return file.readall()


def writer_is_alive(run: RunSummary, folder: Path) -> bool:
    """Returns whether the run is live: by its lock if that can tell, and else by the age of its files."""
    is_held = locks.is_held(folder / WRITER_LOCK)
    if is_held:
        return True
    # Some cluster file systems have no locks, or keep them to one host.
    can_lock_tell = is_held is not None and run.host == socket.gethostname()
    if run.ended or can_lock_tell:
        return False
    last_sign = max(run.updated, diagnosis_files.confirmed_alive_at(folder))
    return time.time() - last_sign < _PRESUMED_DEAD_AFTER


def status(run: RunSummary, folder: Path) -> Status:
    """Returns the run's status at this moment."""
    if run.ended:
        return run.outcome
    if writer_is_alive(run, folder):
        return "running"
    run = load(folder)  # The run may have ended well since `run` was loaded.
    if not run.ended and causes.names(folder):  # The writer could not know of these.
        return Replay(folder).advance().contents.status(writer_is_alive=False)
    return run.outcome


def duration(run: RunSummary, status: Status) -> float:
    """Returns the seconds from the run's start to its last sign of life."""
    end = time.time() if status == "running" else run.updated
    return max(0.0, end - run.started)


# The synopsis.


class Synopsis(msgspec.Struct, frozen=True, gc=False):
    """A run's params and last values. It is stored as MessagePack, which unlike JSON has NaN and infinity."""

    version: int
    size: int
    """The size of the journal that the synopsis was made from."""
    modified: float
    """When that journal had last been written."""
    last_step: int | None
    params: dict[str, Any]
    summary: dict[str, Any]
    packed_results: bytes
    """Most searches do not need these, and are spared their decoding."""

    @property
    def results(self) -> Results:
        return msgspec.msgpack.decode(self.packed_results, type=Results)


_decode_synopsis = msgspec.msgpack.Decoder(Synopsis).decode


def load_synopsis(folder: Path, run: RunSummary, skipped: Callable[[str], None]) -> Synopsis:
    """Returns the saved synopsis if that is recent enough, or else makes a new one from the journal."""
    saved = _saved_synopsis(folder)
    journal = os.stat(f"{folder}/{JOURNAL}")  # noqa: PTH116 (pathlib is slower, as for `read_file`.)
    if saved and (saved.size == journal.st_size or _is_kept_fresh(saved, journal, run, folder)):
        return saved
    mark = lines.rewrite_mark(folder)
    return renew_synopsis(Replay(folder, skipped), mark)


def renew_synopsis(replay: Replay, mark: str) -> Synopsis:
    """Advances the replay, makes its synopsis, and saves that if the folder can be written.

    `mark` is the `rewrite_mark` from before the replay began.
    """
    journal = (replay.folder / JOURNAL).stat()  # This comes first, since the journal may grow meanwhile.
    replay.advance()
    synopsis = Synopsis(
        version=_SYNOPSIS_VERSION,
        size=journal.st_size,
        modified=journal.st_mtime,
        last_step=series.last_step(replay),
        params=replay.contents.params,
        summary=replay.summary(),
        packed_results=msgspec.msgpack.encode(results_of(replay)),
    )
    with contextlib.suppress(OSError, UnicodeEncodeError, OverflowError):
        body = msgspec.msgpack.encode(synopsis)
        replace_file(replay.folder / SYNOPSIS, _checksum(body) + body)
        if lines.rewrite_mark(replay.folder) != mark:  # The params may hold a secret that has been masked.
            (replay.folder / SYNOPSIS).unlink()
    return synopsis


def _saved_synopsis(folder: Path) -> Synopsis | None:
    """Reads the file. Returns None if it is missing, damaged or of another version."""
    try:
        data = read_file(folder, SYNOPSIS)
        body = data[_CHECKSUM_BYTES:]
        if data[:_CHECKSUM_BYTES] != _checksum(body):
            return None
        found = _decode_synopsis(body)
    except (OSError, msgspec.DecodeError):
        return None
    return found if found.version == _SYNOPSIS_VERSION else None


def _is_kept_fresh(saved: Synopsis, journal: os.stat_result, run: RunSummary, folder: Path) -> bool:
    """Returns whether the synopsis lags only a little behind a live writer, which will renew it."""
    return (
        _SHORT_JOURNAL <= saved.size < journal.st_size
        and journal.st_mtime - saved.modified <= _LONGEST_LAG
        and not run.ended
        and writer_is_alive(run, folder)
    )


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(_CHECKSUM_BYTES, "little")
