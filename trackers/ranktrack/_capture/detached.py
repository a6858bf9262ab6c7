"""Starts the small processes that must outlive the program: the console's `tee.py`, and the sentinel."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Sequence

IGNORE_SIGNALS = "trap '' HUP INT QUIT TERM USR1 USR2"
"""With this command, a shell and what it starts survive the signals that Slurm sends to a whole job."""


def start(script: str, arguments: Sequence[object], descriptors: Sequence[int]) -> None:
    """Runs a script with the standard library alone. It takes a few milliseconds, and may raise `OSError`.

    The process is no child of this one, and has a session of its own. So the program's `wait` does not meet
    it, and neither does a kill of the process group. It inherits only `descriptors`.
    """
    python = [sys.executable, "-I", "-S", script, *map(str, arguments)]
    subprocess.run(
        ["/bin/sh", "-c", f'{IGNORE_SIGNALS}; "$@" &', "sh", *python],
        pass_fds=descriptors,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
        check=False,
    )
