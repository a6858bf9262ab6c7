"""The `ranktrack` command. Its own work imports neither torch nor a vendor's SDK.

- `arguments.py` has each command's arguments and help, and imports its work only when it is called.
- `commands/` has that work, in one file for each command.
- `runs.py` and `curves.py` read what the commands need to know of a run and of its metrics.
- `render/` turns that into text for the terminal, and `report/` into a page.
"""

from __future__ import annotations

from ranktrack._cli.arguments import ProgramReady, ranktrack


def main() -> None:
    try:
        ranktrack(prog_name="ranktrack")  # It always raises: SystemExit, except for `ranktrack run`.
    except ProgramReady as ready:
        run_program = ready.run_program
    run_program()  # The user's script runs out here, where click does not catch its exceptions.
