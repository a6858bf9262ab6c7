"""What can be worked out about one attempt (a "start" entry and all up to the next) from its entries."""

from __future__ import annotations

from pathlib import Path

from ranktrack._journal import lines, points
from ranktrack._journal.lines import Entry
from ranktrack._model.endings import Cause, Verdict
from ranktrack._model.records import Point, Status


class Outcome:
    """Given a journal's entries in order, tells how its last attempt ended."""

    def __init__(self) -> None:
        self.ended: Status | None = None
        self._verdict = Verdict()
        self._time = 0.0

    def add(self, entry: Entry) -> None:
        kind = entry["kind"]
        self._time = max(self._time, entry["us"][-1] / 1e6 if kind == "points" else entry["time"])
        if kind == "start":
            self.ended, self._verdict = None, Verdict()
        elif kind == "end":
            self.ended = entry["status"]
        elif kind == "cause":
            self._verdict.add(Cause.from_entry(entry))

    def cause(self, writer_is_alive: bool) -> Cause | None:
        if self.ended or writer_is_alive:
            return self._verdict.first
        return self._verdict.if_writer_died(self._time)

    def status(self, writer_is_alive: bool) -> Status:
        return self.ended or (
            "running" if writer_is_alive else self._verdict.if_writer_died(self._time).status
        )


def salvage(folder: Path, start: int) -> tuple[list[Point], Status]:
    """For an attempt whose writer died: the points that never became whole, and the status."""
    waiting: dict[tuple[points.Place, str], Point] = {}
    outcome = Outcome()
    for entry, begin, _ in lines.read(folder, start):
        if entry["kind"] == "start" and begin > start:
            break
        outcome.add(entry)
        if entry["kind"] == "points":
            names = ((place, key) for place in points.places(entry) for key in entry["keys"])
            if not entry["whole"]:
                waiting.update(zip(names, points.records(entry), strict=True))
            elif waiting:
                for name in names:
                    waiting.pop(name, None)
    return [waiting[name] for name in sorted(waiting)], outcome.status(writer_is_alive=False)
