"""`ranktrack ls`."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from rich.segment import Segments

from ranktrack._cli.render import grid, terminal
from ranktrack._cli.render import terminal as formats
from ranktrack._cli.render.grid import GridCell, GridColumn
from ranktrack._cli.render.terminal import json_value
from ranktrack._cli.runs import RunOverview
from ranktrack._journal.read.query import Column
from ranktrack._journal.read.search import ListedRun, Search, no_runs_message
from ranktrack._runtime.warnings import say

_NUMBERS = ("AGE", "TIME", "RANKS", "STEP")
_HEADINGS = {
    "id": "RUN",
    "project": "PROJECT",
    "name": "NAME",
    "status": "STATUS",
    "started": "AGE",
    "duration": "TIME",
    "world_size": "RANKS",
    "last_step": "STEP",
}
_NARROWEST = {"PROJECT": 8, "NAME": 8, "UNSENT": 8}
_NARROW_TEXT = 16


def ls(
    root: Path,
    where: Sequence[str],
    sort: Sequence[str],
    columns: Sequence[str],
    *,
    as_json: bool,
    as_csv: bool,
) -> None:
    search = Search(root, where, sort, columns)
    if as_json:
        terminal.print_json([_as_json(listed, search.chosen) for listed in search.runs])
    elif as_csv:
        formats.print_csv(*search.table())
    elif search.runs:
        _print(search)
    else:
        say(
            f"no run of {search.total} meets {' and '.join(where)}" if search.total else no_runs_message(root)
        )


def _overview(listed: ListedRun) -> RunOverview:
    fields = listed.row["fields"]
    return RunOverview(listed.folder, replace(listed.run, last_step=fields["last_step"]), fields["status"])


def _as_json(listed: ListedRun, chosen: Mapping[str, Column]) -> dict[str, Any]:
    found = _overview(listed).as_json() | {"group": listed.run.group}
    for source in ("params", "summary"):
        values = dict(listed.row[source])
        if chosen:
            values = {key: values[key] for of, key in chosen.values() if of == source and key in values}
        found[source] = json_value(values)
    return found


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


def _cell(value: object, style: str = "") -> GridCell:
    if value is None or value == []:
        return GridCell("-", style)
    if isinstance(value, float):
        return GridCell(terminal.number(value))
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = ",".join(value)
    is_plain = type(value) is int or (isinstance(value, str) and value.isprintable())
    return GridCell(str(value) if is_plain else terminal.line(value).plain, style)


def _print(search: Search) -> None:
    console = terminal.console()
    rows = [_usual_cells(_overview(listed)) for listed in search.runs]
    usual = {
        name: GridColumn(name, [row[name] for row in rows], name in _NUMBERS, _NARROWEST.get(name))
        for name in rows[0]
    }
    # What is searched by is shown too, unless the columns were chosen.
    names = {column: name for name, column in (search.chosen or search.used).items()}
    named = {name: _column(name, column, search.runs, usual) for column, name in names.items()}
    empty = [name for name, column in usual.items() if all(cell.text == "-" for cell in column.cells)]
    unused = {"PROJECT", "NAME"}.intersection(empty)
    first = [usual[name] for name in (("RUN", "NAME") if search.chosen else usual) if name not in unused]
    columns = list(dict.fromkeys([*first, *named.values()]))
    spare = ["PROJECT"]
    if len(columns) > len(first):
        spare += ["UNSENT"] * ("UNSENT" in empty) + ["RANKS", "TIME", "AGE", "UNSENT", "STEP"]
    droppable = [usual[name] for name in dict.fromkeys(spare)]
    droppable = [column for column in droppable if column in columns and column not in named.values()]
    gap = grid.fit(columns, console.width, droppable) if console.is_terminal else 2
    console.print(Segments(grid.segments(columns, gap)), crop=False)
    left_out = [name for name, column in named.items() if column not in columns]
    if left_out:
        some = ", ".join(left_out[:3]) + f" and {len(left_out) - 3} more" * (len(left_out) > 3)
        say(f"no room for {some}: pipe this to `less -S`")


def _column(
    name: str, column: Column, runs: Sequence[ListedRun], usual: Mapping[str, GridColumn]
) -> GridColumn:
    if column.source == "fields" and column.key in _HEADINGS:
        return usual[_HEADINGS[column.key]]
    values = [column.of(listed.row) for listed in runs]
    is_numbers = all(type(value) in (int, float, type(None)) for value in values)
    return GridColumn(
        _cell(name).text, list(map(_cell, values)), is_numbers, None if is_numbers else _NARROW_TEXT
    )
