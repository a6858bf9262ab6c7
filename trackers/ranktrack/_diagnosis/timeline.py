"""The picture of ranks against time."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from ranktrack._diagnosis.rules.stalls import idle_seconds, is_waiting
from ranktrack._diagnosis.rules.wording import duration
from ranktrack._model.evidence import RankState
from ranktrack._model.records import Finding

_MOST_ROWS = 48
_MOST_COLUMNS = 180
_PAUSED_AFTER = 2.0
# A row that stands for several ranks shows the highest of these among them.
_ABSENT, _ENDED, _WAITING, _LEAST_BUSY = range(4)
_MOST_BUSY = _LEAST_BUSY + 10
_STUCK = _MOST_BUSY + 1
_SILENT = _MOST_BUSY + 2
_BLUES = [(222 - 19 * shade, 235 - 15 * shade, 247 - 9 * shade) for shade in range(11)]
_COLOURS = [(255, 255, 255), (240, 240, 240), (190, 190, 190), *_BLUES, (230, 120, 20), (0, 0, 0)]
_MARK = 200, 0, 60
_LEGEND = {
    "mostly waits": _LEAST_BUSY + 1,
    "mostly works": _MOST_BUSY - 1,
    "paused, waiting": _WAITING,
    "paused, working": _STUCK,
    "silent": _SILENT,
}
_WIDTH = 900
_LEFT = 110
_TOP = 30
_BOTTOM = 60


class Timeline:
    """Owns a column for each of the latest moments. Only the coordinator's thread calls it."""

    def __init__(self) -> None:
        self._columns: deque[tuple[float, bytes]] = deque(maxlen=_MOST_COLUMNS)
        self._marks: list[Finding] = []

    def add(self, states: Sequence[RankState], now: float) -> None:
        column = bytearray(states[-1].rank + 1 if states else 1)
        for state in states:
            column[state.rank] = _code(state)
        self._columns.append((now, bytes(column)))

    def mark(self, finding: Finding) -> None:
        if not finding.resolved and len(self._marks) < _MOST_COLUMNS:
            self._marks.append(finding)

    def draw(self, path: Path) -> None:
        _draw(self._columns, self._marks, path)


def _code(state: RankState) -> int:
    if state.ending or state.is_silent or not (pulse := state.pulse):
        return _ENDED if state.ending else _SILENT if state.is_silent else _ABSENT
    if idle_seconds(state) > max(_PAUSED_AFTER, 2 * (pulse.usual_gap or 0)):
        return _WAITING if is_waiting(state) else _STUCK
    return _LEAST_BUSY + round(10 * pulse.profile.busy.share) if pulse.profile else _LEAST_BUSY


def _draw(columns: Sequence[tuple[float, bytes]], marks: Sequence[Finding], path: Path) -> None:
    """With Pillow, since importing matplotlib would take the GIL from the training for a second."""
    from PIL import Image, ImageDraw, ImageFont

    ranks = max(len(column) for _, column in columns)
    per_row = math.ceil(ranks / _MOST_ROWS)
    rows = math.ceil(ranks / per_row)
    height = max(12, min(40, 320 // rows))
    start = columns[0][0] - 1
    end = columns[-1][0]
    bottom = _TOP + rows * height
    image = Image.new("RGB", (_WIDTH, bottom + _BOTTOM), "white")
    pen = ImageDraw.Draw(image)
    font = ImageFont.load_default(12)

    def x_of(moment: float) -> float:
        return _LEFT + (_WIDTH - _LEFT - 30) * min(max(moment - start, 0) / max(end - start, 1), 1)

    for (since, _), (until, column) in itertools.pairwise([(start, b""), *columns]):
        for row in range(rows):
            colour = _COLOURS[max(column[row * per_row : (row + 1) * per_row], default=_ABSENT)]
            top = _TOP + row * height
            pen.rectangle((x_of(min(since, until)), top, x_of(until), top + height - 2), colour)
    for row in range(rows):
        first = row * per_row
        last = min((row + 1) * per_row, ranks) - 1
        label = f"rank {first}" if first == last else f"{first}-{last}"
        pen.text((_LEFT - 8, _TOP + (row + 0.5) * height), label, "black", font, "rm")
    for finding in (mark for mark in marks if mark.time >= start):
        x = x_of(finding.time)
        pen.line((x, _TOP - 6, x, bottom), _MARK)
        pen.text((x, _TOP - 8), finding.kind, _MARK, font, "rb")
        for row in {rank // per_row for rank in finding.ranks}:
            y = _TOP + (row + 0.5) * height - 1
            pen.ellipse((x - 5, y - 5, x + 5, y + 5), _MARK, "white")
    pen.text((_LEFT, bottom + 4), f"{duration(end - start)} earlier", "black", font)
    for index, (label, code) in enumerate(_LEGEND.items()):
        x = _LEFT + 150 * index
        pen.rectangle((x, bottom + 32, x + 14, bottom + 46), _COLOURS[code])
        pen.text((x + 20, bottom + 39), label, "black", font, "lm")
    image.save(path, "PNG")
