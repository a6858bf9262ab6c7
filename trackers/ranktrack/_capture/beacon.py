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
import struct
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from ranktrack._capture.frames import Frame
from ranktrack._capture.liveness import is_alive, own_process
from ranktrack._model.evidence import Beacon, Inspection, Location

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
    if not (alive := is_alive(beacon.process)):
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
