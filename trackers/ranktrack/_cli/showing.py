"""`ranktrack show`."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.columns import Columns
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from ranktrack._cli import curves, pictures, terminal, verdicts
from ranktrack._cli.charts import Charts, Plots
from ranktrack._cli.report import Report
from ranktrack._delivery.uploads import sync_command
from ranktrack._journal import lines, summary
from ranktrack._model.entries import ConsoleEntry
from ranktrack._model.text import printable
from ranktrack._runtime import Warnings

MOST_ROWS = 50
_FINDING_LINES = 8
_REFRESH = 1.0


def show(folder: Path, patterns: Sequence[str], *, follow: bool, as_json: bool, plot: Path | None) -> None:
    report, console = Report(folder), terminal.console()
    if follow:
        _follow(report, patterns, Console(quiet=True) if as_json else console)
    curves.require_matches(report.keys, patterns)
    if as_json:
        terminal.print_json(_as_json(report, patterns))
    else:
        head, params = Group(*report.overview.heading()), _params(report)
        console.print(terminal.stacked([head, params, _metrics(report, patterns), _charts(report, patterns)]))
        for index, text in enumerate(_tail(report, console.width)):
            console.print(Text("\n" * (not index)) + text, soft_wrap=True)  # a path or link must stay whole
    if plot:
        pictures.save(plot, _plots(report, patterns), [report.overview.label])


def log(folder: Path, follow: bool) -> None:
    offset, warn = 0, Warnings()
    while True:
        # First, or the end is missed.
        goes_on = follow and summary.status(summary.load(folder), folder) == "running"
        for entry, _, end in lines.read(folder, offset, warn, with_points=False):
            offset = end
            if isinstance(entry, ConsoleEntry):
                sys.stdout.write(printable(entry.text))
        sys.stdout.flush()
        if not goes_on:
            return
        time.sleep(_REFRESH / 4)


def more(keys: Sequence[str]) -> list[Text]:
    left = len(keys) - MOST_ROWS
    return [Text(f"and {left} more: choose with --metric", "dim")] if left > 0 else []


def _follow(report: Report, patterns: Sequence[str], console: Console) -> None:
    if report.overview.status != "running":
        return
    with Live(console=console, screen=True, auto_refresh=False, redirect_stdout=False) as live:
        while report.overview.status == "running":
            began = time.monotonic()
            if console.is_terminal and not console.quiet:
                found = _findings(report, console.width)
                head = Group(*report.overview.heading()), Group(*found) if found else None
                parts = *head, _metrics(report, patterns), _charts(report, patterns)
                live.update(terminal.stacked(parts), refresh=True)
            time.sleep(max(_REFRESH, 3 * (time.monotonic() - began)))  # a login node is shared
            report.update()


def _findings(report: Report, width: int) -> list[Text]:
    if not report.findings:
        return []
    title = Text.assemble(("FINDINGS", "bold"), ("  `ranktrack why` has the evidence", "dim"))
    return [title, *verdicts.listed(report, width, _FINDING_LINES, in_full=False)]


def _params(report: Report) -> RenderableType | None:
    cells = [
        Text.assemble(terminal.line(f"{name}=", "dim"), terminal.line(value, limit=60))
        for name, value in sorted(report.params.items())
    ]
    return Group(Text("PARAMS", "bold"), Columns(cells, padding=(0, 2))) if cells else None


def _metrics(report: Report, patterns: Sequence[str]) -> RenderableType:
    keys = curves.shown(report.keys, patterns)
    if not keys:
        return Text("no metrics yet" if report.overview.status == "running" else "no metrics", "dim")
    table = terminal.table("METRIC", "LAST", "STEP", "MIN", "MAX", "BEST", "STEP")
    for key, curve in report.curves(keys[:MOST_ROWS]).items():
        last, low, high, best = (
            terminal.number(found.value) if found else "-"
            for found in (curve.last, curve.min, curve.max, curve.best)
        )
        at_last, at_best = (
            Text(str(found.step) if found else "-", "dim") for found in (curve.last, curve.best)
        )
        table.add_row(terminal.line(key), last, at_last, low, high, best, at_best)
    return Group(table, *more(keys))


def _plots(report: Report, patterns: Sequence[str]) -> Plots:
    keys = curves.plotted(curves.shown(report.keys, patterns), patterns)
    return {key: {0: curve} for key, curve in report.curves(keys).items()}


def _charts(report: Report, patterns: Sequence[str]) -> Charts | None:
    plots = {key: of_runs for key, of_runs in _plots(report, patterns).items() if of_runs[0].count > 1}
    return Charts(plots) if plots else None


def _tail(report: Report, columns: int) -> Iterator[Text]:
    """The ending comes last, where a terminal leaves it in sight."""
    overview = report.overview
    kinds = {"artifact": report.artifacts, "image": report.last_images}
    width = min(30, max(map(len, (*report.artifacts, *report.last_images)), default=0))
    rows = [
        (kind, f"{name:{width}}  {path.relative_to(report.folder)}")
        for kind, paths in kinds.items()
        for name, path in paths.items()
    ]
    if len(rows) > MOST_ROWS:
        rows[:-MOST_ROWS] = [("files", f"{len(rows) - MOST_ROWS} earlier ones are listed by --json")]
    rows = [("folder", _short(report.folder)), *rows, *overview.links.items()]
    if overview.unsent and overview.status != "running":
        rows.append(("unsent", sync_command(_short(report.folder), ",".join(overview.unsent))))
    indent = 2 + max(len(kind) for kind, _ in rows)
    for kind, text in rows:
        yield Text.assemble(terminal.line(kind.ljust(indent), "bold"), terminal.line(text))
    if found := _findings(report, columns):
        yield from [Text(), *found]
    if suspect := report.suspect:
        yield Text("\n") + terminal.line(verdicts.suspect(report, suspect), "bold red")
        yield from terminal.wrapped(suspect.text, columns, indent=2)
    if cause := report.cause:
        yield Text.assemble("\n", terminal.status(cause.status), terminal.line(f" on rank {cause.rank}"))
        if cause.text:
            yield Text(printable(cause.text).rstrip())


def _short(path: Path) -> str:
    return min(str(path), os.path.relpath(path), key=len)


def _as_json(report: Report, patterns: Sequence[str]) -> dict[str, Any]:
    metrics = {}
    for key, curve in report.curves(curves.matching(report.keys, patterns)).items():
        found = {"last": curve.last, "min": curve.min, "max": curve.max, "best": curve.best}
        metrics[key] = {"count": curve.count} | {
            name: at and {"step": at.step, "value": terminal.json_number(at.value)}
            for name, at in found.items()
        }
    return report.overview.as_json() | {
        "params": report.params,
        "provenance": report.provenance,
        "metrics": metrics,
        "artifacts": {name: str(path) for name, path in report.artifacts.items()},
        "images": {key: str(path) for key, path in report.last_images.items()},
        "links": report.overview.links,
        **verdicts.as_json(report),
    }
