"""`ranktrack export`. With several runs, each row begins with its run's id."""

from __future__ import annotations

import csv
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ranktrack._cli import curves
from ranktrack._cli.render import terminal
from ranktrack._cli.render.terminal import json_number, json_value, print_json
from ranktrack._journal.read import series, summary
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.read.run import Run
from ranktrack._model.records import TrackerError
from ranktrack._runtime.warnings import say

_Parts = Iterator[tuple[tuple[str, ...], series.Series]]
"""Points, after the texts that their rows begin with."""


def points(folders: Sequence[Path], patterns: Sequence[str], as_json: bool, *, with_abandoned: bool) -> None:
    ids = {folder: summary.load(folder).id for folder in folders}  # refuses a newer format
    headings = ("run", "key") if len(folders) > 1 else ("key",)
    # One replay at a time, since each may hold many points. The first is kept: most often it is the only one.
    first = Replay(folders[0], skipped=say).advance()
    if not all(curves.matching_keys(first.metrics.keys, [pattern]) for pattern in patterns):
        others = (key for folder in folders[1:] for key in Replay(folder).advance().metrics.keys)
        curves.require_matches({*first.metrics.keys, *others}, patterns)
    (_json if as_json else _csv)(headings, _parts(ids, first, patterns, len(headings), with_abandoned))
    sys.stdout.flush()


def table(folders: Sequence[Path], key: str, as_json: bool) -> None:
    tables = []
    logged = set[str]()
    for folder in dict.fromkeys(folders):
        run = Run(folder, summary.load(folder))
        tables.append((run.id, run.tables.get(key, [])))
        logged |= run.tables.keys()
    if key not in logged:
        raise TrackerError(f"there is no table {key!r}. Those logged: {', '.join(sorted(logged)) or 'none'}")
    headings = list(dict.fromkeys(name for _, rows in tables for row in rows for name in row))
    label = "run"
    while label in headings:  # the table's own column keeps its name
        label = f"_{label}"
    is_several = len(folders) > 1
    found = [{label: id, **row} if is_several else row for id, rows in tables for row in rows]
    if as_json:
        print_json(json_value(found))
    else:
        terminal.print_csv([label] * is_several + headings, found)


def _parts(
    ids: Mapping[Path, str], first: Replay, patterns: Sequence[str], texts: int, with_abandoned: bool
) -> _Parts:
    for folder, id in ids.items():
        replay = first if folder == first.folder else Replay(folder, skipped=say).advance()
        keys = curves.matching_keys(replay.metrics.keys, patterns)
        for key, part in series.parts(replay, keys, with_abandoned=with_abandoned):
            yield (id, key)[-texts:], part


def _rows(part: series.Series) -> Iterator[tuple[int, float, float]]:
    return zip(part.steps.tolist(), part.values.tolist(), part.times.tolist(), strict=True)


def _csv(headings: Sequence[str], parts: _Parts) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow((*headings, "step", "value", "time"))
    for texts, part in parts:
        cells = tuple(map(terminal.csv_text, texts))
        writer.writerows(cells + row for row in _rows(part))


def _json(headings: Sequence[str], parts: _Parts) -> None:
    sys.stdout.write("[")
    comma = ""
    for texts, part in parts:
        start = json.dumps(dict(zip(headings, texts, strict=True)))[:-1]
        for step, value, time in _rows(part):
            number = repr(json_number(value)).replace("'", '"')  # several times faster than json.dumps
            sys.stdout.write(f'{comma}\n{start}, "step": {step}, "value": {number}, "time": {time}}}')
            comma = ","
    sys.stdout.write("\n]\n")
