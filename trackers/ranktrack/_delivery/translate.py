"""From journal entries to the records that backends get."""

from __future__ import annotations

from pathlib import Path

from ranktrack._journal import files, points
from ranktrack._journal.lines import Entry
from ranktrack._model.params import shortened
from ranktrack._model.records import Artifact, Console, Image, Params, Point, Provenance, Record, Text


def records_of(entry: Entry, folder: Path, console_offset: int) -> list[Record]:
    """Records of one kind; none for points that are not whole, or a superseded copy that is gone."""
    time = entry.get("time", 0.0)
    match entry["kind"]:
        case "points" if entry["whole"]:
            return [*points.records(entry)]
        case "params":
            return [Params(values=shortened(entry["values"]), time=time)]
        case "provenance":
            return [Provenance(values=entry["values"], time=time)]
        case "console":
            return [Console(text=entry["text"], stream=entry["stream"], offset=console_offset, time=time)]
        case "text":
            return [Text(name=entry["name"], text=entry["text"], time=time)]
        case "artifact" if path := files.locate(folder, entry):
            return [Artifact(name=entry["name"], path=path, time=time)]
        case "image" if path := files.locate(folder, entry):
            return [Image(key=entry["key"], step=entry["step"], path=path, time=time)]
    return []


def describe(record: Record) -> str:
    """Without the step, so that one bad key is one warning."""
    kind = type(record).__name__.lower()
    if isinstance(record, Point | Image):
        return f"a {kind} of {record.key!r}"
    return f"the {kind} {record.name!r}" if isinstance(record, Artifact | Text) else f"a {kind} record"
