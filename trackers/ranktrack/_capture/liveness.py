"""Tells for certain whether another rank's process is alive, if it runs beside this one."""

from __future__ import annotations

import functools
import os
from pathlib import Path

import psutil

from ranktrack._model.evidence import ProcessId


@functools.cache
def _space() -> str | None:
    """Within which a process id means one process. Host names do not tell: containers can share one."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + str(Path("/proc/self/ns/pid").readlink())
    except OSError:
        return None


def own_process() -> ProcessId:
    return _space(), os.getpid()


def is_alive(process: ProcessId) -> bool | None:
    """None if it runs elsewhere."""
    space, pid = process
    if space is None or space != _space():
        return None
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except (psutil.Error, OSError):
        return None
