"""`ranktrack show --follow`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.text import Text

from ranktrack._cli import charts, curves, pace, sections, terminal
from ranktrack._cli.report import Report
from ranktrack._cli.screen import FullScreen
from ranktrack._journal import following
from ranktrack._journal.lines import JournalReader

REFRESH = 1.0


def follow(folder: Path, patterns: Sequence[str], console: Console | None) -> tuple[Report, bool]:
    """The last report, and whether the user has quit before the end. Without a console it only waits."""
    return following.follow(folder, lambda place, journal: _watch(Report(place), journal, patterns, console))


def _watch(
    report: Report, journal: JournalReader, patterns: Sequence[str], console: Console | None
) -> tuple[Report, bool]:
    if console is None or report.overview.status != "running":
        while report.overview.status == "running":
            time.sleep(REFRESH)
            if not journal.is_in_place:
                break
            report.update()
        return report, False
    with FullScreen(console) as screen:
        began = time.monotonic()
        while report.overview.status == "running":
            screen.draw(view(report, patterns, *console.size, can_quit=screen.has_keyboard))
            if not screen.wait(max(REFRESH, 3 * (time.monotonic() - began))):  # a login node is shared
                return report, True
            if not journal.is_in_place:
                break
            began = time.monotonic()
            report.update()
    return report, False


def view(
    report: Report, patterns: Sequence[str], width: int, height: int, *, can_quit: bool
) -> RenderableType:
    """Room goes first to the findings and one row of curves, then to the table, and then to more curves."""
    head = [*report.overview.heading(width), _pace(report, width, can_quit)]
    if report.current:
        head += [Text(), *sections.findings(report, width, max(3, height // 5))]
    keys, plots = curves.shown(report.keys, patterns, report.own_keys), sections.plots(report, patterns)
    drawable = sections.drawable(plots)
    room = height - len(head) - 1
    for_charts = 1 + charts.LOWEST if drawable else 0
    # Where the table is cut, what is drawn stays in it.
    table = sections.metrics(report, keys, width, max(3, room - for_charts), first=list(plots))
    room -= len(table) + 1
    drawn = charts.Charts(drawable, room) if drawable and room >= charts.LOWEST else None
    return terminal.stacked([Group(*head), Group(*table), drawn])


def _pace(report: Report, width: int, can_quit: bool) -> Text:
    found, hint = pace.of(report.replay), "  q quits" * can_quit
    text = found.text(time.time()) if found else "no step yet"
    line = terminal.line(text + ", no open findings" * (not report.current))
    line.truncate(max(1, width - len(hint)), overflow="ellipsis", pad=True)
    return Text.assemble(line, (hint, "dim"))
