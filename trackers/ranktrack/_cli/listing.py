"""`ranktrack ls`."""

from __future__ import annotations

import json
import time
from pathlib import Path

from rich.text import Text

from ranktrack._cli import terminal
from ranktrack._cli.finding import no_runs
from ranktrack._cli.report import Overview
from ranktrack._journal import summary
from ranktrack._runtime import say

_NUMBERS = ("AGE", "TIME", "RANKS", "STEP")
_NARROWEST = 8


def ls(root: Path, as_json: bool) -> None:
    runs = [
        Overview(folder, run, summary.status(run, folder))
        for folder, run in summary.load_all(root, skipped=say)
    ]
    if as_json:
        print(json.dumps([run.as_json() for run in runs], indent=2))
    elif runs:
        _print([_cells(run) for run in runs])
    else:
        say(no_runs(root))


def _cells(overview: Overview) -> dict[str, Text]:
    run, is_live = overview.run, overview.status == "running"
    return {
        "RUN": terminal.line(overview.folder.name),
        "PROJECT": terminal.line(run.project or "-"),
        "NAME": terminal.line(run.name or "-"),
        "STATUS": overview.status_text(),
        "AGE": Text(terminal.span(time.time() - run.started, units=1)),
        "TIME": Text(terminal.span(overview.duration)),
        "RANKS": terminal.line(run.world_size),
        "STEP": terminal.line("-" if run.last_step is None else run.last_step),
        "UNSENT": terminal.line(",".join(overview.unsent) or "-", "dim" if is_live else ""),
    }


def _print(rows: list[dict[str, Text]]) -> None:
    console = terminal.console()
    unused = [name for name in ("PROJECT", "NAME") if all(row[name].plain == "-" for row in rows)]
    rows = [{name: Text(name, "bold") for name in rows[0] if name not in unused}, *rows]
    widths = {name: max(row[name].cell_len for row in rows) for name in rows[0]}
    gap = _squeeze(widths, console.width) if console.is_terminal else 2
    for text in terminal.aligned(rows, widths, gap, _NUMBERS):
        console.print(text, soft_wrap=True)


def _squeeze(widths: dict[str, int], room: int) -> int:
    """Narrows the columns, and returns the gap between them. Names go last: they tell runs apart."""

    def excess(gap: int) -> int:
        return max(0, sum(widths.values()) + gap * (len(widths) - 1) - room)

    if excess(2):
        widths.pop("PROJECT", None)
    gap = 1 if excess(2) else 2
    for name in ("UNSENT", "NAME"):
        if name in widths:
            widths[name] = max(widths[name] - excess(gap), min(widths[name], _NARROWEST))
    return gap
