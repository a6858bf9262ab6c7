"""`ranktrack ls`."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace
from rich.cells import cell_len, set_cell_size
from rich.segment import Segment, Segments
from rich.style import Style

from ranktrack._cli import formats, terminal
from ranktrack._cli.finding import no_runs
from ranktrack._cli.report import Overview
from ranktrack._journal.search import Listed, Search
from ranktrack._model.columns import Column
from ranktrack._runtime import say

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
_NARROWEST, _NARROW_TEXT = 8, 16
_Heading = str | Column
"""A built-in column goes by its title. A param may have the same."""


class _Cell(NamedTuple):
    text: str
    style: str = ""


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
        say(f"no run of {search.total} meets {' and '.join(where)}" if search.total else no_runs(root))


def _overview(listed: Listed) -> Overview:
    fields = listed.row["fields"]
    return Overview(listed.folder, replace(listed.run, last_step=fields["last_step"]), fields["status"])


def _as_json(listed: Listed, chosen: Mapping[str, Column]) -> dict[str, Any]:
    found = _overview(listed).as_json() | {"group": listed.run.group}
    for source in ("params", "summary"):
        values = dict(listed.row[source])
        if chosen:
            values = {key: values[key] for of, key in chosen.values() if of == source and key in values}
        found[source] = formats.strict(values)
    return found


def _usual_cells(overview: Overview) -> dict[_Heading, _Cell]:
    run, status = overview.run, overview.status_text()
    return {
        "RUN": _cell(overview.folder.name),
        "PROJECT": _cell(run.project),
        "NAME": _cell(run.name),
        "STATUS": _Cell(status.plain, str(status.style)),
        "AGE": _Cell(terminal.span(time.time() - run.started, units=1)),
        "TIME": _Cell(terminal.span(overview.duration)),
        "RANKS": _cell(run.world_size),
        "STEP": _cell(run.last_step),
        "UNSENT": _cell(overview.unsent, "dim" if overview.status == "running" else ""),
    }


def _cell(value: object, style: str = "") -> _Cell:
    if value is None or value == []:
        return _Cell("-", style)
    if isinstance(value, float):
        return _Cell(terminal.number(value))
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = ",".join(value)
    is_plain = type(value) is int or (isinstance(value, str) and value.isprintable())
    return _Cell(str(value) if is_plain else terminal.line(value).plain, style)


def _print(search: Search) -> None:
    console = terminal.console()
    # What is searched by is shown too, unless the columns were chosen.
    named = {_heading(column): name for name, column in (search.chosen or search.used).items()}
    added = [heading for heading in named if isinstance(heading, Column)]
    rows = [
        _usual_cells(_overview(listed)) | {column: _cell(column.of(listed.row)) for column in added}
        for listed in search.runs
    ]
    headings = list(dict.fromkeys(["RUN", "NAME", *named])) if search.chosen else list(rows[0])
    unused = [name for name in ("PROJECT", "NAME", "UNSENT") if all(row[name].text == "-" for row in rows)]
    spare: list[_Heading] = ["PROJECT", *(["UNSENT"] if added and "UNSENT" in unused else [])]
    spare += ["RANKS", "TIME", "AGE", "UNSENT", "STEP"] if added else []
    headings = [each for each in headings if each in named or each == "UNSENT" or each not in unused]
    rows.insert(0, {each: _cell(each if isinstance(each, str) else named[each], "bold") for each in headings})
    widths = {each: max(cell_len(row[each].text) for row in rows) for each in headings}
    numbers = {*_NUMBERS, *(column for column in added if _is_numbers(column, search.runs))}
    least = {each: max(_NARROW_TEXT, cell_len(rows[0][each].text)) for each in added if each not in numbers}
    spare = [each for each in spare if each not in named]
    gap = _squeeze(widths, console.width, spare, least) if console.is_terminal else 2
    console.print(Segments(part for row in rows for part in _line(row, widths, gap, numbers)), crop=False)
    if left_out := [name for heading, name in named.items() if heading not in widths]:
        some = ", ".join(left_out[:3]) + f" and {len(left_out) - 3} more" * (len(left_out) > 3)
        say(f"no room for {some}: use --csv, or pipe this to `less -S`")


def _heading(column: Column) -> _Heading:
    return _HEADINGS.get(column.key, column) if column.source == "fields" else column


def _is_numbers(column: Column, runs: Sequence[Listed]) -> bool:
    return all(type(column.of(listed.row)) in (int, float, type(None)) for listed in runs)


def _squeeze(
    widths: dict[_Heading, int], room: int, spare: Sequence[_Heading], least: Mapping[Column, int]
) -> int:
    """Drops `spare` columns and narrows texts, and returns the gap. Numbers and ids are never cut."""

    def excess(gap: int) -> int:
        return max(0, sum(widths.values()) + gap * (len(widths) - 1) - room)

    for heading in spare:
        if excess(2):
            widths.pop(heading, None)
    gap = 1 if excess(2) else 2
    # Names go last: they tell runs apart.
    cuts: list[tuple[_Heading, int]] = [("UNSENT", _NARROWEST), *least.items(), ("NAME", _NARROWEST)]
    for heading, narrowest in cuts:
        if heading in widths:
            widths[heading] = max(widths[heading] - excess(gap), min(widths[heading], narrowest))
    while excess(gap) and isinstance(next(reversed(widths)), Column):
        widths.popitem()
    return gap


def _line(
    row: Mapping[_Heading, _Cell], widths: Mapping[_Heading, int], gap: int, numbers: set[_Heading]
) -> Iterator[Segment]:
    """Through rich's Text, thousands of rows would take seconds."""
    plain, margin = "", 0
    for heading, width in widths.items():
        text, style = row[heading]
        if (room := width - cell_len(text)) < 0:
            text, room = set_cell_size(text, width - 1) + "…", 0
        plain += " " * (margin + room * (heading in numbers))
        margin = gap + room * (heading not in numbers)
        if style:
            yield from (Segment(plain), Segment(text, Style.parse(style)))
        plain = "" if style else plain + text
    yield Segment(plain + "\n")
