"""`ranktrack export`."""

from __future__ import annotations

import csv
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ranktrack._cli import curves
from ranktrack._cli.report import Report
from ranktrack._cli.terminal import json_number
from ranktrack._journal.sorting import Points
from ranktrack._model.text import printable


def export(folder: Path, patterns: Sequence[str], as_json: bool) -> None:
    points = Report(folder).points
    curves.require_matches(points.steps, patterns)
    (_json if as_json else _csv)(points, curves.matching(points.steps, patterns))
    sys.stdout.flush()


def _rows(points: Points, key: str) -> Iterator[tuple[int, float, float]]:
    for rows in points.of(key):
        yield from zip(
            rows["step"].tolist(), rows["value"].tolist(), (rows["us"] / 1e6).tolist(), strict=True
        )


def _csv(points: Points, keys: Sequence[str]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(("key", "step", "value", "time"))
    for key in keys:
        cell = _inert(key)
        writer.writerows((cell, *row) for row in _rows(points, key))


def _inert(key: str) -> str:
    """An apostrophe makes a cell text. A key that begins with one gets another, so that no two merge."""
    return "'" * key.lstrip().startswith(("=", "+", "-", "@", "'")) + printable(key)


def _json(points: Points, keys: Sequence[str]) -> None:
    sys.stdout.write("[")
    comma = ""
    for key in keys:
        name = json.dumps(key)
        for step, value, time in _rows(points, key):
            number = repr(json_number(value)).replace("'", '"')  # several times faster than json.dumps
            sys.stdout.write(f'{comma}\n{{"key": {name}, "step": {step}, "value": {number}, "time": {time}}}')
            comma = ","
    sys.stdout.write("\n]\n")
