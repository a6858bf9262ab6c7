"""`ranktrack compare`."""

from __future__ import annotations

import os
import string
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path

from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.text import Text

from ranktrack._cli import curves
from ranktrack._cli.render import charts, terminal
from ranktrack._cli.render import charts as pictures
from ranktrack._cli.render.sections import MOST_ROWS, more_note
from ranktrack._cli.runs import RunDetails

_CELL = 9
_NARROWEST_NAMES = 14
_GAP = 2
"""A cell holds a number of four digits, such as 3.162e-05. So six runs fit into 80 columns."""


def compare(folders: Sequence[Path], patterns: Sequence[str], plot: Path | None) -> None:
    reports = [RunDetails(folder) for folder in folders]
    console = terminal.console()
    logged = {key for report in reports for key in report.keys}
    curves.require_matches(logged, patterns)
    own = {key for report in reports for key in report.own_keys}
    keys = curves.shown_keys(logged, patterns, own)
    plots = {
        key: {run: report.curves([key])[key] for run, report in enumerate(reports) if key in report.keys}
        for key in curves.plotted_keys(keys, patterns, own)
    }
    params = _differing(reports)
    last = {key: [_last(report, key) for report in reports] for key in keys[:MOST_ROWS]}
    parts: list[RenderableType | None] = [Group(*(_name(run, report) for run, report in enumerate(reports)))]
    across = max(2, (console.width - _NARROWEST_NAMES) // (_CELL + _GAP))
    for start in range(0, len(reports), across):
        runs = range(len(reports))[start : start + across]
        parts += _tables({"PARAM": params, "LAST VALUE": last}, runs, console)
    parts += [*more_note(keys), None if params else Text("no params differ", "dim")]
    console.print(terminal.stacked([*parts, charts.Charts(plots) if plots else None]))
    if plot:
        pictures.save_picture(plot, plots, [report.overview.label for report in reports])


def _name(run: int, report: RunDetails) -> Text:
    name = terminal.line(f"#{charts.mark(run)}  {report.overview.label}", charts.colour(run))
    return Text.assemble(name, "  ", report.overview.status_text())


def _differing(reports: Sequence[RunDetails]) -> dict[str, list[Text]]:
    rows = {}
    for name in sorted({name for report in reports for name in report.params}):
        values = [report.params.get(name, ...) for report in reports]
        if len(set(map(repr, values))) > 1:  # by repr, since True == 1
            rows[name] = _cells(values)
    return rows


def _cells(values: Sequence[object]) -> list[Text]:
    """As short as they can be and still differ: floats have fewer digits, and long texts no common start."""
    floats = {value for value in values if isinstance(value, float)}
    digits = next(n for n in range(4, 18) if len({f"{value:.{n}g}" for value in floats}) >= len(floats))
    texts = {value for value in values if isinstance(value, str)}
    common = os.path.commonprefix(list(texts)) if len(texts) > 1 else ""  # noqa: RUF071 (they are no paths)
    common = common.rstrip(string.ascii_letters + string.digits)  # whole words stay

    def cell(value: object) -> Text:
        if isinstance(value, float) and len(repr(value)) > _CELL:
            return Text(f"{value:.{digits}g}")
        if isinstance(value, str) and len(common) > _CELL:
            value = "…" + value.removeprefix(common)
        return Text("-", "dim") if value is ... else terminal.line(value, limit=200)

    return list(map(cell, values))


def _last(report: RunDetails, key: str) -> Text:
    return Text(terminal.number(report.last[key][1]) if key in report.keys else "-")


def _tables(tables: Mapping[str, Mapping[str, list[Text]]], runs: range, console: Console) -> list[Group]:
    """With the same columns. A long value folds, and a long name gets a line of its own."""
    rows = [row for table in tables.values() for row in table.items()]
    names = max(map(cell_len, [*tables, *(name for name, _ in rows)]))
    widths = [max([3, *(cells[run].cell_len for _, cells in rows)]) for run in runs]
    room = console.width - _GAP * len(runs)
    # Names give way to numbers, and texts to names.
    short = (cells[run].cell_len for _, cells in rows for run in runs if cells[run].cell_len <= _CELL + 1)
    widest = max([_CELL, *short])  # one more for a minus sign
    names = max(1, min(names, room // 3, room - sum(min(width, widest) for width in widths)))
    while sum(widths) > max(room - names, len(widths)):
        widths[widths.index(max(widths))] -= 1

    def lines(name: Text, cells: Sequence[Text]) -> Iterator[Text]:
        if name.cell_len > names:
            yield name
            name = Text()
        folded = (cell.wrap(console, w, overflow="fold") for cell, w in zip(cells, widths, strict=True))
        for parts in zip_longest([name], *folded):
            row = {str(index): part or Text() for index, part in enumerate(parts)}
            yield from terminal.aligned([row], dict(zip(row, [names, *widths], strict=True)), _GAP, ())

    marks = [Text(f"#{charts.mark(run)}", charts.colour(run)) for run in runs]
    return [
        Group(
            *lines(Text(title, "bold"), marks),
            *(
                line
                for name, cells in table.items()
                for line in lines(terminal.line(name), [cells[r] for r in runs])
            ),
        )
        for title, table in tables.items()
        if table
    ]
