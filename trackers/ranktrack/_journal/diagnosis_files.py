"""Writes and reads the files that diagnosis keeps beside the journal.

ranks.json has the latest state of every rank, for `ranktrack why` and `ranktrack ranks`. It is replaced
every few seconds, since a history of those states would swamp the journal.

stalls.jsonl has the findings that the watchdog, another rank, makes while rank 0 is frozen. Only rank 0 may
write the journal, so they need a file of their own.

The ranks' curves and history are written from here too. `rank_curves` and `rank_history` have their formats.
"""

from __future__ import annotations

import contextlib
import math
import os
import struct
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from ranktrack._journal import masking
from ranktrack._journal.layout import RANK_CURVES, RANKS, STALLS, replace_file
from ranktrack._journal.rank_curves import CurveAppender, CurveFile
from ranktrack._journal.rank_history import RankHistory
from ranktrack._model.entries import FindingEntry, RunSummary
from ranktrack._model.evidence import RankState
from ranktrack._model.secrets import process_masker
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import Loop, drain
from ranktrack._runtime.warnings import Warnings

_MOST_WAITING_SAVES = 1000
"""While the disk is frozen, the curves' rows of so many saves wait, which is most of an hour."""
_MOST_REFUSED_BYTES = 4 << 20
"""While the disk is full, so much of each file's rows waits. Later ones are dropped."""
_IDLE_SECONDS = 120.0
"""The thread ends if it gets nothing for this long, as when its tracker has been replaced."""
_LATEST = struct.Struct("<4d")


class LatestStep(NamedTuple):
    """One rank's latest optimizer step. What is not known is None."""

    step: int | None = None
    loss: float | None = None
    seconds: float | None = None


class WatchedSteps(msgspec.Struct, frozen=True, kw_only=True):
    """What has been seen of the optimizers' steps in one attempt. A count is the highest of any optimizer."""

    steps: int
    loss_ranks: int
    loss_steps: int
    gradient_ranks: int
    gradient_steps: int
    """So many ranks have had a loss or a gradient, and so many steps have had one on some rank."""
    had_nonfinite_loss: bool
    began: int
    optimizer: int
    """These two name the `CurveFile` of the first optimizer that is still in use."""
    latest: bytes
    """For each rank, this has four float64 of that optimizer's latest step.

    They are its number, 1 if it had a loss, that loss, and its seconds. They are NaN if there was none.
    """

    @property
    def world_size(self) -> int:
        return len(self.latest) // _LATEST.size

    def latest_of(self, rank: int) -> LatestStep:
        step, has_loss, loss, seconds = _LATEST.unpack_from(self.latest, rank * _LATEST.size)
        if math.isnan(step):
            return LatestStep()
        return LatestStep(int(step), loss if has_loss else None, None if math.isnan(seconds) else seconds)


class RankSnapshot(msgspec.Struct, frozen=True):
    """The contents of ranks.json."""

    time: float
    world_size: int
    states: list[RankState]
    """The states of the ranks that have joined, in order."""
    watched: WatchedSteps | None = None
    """It is None if no optimizer step has been seen."""
    equal_replicas_step: int = 0
    equal_check_same: int = 0
    """DDP's replicas were last equal at this optimizer step, and so many calls of `check_same` have been."""


class DiagnosisWriter:
    """Writes one attempt's ranks.json and curves, on a thread of its own, since the disk may be frozen.

    One thread calls it. Errors of the disk are left to the journal's writer to report.
    """

    def __init__(self, warn: Warnings) -> None:
        self._warn = warn
        self._loop: Loop | None = None
        self._history = RankHistory()

        # These fields hold what the caller has handed over.
        self._folder = Path()
        self._snapshots: deque[tuple[bytes, bytes]] = deque(maxlen=1)
        self._rows: deque[list[tuple[CurveFile, bytes]]] = deque(maxlen=_MOST_WAITING_SAVES)
        self._ends_at = 0.0

        # Only the writing thread touches these.
        self._appenders: dict[CurveFile, CurveAppender] = {}
        self._unwritten: dict[CurveFile, bytes] = defaultdict(bytes)

    def save(
        self,
        folder: Path,
        rows: Iterable[tuple[CurveFile, bytes]],
        ranks: RankSnapshot | None,
        *,
        is_last: bool = False,
    ) -> None:
        """Has the rows appended, and ranks.json replaced if there is a snapshot. It does not wait."""
        self._folder = folder
        self._rows.append(list(rows))
        if ranks:
            self._snapshots.append((msgspec.json.encode(ranks), self._history.add(ranks.states, ranks.time)))
        self._ends_at = 0.0 if is_last else time.monotonic() + _IDLE_SECONDS
        if self._loop and self._loop.has_thread:
            self._loop.wake()
        else:  # The thread then stays, since Python 3.12 would start none for the last save, at exit.
            self._loop = Loop("ranks", self._write, self._warn)
            self._loop.start()

    def wait(self) -> None:
        """Waits briefly until the last save is written."""
        loop = self._loop
        if loop:
            loop.wait_until(lambda: loop.has_ended, timeouts.JOURNAL_RANKS_WRITE)

    def _write(self) -> float | None:
        is_last = time.monotonic() >= self._ends_at
        snapshots = drain(self._snapshots)
        for rows in drain(self._rows):
            for file, data in rows:
                if len(self._unwritten[file]) < _MOST_REFUSED_BYTES:
                    self._unwritten[file] += data
        for file, data in self._unwritten.items():
            with contextlib.suppress(OSError):
                self._appenders.setdefault(file, CurveAppender(file)).append(self._folder, data)
                self._unwritten[file] = b""
        for data, history in snapshots:
            with contextlib.suppress(OSError):
                replace_file(self._folder / RANKS, masking.mask_lines(data, process_masker.known))
                (self._folder / RANK_CURVES).mkdir(exist_ok=True)
                replace_file(self._folder / self._history.name, history)
        if not is_last:
            return _IDLE_SECONDS
        for appender in self._appenders.values():
            appender.close()
        return None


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
