"""ranks.json: the latest state of every rank, for `why` and `ranks`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

import msgspec

from ranktrack._journal import masking
from ranktrack._journal.layout import RANKS, STALLS, replace_file
from ranktrack._model.entries import FindingEntry, RunSummary
from ranktrack._model.evidence import RankState
from ranktrack._model.secrets import process_masker
from ranktrack._runtime.threads import start_thread, wait_until
from ranktrack._runtime.warnings import Warnings

_LONGEST_WAIT = 0.5


class RankSnapshot(msgspec.Struct, frozen=True):
    time: float
    world_size: int
    states: list[RankState]
    """Of those that have joined, in order."""


class RanksFile:
    """Writes on a thread of its own, since the disk may be frozen. One thread calls it."""

    def __init__(self, warn: Warnings) -> None:
        self._warn = warn
        self._is_writing: Callable[[], bool] = lambda: False

    def save(self, folder: Path, ranks: RankSnapshot, *, wait: bool) -> None:
        def write() -> None:
            with contextlib.suppress(OSError):  # the journal reports a folder that is full or gone
                replace_file(folder / RANKS, masking.mask_lines(data, process_masker.known))

        def is_done() -> bool:
            return wait_until(lambda: not self._is_writing(), _LONGEST_WAIT * wait)

        if is_done():
            data = msgspec.json.encode(ranks)
            self._is_writing = start_thread("ranks", write, self._warn).is_alive
            is_done()


def read_ranks(folder: Path) -> RankSnapshot | None:
    """None for a run without diagnosis, and in a run's first second."""
    try:
        return msgspec.json.decode((folder / RANKS).read_bytes(), type=RankSnapshot)
    except (OSError, msgspec.DecodeError):
        return None


# MERGED from deputy_file: The findings that another rank leaves in the run folder while rank 0, which has
# the journal, is frozen.


def append_stall(folder: Path, entry: FindingEntry) -> None:
    line = msgspec.json.encode(masking.mask_labels(entry))
    with (folder / STALLS).open("ab") as file:
        file.write(b"\n" + line)  # a torn line before it then spoils nothing


def confirm_alive(folder: Path) -> None:
    """Tells readers on other hosts that the run is live, though its writer's heartbeat has stopped."""
    with contextlib.suppress(OSError):
        os.utime(folder / STALLS)


def confirmed_alive_at(folder: Path) -> float:
    try:
        return (folder / STALLS).stat().st_mtime
    except OSError:
        return 0


def read_stalls(folder: Path) -> list[FindingEntry]:
    found = []
    with contextlib.suppress(OSError):
        for line in (folder / STALLS).read_bytes().splitlines():
            with contextlib.suppress(msgspec.DecodeError):
                found.append(msgspec.json.decode(line, type=FindingEntry))
    return found


def read_last_stall(folder: Path) -> FindingEntry | None:
    """The latest."""
    return next(reversed(read_stalls(folder)), None)


def stalled_since(run: RunSummary, folder: Path) -> float | None:
    """For a live run. It reads no journal."""
    entry = read_last_stall(folder)
    return entry.began if entry and not entry.resolved and entry.time > run.updated else run.stalled_since
