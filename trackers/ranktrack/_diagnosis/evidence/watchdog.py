"""Lets a process on the same node see where a rank is that holds the GIL, and so cannot say.

The rank keeps a heartbeat in a file in memory, and has `faulthandler` write its stacks there on a signal.
That needs no GIL, and is safe only while no Python code runs. So the neighbour signals only a process whose
heartbeat has stopped, and only its observer thread: a system call of the training thread would be cut short.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import re
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil
from msgspec.structs import replace

from ranktrack._capture.liveness import is_alive, own_process
from ranktrack._capture.stacks import Frame
from ranktrack._diagnosis.findings import FindingRegistry
from ranktrack._diagnosis.rules.stalls import StallRule
from ranktrack._journal import diagnosis_files
from ranktrack._journal.layout import SUMMARY
from ranktrack._journal.read import summary
from ranktrack._model.entries import FindingEntry
from ranktrack._model.evidence import Beacon, Heartbeat, Inspection, Location, RankState, WatchdogRequest
from ranktrack._runtime.warnings import say
from ranktrack._transport import wire
from ranktrack._transport.outbox import Outbox

_SIGNAL = signal.SIGURG  # ignored by default, so it cannot end a process
_HEARTBEAT = struct.Struct("d")
_STALE = 2.5
_DUMP_TIME = 0.1
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


_descriptors: dict[int, int | None] = {}
"""By process id, since a forked child needs its own. They are never closed."""


def make_beacon(training_thread: int) -> Beacon:
    """On the thread that will call `beat`."""
    if os.getpid() not in _descriptors:
        _descriptors[os.getpid()] = _listen()
    return Beacon(own_process(), _descriptors[os.getpid()], threading.get_native_id(), training_thread)


def _listen() -> int | None:
    """None without Linux's /proc, or if the signal has another use."""
    try:
        status = Path("/proc/self/status").read_text()
        is_caught = int(status.partition("SigCgt:")[2].split()[0], 16) >> (_SIGNAL - 1) & 1
        if is_caught and not any(_descriptors.values()):
            return None
        descriptor = os.memfd_create("ranktrack-beacon")
        os.write(descriptor, _HEARTBEAT.pack(time.monotonic()))
        faulthandler.register(_SIGNAL, descriptor, all_threads=True)
    except (OSError, IndexError, AttributeError):
        return None
    return descriptor


def beat(beacon: Beacon) -> None:
    if beacon.descriptor is not None:
        os.pwrite(beacon.descriptor, _HEARTBEAT.pack(time.monotonic()), 0)


def inspect(rank: int, beacon: Beacon, locate: Callable[[Sequence[Frame]], Location]) -> Inspection | None:
    """None if nothing can be seen from here."""
    alive = is_alive(beacon.process)
    if not alive:
        return None if alive is None else Inspection(rank, "dead")
    with contextlib.suppress(OSError, psutil.Error, struct.error):
        process = psutil.Process(beacon.process[1])
        if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return Inspection(rank, "stopped")
        with Path(f"/proc/{process.pid}/fd/{beacon.descriptor}").open("rb", buffering=0) as file:
            if time.monotonic() - _HEARTBEAT.unpack(file.read(_HEARTBEAT.size))[0] < _STALE:
                return Inspection(rank, "well")
            frames = []
            if Path(f"/proc/{process.pid}/task/{beacon.observer_thread}").exists():
                file.seek(0, os.SEEK_END)
                os.kill(beacon.observer_thread, _SIGNAL)  # Linux prefers the thread whose id is given
                time.sleep(_DUMP_TIME)
                frames = _frames_in(file.read().decode(errors="replace"), beacon.training_thread)
            return Inspection(rank, "blocked", locate(frames) if frames else None)
    return None


def _frames_in(dump: str, thread: int) -> list[Frame]:
    stack = dump.partition(f"hread 0x{thread:016x}")[2].partition("\n\n")[0]
    return [(_unescaped(file), int(line), _unescaped(name)) for file, line, name in _FRAME.findall(stack)]


def _unescaped(text: str) -> str:
    """faulthandler writes ASCII."""
    return text.encode().decode("unicode_escape", errors="replace")


# MERGED from deputy: Rank 1's watch over rank 0, which cannot report its own stall while it is stopped or
# holds the GIL.


class Watchdog:
    """Prints the finding, and leaves it in the run folder if it can. Only the observer calls it."""

    def __init__(
        self,
        order: WatchdogRequest,
        world_size: int,
        outbox: Outbox,
        locate: Callable[[Sequence[Frame]], Location],
    ) -> None:
        self._order = order
        self._outbox = outbox
        self._locate = locate
        self._folder = Path(os.fsdecode(order.folder))
        self._silent_after = wire.silent_after(world_size)
        self._stalls = StallRule()
        self._book = FindingRegistry()
        self._confirmed = outbox.confirmed
        self._heard = time.monotonic()
        self._updated = self._heard
        self._inspection: Inspection | None = None

    def update(self, pulse: Heartbeat) -> list[FindingEntry]:
        """Returns what to send rank 0, which resolves it if it ever comes back."""
        now = time.monotonic()
        before = self._updated
        self._updated = now
        if self._outbox.confirmed != self._confirmed or now - before > self._silent_after:
            self._confirmed = self._outbox.confirmed
            self._heard = now
            self._inspection = None
        if not self._is_frozen(now - self._heard):
            self._stalls.resolve(time.time())
            return []
        last = replace(pulse, idle=0, is_waiting=False)
        frozen = RankState(0, self._order.host, last, now - self._heard, True, self._inspection)
        entries = []
        for report in self._stalls.update(
            [frozen, RankState(1, socket.gethostname(), pulse)], 2, time.time()
        ):
            if report.finding.ranks == (0,) and not report.finding.resolved:
                entry, is_to_print = self._book.enter(report, time.time())
                if is_to_print:
                    say(entry.text)
                with contextlib.suppress(OSError):  # the folder may be on another node's disk
                    diagnosis_files.append_stall(self._folder, entry)
                entries.append(entry)
        if self._stalls.current and not (self._inspection and self._inspection.state == "dead"):
            diagnosis_files.confirm_alive(self._folder)
        return entries

    def _is_frozen(self, silence: float) -> bool:
        """Silence alone may mean that this rank, or the store, is cut off."""
        if silence <= self._silent_after:
            return False
        if not (self._inspection and self._inspection.location):
            self._inspection = inspect(0, self._order.beacon, self._locate)
        if self._inspection:
            return self._inspection.state != "well"
        with contextlib.suppress(OSError):
            return time.time() - (self._folder / SUMMARY).stat().st_mtime > 2 * summary.HEARTBEAT
        return True
