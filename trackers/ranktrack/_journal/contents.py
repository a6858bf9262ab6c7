"""What a journal holds beside its points and its log."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ranktrack._journal import files
from ranktrack._journal.attempts import Outcome
from ranktrack._journal.lines import Entry


class Contents:
    """Give `add` the entries in order. A subclass decides what to do with points and text."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.outcome = folder, Outcome()
        self.params: dict[str, Any] = {}
        self.provenance: dict[str, str] = {}
        self.artifacts: dict[str, Path] = {}
        self.images: dict[str, list[tuple[int, Path]]] = {}

    def add(self, entry: Entry) -> None:
        self.outcome.add(entry)
        match entry["kind"]:
            case "params":
                self.params.update(entry["values"])
            case "provenance":
                self.provenance.update(entry["values"])
            case "artifact" if path := files.locate(self.folder, entry):
                self.artifacts[entry["name"]] = path
            case "image" if path := files.locate(self.folder, entry):
                self.images.setdefault(entry["key"], []).append((entry["step"], path))
