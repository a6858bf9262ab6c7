"""Makes the page's texts and tables. They are plain text, which the templates escape."""

from __future__ import annotations

import base64
import io
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from ranktrack._cli.commands import compare, why
from ranktrack._cli.render import endings, findings, nodes, roles, sections, terminal, watched
from ranktrack._cli.report import code_changes
from ranktrack._cli.report.thinning import ordered_keys
from ranktrack._cli.runs import RunDetails
from ranktrack._diagnosis.findings import ERROR_AFTER_FINISH
from ranktrack._diagnosis.rules.wording import duration, ranks_on_hosts, some_ranks
from ranktrack._journal import files
from ranktrack._journal.read import scanning
from ranktrack._model.artifacts import aliases_of
from ranktrack._model.entries import ConsoleEntry, ReferenceEntry
from ranktrack._model.hosts import RANKS_BY_HOST
from ranktrack._model.text import cut

MOST_FINDINGS = 50
_MOST_ROWS = 200
_MOST_OF_A_KIND = 12
"""The page has so many rows of one of its own tables, and so many stacks, images, histograms and so on."""
_EARLIER_FAILURES = 3
_FILES_OF_A_KEY = 6
_LAST_ROWS = 10
_MOST_COLUMNS = 20
_CONSOLE_LINES = 100
_LONGEST_CELL = 400
_LONGEST_TEXT = 20_000
_IMAGE_SIDE = 720
_LARGEST_PNG = 100_000
_HISTOGRAM_BINS = 40
_LONGEST_NAME = 30
_OWN_PICTURE = "findings/ranks"
"""This image is left out, since the map shows the same and more."""
_TIME_PARTS = {"startup": "start-up", "abandoned": "rewound steps", "restarts": "restarting"}


class Cell(NamedTuple):
    text: str
    number: float | None = None
    """A column is sorted by this where it is given."""


class Table(NamedTuple):
    headings: Sequence[str]
    rows: list[list[Cell]]
    left_out: int


def of_run(run: RunDetails) -> dict[str, Any]:
    """Returns what run.html shows."""
    contents = run.replay.contents
    overview = run.overview
    cause = run.ending.cause if run.ending else None
    suspects = suspects_of(run)
    failed = [each for each in run.attempts[:-1] if each.cause]
    processes = sorted(run.roles, key=roles.urgency)
    provenance = {name: value for name, value in run.provenance.items() if name != RANKS_BY_HOST}
    return {
        "title": overview.label,
        "status": overview.status if overview.stalled_for is None else "failed",
        "status_text": overview.status_text().plain,
        "about": overview.heading()[1].plain,
        "is_live": run.is_live,
        "has_one_rank": all(each.world_size == 1 for each in run.attempts),
        "notes": cut(overview.run.notes or "", _LONGEST_TEXT),
        "verdict": [cut(line, _LONGEST_TEXT) for line in _verdict(run)],
        "suspect": ranks_on_hosts(suspects, run.attempts[-1].hosts) if suspects else None,
        "last_words": cut(
            cause.cause.text if cause else contents.texts.get(ERROR_AFTER_FINISH, ""), _LONGEST_TEXT
        ),
        "findings": [
            {
                "entry": entry,
                "title": findings.title_of(run, entry, 0),
                "text": cut(entry.text, _LONGEST_TEXT),
                "is_open": entry in run.unresolved,
            }
            for entry in run.findings[:MOST_FINDINGS]
        ],
        "finding_count": len(run.findings),
        "watched": _table(("Subject", "State", "Seen"), watched.subjects(run)),
        "no_states": findings.why_no_states(run),
        "stacks": _stacks(run),
        "console": _console(run),
        "wall_time": _wall_time(run),
        "hardware": _hardware(run),
        "params": _values("Param", run.params),
        "annotated": _values("Name", run.annotated),
        "provenance": _table(("Name", "Value"), provenance.items()),
        "attempts": _attempts(run),
        "earlier_failures": [
            f"Attempt {each.number}: {each.explanation[0]}" for each in failed[-_EARLIER_FAILURES:]
        ],
        "roles": _roles(processes),
        "role_troubles": [text for each in processes for text in _troubles(each)][:_MOST_OF_A_KIND],
        "patches": code_changes.of_run(run),
        "inputs": _table(("From run", "Name", "Version"), contents.inputs),
        "checkpoints": _checkpoints(run),
        **_records(run),
        "images": _latest_files(run, "images"),
        "media": _latest_files(run, "media"),
    }


def of_runs(runs: Sequence[RunDetails]) -> dict[str, Any]:
    """Returns what runs.html shows."""
    labels = list(map(_label_of, runs))
    params = compare.differing_params(runs)
    own_keys = {key for run in runs for key in run.own_keys}
    keys = [key for key in ordered_keys(runs) if key not in own_keys]
    annotated = sorted({name for run in runs for name in run.annotated} - set(keys))
    names = [*keys, *annotated][:_MOST_COLUMNS]
    few_params = list(params)[: _MOST_COLUMNS // 4]
    rows = []
    for label, run in zip(labels, runs, strict=True):
        overview = run.overview
        values = {key: run.last[key][1] for key in names if key in run.keys} | run.annotated
        row = [label, overview.status_text().plain, *(_rounded(values.get(name)) for name in names)]
        row += [overview.run.last_step, Cell(terminal.span(overview.duration), overview.duration)]
        rows.append([*row, *(run.params.get(name) for name in few_params)])
    return {
        "title": f"{len(runs)} runs compared",
        "results": _table(["Run", "Status", *names, "Step", "Time", *few_params], rows, len(runs)),
        "patches": code_changes.of_runs(dict(zip(runs, labels, strict=True))),
        "run_count": len(runs),
        "results_left_out": len(keys) + len(annotated) - len(names),
        "params": _table(
            ["Param", *labels], ([name, *(cell.plain for cell in row)] for name, row in params.items())
        ),
    }


def suspects_of(run: RunDetails) -> list[int]:
    """Returns the ranks that the cause blames, or without a cause those of the unresolved findings."""
    cause = run.ending.cause if run.ending else None
    return list(cause.suspects if cause else run.suspect_ranks)


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))


def _label_of(run: RunDetails) -> str:
    """Returns a label that has room in a table. The id stays whole, to tell the runs apart."""
    return terminal.line(run.overview.label, limit=len(run.overview.run.id) + _LONGEST_NAME).plain


def _table(headings: Sequence[str], rows: Iterable[Iterable[object]], most: int = _MOST_ROWS) -> Table:
    every = list(rows)
    cells = [list(map(_cell, row)) for row in every[:most]]
    return Table([cut(heading, _LONGEST_CELL) for heading in headings], cells, len(every) - len(cells))


def _values(heading: str, values: Mapping[str, object]) -> Table:
    """Lists values by name. None is a value here, and no empty cell."""
    rows = ((name, "null" if value is None else value) for name, value in sorted(values.items()))
    return _table((heading, "Value"), rows)


def _cell(value: object) -> Cell:
    if isinstance(value, Cell):
        return value
    if isinstance(value, float):
        return Cell(repr(value), value if math.isfinite(value) else None)
    text = "" if value is None else cut(terminal.cell(value), _LONGEST_CELL)
    return Cell(text, value if type(value) is int else None)


def _rounded(value: object) -> object:
    return _cell(value)._replace(text=terminal.number(value)) if isinstance(value, float) else value


def _verdict(run: RunDetails) -> list[str]:
    """Returns a headline and its evidence."""
    if run.ending:
        changes = endings.change_lines(run, terminal.LONGEST_LINE)
        return [*run.ending.explanation, *(line.plain for line in changes)]
    if ERROR_AFTER_FINISH in run.replay.contents.texts:
        return ["The process failed after the script had finished this run."]
    if run.unresolved:
        count = len(run.unresolved)
        kinds = ", ".join(dict.fromkeys(entry.what for entry in run.unresolved))
        return [f"{count:,} unresolved {terminal.plural('finding', count)}: {kinds}."]
    return [why.nothing_found(run)]


def _stacks(run: RunDetails) -> dict[str, Any] | None:
    snapshot = None if run.overview.status == "finished" else run.ranks
    if not snapshot:
        return None
    stacks = why.stacks_of(run, snapshot)
    absent = findings.absent_ranks(snapshot)
    return {
        "freshness": findings.freshness(run, snapshot).plain,
        "absent": some_ranks(absent) if absent else None,
        "left_out": len(stacks) - _MOST_OF_A_KIND,
        "shown": [(each, cut("\n".join(each.frames), _LONGEST_TEXT)) for each in stacks[:_MOST_OF_A_KIND]],
    }


def _console(run: RunDetails) -> list[str]:
    lines: list[str] = []
    for entry, _ in scanning.backwards(run.replay, scanning.NEARBY, with_points=False):
        if isinstance(entry, ConsoleEntry):
            lines[:0] = entry.text.splitlines()
        if len(lines) >= _CONSOLE_LINES:
            break
    return [cut(line, terminal.LONGEST_LINE) for line in lines[-_CONSOLE_LINES:]]


def _wall_time(run: RunDetails) -> list[dict[str, Any]]:
    wall_time = run.wall_time()
    if wall_time.share is None:
        return []
    seconds = wall_time.seconds
    total = sum(seconds.values())
    return [
        {
            "part": part,
            "name": _TIME_PARTS.get(part, part),
            "time": duration(seconds[part]),
            "share": f"{seconds[part] / total:.1%}",
        }
        for part in sorted(seconds, key=lambda part: -seconds[part])
        if seconds[part] > total / 2000
    ]


def _hardware(run: RunDetails) -> Table:
    """Lists the nodes, with the suspects' first, and then the fullest."""
    suspects = set(suspects_of(run))
    found = nodes.nodes_of(run.ranks.states if run.ranks else [])
    found.sort(key=lambda node: (not suspects.isdisjoint(node.ranks), node.urgency), reverse=True)
    rows = ([some_ranks(node.ranks), *nodes.cells_of(node).values()] for node in found)
    return _table(("Ranks", "Node", "CPU", "Memory", "Disks", "GPUs"), rows, _MOST_OF_A_KIND)


def _attempts(run: RunDetails) -> Table:
    rows = (
        [
            each.number,
            Cell(moment(each.started), each.started),
            Cell(terminal.span(each.ended - each.started), each.ended - each.started),
            each.world_size,
            each.status,
            each.explanation[0] if each.cause else "",
        ]
        for each in reversed(run.attempts)
    )
    return _table(("Attempt", "Started", "Ran", "Ranks", "Status", "Cause"), rows)


def _troubles(process: RunDetails) -> list[str]:
    return list(filter(None, (roles.trouble(process), roles.earlier_failure(process))))


def _roles(processes: Sequence[RunDetails]) -> Table:
    rows = (
        [
            each.folder.name,
            each.overview.status_text().plain,
            "\n".join(text.removeprefix(f"{each.folder.name} ") for text in _troubles(each)),
            each.overview.run.world_size,
            each.overview.run.last_step,
        ]
        for each in processes
    )
    return _table(("Process", "Status", "Trouble", "Ranks", "Step"), rows)


def _checkpoints(run: RunDetails) -> Table:
    """Lists the artifacts' versions, with those that have an alias first, and then the newest."""
    found = []
    for part in run.parts.all:
        for key, versions in part.replay.contents.versions.items():
            aliases = defaultdict(list)
            for alias, version in aliases_of(versions).items():
                aliases[version.label].append(alias)
            found += [(aliases[version.label], version, part, key) for version in versions]
    found.sort(key=lambda each: (not each[0], -each[1].entry.time))
    rows = []
    for names, version, part, key in found[:_MOST_ROWS]:
        entry = version.entry
        if isinstance(entry, ReferenceEntry):
            where = entry.uri
        else:
            path = files.locate(part.folder, entry)
            where = str(path.relative_to(run.folder)) if path else "the copy is gone"
        named = "none: the run went back to an earlier step" if version.is_abandoned else ", ".join(names)
        rows.append([part.file_names.get(key, key), version.label, entry.step, named, where])
    table = _table(("Name", "Version", "Step", "Aliases", "Stored as"), rows)
    return table._replace(left_out=len(found) - len(rows))


def _records(run: RunDetails) -> dict[str, Any]:
    """Returns the latest rows of the user's tables, and the latest histograms."""
    extents = run.extents()
    tables = []
    for key in sorted(extents.row_counts)[:_MOST_OF_A_KIND]:
        rows = run.last_rows(key, _LAST_ROWS)
        names = list(dict.fromkeys(name for row in rows for name in row))
        shown = names[:_MOST_COLUMNS]
        table = _table(shown, ([_rounded(row.get(name)) for name in shown] for row in rows))
        tables.append({"key": key, "table": table, "count": extents.row_counts[key], "columns": len(names)})

    keys = sorted(extents.histogram_steps)[:_MOST_OF_A_KIND]
    levels = "".join(
        map(chr, range(101))
    )  # With these for bars, a sparkline has each bin's height in percent.
    histograms = [
        {
            "key": key,
            "step": step,
            "heights": list(map(ord, sections.sparkline(histogram, _HISTOGRAM_BINS, levels))),
            "figures": sections.histogram_figures(histogram),
            "not_finite": histogram.nans + histogram.infinities,
        }
        for key, (step, histogram) in sorted(run.last_histograms(keys, scanning.NEARBY).items())
    ]
    return {
        "tables": {"shown": tables, "count": len(extents.row_counts)},
        "histograms": {"shown": histograms, "count": len(extents.histogram_steps)},
    }


def _latest_files(run: RunDetails, kind: str) -> dict[str, Any]:
    """Returns the images or media of each key's last step. Every key gets one before any gets a second."""
    latest = []
    for part in run.parts.all:
        for key, entries in getattr(part.replay.contents, kind).items():
            if key == _OWN_PICTURE:
                continue
            at_last_step = [entry for entry in entries if entry.step == entries[-1].step]
            name = part.names.get(key, key)
            latest += [(place, name, part.folder, entry) for place, entry in enumerate(at_last_step)]
    firsts = (each for each in latest if each[0] < _FILES_OF_A_KEY)
    chosen = sorted(firsts, key=lambda each: each[:2])[:_MOST_OF_A_KIND]
    shown = []
    for _, key, folder, entry in sorted(chosen, key=lambda each: each[1]):
        path = files.locate(folder, entry)
        if path:
            about = {"key": key, "step": entry.step, "caption": cut(entry.caption or "", _LONGEST_CELL)}
            shown.append(about | {"name": path.name, "picture": _picture(path), "source": _source(path)})
    return {"shown": shown, "count": len(latest)}


def _picture(path: Path) -> str | None:
    """Returns an image as a data URL. It is encoded anew, so nothing but its pixels reaches the page."""
    try:
        with Image.open(path, formats=["PNG", "JPEG", "GIF", "WEBP", "BMP"]) as original:
            image = original.convert("RGBA")
    except (OSError, ValueError, Image.DecompressionBombError):
        return None
    image.thumbnail((_IMAGE_SIDE, _IMAGE_SIDE))
    for kind in ("png", "webp"):
        data = io.BytesIO()
        image.save(data, kind)
        if data.tell() <= _LARGEST_PNG:
            break
    return f"data:image/{kind};base64,{base64.b64encode(data.getvalue()).decode()}"


def _source(path: Path) -> str | None:
    """Returns the beginning of a file that could run in a browser, to be shown as text."""
    if path.suffix.lower() not in (".html", ".htm", ".svg") or not path.is_file():
        return None
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(terminal.LONGEST_LINE)
