"""A run's tables: their sizes, and the latest rows of one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from rich.text import Text

from ranktrack._cli import curves, sections, terminal
from ranktrack._cli.report import Report
from ranktrack._journal import recent
from ranktrack._journal.recent import Extents
from ranktrack._model.records import TrackerError

_CELL_LINES, _LONGEST_NAME = 20, 24


def sizes(extents: Extents, patterns: Sequence[str], width: int) -> list[Text]:
    keys = curves.matching(extents.row_counts, patterns)
    rows = [
        [terminal.line(key), Text(str(extents.row_counts[key])), Text(str(extents.table_steps[key]), "dim")]
        for key in keys[: sections.MOST_ROWS]
    ]
    hint = (
        "--table KEY shows the latest rows"
        + "; these figures count abandoned ones too" * extents.with_abandoned
    )
    lines = terminal.columns(("TABLE", "ROWS", "STEP"), rows, width)
    return [*lines, *sections.more(keys), Text(hint, "dim")] if keys else []


def print_rows(report: Report, key: str, count: int, as_json: bool) -> None:
    if key not in (logged := report.replay.contents.row_counts):
        some = terminal.line(", ".join(sorted(logged)[:10]) or "none")
        raise TrackerError(f"the run has no table {key!r}. Among those logged: {some}")
    rows = recent.rows(report.replay, key, count)
    if as_json:
        terminal.print_json([terminal.json_value(row) for row in rows])
        return
    console = terminal.console()
    extents = recent.extents(report.replay)
    about = f"  the last {len(rows)} of {extents.row_counts.get(key, 0)} rows"
    about += ", counting abandoned ones" * extents.with_abandoned
    title = Text.assemble(terminal.line(key, "bold"), (about, "dim"))
    console.print(Text("\n").join([title, *(_grid(rows, console.width) or _records(rows, console.width))]))


def _grid(rows: Sequence[dict[str, Any]], width: int) -> list[Text]:
    """A line for each row, or nothing if that does not fit."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [{name: terminal.line(name, "bold") for name in names}]
    lines += [{name: terminal.line(terminal.cell(row.get(name, ""))) for name in names} for row in rows]
    widths = {name: max(line[name].cell_len for line in lines) for name in names}
    if sum(widths.values()) + 2 * (len(names) - 1) > width:
        return []
    numbers = [name for name in names if all(isinstance(row.get(name), int | float | None) for row in rows)]
    return [Text(), *terminal.aligned(lines, widths, 2, numbers)]


def _records(rows: Sequence[dict[str, Any]], width: int) -> Iterator[Text]:
    """A paragraph for each row, for long texts such as completions."""
    longest = max((terminal.line(name).cell_len for row in rows for name in row), default=0)
    margin = min(longest, _LONGEST_NAME, width // 3) + 2
    room = max(1, width - margin)
    for row in rows:
        yield from [Text(), Text(f"step {row['step']}, rank {row['rank']}", "bold")]
        for name, value in list(row.items())[2:]:
            whole = terminal.cell(value)
            start = whole[: _CELL_LINES * room]
            lines = [part for text in start.split("\n") for part in terminal.folded(text, room)]
            if len(lines) > _CELL_LINES or start != whole:
                lines[_CELL_LINES - 1 :] = [Text(f"--json has all {len(whole):,} characters", "dim")]
            label = terminal.line(name, "dim", max(1, margin - 2))
            for line in lines:
                yield Text.assemble(label, " " * (margin - label.cell_len), line)
                label = Text()
