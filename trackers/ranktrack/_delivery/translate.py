"""From journal entries to the records that backends get."""

from __future__ import annotations

import itertools
from pathlib import Path

import numpy as np
from typing_extensions import assert_never

from ranktrack._delivery.positions import Address
from ranktrack._journal import files
from ranktrack._model import entries
from ranktrack._model.params import shortened
from ranktrack._model.records import Artifact, Console, Image, Notice, Params, Point, Provenance, Record, Text

Item = tuple[Address, Record]
POINT, CONSOLE, ARTIFACT = "Point", "Console", "Artifact"
FILES = ARTIFACT, "Image"
KINDS = POINT, CONSOLE, "Params", "Provenance", "Text", "Notice", *FILES
"""The names of the record classes, which positions are saved with."""


def records_of(entry: entries.Entry, folder: Path, console_offset: int) -> list[Record]:
    """Records of one kind; none for points that are not whole, or a superseded copy that is gone."""
    match entry:
        case entries.Tables():
            return _points(entry) if entry.whole else []
        case entries.ParamsEntry():
            return [Params(values=shortened(entry.values), time=entry.time)]
        case entries.ProvenanceEntry():
            return [Provenance(values=entry.values, time=entry.time)]
        case entries.ConsoleEntry():
            return [Console(text=entry.text, stream=entry.stream, offset=console_offset, time=entry.time)]
        case entries.TextEntry():
            return [Text(name=entry.name, text=entry.text, time=entry.time)]
        case entries.ArtifactEntry():
            path = files.locate(folder, entry)
            return [Artifact(name=entry.name, path=path, time=entry.time)] if path else []
        case entries.ImageEntry():
            path = files.locate(folder, entry)
            return [Image(key=entry.key, step=entry.step or 0, path=path, time=entry.time)] if path else []
        case entries.FindingEntry():
            return [Notice(id=entry.id, finding=entry.finding, alerts=entry.alerts, time=entry.time)]
        case entries.StartEntry() | entries.Cause() | entries.EndEntry():
            return []
        case _:
            assert_never(entry)


def _points(tables: entries.Tables) -> list[Record]:
    """Table by table, then step by step, then key by key."""
    rows, values = (
        zip(tables.steps, tables.us, strict=True),
        iter(np.frombuffer(tables.values, "<f8").tolist()),
    )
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
    if isinstance(record, Point | Image):
        return record.key
    return record.name if isinstance(record, Artifact | Text) else ""


def plural(kind: str) -> str:
    return {CONSOLE: "console output", "Params": "params", "Provenance": "provenance"}.get(
        kind, f"{kind.lower()}s"
    )


def describe(record: Record) -> str:
    """Without the step, so that one bad key is one warning."""
    kind = kind_of(record).lower()
    if isinstance(record, Point | Image):
        return f"a {kind} of {record.key!r}"
    return f"the {kind} {record.name!r}" if isinstance(record, Artifact | Text) else f"a {kind} record"
