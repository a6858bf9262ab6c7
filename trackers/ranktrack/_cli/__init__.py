"""The `ranktrack` command. It reads run folders, and imports neither torch nor a vendor's SDK."""

from __future__ import annotations

import io
import signal
import sys

from ranktrack._cli.commands import ranktrack


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # under `| head`, end as quietly as `cat` does
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    ranktrack(prog_name="ranktrack")
