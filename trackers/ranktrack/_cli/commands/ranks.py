"""`ranktrack ranks`.

`show_ranks` prints each rank's step, its memory, where its time goes and its curves, and then the nodes. With
--key, `show_extremes` prints which ranks had a metric's lowest and highest values.
"""

from __future__ import annotations

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rich.table import Column, Table
from rich.text import Text

from ranktrack._cli import curves
from ranktrack._cli.render import findings, grid, nodes, rank_curves, roles, terminal
from ranktrack._cli.runs import RunDetails
from ranktrack._diagnosis.rules.stalls import SHORTEST_STALL
from ranktrack._diagnosis.rules.wording import some_ranks
from ranktrack._journal.read import series
from ranktrack._model.evidence import RankState
from ranktrack._model.profiles import Profile
from ranktrack._model.records import TrackerError
from ranktrack._model.text import rank_ranges

_MOST_ROWS = 16
"""This many rows fit on one screen even if each takes two lines."""
_MOST_ROWS_WITH_CURVES = 9
"""This many fit if each also has a line among the curves."""
_MOST_MARKED_ROWS = 6
"""In a large job, so many marked ranks get a row of their own, which leaves some for the hosts."""
_ROOM_FOR_TIME = 60
"""Where a row's time goes is shown beside it if so many columns are left, and otherwise below it."""
_TEXT_COLUMNS = ("RANK", "HOST", "STATE", "FROM MEDIAN")
_MARKS = {"!": "a suspect: see `ranktrack why`", "*": "unlike the rest"}
_STYLE_OF_MARK = {"!": "bold red", "*": "yellow"}

_BUSIER_BY = 0.25
"""A rank is unlike the rest if it is busier than the median rank by this share of the time."""
_FURTHER_BY = 10
_SMALLEST_DISTANCE = 0.1
"""So it is if its value of a key is so many times further from the median than usual, and at least so far."""
_LAST_POINTS = 10
"""With --key, this many points are listed."""


class _RankRow(NamedTuple):
    """One row, which stands for one rank or for several."""

    states: Sequence[RankState]
    mark: str = ""

    @property
    def label(self) -> str:
        numbers = rank_ranges(state.rank for state in self.states).partition(" ")[2].replace(" ", "")
        return (numbers if len(numbers) <= 11 else f"{len(self.states):,} ranks") + self.mark


def show_ranks(folder: Path, *, as_json: bool) -> None:
    """Prints the states that rank 0 saved last. It is an error if the run has none, and no roles."""
    run = RunDetails(folder)
    snapshot = run.ranks
    if not (snapshot or run.roles):
        raise TrackerError(f"the run has no record of its ranks: {findings.why_no_states(run)}")
    if as_json:
        fields = run.overview.as_json() | findings.ranks_as_json(run) | roles.as_json(run)
        states = snapshot.states if snapshot else []
        usages = {state.rank: state.usage for state in states}
        for of_rank in fields["ranks"]:
            of_rank["usage"] = nodes.usage_as_json(usages.get(of_rank["rank"]))
        terminal.print_json(fields | {"curves": rank_curves.as_json(run), "nodes": nodes.as_json(states)})
        return
    console = terminal.console()
    role_lines = [Text(), *roles.lines(run, console.width)] if run.roles else []
    if not snapshot:
        console.print(Text("\n").join([*run.overview.heading(console.width), *role_lines]))
        return
    own_curves = rank_curves.read_latest(run, console.width)
    marks = dict.fromkeys(run.suspect_ranks, "!")
    for rank in [*odd_ranks(snapshot.states), *(rank_curves.standing_out(own_curves) if own_curves else [])]:
        marks.setdefault(rank, "*")
    of_nodes = nodes.table(snapshot.states, console.width)
    most_rows = _MOST_ROWS - (len(of_nodes) + 1) // 2
    if own_curves:
        most_rows = _MOST_ROWS_WITH_CURVES - (len(of_nodes) + 2) // 3
    rows = _choose_rows(snapshot.states, marks, most_rows)
    lines = run.overview.heading(console.width)
    lines += [Text.assemble(("as they were ", "dim"), findings.freshness(run, snapshot)), Text()]
    lines += _lay_out(rows, console.width)
    if own_curves and snapshot.watched:
        curve_rows = [
            rank_curves.CurveRow(
                Text(row.label, _STYLE_OF_MARK.get(row.mark, "")), [state.rank for state in row.states]
            )
            for row in rows
        ]
        ascii_only = console.options.ascii_only
        lines += [Text(), *rank_curves.table(own_curves, snapshot.watched, curve_rows, ascii_only=ascii_only)]
    notes = [f"{mark} {meaning}" for mark, meaning in _MARKS.items() if any(row.mark == mark for row in rows)]
    absent = findings.absent_ranks(snapshot)
    if absent:
        notes.append(f"{some_ranks(absent)} never made a tracker")
    if notes:
        lines += terminal.wrapped("; ".join(notes), console.width, "dim")
    if of_nodes:
        lines += [Text(), *of_nodes]
    console.print(Text("\n").join([*lines, *role_lines]))


def _choose_rows(states: Sequence[RankState], marks: Mapping[int, str], most_rows: int) -> list[_RankRow]:
    """Returns a row for each rank if they fit. Otherwise the marked ranks get rows, and then the hosts."""
    if len(states) <= _MOST_ROWS:
        return [_RankRow([state], marks.get(state.rank, "")) for state in states]

    by_rank = {state.rank: state for state in states}
    marked = [by_rank[rank] for rank in marks if rank in by_rank]
    rows = [_RankRow([state], marks[state.rank]) for state in marked[:_MOST_MARKED_ROWS]]
    for mark in _MARKS:
        further = [state for state in marked[_MOST_MARKED_ROWS:] if marks[state.rank] == mark]
        if further:
            rows.append(_RankRow(further, mark))

    by_host: dict[str, list[RankState]] = defaultdict(list)
    for state in states:
        if state.rank not in marks:
            by_host[state.host].append(state)
    groups = list(by_host.values())
    room = max(1, most_rows - len(rows))
    if len(groups) > room:
        # The nodes of marked ranks come first. Those that wait most say least, and share the last row.
        marked_hosts = {state.host for state in marked[:_MOST_MARKED_ROWS]}
        groups.sort(key=lambda node: (node[0].host not in marked_hosts, _waiting_share(node) or 0))
        groups[room - 1 :] = [list(itertools.chain(*groups[room - 1 :]))]
    return rows + [_RankRow(node) for node in groups]


def odd_ranks(states: Sequence[RankState]) -> list[int]:
    """Returns the ranks that are unlike most: the silent and the failed, then the idle, busy and distant.

    This is far weaker evidence than a finding needs.
    """

    def idle(state: RankState) -> float | None:
        return None if state.ending else state.idle_seconds

    def busy(state: RankState) -> float | None:
        return state.profile.busy.share if state.profile else None

    def distance(state: RankState) -> float | None:
        return abs(state.distance[1]) if state.distance else None

    ranks = [
        *_beyond(states, lambda state: state.is_silent, lambda median: median),
        *_beyond(states, lambda state: state.ending in ("failed", "killed"), lambda median: median),
        *_beyond(states, idle, lambda median: max(SHORTEST_STALL, 2 * median)),
        *_beyond(states, busy, lambda median: median + _BUSIER_BY),
        *_beyond(states, distance, lambda median: max(_SMALLEST_DISTANCE, _FURTHER_BY * median)),
    ]
    return list(dict.fromkeys(ranks))


def _beyond(
    states: Sequence[RankState],
    measure: Callable[[RankState], float | None],
    limit_for_median: Callable[[float], float],
) -> list[int]:
    """Returns the ranks whose measure is beyond the limit, the furthest first."""
    measured = ((state.rank, measure(state)) for state in states)
    values = {rank: value for rank, value in measured if value is not None}
    if not values:
        return []
    limit = limit_for_median(statistics.median(values.values()))
    return sorted((rank for rank in values if values[rank] > limit), key=lambda rank: -values[rank])


def _lay_out(rows: Sequence[_RankRow], width: int) -> list[Text]:
    """Returns the headings and the rows, without the columns that are empty."""
    cells = [_cells(row) for row in rows]
    headings = [heading for heading in cells[0] if any(of_row[heading] != "-" for of_row in cells)]
    texts = [[Text(heading, "bold") for heading in headings]]
    for row, of_row in zip(rows, cells, strict=True):
        texts.append(
            [terminal.line(of_row[heading], _STYLE_OF_MARK.get(row.mark, "")) for heading in headings]
        )

    widths = grid.natural_widths(texts)
    gap = grid.GAP if grid.total_width(widths) <= width else 1
    may_be_cut = [heading for heading in headings if heading in ("HOST", "FROM MEDIAN")] or ["RANK"]
    grid.narrow_widest(widths, width, {headings.index(heading): len(heading) for heading in may_be_cut}, gap)
    numbers = [column for column, heading in enumerate(headings) if heading not in _TEXT_COLUMNS]
    lines = [grid.aligned(of_row, widths, numbers, gap) for of_row in texts]
    if not any(_profiles(row.states) for row in rows):
        return lines

    used = grid.total_width(widths, gap) + gap
    if width - used >= _ROOM_FOR_TIME:
        times = [Text("TIME GOES TO", "bold"), *(_where_time_goes(row.states, width - used) for row in rows)]
        return [
            Text.assemble(line, " " * (used - line.cell_len), time)
            for line, time in zip(lines, times, strict=True)
        ]
    stacked = lines[:1]
    for line, row in zip(lines[1:], rows, strict=True):
        stacked.append(line)
        time = _where_time_goes(row.states, width - 2)
        if time.plain.strip():
            stacked.append(Text("  ") + time)
    return stacked


def _cells(row: _RankRow) -> dict[str, str]:
    """Returns a row's cells. Of several ranks it has the commonest state, the median wait, or the worst."""
    states = row.states
    hosts = {state.host for state in states}
    steps = [state.heartbeat.step for state in states if state.heartbeat and state.heartbeat.step is not None]
    live = [state for state in states if state.ending != "finished"]
    waiting = _waiting_share(states)
    distances = [state.distance for state in states if state.distance]
    key, share = max(distances, key=lambda distance: abs(distance[1]), default=("", 0.0))
    return {
        "RANK": row.label,
        "HOST": f"{len(hosts):,} hosts" if len(hosts) > 1 else states[0].host or "-",
        "STATE": Counter(map(findings.state_word, states)).most_common(1)[0][0],
        "STEP": str(min(steps, default="-")),
        "IDLE": terminal.span(max(state.idle_seconds for state in live)) if live else "-",
        "SILENT": terminal.span(max(state.silence for state in live)) if live else "-",
        "WAITS": "-" if waiting is None else f"{waiting:.0%}",
        "MEMORY": nodes.most_held(states, "host_memory"),
        "ON GPU": nodes.most_held(states, "gpu_memory"),
        "FROM MEDIAN": f"{_signed_percent(share)} {key}" if key else "-",
    }


def _signed_percent(share: float) -> str:
    percent = round(100 * share, 0) or 0  # This turns -0.0 into 0.
    return f"{'+' if percent > 0 else ''}{terminal.number(percent)}%"


def _where_time_goes(states: Sequence[RankState], width: int) -> Text:
    """Names the largest lines and phases, about as many of each, and as many as fit."""
    profiles = _profiles(states)
    lines = [f"{share:.0%} {where}" for where, share in _mean_shares([each.code_lines for each in profiles])]
    phase_shares = _mean_shares([findings.phase_shares(each) for each in profiles])
    phases = [f"{share:.0%} phase {name}" for name, share in phase_shares]
    text = Text()
    for count in range(1, len(lines) + len(phases) + 1):
        phase_count = min(len(phases), max(count // 2, count - len(lines)))
        longer = terminal.line(", ".join([*lines[: count - phase_count], *phases[:phase_count]]), "dim")
        if count > 2 and longer.cell_len > width:
            break
        text = longer
    text.truncate(max(1, width), overflow="ellipsis")
    return text


def _profiles(states: Iterable[RankState]) -> list[Profile]:
    """Leaves out a silent rank's profile, which shows how it spent its time before it fell silent."""
    return [state.profile for state in states if state.profile and not state.is_silent]


def _waiting_share(states: Iterable[RankState]) -> float | None:
    busy = [profile.busy.share for profile in _profiles(states)]
    return 1 - statistics.median(busy) if busy else None


def _mean_shares(by_rank: Sequence[Mapping[str, float]]) -> list[tuple[str, float]]:
    """Averages shares over ranks. The largest comes first, and those that round to 0% are left out."""
    means: dict[str, float] = defaultdict(float)
    for shares in by_rank:
        for name, share in shares.items():
            means[name] += share / len(by_rank)
    return sorted((item for item in means.items() if item[1] > 0.005), key=lambda item: -item[1])


class _PointExtremes(NamedTuple):
    """A point, and the ranks that had its lowest and highest value. A rank is -1 if none was stored."""

    step: int
    value: float
    lowest: int
    highest: int

    def as_json(self) -> dict[str, object]:
        return {
            "step": self.step,
            "value": terminal.json_number(self.value),
            "lowest": self.lowest if self.lowest >= 0 else None,
            "highest": self.highest if self.highest >= 0 else None,
        }


def show_extremes(folder: Path, key: str, step: int | None, *, as_json: bool) -> None:
    """Prints how often each rank had a key's lowest and highest value, and which did at the last points."""
    run = RunDetails(folder)
    points = _read_points(run, key, step)
    lowest = Counter(point.lowest for point in points if point.lowest >= 0)
    highest = Counter(point.highest for point in points if point.highest >= 0)
    ranks = sorted(lowest.keys() | highest.keys(), key=lambda rank: (-max(lowest[rank], highest[rank]), rank))
    if as_json:
        counts = [{"rank": rank, "lowest": lowest[rank], "highest": highest[rank]} for rank in ranks]
        terminal.print_json({"key": key, "ranks": counts, "points": [point.as_json() for point in points]})
        return

    hosts = run.hosts
    how_often = _rich_table("RANK", "LOWEST", "HIGHEST")
    for rank in ranks[:_MOST_ROWS]:
        shares = (f"{count[rank]:,} ({count[rank] / len(points):.0%})" for count in (lowest, highest))
        how_often.add_row(_rank_and_host(rank, hosts), *shares)
    if len(ranks) > _MOST_ROWS:
        how_often.add_row(Text(f"and {len(ranks) - _MOST_ROWS:,} more", "dim"))

    latest = _rich_table("STEP", "VALUE")
    latest.add_column("LOWEST ON", overflow="fold")
    latest.add_column("HIGHEST ON", overflow="fold")
    for point in points[-_LAST_POINTS:]:
        extremes = _rank_and_host(point.lowest, hosts), _rank_and_host(point.highest, hosts)
        latest.add_row(str(point.step), terminal.number(point.value), *extremes)
    title = terminal.line(f"{key}: {len(points):,} {terminal.plural('point', len(points))}", "bold")
    terminal.console().print(terminal.stacked([title, how_often if step is None else None, latest]))


def _read_points(run: RunDetails, key: str, step: int | None) -> list[_PointExtremes]:
    """Reads a key's points, or those of one step. If there are none, its error says what is there."""
    if key not in run.keys:
        some = curves.some_keys(run.keys, run.own_keys)
        raise TrackerError(f"the run has no metric {key!r}. Among those logged: {some}")
    found = series.read_extremes(run.folder, key)
    if not (found.lowest >= 0).any():
        raise TrackerError(
            f"no ranks are stored for {key!r}: that needs several ranks, diagnosis turned on, "
            "and a key that is not a system series"
        )
    chosen = slice(None) if step is None else found.steps == step
    points = list(map(_PointExtremes, *(column[chosen].tolist() for column in found)))
    if step is not None and not points:
        nearest = min(found.steps.tolist(), key=lambda other: abs(other - step))
        raise TrackerError(f"{key!r} has no point at step {step}: the nearest is at step {nearest}")
    return points


def _rich_table(first: str, *numbers: str) -> Table:
    """Returns a table with one column that folds, and columns of numbers."""
    columns = (Column(heading, justify="right", no_wrap=True) for heading in numbers)
    return Table(Column(first, overflow="fold"), *columns, box=None, pad_edge=False, header_style="bold")


def _rank_and_host(rank: int, hosts: Mapping[int, str]) -> Text:
    if rank < 0:
        return Text("-")
    return terminal.line(f"{rank} ({hosts[rank]})" if hosts.get(rank) else str(rank), limit=28)
