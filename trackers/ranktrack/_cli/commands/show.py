"""`ranktrack show`."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.columns import Columns
from rich.console import Console, Group, RenderableType
from rich.text import Text

from ranktrack._cli import curves
from ranktrack._cli.render import charts, findings, live, sections, terminal
from ranktrack._cli.render import sections as histograms
from ranktrack._cli.render import sections as tables
from ranktrack._cli.render.charts import Charts
from ranktrack._cli.render.sections import MOST_ROWS
from ranktrack._cli.runs import RunDetails
from ranktrack._delivery.supervisor import sync_command
from ranktrack._journal import lines
from ranktrack._journal.read import scanning, search, summary
from ranktrack._journal.read.scanning import Extents
from ranktrack._model.entries import ConsoleEntry, Entry
from ranktrack._model.text import printable
from ranktrack._runtime.warnings import Warnings

_FINDING_LINES = 8
_NOTE_LINES = 8


def show(folder: Path, patterns: Sequence[str], *, follow: bool, as_json: bool, plot: Path | None) -> None:
    console = terminal.console()
    has_screen = console.is_terminal and not console.is_dumb_terminal and not as_json
    screen = console if has_screen else None
    report, has_quit = live.follow(folder, patterns, screen) if follow else (RunDetails(folder), False)
    if not has_quit:
        extents = scanning.extents(report.replay)
        curves.require_matches([*report.keys, *extents.row_counts, *extents.histogram_steps], patterns)
        if as_json:
            terminal.print_json(_as_json(report, extents, patterns))
        else:
            _print(report, extents, patterns, console)
    if plot:
        charts.save_picture(plot, sections.chosen_plots(report, patterns), [report.overview.label])


def table(folder: Path, key: str, rows: int, as_json: bool) -> None:
    tables.print_rows(RunDetails(folder), key, rows, as_json)


def log(folder: Path, follow: bool) -> None:
    if follow:
        search.follow_run(folder, _follow_log)
    else:
        _print_log(lines.read(folder, skipped=Warnings(), with_points=False))


def _follow_log(folder: Path, journal: lines.JournalReader) -> None:
    offset = 0
    while journal.is_in_place:
        # First, or the end is missed.
        goes_on = summary.status(summary.load(folder), folder) == "running"
        offset = _print_log(journal.read(offset, with_points=False)) or offset
        if not goes_on:
            return
        time.sleep(live.REFRESH / 4)


def _print_log(entries: Iterator[tuple[Entry, int, int]]) -> int:
    """Returns where the last entry ends, or 0."""
    offset = 0
    for entry, _, end in entries:
        offset = end
        if isinstance(entry, ConsoleEntry):
            sys.stdout.write(printable(entry.text))
    sys.stdout.flush()
    return offset


def _print(report: RunDetails, extents: Extents, patterns: Sequence[str], console: Console) -> None:
    width = console.width
    keys = curves.shown_keys(report.keys, patterns, report.own_keys)
    plots = sections.drawable(sections.chosen_plots(report, patterns))
    of_tables = tables.table_section(extents, patterns, width)
    of_histograms = histograms.histogram_section(
        report, extents, patterns, width, ascii_only=console.options.ascii_only
    )
    parts = [
        Group(*report.overview.heading(), *_suspect(report), *_notes(report, width)),
        _pairs("PARAMS", report.params),
        _pairs("ANNOTATED", {name: terminal.cell(value) for name, value in report.annotated.items()}),
        Group(*sections.metric_section(report, keys, width))
        if keys or not (of_tables or of_histograms)
        else None,
        Charts(plots) if plots else None,
        *(Group(*found) for found in (of_histograms, of_tables) if found),
    ]
    console.print(terminal.stacked(parts))
    for index, text in enumerate(_tail(report, width)):
        console.print(Text("\n" * (not index)) + text, soft_wrap=True)  # a path or link must stay whole


def _suspect(report: RunDetails) -> list[Text]:
    return (
        [terminal.line(findings.suspect_line(report, report.suspect), "bold red")] if report.suspect else []
    )


def _notes(report: RunDetails, width: int) -> list[Text]:
    notes = (report.overview.run.notes or "").strip()
    found = [part for text in notes.split("\n") for part in terminal.folded(text, width)] if notes else []
    if len(found) > _NOTE_LINES:
        found[_NOTE_LINES - 1 :] = [Text("--json has the rest of the notes", "dim")]
    return found


def _pairs(title: str, values: Mapping[str, object]) -> RenderableType | None:
    cells = [
        Text.assemble(terminal.line(f"{name}=", "dim"), terminal.line(value, limit=60))
        for name, value in sorted(values.items())
    ]
    return Group(Text(title, "bold"), Columns(cells, padding=(0, 2))) if cells else None


def _tail(report: RunDetails, columns: int) -> Iterator[Text]:
    """The ending comes last, where a terminal leaves it in sight."""
    overview = report.overview
    kinds = {"artifact": report.artifacts, "image": report.last_images, "media": report.last_media}
    places = [
        (kind, name, str(path.relative_to(report.folder)))
        for kind, paths in kinds.items()
        for name, path in paths.items()
    ]
    places += [("reference", name, uri) for name, uri in report.references.items()]
    width = min(30, max((len(name) for _, name, _ in places), default=0))
    rows = [(kind, f"{name:{width}}  {place}") for kind, name, place in places]
    if len(rows) > MOST_ROWS:
        rows[:-MOST_ROWS] = [("files", f"{len(rows) - MOST_ROWS} earlier ones are listed by --json")]
    rows = [("folder", _short(report.folder)), *rows, *overview.links.items()]
    if overview.unsent and overview.status != "running":
        rows.append(("unsent", sync_command(_short(report.folder), ",".join(overview.unsent))))
    indent = 2 + max(len(kind) for kind, _ in rows)
    for kind, text in rows:
        yield Text.assemble(terminal.line(kind.ljust(indent), "bold"), terminal.line(text))
    found = sections.findings_section(report, columns, _FINDING_LINES)
    if found:
        yield from [Text(), *found]
    suspect = report.suspect
    if suspect:
        yield from [Text(), *_suspect(report)]
        yield from terminal.wrapped(suspect.text, columns, indent=2)
    cause = report.cause
    if cause:
        yield Text.assemble("\n", terminal.status(cause.status), terminal.line(f" on rank {cause.rank}"))
        if cause.text:
            yield Text(printable(cause.text).rstrip())


def _short(path: Path) -> str:
    return min(str(path), os.path.relpath(path), key=len)


def _as_json(report: RunDetails, extents: Extents, patterns: Sequence[str]) -> dict[str, Any]:
    metrics = {}
    for key, curve in report.curves(curves.matching_keys(report.keys, patterns)).items():
        found = {"last": curve.last, "min": curve.min, "max": curve.max, "best": curve.best}
        metrics[key] = {"count": curve.count, "x": curve.x} | {
            name: at and {"step": at.step, "value": terminal.json_number(at.value)}
            for name, at in found.items()
        }
    caveat = {"with_abandoned": extents.with_abandoned}
    return report.overview.as_json() | {
        "params": report.params,
        "summary": terminal.json_value(report.replay.summary()),
        "provenance": report.provenance,
        "metrics": metrics,
        "artifacts": {name: str(path) for name, path in report.artifacts.items()},
        "images": {key: str(path) for key, path in report.last_images.items()},
        "media": {key: str(path) for key, path in report.last_media.items()},
        "references": report.references,
        "tables": {
            key: {"rows": extents.row_counts[key], "last_step": extents.table_steps[key], **caveat}
            for key in curves.matching_keys(extents.row_counts, patterns)
        },
        "histograms": {
            key: {"last_step": extents.histogram_steps[key], **caveat}
            for key in curves.matching_keys(extents.histogram_steps, patterns)
        },
        "parent": report.overview.run.parent,
        "wall_time": report.wall_time(),
        "group": report.overview.run.group,
        "notes": report.overview.run.notes,
        "annotated": terminal.json_value(report.annotated),
        "links": report.overview.links,
        **findings.findings_as_json(report),
    }
