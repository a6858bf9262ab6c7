"""The `ranktrack` command. Its own work imports neither torch nor a vendor's SDK."""

from __future__ import annotations

from ranktrack._cli.commands import Launch, ranktrack


def main() -> None:
    try:
        ranktrack(prog_name="ranktrack")
    except Launch as launch:
        run_program = launch.run_program
    run_program()  # out here, where click does not catch its exceptions
