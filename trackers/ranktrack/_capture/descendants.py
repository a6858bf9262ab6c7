"""Kills what a rank has started, when `abort_on` ends it. A loader's worker could otherwise keep its GPU."""

from __future__ import annotations

import contextlib
import os
import re

import psutil

_CLEANS_UP = re.compile(r"ranktrack[./]_(delivery|capture)|\.resource_tracker|torch_shm_manager")
"""These helpers hold no GPU, and end once they have delivered the run or freed shared memory."""


def kill_descendants(pid: int) -> None:
    """Kills the descendants of a process that is still alive, except the calling process and the helpers."""
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children():
            with contextlib.suppress(psutil.Error):
                if child.pid != os.getpid() and not _CLEANS_UP.search(" ".join(child.cmdline())):
                    kill_descendants(child.pid)
                    child.kill()
