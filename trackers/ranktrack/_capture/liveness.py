"""Tells for certain whether another rank's process is alive, if it runs on the same node as this one."""

from __future__ import annotations

import functools
import os
from pathlib import Path

import psutil

from ranktrack._model.evidence import ProcessId


def own_process() -> ProcessId:
    """Returns the name by which other ranks can ask about this process."""
    return _space(), os.getpid()


def is_alive(process: ProcessId) -> bool | None:
    """Returns whether the process is alive, or None if that cannot be seen from here."""
    space, pid = process
    if space is None or space != _space():
        return None
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except (psutil.Error, OSError):
        return None


@functools.cache
def _space() -> str | None:
    """Names this kernel's boot and PID namespace, within which a process id means one process.

    The host name would not do, since containers with separate process ids can share one.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return boot + str(Path("/proc/self/ns/pid").readlink())
    except OSError:
        return None
