"""`ranktrack ranks`."""

from __future__ import annotations

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rich.table import Table
from rich.text import Text

from ranktrack._cli import curves
from ranktrack._cli.render import findings as rank_states
from ranktrack._cli.render import terminal
from ranktrack._cli.render.findings import condition
from ranktrack._cli.runs import RunDetails
from ranktrack._diagnosis.rules.stalls import SHORTEST_STALL
from ranktrack._diagnosis.rules.wording import some_ranks
from ranktrack._journal.read import series
from ranktrack._model.evidence import Profile, RankState
from ranktrack._model.records import TrackerError
from ranktrack._model.text import rank_ranges

_MOST_ROWS, _MOST_ODD = 16, 6  # a row may take two lines
_WORDS = ("RANK", "HOST", "STATE", "FROM MEDIAN")
_ROOM_FOR_TIME = 60


class _Row(NamedTuple):
    states: Sequence[RankState]
    host: str
    mark: str = ""


def ranks(folder: Path, wants_json: bool) -> None:
    report = RunDetails(folder)
    known = report.ranks
    if not known:
        raise TrackerError(f"the run has no record of its ranks: {rank_states.why_unknown(report)}")
    if wants_json:
        terminal.print_json(report.overview.as_json() | ranks_as_json(report))
        return
    console = terminal.console()
    rows = _rows(known.states, report.suspect_ranks)
    lines = report.overview.heading(console.width)
    lines += [Text.assemble(("as they were ", "dim"), rank_states.freshness(report, known)), Text()]
    lines += _table(rows, console.width)
    marks = {"!": "a suspect: see `ranktrack why`", "*": "unlike the rest"}
    notes = [f"{mark} {text}" for mark, text in marks.items() if any(row.mark == mark for row in rows)]
    missing = rank_states.absent(known)
    if missing:
        notes.append(f"{some_ranks(missing)} never made a tracker")
    lines += terminal.wrapped("; ".join(notes), console.width, "dim") if notes else []
    console.print(Text("\n").join(lines))


def ranks_as_json(report: RunDetails) -> dict[str, Any]:
    known = report.ranks
    if not known:
        return {"ranks_time": None, "ranks_stale": False, "ranks": []}
    suspects = set(report.suspect_ranks)
    missing = rank_states.absent(known)
    found = [_rank_as_json(state, state.rank in suspects) for state in known.states]
    blank = {"host": None, "state": "absent", "silence": None}
    found += [_rank_as_json(RankState(rank, ""), rank in suspects) | blank for rank in missing]
    return {
        "ranks_time": known.time,
        "ranks_stale": rank_states.is_stale(report, known),
        "ranks": sorted(found, key=lambda rank: rank["rank"]),
    }


def _rank_as_json(state: RankState, is_suspect: bool) -> dict[str, Any]:
    pulse = state.heartbeat
    location = rank_states.last_location(state)
    profile, collective = (pulse.profile, pulse.collective) if pulse else (None, None)
    key, share = state.distance or (None, 0.0)
    return {
        "rank": state.rank,
        "host": state.host,
        "state": condition(state),
        "suspect": is_suspect,
        "step": pulse and pulse.step,
        "silence": state.silence,
        "idle": state.idle_seconds if pulse else None,
        "where": location and location.where,
        "stack": location.stack.splitlines() if location else [],
        "collective": collective and f"{collective.operation} #{collective.number}",
        "waiting": profile and 1 - profile.busy.share,
        "places": profile.code_lines if profile else {},
        "phases": _phases(profile) if profile else {},
        "distance": key and {"key": key, "share": terminal.json_number(share)},
    }


def _rows(states: Sequence[RankState], suspects: Iterable[int]) -> list[_Row]:
    """A row per rank if they fit. Else the odd ranks, then the hosts; those that wait most share a row."""
    marks = dict.fromkeys(suspects, "!")
    marks |= {rank: "*" for rank in odd_ranks(states) if rank not in marks}
    if len(states) <= _MOST_ROWS:
        return [_Row([state], state.host, marks.get(state.rank, "")) for state in states]
    by_rank = {state.rank: state for state in states}
    odd = [by_rank[rank] for rank in marks if rank in by_rank]
    rows = [_Row([state], state.host, marks[state.rank]) for state in odd[:_MOST_ODD]]
    for mark in "!*":
        more = [state for state in odd[_MOST_ODD:] if marks[state.rank] == mark]
        if more:
            rows.append(_Row(more, _hosts(more), mark))
    hosts: dict[str, list[RankState]] = defaultdict(list)
    for state in states:
        if state.rank not in marks:
            hosts[state.host].append(state)
    nodes = list(hosts.values())
    room = _MOST_ROWS - len(rows)
    if len(nodes) > room:
        near_odd = {state.host for state in odd[:_MOST_ODD]}
        nodes.sort(key=lambda node: (node[0].host not in near_odd, _waits(node) or 0))
        nodes[room - 1 :] = [list(itertools.chain(*nodes[room - 1 :]))]
    return rows + [_Row(node, _hosts(node)) for node in nodes]


def _hosts(states: Sequence[RankState]) -> str:
    hosts = {state.host for state in states}
    return states[0].host if len(hosts) == 1 else f"{len(hosts):,} hosts"


def _table(rows: Sequence[_Row], width: int) -> list[Text]:
    cells = [_cells(row) for row in rows]
    names = [name for name in _cells(_Row([RankState(0, "")], "")) if any(c[name] != "-" for c in cells)]
    texts = [{name: Text(name, "bold") for name in names}]
    for row, its in zip(rows, cells, strict=True):
        style = {"!": "bold red", "*": "yellow"}.get(row.mark, "")
        texts.append({name: terminal.line(its[name], style) for name in names})
    widths = {name: max(text[name].cell_len for text in texts) for name in names}
    gap = 2 if sum(widths.values()) + 2 * (len(names) - 1) <= width else 1
    while sum(widths.values()) + gap * (len(names) - 1) > width:
        widest = max(widths, key=lambda name: widths[name] * (name in ("HOST", "FROM MEDIAN")))
        if widths[widest] <= len(widest):
            break
        widths[widest] -= 1
    first, *lines = terminal.aligned(texts, widths, gap, [name for name in names if name not in _WORDS])
    if not any(_profiles(row.states) for row in rows):
        return [first, *lines]
    used = sum(widths.values()) + gap * len(names)
    if width - used < _ROOM_FOR_TIME:
        below = [Text("  ") + _time(row.states, width - 2) for row in rows]
        return [
            first,
            *(line for pair in zip(lines, below, strict=True) for line in pair if line.plain.strip()),
        ]
    beside = [Text("TIME GOES TO", "bold"), *(_time(row.states, width - used) for row in rows)]
    pairs = zip([first, *lines], beside, strict=True)
    return [Text.assemble(line, " " * (used - line.cell_len), time) for line, time in pairs]


def _cells(row: _Row) -> dict[str, str]:
    """Of several ranks: the commonest state, the median of the waits, and otherwise the worst."""
    states = row.states
    waits = _waits(row.states)
    numbers = rank_ranges(state.rank for state in states).partition(" ")[2].replace(" ", "")
    steps = [state.heartbeat.step for state in states if state.heartbeat and state.heartbeat.step is not None]
    live = [state for state in states if state.ending != "finished"]
    distances = [state.distance for state in states if state.distance]
    key, share = max(distances, key=lambda distance: abs(distance[1]), default=("", 0.0))
    return {
        "RANK": (numbers if len(numbers) <= 11 else f"{len(states):,} ranks") + row.mark,
        "HOST": row.host or "-",
        "STATE": Counter(map(condition, states)).most_common(1)[0][0],
        "STEP": str(min(steps, default="-")),
        "IDLE": terminal.span(max(state.idle_seconds for state in live)) if live else "-",
        "SILENT": terminal.span(max(state.silence for state in live)) if live else "-",
        "WAITS": "-" if waits is None else f"{waits:.0%}",
        "FROM MEDIAN": f"{_percent(share)} {key}" if key else "-",
    }


def _percent(share: float) -> str:
    whole = round(100 * share, 0)
    return f"{'+' * (whole > 0)}{terminal.number(whole or 0)}%"


def _time(states: Sequence[RankState], width: int) -> Text:
    """The largest places and phases, as many as fit."""
    profiles = _profiles(states)
    places = [f"{share:.0%} {place}" for place, share in _means([p.code_lines for p in profiles])]
    phases = [f"{share:.0%} phase {name}" for name, share in _means([_phases(p) for p in profiles])]
    text = Text()
    for count in range(1, len(places) + len(phases) + 1):
        of_phases = min(len(phases), max(count // 2, count - len(places)))
        longer = terminal.line(", ".join([*places[: count - of_phases], *phases[:of_phases]]), "dim")
        if count > 2 and longer.cell_len > width:
            break
        text = longer
    text.truncate(max(1, width), overflow="ellipsis")
    return text


def _profiles(states: Iterable[RankState]) -> list[Profile]:
    return [state.heartbeat.profile for state in states if state.heartbeat and state.heartbeat.profile]


def _waits(states: Iterable[RankState]) -> float | None:
    busy = [profile.busy.share for profile in _profiles(states)]
    return 1 - statistics.median(busy) if busy else None


def _phases(profile: Profile) -> dict[str, float]:
    """Each one's share of the time."""
    return {
        name: total.seconds / profile.seconds for name, total in profile.phases.items() if profile.seconds
    }


def _means(shares: Sequence[Mapping[str, float]]) -> list[tuple[str, float]]:
    """The largest first, without those that round to nothing."""
    means: dict[str, float] = defaultdict(float)
    for of_rank in shares:
        for name, share in of_rank.items():
            means[name] += share / len(shares)
    return sorted((item for item in means.items() if item[1] > 0.005), key=lambda item: -item[1])


# MERGED from rank_extremes: `ranktrack ranks --key`: which ranks had the lowest and the highest value of a
# metric's points.


_MOST_RANKS = 16
_MOST_POINTS = 10


class _Point(NamedTuple):
    step: int
    value: float
    lowest: int
    """A rank, or -1 if none was stored, as is `highest`."""
    highest: int


def extremes_of_key(folder: Path, key: str, step: int | None, as_json: bool) -> None:
    report = RunDetails(folder)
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
    left = len(ranks[_MOST_RANKS:])
    if left:
        often.add_row(Text(f"and {left:,} more", "dim"))
    title = terminal.line(f"{key}: {len(points):,} point{'s' * (len(points) != 1)}", "bold")
    parts = title, often if step is None else None, _latest(points, hosts)
    terminal.console().print(terminal.stacked(parts))


def _points(report: RunDetails, key: str, step: int | None) -> list[_Point]:
    if key not in report.keys:
        some = ", ".join(curves.shown_keys(report.keys, (), report.own_keys)[:10]) or "none"
        raise TrackerError(f"the run has no metric {key!r}. Among those logged: {some}")
    found = series.read_extremes(report.folder, key)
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


# MERGED from odd_ranks: The ranks that are worth a row of their own. This is far weaker evidence than a
# finding needs.


_BUSIER_BY = 0.25
_FURTHER_BY = 10
_SMALLEST_DISTANCE = 0.1


def odd_ranks(states: Sequence[RankState]) -> list[int]:
    """Those that are silent or have failed, unlike most; then the idle, the busy and the distant ones."""
    found = [
        *_beyond(states, lambda state: state.is_silent, lambda usual: usual),
        *_beyond(states, lambda state: state.ending in ("failed", "killed"), lambda usual: usual),
        *_beyond(states, _idle, lambda usual: max(SHORTEST_STALL, 2 * usual)),
        *_beyond(states, _busy, lambda usual: usual + _BUSIER_BY),
        *_beyond(states, _distance, lambda usual: max(_SMALLEST_DISTANCE, _FURTHER_BY * usual)),
    ]
    return list(dict.fromkeys(found))


def _beyond(
    states: Sequence[RankState], measure: Callable[[RankState], float | None], limit: Callable[[float], float]
) -> list[int]:
    """The ranks beyond the `limit` that goes with the median, the furthest first."""
    values = {state.rank: value for state in states if (value := measure(state)) is not None}
    most = limit(statistics.median(values.values())) if values else 0
    return sorted((rank for rank in values if values[rank] > most), key=lambda rank: -values[rank])


def _idle(state: RankState) -> float | None:
    return None if state.ending else state.idle_seconds


def _busy(state: RankState) -> float | None:
    return state.heartbeat.profile.busy.share if state.heartbeat and state.heartbeat.profile else None


def _distance(state: RankState) -> float | None:
    return abs(state.distance[1]) if state.distance else None
