"""`ranktrack show`: a whole run, or with --table and --console one part of it."""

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
from ranktrack._cli.curves import Curve, StepValue
from ranktrack._cli.render import charts, endings, findings, live, roles, sections, terminal
from ranktrack._cli.runs import RunDetails
from ranktrack._delivery.supervisor import sync_command
from ranktrack._journal import lines
from ranktrack._journal.files import locate
from ranktrack._journal.read import search, summary
from ranktrack._journal.read.scanning import Extents
from ranktrack._model.artifacts import Version, aliases_of, describe
from ranktrack._model.entries import ArtifactEntry, ConsoleEntry, Entry
from ranktrack._model.records import TrackerError
from ranktrack._model.roles import shared_notice
from ranktrack._model.text import printable
from ranktrack._runtime.warnings import Warnings

_FINDING_LINES = 8
_NOTE_LINES = 8
"""The findings and the notes get at most so many lines, since `why` and --json have all of them."""


def show_run(
    folder: Path, patterns: Sequence[str], *, follow: bool, as_json: bool, plot: Path | None
) -> None:
    """Prints a run. With `follow`, it first waits for the end, in the live view if there is a terminal."""
    console = terminal.console()
    has_quit = False
    if follow:
        has_screen = console.is_terminal and not console.is_dumb_terminal and not as_json
        run, has_quit = live.follow(folder, patterns, console if has_screen else None)
    else:
        run = RunDetails(folder)
    if not has_quit:
        extents = run.extents()
        curves.require_matches([*run.keys, *extents.row_counts, *extents.histogram_steps], patterns)
        if as_json:
            terminal.print_json(_as_json(run, extents, patterns))
        else:
            _print_run(run, extents, patterns, console)
    if plot:
        charts.save_picture(plot, sections.chosen_plots(run, patterns), [run.overview.label])


def show_table(folder: Path, key: str, count: int, *, as_json: bool) -> None:
    """Prints the last `count` rows of one of the user's tables."""
    run = RunDetails(folder)
    logged = run.parts.by_name(lambda part: part.replay.contents.row_counts)
    if key not in logged:
        some = terminal.line(", ".join(sorted(logged)[:10]) or "none")
        raise TrackerError(f"the run has no table {key!r}. Among those logged: {some}")
    rows = run.last_rows(key, count)
    if as_json:
        terminal.print_json([terminal.json_value(row) for row in rows])
        return
    console = terminal.console()
    extents = run.extents()
    about = f"  the last {len(rows)} of {extents.row_counts.get(key, 0)} rows"
    if extents.with_abandoned:
        about += ", counting abandoned ones"
    title = Text.assemble(terminal.line(key, "bold"), (about, "dim"))
    console.print(Text("\n").join([title, *sections.table_rows(rows, console.width)]))


def show_console(folder: Path, *, follow: bool) -> None:
    """Prints what all ranks have printed."""
    if follow:
        search.follow_run(folder, _follow_console)
    else:
        _print_console(lines.read(folder, skipped=Warnings(), with_points=False))


def _follow_console(folder: Path, journal: lines.JournalReader) -> None:
    """Prints the console until the run ends, or until its journal moves and must be opened again."""
    offset = 0
    while journal.is_in_place:
        # This is asked before reading, or the last lines could be missed.
        is_live = summary.status(summary.load(folder), folder) == "running"
        offset = _print_console(journal.read(offset, with_points=False)) or offset
        if not is_live:
            return
        time.sleep(live.REFRESH / 4)


def _print_console(entries: Iterator[tuple[Entry, int, int]]) -> int:
    """Prints the console's entries. It returns the offset at which the last entry of any kind ends, or 0."""
    offset = 0
    for entry, _, end in entries:
        offset = end
        if isinstance(entry, ConsoleEntry):
            sys.stdout.write(printable(entry.text))
    sys.stdout.flush()
    return offset


def _print_run(run: RunDetails, extents: Extents, patterns: Sequence[str], console: Console) -> None:
    width = console.width
    keys = curves.shown_keys(run.keys, patterns, run.own_keys)
    plots = sections.drawable(sections.chosen_plots(run, patterns))
    tables = sections.table_section(extents, patterns, width)
    histograms = sections.histogram_section(
        run, extents, patterns, width, ascii_only=console.options.ascii_only
    )
    time_lines = endings.wall_time_lines(run, width)
    parts = [
        Group(
            *run.overview.heading(),
            *endings.explanation_lines(run, width, headline_only=True),
            *_notes(run, width),
        ),
        _pairs("PARAMS", run.params),
        _pairs("ANNOTATED", {name: terminal.cell(value) for name, value in run.annotated.items()}),
        Group(*sections.metric_section(run, keys, width)) if keys or not (tables or histograms) else None,
        charts.Charts(plots) if plots else None,
        Group(*histograms) if histograms else None,
        Group(*tables) if tables else None,
        Group(*time_lines) if time_lines else None,
    ]
    console.print(terminal.stacked(parts))
    # The ending comes last, where a terminal leaves it in sight. A path or a link must not be wrapped.
    for line in [Text(), *_files_and_links(run), *_findings_and_ending(run, width)]:
        console.print(line, soft_wrap=True)


def _notes(run: RunDetails, width: int) -> list[Text]:
    notes = (run.overview.run.notes or "").strip()
    shown = terminal.folded(notes, width) if notes else []
    if len(shown) > _NOTE_LINES:
        shown[_NOTE_LINES - 1 :] = [Text("--json has the rest of the notes", "dim")]
    return shown


def _pairs(title: str, values: Mapping[str, object]) -> RenderableType | None:
    """Returns a section with each value as NAME=VALUE, or None if there are none."""
    cells = [
        Text.assemble(terminal.line(f"{name}=", "dim"), terminal.line(value, limit=60))
        for name, value in sorted(values.items())
    ]
    return Group(Text(title, "bold"), Columns(cells, padding=(0, 2))) if cells else None


def _files_and_links(run: RunDetails) -> list[Text]:
    """Returns lines for the run's folder and files, its links to the backends, and what is unsent."""
    by_kind = {"artifact": run.artifacts, "image": run.last_images, "media": run.last_media}
    files = [
        (kind, name, str(path.relative_to(run.folder)))
        for kind, paths in by_kind.items()
        for name, path in paths.items()
    ]
    files += [("reference", name, uri) for name, uri in run.references.items()]
    files += [
        ("versions", name, describe(versions, lambda version: _is_gone(run, version)))
        for name, versions in run.versions.items()
        if len(versions) > 1 or versions[0].entry.step is not None or versions[0].entry.aliases
    ]
    files += [
        ("input", f"{name}:{version}", f"from {run_id}") for run_id, name, version in run.parts.inputs()
    ]
    name_width = min(30, max((len(name) for _, name, _ in files), default=0))
    rows = [(kind, f"{name:{name_width}}  {path}") for kind, name, path in files]
    left_out = len(rows) - sections.MOST_ROWS
    if left_out > 0:
        rows[:left_out] = [("files", f"{left_out} earlier ones are listed by --json")]

    folder = min(str(run.folder), os.path.relpath(run.folder), key=len)
    rows = [("folder", folder), *rows, *run.overview.links.items()]
    if run.overview.unsent and not run.is_growing:
        rows.append(("unsent", sync_command(folder, ",".join(run.overview.unsent))))
    indent = 2 + max(len(kind) for kind, _ in rows)
    return [
        Text.assemble(terminal.line(kind.ljust(indent), "bold"), terminal.line(text)) for kind, text in rows
    ]


def _is_gone(run: RunDetails, version: Version) -> bool:
    entry = version.entry
    owners = (part for part in run.parts.all if version in part.replay.contents.versions.get(entry.name, ()))
    return isinstance(entry, ArtifactEntry) and not any(locate(part.folder, entry) for part in owners)


def _findings_and_ending(run: RunDetails, width: int) -> Iterator[Text]:
    if run.roles:
        yield Text()
        yield from roles.lines(run, width)
    if run.parts.shared_keys:
        yield from terminal.wrapped(shared_notice(run.parts.shared_keys), width, "dim", indent=2)
    if run.findings:
        yield Text()
        yield from sections.findings_section(run, width, _FINDING_LINES)
    if run.ending and run.ending.cause:
        yield Text()
        yield from endings.explanation_lines(run, width)
        cause = run.ending.cause.cause
        if "\n" in cause.text.strip():
            yield Text()
            yield Text(f"RANK {cause.rank} REPORTED", "bold")
            yield Text(printable(cause.text).rstrip())


def _as_json(run: RunDetails, extents: Extents, patterns: Sequence[str]) -> dict[str, Any]:
    metrics = run.curves(curves.matching_keys(run.keys, patterns))
    caveat = {"with_abandoned": extents.with_abandoned}
    return run.overview.as_json() | {
        "params": run.params,
        "summary": terminal.json_value(run.parts.summary()),
        "provenance": run.provenance,
        "metrics": {key: _curve_as_json(curve) for key, curve in metrics.items()},
        "artifacts": {name: str(path) for name, path in run.artifacts.items()},
        "images": {key: str(path) for key, path in run.last_images.items()},
        "media": {key: str(path) for key, path in run.last_media.items()},
        "references": run.references,
        "versions": {name: _versions_as_json(versions) for name, versions in run.versions.items()},
        "inputs": run.parts.inputs(),
        "tables": {
            key: {"rows": extents.row_counts[key], "last_step": extents.table_steps[key], **caveat}
            for key in curves.matching_keys(extents.row_counts, patterns)
        },
        "histograms": {
            key: {"last_step": extents.histogram_steps[key], **caveat}
            for key in curves.matching_keys(extents.histogram_steps, patterns)
        },
        "parent": run.overview.run.parent,
        **endings.wall_time_as_json(run),
        "group": run.overview.run.group,
        "notes": run.overview.run.notes,
        "annotated": terminal.json_value(run.annotated),
        "links": run.overview.links,
        **findings.findings_as_json(run),
        **endings.as_json(run),
        **roles.as_json(run),
    }


def _versions_as_json(versions: list[Version]) -> list[dict[str, Any]]:
    aliases = aliases_of(versions)
    return [
        {
            "version": version.label,
            "step": version.entry.step,
            "abandoned": version.is_abandoned,
            "aliases": [alias for alias, holder in aliases.items() if holder is version],
        }
        for version in versions
    ]


def _curve_as_json(curve: Curve) -> dict[str, Any]:
    def as_json(point: StepValue | None) -> dict[str, Any] | None:
        return {"step": point.step, "value": terminal.json_number(point.value)} if point else None

    return {
        "count": curve.count,
        "x": curve.x,
        "last": as_json(curve.last),
        "min": as_json(curve.min),
        "max": as_json(curve.max),
        "best": as_json(curve.best),
    }
