"""`ranktrack export`."""

from __future__ import annotations

import csv
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ranktrack._cli import curves
from ranktrack._cli.terminal import json_number
from ranktrack._journal import series, summary
from ranktrack._journal.replay import Replay
from ranktrack._model.text import printable
from ranktrack._runtime import say


def export(folder: Path, patterns: Sequence[str], as_json: bool) -> None:
    summary.load(folder)  # refuses a newer format
    replay = Replay(folder, skipped=say).advance()
    curves.require_matches(replay.metrics.keys, patterns)
    (_json if as_json else _csv)(series.parts(replay, curves.matching(replay.metrics.keys, patterns)))
    sys.stdout.flush()


def _rows(part: series.Series) -> Iterator[tuple[int, float, float]]:
    return zip(part.steps.tolist(), part.values.tolist(), part.times.tolist(), strict=True)


def _csv(parts: Iterator[tuple[str, series.Series]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(("key", "step", "value", "time"))
    for key, part in parts:
        cell = _inert(key)
        writer.writerows((cell, *row) for row in _rows(part))


def _inert(key: str) -> str:
    """An apostrophe makes a cell text. A key that begins with one gets another, so that no two merge."""
    return "'" * key.lstrip().startswith(("=", "+", "-", "@", "'")) + printable(key)


def _json(parts: Iterator[tuple[str, series.Series]]) -> None:
    sys.stdout.write("[")
    comma = ""
    for key, part in parts:
        name = json.dumps(key)
        for step, value, time in _rows(part):
            number = repr(json_number(value)).replace("'", '"')  # several times faster than json.dumps
            sys.stdout.write(f'{comma}\n{{"key": {name}, "step": {step}, "value": {number}, "time": {time}}}')
            comma = ","
    sys.stdout.write("\n]\n")
