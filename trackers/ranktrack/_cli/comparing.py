"""`ranktrack compare`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ranktrack._cli import charts, curves, pictures, terminal
from ranktrack._cli.report import Report
from ranktrack._cli.showing import MOST_ROWS, more

_CELL = 12


def compare(folders: Sequence[Path], patterns: Sequence[str], plot: Path | None) -> None:
    reports, console = [Report(folder) for folder in folders], terminal.console()
    logged = {key for report in reports for key in report.keys}
    curves.require_matches(logged, patterns)
    keys = curves.shown(logged, patterns)
    plots = {
        key: {run: report.curves([key])[key] for run, report in enumerate(reports) if key in report.keys}
        for key in curves.plotted(keys, patterns)
    }
    params = _differing(reports)
    last = {key: [_last(report, key) for report in reports] for key in keys[:MOST_ROWS]}
    parts: list[RenderableType | None] = [Group(*(_name(run, report) for run, report in enumerate(reports)))]
    across = max(2, console.width // _CELL - 2)
    for start in range(0, len(reports), across):
        runs = range(len(reports))[start : start + across]
        parts += [_table("PARAM", params, runs), _table("LAST VALUE", last, runs)]
    parts += [*more(keys), None if params else Text("no params differ", "dim")]
    console.print(terminal.stacked([*parts, charts.Charts(plots) if plots else None]))
    if plot:
        pictures.save(plot, plots, [report.overview.label for report in reports])


def _name(run: int, report: Report) -> Text:
    name = terminal.line(f"#{charts.mark(run)}  {report.overview.label}", charts.colour(run))
    return Text.assemble(name, "  ", report.overview.status_text())


def _differing(reports: Sequence[Report]) -> dict[str, list[Text]]:
    rows = {}
    for name in sorted({name for report in reports for name in report.params}):
        values = [report.params.get(name, ...) for report in reports]
        if len(set(map(repr, values))) > 1:  # by repr, since True == 1
            rows[name] = [Text("-", "dim") if v is ... else terminal.line(v, limit=200) for v in values]
    return rows


def _last(report: Report, key: str) -> Text:
    return Text(terminal.number(report.last[key][1]) if key in report.keys else "-")


def _table(header: str, rows: dict[str, list[Text]], runs: range) -> Table | None:
    table = terminal.table(header)
    for run in runs:
        table.add_column(f"#{charts.mark(run)}", header_style=charts.colour(run), overflow="fold")
    for name, cells in rows.items():
        table.add_row(terminal.line(name), *(cells[run] for run in runs))
    return table if rows else None
