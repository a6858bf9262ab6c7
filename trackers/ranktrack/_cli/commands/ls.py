"""`ranktrack ls`: the runs that a `Search` finds, as a grid, CSV or JSON."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from rich.segment import Segments

from ranktrack._cli.render import grid, terminal
from ranktrack._cli.render.grid import GridCell, GridColumn
from ranktrack._cli.runs import RunOverview
from ranktrack._journal.read.query import Column
from ranktrack._journal.read.search import ListedRun, Search, no_runs_message
from ranktrack._runtime.warnings import say

_HEADING_OF_FIELD = {
    "id": "RUN",
    "project": "PROJECT",
    "name": "NAME",
    "status": "STATUS",
    "started": "AGE",
    "duration": "TIME",
    "world_size": "RANKS",
    "last_step": "STEP",
}
_NUMBER_COLUMNS = ("AGE", "TIME", "RANKS", "STEP")
_NARROWEST_USUAL = {"PROJECT": 8, "NAME": 8, "UNSENT": 8}
_NARROWEST_NAMED = 16
"""A narrow terminal may cut columns of text to these widths. What the user has named keeps more."""


def list_runs(
    root: Path,
    where: Sequence[str],
    sort: Sequence[str],
    columns: Sequence[str],
    *,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Prints the runs that match. If none does, that is said on stderr, and is no error."""
    search = Search(root, where, sort, columns)
    if as_json:
        terminal.print_json([_as_json(listed, search.chosen) for listed in search.runs])
    elif as_csv:
        terminal.print_csv(*search.table())
    elif search.runs:
        _print_grid(search)
    elif search.total:
        say(f"no run of {search.total} meets {' and '.join(where)}")
    else:
        say(no_runs_message(root))


def _overview(listed: ListedRun) -> RunOverview:
    """Returns a run's overview, with the status and last step that the search has already worked out."""
    fields = listed.row["fields"]
    return RunOverview(listed.folder, replace(listed.run, last_step=fields["last_step"]), fields["status"])


def _as_json(listed: ListedRun, chosen: Mapping[str, Column]) -> dict[str, Any]:
    fields = _overview(listed).as_json() | {"group": listed.run.group}
    for section in ("params", "summary"):
        values = dict(listed.row[section])
        if chosen:
            values = {key: values[key] for of, key in chosen.values() if of == section and key in values}
        fields[section] = terminal.json_value(values)
    return fields


def _print_grid(search: Search) -> None:
    """Prints the usual columns and those that were searched by, or the run and the chosen columns."""
    rows = [_usual_cells(_overview(listed)) for listed in search.runs]
    usual = {
        heading: GridColumn(
            heading, [row[heading] for row in rows], heading in _NUMBER_COLUMNS, _NARROWEST_USUAL.get(heading)
        )
        for heading in rows[0]
    }
    name_of_column = {column: name for name, column in (search.chosen or search.used).items()}
    named = {name: _named_column(name, column, search.runs, usual) for column, name in name_of_column.items()}
    empty = {heading for heading, column in usual.items() if all(cell.text == "-" for cell in column.cells)}
    hidden = empty & {"PROJECT", "NAME"}
    leading = [
        usual[heading] for heading in (("RUN", "NAME") if search.chosen else usual) if heading not in hidden
    ]
    columns = list(dict.fromkeys([*leading, *named.values()]))

    console = terminal.console()
    gap = grid.GAP
    if console.is_terminal:  # Through a pipe, nothing is left out.
        spare = [
            usual[heading] for heading in _spare_headings(len(columns) > len(leading), "UNSENT" in empty)
        ]
        spare = [column for column in spare if column in columns and column not in named.values()]
        gap = grid.fit(columns, console.width, spare)
    console.print(Segments(grid.segments(columns, gap)), crop=False)

    left_out = [name for name, column in named.items() if column not in columns]
    if left_out:
        more = f" and {len(left_out) - 3} more" if len(left_out) > 3 else ""
        say(f"no room for {', '.join(left_out[:3])}{more}: pipe this to `less -S`")


def _spare_headings(has_named_columns: bool, is_all_sent: bool) -> list[str]:
    """Returns the usual columns that a narrow terminal may drop, the least useful first."""
    if not has_named_columns:
        return ["PROJECT"]
    if is_all_sent:
        return ["PROJECT", "UNSENT", "RANKS", "TIME", "AGE", "STEP"]
    return ["PROJECT", "RANKS", "TIME", "AGE", "UNSENT", "STEP"]


def _usual_cells(overview: RunOverview) -> dict[str, GridCell]:
    run = overview.run
    status = overview.status_text()
    return {
        "RUN": _cell(overview.folder.name),
        "PROJECT": _cell(run.project),
        "NAME": _cell(run.name),
        "STATUS": GridCell(status.plain, str(status.style)),
        "AGE": GridCell(terminal.span(time.time() - run.started, units=1)),
        "TIME": GridCell(terminal.span(overview.duration)),
        "RANKS": _cell(run.world_size),
        "STEP": _cell(run.last_step),
        "UNSENT": _cell(overview.unsent, "dim" if overview.status == "running" else ""),
    }


def _named_column(
    name: str, column: Column, runs: Sequence[ListedRun], usual: Mapping[str, GridColumn]
) -> GridColumn:
    """Returns the column that the user has named, which may be one of the usual ones."""
    if column.source == "fields" and column.key in _HEADING_OF_FIELD:
        return usual[_HEADING_OF_FIELD[column.key]]
    values = [column.of(listed.row) for listed in runs]
    is_numbers = all(type(value) in (int, float, type(None)) for value in values)
    narrowest = None if is_numbers else _NARROWEST_NAMED
    return GridColumn(_cell(name).text, list(map(_cell, values)), is_numbers, narrowest)


def _cell(value: object, style: str = "") -> GridCell:
    if value is None or value == []:
        return GridCell("-", style)
    if isinstance(value, float):
        return GridCell(terminal.number(value))
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = ",".join(value)
    # Most values are inert as they are, and making a `Text` of each would be slow.
    is_inert = type(value) is int or (isinstance(value, str) and value.isprintable())
    return GridCell(str(value) if is_inert else terminal.line(value).plain, style)
