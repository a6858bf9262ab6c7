"""`ranktrack compare`: the params that differ between runs, their last values, and their curves overlaid."""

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
from ranktrack._cli.render import charts, grid, sections, terminal
from ranktrack._cli.runs import RunDetails

_Rows = Mapping[str, list[Text]]
"""This has a cell for each run, by the name of the row."""

_NUMBER_WIDTH = 9
_LEAST_NAME_WIDTH = 14
"""A cell holds a number of four digits, such as 3.162e-05. So six runs fit into 80 columns."""
_MISSING = object()
"""This stands for a param that a run does not have, since None is a value."""


def compare_runs(folders: Sequence[Path], patterns: Sequence[str], plot: Path | None) -> None:
    """Prints a legend, the params and last values of as many runs at a time as fit, and the curves."""
    runs = [RunDetails(folder) for folder in folders]
    logged = {key for run in runs for key in run.keys}
    own_keys = {key for run in runs for key in run.own_keys}
    curves.require_matches(logged, patterns)
    keys = curves.shown_keys(logged, patterns, own_keys)
    plots = {
        key: {index: run.curves([key])[key] for index, run in enumerate(runs) if key in run.keys}
        for key in curves.plotted_keys(keys, patterns, own_keys)
    }
    params = differing_params(runs)
    last_values = {key: [_last_value(run, key) for run in runs] for key in keys[: sections.MOST_ROWS]}

    console = terminal.console()
    parts: list[RenderableType] = [Group(*(_legend_line(index, run) for index, run in enumerate(runs)))]
    across = max(2, (console.width - _LEAST_NAME_WIDTH) // (_NUMBER_WIDTH + grid.GAP))
    for start in range(0, len(runs), across):
        indexes = range(start, min(start + across, len(runs)))
        parts += _sections({"PARAM": params, "LAST VALUE": last_values}, indexes, console)
    parts += sections.more_note(keys)
    if not params:
        parts.append(Text("no params differ", "dim"))
    if plots:
        parts.append(charts.Charts(plots))
    console.print(terminal.stacked(parts))
    if plot:
        charts.save_picture(plot, plots, [run.overview.label for run in runs])


def _legend_line(index: int, run: RunDetails) -> Text:
    name = terminal.line(f"#{charts.mark(index)}  {run.overview.label}", charts.colour(index))
    return Text.assemble(name, "  ", run.overview.status_text())


def _last_value(run: RunDetails, key: str) -> Text:
    if key not in run.keys:
        return Text("-")
    _, value = run.last[key]
    return Text(terminal.number(value))


def differing_params(runs: Sequence[RunDetails]) -> _Rows:
    rows = {}
    for name in sorted({name for run in runs for name in run.params}):
        values = [run.params.get(name, _MISSING) for run in runs]
        if len(set(map(repr, values))) > 1:  # The values themselves would not do, since True == 1.
            rows[name] = _param_cells(values)
    return rows


def _param_cells(values: Sequence[object]) -> list[Text]:
    """Returns cells as short as they can be and still differ: fewer digits, and no long common prefix."""
    floats = {value for value in values if isinstance(value, float)}
    digits = next(
        digits for digits in range(4, 18) if len({f"{value:.{digits}g}" for value in floats}) >= len(floats)
    )
    texts = {value for value in values if isinstance(value, str)}
    prefix = os.path.commonprefix(list(texts)) if len(texts) > 1 else ""  # noqa: RUF071 (they are no paths)
    prefix = prefix.rstrip(string.ascii_letters + string.digits)  # No word is cut in two.

    def cell(value: object) -> Text:
        if value is _MISSING:
            return Text("-", "dim")
        if isinstance(value, float) and len(repr(value)) > _NUMBER_WIDTH:
            return Text(f"{value:.{digits}g}")
        if isinstance(value, str) and len(prefix) > _NUMBER_WIDTH:
            value = "…" + value.removeprefix(prefix)
        return terminal.line(value, limit=200)

    return list(map(cell, values))


def _sections(rows_by_title: Mapping[str, _Rows], indexes: range, console: Console) -> list[Group]:
    """Lays out the sections that have rows, all with the same columns for the runs with these indexes."""
    widths = _column_widths(rows_by_title, indexes, console.width)
    marks = [Text(f"#{charts.mark(index)}", charts.colour(index)) for index in indexes]
    groups = []
    for title, rows in rows_by_title.items():
        if rows:
            lines = list(_row_lines(Text(title, "bold"), marks, widths, console))
            for name, cells in rows.items():
                lines += _row_lines(terminal.line(name), [cells[index] for index in indexes], widths, console)
            groups.append(Group(*lines))
    return groups


def _column_widths(rows_by_title: Mapping[str, _Rows], indexes: range, width: int) -> list[int]:
    """Returns the widths of the names and of each run. Names give way to numbers, and long texts to names."""
    rows = [row for of_title in rows_by_title.values() for row in of_title.items()]
    lengths = [[cells[index].cell_len for _, cells in rows] for index in indexes]
    widths = [max([3, *of_run]) for of_run in lengths]
    # A number may be one wider than usual, for its minus sign.
    of_numbers = (length for of_run in lengths for length in of_run if length <= _NUMBER_WIDTH + 1)
    number_width = max([_NUMBER_WIDTH, *of_numbers])

    room = width - grid.GAP * len(indexes)
    beside_numbers = room - sum(min(of_run, number_width) for of_run in widths)
    longest_name = max(map(cell_len, [*rows_by_title, *(name for name, _ in rows)]))
    widths.insert(0, max(1, min(longest_name, room // 3, beside_numbers)))
    grid.narrow_widest(widths, width, dict.fromkeys(range(1, len(widths)), 1))
    return widths


def _row_lines(name: Text, cells: Sequence[Text], widths: Sequence[int], console: Console) -> Iterator[Text]:
    """Gives one row's lines. A long value is folded, and a long name gets a line of its own."""
    if name.cell_len > widths[0]:
        yield name
        name = Text()
    folded = (
        cell.wrap(console, width, overflow="fold") for cell, width in zip(cells, widths[1:], strict=True)
    )
    for parts in zip_longest([name], *folded):
        yield grid.aligned([part or Text() for part in parts], widths)
