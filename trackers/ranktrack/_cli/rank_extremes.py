"""`ranktrack ranks --key`: which ranks had the lowest and the highest value of a metric's points."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from rich.table import Table
from rich.text import Text

from ranktrack._cli import curves, terminal
from ranktrack._cli.report import Report
from ranktrack._journal import extremes
from ranktrack._model.records import TrackerError

_MOST_RANKS, _MOST_POINTS = 16, 10


class _Point(NamedTuple):
    step: int
    value: float
    lowest: int
    """A rank, or -1 if none was stored, as is `highest`."""
    highest: int


def look_up(folder: Path, key: str, step: int | None, as_json: bool) -> None:
    report = Report(folder)
    points = _points(report, key, step)
    lowest = Counter(point.lowest for point in points if point.lowest >= 0)
    highest = Counter(point.highest for point in points if point.highest >= 0)
    ranks = sorted(lowest.keys() | highest.keys(), key=lambda r: (-max(lowest[r], highest[r]), r))
    if as_json:
        counts = [{"rank": rank, "lowest": lowest[rank], "highest": highest[rank]} for rank in ranks]
        terminal.print_json({"key": key, "ranks": counts, "points": list(map(_point_as_json, points))})
        return
    hosts = report.hosts
    often = terminal.table("RANK", "LOWEST", "HIGHEST")
    for rank in ranks[:_MOST_RANKS]:
        shares = (f"{count[rank]:,} ({count[rank] / len(points):.0%})" for count in (lowest, highest))
        often.add_row(_name(rank, hosts), *shares)
    if left := len(ranks[_MOST_RANKS:]):
        often.add_row(Text(f"and {left:,} more", "dim"))
    title = terminal.line(f"{key}: {len(points):,} point{'s' * (len(points) != 1)}", "bold")
    parts = title, often if step is None else None, _latest(points, hosts)
    terminal.console().print(terminal.stacked(parts))


def _points(report: Report, key: str, step: int | None) -> list[_Point]:
    if key not in report.keys:
        some = ", ".join(curves.shown(report.keys, (), report.own_keys)[:10]) or "none"
        raise TrackerError(f"the run has no metric {key!r}. Among those logged: {some}")
    found = extremes.read(report.folder, key)
    if not (found.lowest >= 0).any():
        raise TrackerError(
            f"no ranks are stored for {key!r}: that needs several ranks, diagnosis turned on, "
            "and a key that is not a system series"
        )
    chosen = slice(None) if step is None else found.steps == step
    points = list(map(_Point, *(column[chosen].tolist() for column in found)))
    if step is not None and not points:
        nearest = min(found.steps.tolist(), key=lambda other: abs(other - step))
        raise TrackerError(f"{key!r} has no point at step {step}: the nearest is at step {nearest}")
    return points


def _latest(points: list[_Point], hosts: dict[int, str]) -> Table:
    table = terminal.table("STEP", "VALUE")
    for header in ("LOWEST ON", "HIGHEST ON"):
        table.add_column(header, overflow="fold")
    for step, value, low, high in points[-_MOST_POINTS:]:
        table.add_row(str(step), terminal.number(value), _name(low, hosts), _name(high, hosts))
    return table


def _name(rank: int, hosts: dict[int, str]) -> Text:
    host = f" ({hosts[rank]})" if hosts.get(rank) else ""
    return terminal.line(f"{rank}{host}" if rank >= 0 else "-", limit=28)


def _point_as_json(point: _Point) -> dict[str, object]:
    step, value, *ranks = point
    low, high = (rank if rank >= 0 else None for rank in ranks)
    return {"step": step, "value": terminal.json_number(value), "lowest": low, "highest": high}
