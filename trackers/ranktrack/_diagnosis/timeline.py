"""The picture of ranks against time, which is stored as the image `findings/ranks` after a finding.

Each check adds a column, with one byte for each rank that says what it was doing.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from ranktrack._diagnosis.rules.wording import duration
from ranktrack._model.evidence import RankState
from ranktrack._model.records import Finding

_MOST_COLUMNS = 180
"""The picture shows this many checks, which are a few minutes."""
_MOST_ROWS = 48
"""In a larger job, each row stands for several ranks, and shows the highest code among them."""
_PAUSED_AFTER = 2.0
"""A rank is drawn as paused after this many seconds without progress, or two of its usual gaps."""

# These are the codes in a column. Those from `_LEAST_BUSY` to `_MOST_BUSY` are tenths of the busy share.
_ABSENT = 0
_ENDED = 1
_PAUSED_WAITING = 2
_LEAST_BUSY = 3
_MOST_BUSY = _LEAST_BUSY + 10
_PAUSED_WORKING = _MOST_BUSY + 1
_SILENT = _MOST_BUSY + 2

_BLUES = [(222 - 19 * shade, 235 - 15 * shade, 247 - 9 * shade) for shade in range(11)]
_COLOUR_OF_CODE = [(255, 255, 255), (240, 240, 240), (190, 190, 190), *_BLUES, (230, 120, 20), (0, 0, 0)]
_FINDING_COLOUR = 200, 0, 60
_LEGEND = {
    "mostly waits": _LEAST_BUSY + 1,
    "mostly works": _MOST_BUSY - 1,
    "paused, waiting": _PAUSED_WAITING,
    "paused, working": _PAUSED_WORKING,
    "silent": _SILENT,
}

# These are the picture's width and its margins, in pixels.
_WIDTH = 900
_LEFT = 110
_RIGHT = 30
_TOP = 30
_BOTTOM = 60


class Timeline:
    """Owns the latest columns, and the findings to mark on them. Only the coordinator's thread calls it."""

    def __init__(self) -> None:
        self._columns: deque[tuple[float, bytes]] = deque(maxlen=_MOST_COLUMNS)
        self._findings: list[Finding] = []

    def add(self, states: Sequence[RankState], now: float) -> None:
        column = bytearray(states[-1].rank + 1 if states else 1)
        for state in states:
            column[state.rank] = _code(state)
        self._columns.append((now, bytes(column)))

    def mark(self, finding: Finding) -> None:
        if not finding.resolved and len(self._findings) < _MOST_COLUMNS:
            self._findings.append(finding)

    def draw(self, path: Path) -> None:
        """Writes a PNG. It uses Pillow, since importing matplotlib would hold the GIL for a second."""
        from PIL import Image, ImageDraw, ImageFont

        columns = self._columns
        start = columns[0][0] - 1
        end = columns[-1][0]
        rank_count = max(len(column) for _, column in columns)
        ranks_per_row = math.ceil(rank_count / _MOST_ROWS)
        row_count = math.ceil(rank_count / ranks_per_row)
        row_height = max(12, min(40, 320 // row_count))
        bottom = _TOP + row_count * row_height
        image = Image.new("RGB", (_WIDTH, bottom + _BOTTOM), "white")
        pen = ImageDraw.Draw(image)
        font = ImageFont.load_default(12)

        def x_of(moment: float) -> float:
            return _LEFT + (_WIDTH - _LEFT - _RIGHT) * min(max(moment - start, 0) / max(end - start, 1), 1)

        for (since, _), (until, column) in itertools.pairwise([(start, b""), *columns]):
            for row in range(row_count):
                code = max(column[row * ranks_per_row : (row + 1) * ranks_per_row], default=_ABSENT)
                top = _TOP + row * row_height
                box = x_of(min(since, until)), top, x_of(until), top + row_height - 2
                pen.rectangle(box, _COLOUR_OF_CODE[code])

        for row in range(row_count):
            first = row * ranks_per_row
            last = min(first + ranks_per_row, rank_count) - 1
            label = f"rank {first}" if first == last else f"{first}-{last}"
            pen.text((_LEFT - 8, _TOP + (row + 0.5) * row_height), label, "black", font, "rm")

        for finding in self._findings:
            if finding.time >= start:
                x = x_of(finding.time)
                pen.line((x, _TOP - 6, x, bottom), _FINDING_COLOUR)
                pen.text((x, _TOP - 8), finding.kind, _FINDING_COLOUR, font, "rb")
                for row in {rank // ranks_per_row for rank in finding.ranks}:
                    y = _TOP + (row + 0.5) * row_height - 1
                    pen.ellipse((x - 5, y - 5, x + 5, y + 5), _FINDING_COLOUR, "white")

        pen.text((_LEFT, bottom + 4), f"{duration(end - start)} earlier", "black", font)
        for index, (label, code) in enumerate(_LEGEND.items()):
            x = _LEFT + 150 * index
            pen.rectangle((x, bottom + 32, x + 14, bottom + 46), _COLOUR_OF_CODE[code])
            pen.text((x + 20, bottom + 39), label, "black", font, "lm")
        image.save(path, "PNG")


def _code(state: RankState) -> int:
    if state.ending:
        return _ENDED
    if state.is_silent:
        return _SILENT
    if not state.heartbeat:
        return _ABSENT
    if state.idle_seconds > max(_PAUSED_AFTER, 2 * (state.heartbeat.usual_gap or 0)):
        return _PAUSED_WAITING if state.is_waiting else _PAUSED_WORKING
    return _LEAST_BUSY + round(10 * state.profile.busy.share) if state.profile else _LEAST_BUSY
