"""Writes and reads the two files that diagnosis keeps beside the journal.

ranks.json has the latest state of every rank, for `ranktrack why` and `ranktrack ranks`. It is replaced
every few seconds, since a history of those states would swamp the journal.

stalls.jsonl has the findings that the watchdog, another rank, makes while rank 0 is frozen. Only rank 0 may
write the journal, so they need a file of their own.
"""

from __future__ import annotations

import contextlib
import os
import threading
from pathlib import Path

import msgspec

from ranktrack._journal import masking
from ranktrack._journal.layout import RANKS, STALLS, replace_file
from ranktrack._model.entries import FindingEntry, RunSummary
from ranktrack._model.evidence import RankState
from ranktrack._model.secrets import process_masker
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import start_thread, wait_until
from ranktrack._runtime.warnings import Warnings


class RankSnapshot(msgspec.Struct, frozen=True):
    """The contents of ranks.json."""

    time: float
    world_size: int
    states: list[RankState]
    """The states of the ranks that have joined, in order."""


class RanksFile:
    """Replaces ranks.json, on a thread of its own, since the disk may be frozen. One thread calls it."""

    def __init__(self, warn: Warnings) -> None:
        self._warn = warn
        self._thread: threading.Thread | None = None

    def save(self, folder: Path, ranks: RankSnapshot, *, wait: bool) -> None:
        """Begins a write, unless the last one is still going on. With `wait`, it waits briefly for both."""
        timeout = timeouts.JOURNAL_RANKS_WRITE if wait else 0.0
        if not wait_until(self._is_idle, timeout):
            return
        data = msgspec.json.encode(ranks)

        def write() -> None:
            with contextlib.suppress(OSError):  # The journal's writer reports a folder that is full or gone.
                replace_file(folder / RANKS, masking.mask_lines(data, process_masker.known))

        self._thread = start_thread("ranks", write, self._warn)
        wait_until(self._is_idle, timeout)

    def _is_idle(self) -> bool:
        return self._thread is None or not self._thread.is_alive()


def read_ranks(folder: Path) -> RankSnapshot | None:
    """Reads ranks.json. Returns None for a run without diagnosis, and in a run's first second."""
    try:
        return msgspec.json.decode((folder / RANKS).read_bytes(), type=RankSnapshot)
    except (OSError, msgspec.DecodeError):
        return None


def append_stall(folder: Path, entry: FindingEntry) -> None:
    """Adds one of the watchdog's findings to stalls.jsonl."""
    line = msgspec.json.encode(masking.mask_labels(entry))
    with (folder / STALLS).open("ab") as file:
        file.write(b"\n" + line)  # The newline comes first, so that a torn line before it spoils nothing.


def read_stalls(folder: Path) -> list[FindingEntry]:
    """Returns all of the watchdog's findings, oldest first."""
    found = []
    with contextlib.suppress(OSError):
        for line in (folder / STALLS).read_bytes().splitlines():
            with contextlib.suppress(msgspec.DecodeError):
                found.append(msgspec.json.decode(line, type=FindingEntry))
    return found


def read_last_stall(folder: Path) -> FindingEntry | None:
    stalls = read_stalls(folder)
    return stalls[-1] if stalls else None


def stalled_since(run: RunSummary, folder: Path) -> float | None:
    """Returns when a live run's present stall began, if it has one. It reads no journal."""
    entry = read_last_stall(folder)
    if entry and not entry.resolved and entry.time > run.updated:
        return entry.began
    return run.stalled_since


def confirm_alive(folder: Path) -> None:
    """Shows readers on other hosts that the run is live, although rank 0 has stopped replacing run.json."""
    with contextlib.suppress(OSError):
        os.utime(folder / STALLS)


def confirmed_alive_at(folder: Path) -> float:
    """Returns when the watchdog last confirmed that the run is live, or 0 if it never did."""
    try:
        return (folder / STALLS).stat().st_mtime
    except OSError:
        return 0
