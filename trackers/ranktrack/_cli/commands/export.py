"""`ranktrack export`: points or a table, as CSV or JSON. With several runs, each row has its run's id."""

from __future__ import annotations

import csv
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from ranktrack._cli import curves
from ranktrack._cli.render import terminal
from ranktrack._journal.read import series, summary
from ranktrack._journal.read.parts import Part, Parts
from ranktrack._journal.read.run import Run
from ranktrack._model.records import TrackerError
from ranktrack._runtime.warnings import say

_LabelledPoints = tuple[tuple[str, ...], series.Series]
"""These are the labels with which some rows begin, such as their key, and the points of those rows."""


def export_points(
    folders: Sequence[Path], patterns: Sequence[str], *, as_json: bool, with_abandoned: bool
) -> None:
    """Prints the points as they are read, so that its memory does not grow with them."""
    ids = {folder: summary.load(folder).id for folder in folders}  # This also refuses a newer format.
    is_several = len(folders) > 1
    # Only the first run is kept, since each may hold many points. Most often it is the only one.
    first = _read(folders[0], say)
    if not all(curves.matching_keys(first.metrics(), [pattern]) for pattern in patterns):
        others = (key for folder in folders[1:] for key in _read(folder, lambda message: None).metrics())
        curves.require_matches({*first.metrics(), *others}, patterns)

    def parts() -> Iterator[_LabelledPoints]:
        for folder, run_id in ids.items():
            run = first if folder == folders[0] else _read(folder, say)
            names = set(curves.matching_keys(run.metrics(), patterns))
            for part in run.all:
                keys = sorted(part.keys_named(names, part.replay.metrics.keys))
                for key, points in series.parts(part.replay, keys, with_abandoned=with_abandoned):
                    name = part.names.get(key, key)
                    yield (run_id, name) if is_several else (name,), points

    write = _write_json if as_json else _write_csv
    write(("run", "key") if is_several else ("key",), parts())
    sys.stdout.flush()


def export_table(folders: Sequence[Path], key: str, *, as_json: bool) -> None:
    """Prints the rows of one of the user's tables. It is an error if none of the runs has it."""
    tables = []
    logged: set[str] = set()
    for folder in dict.fromkeys(folders):
        run = Run(folder, summary.load(folder))
        tables.append((run.id, run.tables.get(key, [])))
        logged |= run.tables.keys()
    if key not in logged:
        raise TrackerError(f"there is no table {key!r}. Those logged: {', '.join(sorted(logged)) or 'none'}")
    rows = [row for _, of_run in tables for row in of_run]
    headings = list(dict.fromkeys(name for row in rows for name in row))
    if len(folders) > 1:
        id_heading = "run"
        while id_heading in headings:  # The table's own column keeps its name.
            id_heading = f"_{id_heading}"
        headings.insert(0, id_heading)
        rows = [{id_heading: run_id, **row} for run_id, of_run in tables for row in of_run]
    if as_json:
        terminal.print_json(terminal.json_value(rows))
    else:
        terminal.print_csv(headings, rows)


def _read(folder: Path, skipped: Callable[[str], None]) -> Parts:
    return Parts(Part(folder, skipped).advance(), skipped).advance()


def _write_csv(headings: Sequence[str], parts: Iterable[_LabelledPoints]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow((*headings, "step", "value", "time"))
    for labels, part in parts:
        cells = tuple(map(terminal.csv_text, labels))
        writer.writerows(cells + row for row in _rows(part))


def _write_json(headings: Sequence[str], parts: Iterable[_LabelledPoints]) -> None:
    """Formats each object by hand, which is several times faster than `json.dumps`."""
    json_number = terminal.json_number
    sys.stdout.write("[")
    comma = ""
    for labels, part in parts:
        start = json.dumps(dict(zip(headings, labels, strict=True))).removesuffix("}")
        for step, value, time in _rows(part):
            number = repr(json_number(value)).replace("'", '"')
            sys.stdout.write(f'{comma}\n{start}, "step": {step}, "value": {number}, "time": {time}}}')
            comma = ","
    sys.stdout.write("\n]\n")


def _rows(part: series.Series) -> Iterator[tuple[int, float, float]]:
    return zip(part.steps.tolist(), part.values.tolist(), part.times.tolist(), strict=True)
