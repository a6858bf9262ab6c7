"""Sees what has become of a frozen rank: one that is stopped or holds the GIL, and so cannot say.

Each rank keeps a *beacon*, which is a file in memory with the time of its last sign of life. On a signal,
`faulthandler` appends the rank's stacks to that file. A neighbour on the same node reads both through /proc.

`faulthandler` needs no GIL, but is safe only while no Python code runs. So the neighbour signals only a
process whose beacon is stale. It signals the observer's thread, since a system call of the training thread
would be cut short.

Rank 0 asks for an inspection of any rank that falls silent. While it is frozen itself, `watchdog.py` does.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import re
import signal
import struct
import threading
import time
from pathlib import Path

import psutil

from ranktrack._capture.liveness import is_alive, own_process
from ranktrack._capture.stacks import Frame
from ranktrack._diagnosis.evidence.locations import Locator
from ranktrack._model.evidence import Beacon, Inspection
from ranktrack._runtime import timeouts

MOST_INSPECTIONS = 8
"""If more ranks than this are silent, none is inspected, since the network is the likelier cause."""
_SIGNAL = signal.SIGURG
"""This signal is ignored by default, so it cannot end a process."""
_TIMESTAMP = struct.Struct("d")
_STALE_AFTER = 2.5
"""A beacon that has not been refreshed for this many seconds shows that no Python thread runs."""
_DUMPED_THREAD = re.compile(r"^(?:Current t|T)hread 0x([0-9a-f]+).*\n((?:  .*\n)*)", re.MULTILINE)
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')

_descriptors: dict[int, int | None] = {}
"""This holds the beacon's file by process id, since a forked child needs its own. The files stay open."""


def make_beacon(training_thread: int) -> Beacon:
    """Returns this rank's beacon. Call it on the observer's thread, which is the one to be signalled."""
    pid = os.getpid()
    if pid not in _descriptors:
        _descriptors[pid] = _open_beacon_file()
    return Beacon(own_process(), _descriptors[pid], threading.get_native_id(), training_thread)


def refresh_beacon(beacon: Beacon) -> None:
    """Shows the neighbours that Python code still runs in this process."""
    if beacon.descriptor is not None:
        os.pwrite(beacon.descriptor, _TIMESTAMP.pack(time.monotonic()), 0)


def inspect(rank: int, beacon: Beacon, locator: Locator) -> Inspection | None:
    """Looks into another rank's process. It returns None if nothing can be seen from here."""
    alive = is_alive(beacon.process)
    if alive is None:
        return None
    if not alive:
        return Inspection(rank, "dead")
    with contextlib.suppress(OSError, psutil.Error, struct.error):
        _, pid = beacon.process
        if psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return Inspection(rank, "stopped")
        with Path(f"/proc/{pid}/fd/{beacon.descriptor}").open("rb", buffering=0) as file:
            (refreshed,) = _TIMESTAMP.unpack(file.read(_TIMESTAMP.size))
            if time.monotonic() - refreshed < _STALE_AFTER:
                return Inspection(rank, "well")
        stacks = stacks_in(dump_stacks(pid, beacon.descriptor, beacon.observer_thread))
        return Inspection(rank, "blocked", locator.locate_frozen(pid, stacks, beacon.training_thread))
    return None


def dump_stacks(pid: int, descriptor: int | None, observer_thread: int, *, wakes: bool = False) -> str:
    """Returns `faulthandler`'s dump of a frozen process. With `wakes`, a stopped one runs for that moment."""
    if not Path(f"/proc/{pid}/task/{observer_thread}").exists():
        return ""
    with Path(f"/proc/{pid}/fd/{descriptor}").open("rb", buffering=0) as file:
        file.seek(0, os.SEEK_END)
        os.kill(observer_thread, _SIGNAL)  # Linux prefers the thread whose id is given.
        if wakes:
            os.kill(pid, signal.SIGCONT)
        time.sleep(timeouts.OBSERVER_STACK_DUMP)
        if wakes:
            os.kill(pid, signal.SIGSTOP)
        return file.read().decode(errors="replace")


def _open_beacon_file() -> int | None:
    """Returns the file's descriptor; or None without Linux's /proc, or if the program uses the signal."""
    try:
        status = Path("/proc/self/status").read_text()
        caught_signals = int(status.partition("SigCgt:")[2].split()[0], 16)
        is_caught = caught_signals & (1 << (_SIGNAL - 1))
        is_caught_by_us = any(_descriptors.values())  # A forked child inherits its parent's handler.
        if is_caught and not is_caught_by_us:
            return None
        descriptor = os.memfd_create("ranktrack-beacon")
        os.write(descriptor, _TIMESTAMP.pack(time.monotonic()))
        faulthandler.register(_SIGNAL, descriptor, all_threads=True)
    except (OSError, IndexError, AttributeError):
        return None
    return descriptor


def stacks_in(dump: str) -> dict[int, list[Frame]]:
    """Parses each thread's frames out of `faulthandler`'s dump, which lists the oldest thread last."""
    stacks = {}
    for thread, stack in _DUMPED_THREAD.findall(dump):
        stacks[int(thread, 16)] = [
            (_unescaped(file), int(line), _unescaped(function))
            for file, line, function in _DUMPED_FRAME.findall(stack)
        ]
    return stacks


def _unescaped(text: str) -> str:
    """Restores the characters that `faulthandler` has escaped, since it writes only ASCII."""
    return text.encode().decode("unicode_escape", errors="replace")
