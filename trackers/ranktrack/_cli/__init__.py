"""The `ranktrack` command. Its own work imports neither torch nor a vendor's SDK."""

from __future__ import annotations

from ranktrack._cli.arguments import ProgramReady, ranktrack


def main() -> None:
    try:
        ranktrack(prog_name="ranktrack")
    except ProgramReady as ready:
        run_program = ready.run_program
    run_program()  # out here, where click does not catch its exceptions
