"""What `why` and `ranks` share: the ranks' states in a word each, and how old that knowledge is."""

from __future__ import annotations

import time

from rich.text import Text

from ranktrack._cli import terminal
from ranktrack._cli.report import Report
from ranktrack._journal.ranks import Ranks
from ranktrack._model.evidence import Location, RankState

_SILENCES = {None: "silent", "well": "cut off", "blocked": "holds GIL", "stopped": "stopped", "dead": "dead"}
# Rank 0 writes every 5 s, and less often in a large job. These allow for two writes that are missed.
_STALE_AFTER, _RANKS_PER_STALE_SECOND = 15.0, 160


def condition(state: RankState) -> str:
    if state.ending:
        return state.ending
    if state.is_silent:
        return _SILENCES[state.inspection.state if state.inspection else None]
    return "starting" if not state.pulse else "waiting" if state.pulse.is_waiting else "working"


def last_location(state: RankState) -> Location | None:
    """Of a silent rank that nobody could look into, the last that it sent."""
    return state.location or (state.pulse.location if state.pulse else None)


def absent(ranks: Ranks) -> list[int]:
    """Those that never made a tracker."""
    return sorted(set(range(ranks.world_size)) - {state.rank for state in ranks.states})


def age(report: Report, ranks: Ranks) -> float:
    """Seconds from when the states were written until now, or until the run's end."""
    is_live = report.overview.status == "running"
    return max(0.0, (time.time() if is_live else report.overview.run.updated) - ranks.time)


def is_stale(report: Report, ranks: Ranks) -> bool:
    limit = max(_STALE_AFTER, ranks.world_size / _RANKS_PER_STALE_SECOND)
    return _predates_stall(report, ranks) or age(report, ranks) > limit


def freshness(report: Report, ranks: Ranks) -> Text:
    seconds, is_live = age(report, ranks), report.overview.status == "running"
    span = terminal.span(seconds)
    when = f"{span} ago" if is_live else f"{span} before the end" if seconds >= 1 else "at the end"
    if not is_live and _predates_stall(report, ranks):
        when = "before the stall"
    if is_stale(report, ranks):
        return Text(f"{when}; rank 0 {'has ' * is_live}stopped updating this", "yellow")
    return Text(when, "dim")


def why_unknown(report: Report) -> str:
    """For a run without the ranks' states."""
    reason = "it has diagnose=False, is from a release without diagnosis, or "
    return reason + ("has only just begun" if report.overview.status == "running" else "died at once")


def _predates_stall(report: Report, ranks: Ranks) -> bool:
    """Rank 0 writes the states as soon as it finds a stall. So a later one was found by its deputy."""
    return any(entry.what == "stall" and entry.found > ranks.time for entry in report.current)
