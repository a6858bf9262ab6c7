"""From journal entries to the records that backends get."""

from __future__ import annotations

import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import assert_never

from ranktrack._delivery.positions import Address
from ranktrack._journal import bulk, files, lines, series
from ranktrack._journal.replay import Replay
from ranktrack._model import buckets, cells, entries, media
from ranktrack._model.definitions import best_name
from ranktrack._model.history import last_name
from ranktrack._model.names import Names
from ranktrack._model.params import shortened
from ranktrack._model.records import (
    Annotation,
    Artifact,
    Console,
    Distribution,
    Image,
    Media,
    MetricDefinition,
    Notice,
    Params,
    Point,
    Provenance,
    Record,
    Reference,
    Rows,
    Text,
)

Item = tuple[Address, Record]
POINT, CONSOLE, ARTIFACT = "Point", "Console", "Artifact"
FILES = ARTIFACT, "Image", "Media"
_RESULTS = "MetricDefinition", "Annotation", "Rows", "Distribution", "Reference"
KINDS = POINT, CONSOLE, "Params", "Provenance", "Text", "Notice", *_RESULTS, *FILES
"""The names of the record classes, which positions are saved with."""
_PLURALS = {
    CONSOLE: "console output",
    "Distribution": "histograms",
    "MetricDefinition": "definitions",
    **{kind: kind.lower() for kind in ("Params", "Provenance", "Media", "Rows")},
}


def records_of(entry: entries.Entry, folder: Path, console_offset: int) -> list[Record]:
    """Records of one kind; none for what is not whole, or a superseded copy that is gone."""
    match entry:
        case entries.Tables():
            return _points(entry) if entry.whole else []
        case entries.ParamsEntry():
            return [Params(values=shortened(entry.values), time=entry.time, dropped=entry.dropped)]
        case entries.ProvenanceEntry():
            return [Provenance(values=entry.values, time=entry.time)]
        case entries.ConsoleEntry():
            return [Console(text=entry.text, stream=entry.stream, offset=console_offset, time=entry.time)]
        case entries.TextEntry():
            return [Text(name=entry.name, text=entry.text, time=entry.time, alert=entry.alert)]
        case entries.ArtifactEntry():
            path = files.locate(folder, entry)
            return [Artifact(name=entry.name, path=path, time=entry.time)] if path else []
        case entries.ReferenceEntry():
            return [Reference(name=entry.name, uri=entry.uri, time=entry.time)]
        case entries.ImageEntry() | entries.MediaEntry():
            path = files.locate(folder, entry)
            return _media(entry, path) if path else []
        case entries.RowsEntry():
            return [Rows(key=entry.key, rows=bulk.rows_of(entry), offset=entry.offset, time=entry.time)]
        case entries.HistogramEntry():
            return [_distribution(entry)] if entry.whole else []
        case entries.DefinitionEntry():
            return [MetricDefinition(pattern=entry.pattern, x=entry.x, best=entry.best, time=entry.time)]
        case entries.AnnotationEntry():
            summary = cells.restored(entry.summary)
            return [Annotation(tags=entry.tags, notes=entry.notes, summary=summary, time=entry.time)]
        case entries.BestEntry() | entries.LastEntry():
            name = best_name if isinstance(entry, entries.BestEntry) else last_name
            summary = {name(key): value for key, value in cells.restored(entry.values).items()}
            return [Annotation(tags=(), notes=None, summary=summary, time=entry.time)]
        case entries.FindingEntry():
            return [Notice(id=entry.id, finding=entry.finding, alerts=entry.alerts, time=entry.time)]
        case entries.LabelsEntry():
            return []  # The writer restarts its uploaders, which open the run with the new labels.
        case entries.SourceEntry() | entries.NamesEntry() | entries.ConfigEntry() | entries.WandbStateEntry():
            return []
        case entries.StartEntry() | entries.Cause() | entries.EndEntry() | entries.RewindEntry():
            return []
        case _:
            assert_never(entry)


def salvaged(folder: Path, attempt: int, stop: int, names: Names) -> list[list[Record]]:
    """For an attempt whose writer died: the histograms that were not whole, and the best and last values.

    The histograms have their stored keys.
    """
    written = itertools.takewhile(lambda line: line[1] < stop, lines.read(folder, attempt, with_points=False))
    histograms = bulk.provisional_histograms(entry for entry, _, _ in written)
    replay = Replay(folder).advance(stop).with_names(names)
    found: list[list[Record]] = [list(map(_distribution, histograms))]
    summary, last = replay.best_values(), replay.metrics.last()
    for key in series.after_rewinds(replay)[1] if replay.metrics.is_rewound else ():
        if last_name(key) not in replay.contents.annotated:
            summary[last_name(key)] = last[key][1] if key in last else math.nan
    if summary:
        found.append([Annotation(tags=(), notes=None, summary=summary, time=replay.contents.time)])
    return found


def _media(entry: entries.ImageEntry | entries.MediaEntry, path: Path) -> list[Record]:
    shared: dict[str, Any] = {
        name: getattr(entry, name) for name in ("key", "step", "time", "caption", "index")
    }
    if isinstance(entry, entries.ImageEntry):
        return [Image(path=path, **shared)]
    return [Media(path=path, kind=media.KINDS[path.suffix], **shared)] if path.suffix in media.KINDS else []


def _distribution(entry: entries.HistogramEntry) -> Distribution:
    histogram = buckets.decoded(entry.buckets).histogram()
    return Distribution(key=entry.key, step=entry.step or 0, histogram=histogram, time=entry.time)


def _points(tables: entries.Tables) -> list[Record]:
    """Table by table, then step by step, then key by key."""
    rows = zip(tables.steps, tables.us, strict=True)
    values = iter(np.frombuffer(tables.values, "<f8").tolist())
    found: list[Record] = []
    first = 0
    for *_, width, height in tables.shapes:
        keys, first = tables.keys[first : first + width], first + width
        found += [
            Point(key=key, step=step, value=value, time=us / 1e6)
            for step, us in itertools.islice(rows, height)
            for key, value in zip(keys, values, strict=False)
        ]
    return found


def kind_of(record: Record) -> str:
    return type(record).__name__


def name_of(record: Record) -> str:
    if isinstance(record, Point | Image | Media | Rows | Distribution):
        return record.key
    if isinstance(record, MetricDefinition):
        return record.pattern
    return record.name if isinstance(record, Artifact | Text | Reference) else ""


def plural(kind: str) -> str:
    return _PLURALS.get(kind, f"{kind.lower()}s")


def describe(record: Record) -> str:
    """Without the step, so that one bad key is one warning."""
    kind = kind_of(record)
    if isinstance(record, Artifact | Text | Reference):
        return f"the {kind.lower()} {record.name!r}"
    if isinstance(record, Point | Image):
        return f"a {kind.lower()} of {record.key!r}"
    return f"{plural(kind)} of {name!r}" if (name := name_of(record)) else f"a {kind.lower()} record"
