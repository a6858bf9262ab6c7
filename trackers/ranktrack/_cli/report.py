"""What the commands know of a run: `Overview` from its summary alone, `Report` from its journal."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ranktrack._cli.curves import Curve
from ranktrack._cli.points import Points
from ranktrack._journal import files, lines, summary
from ranktrack._journal.attempts import Outcome
from ranktrack._records import Status
from ranktrack._runtime import Warnings
from ranktrack._uploader import positions


class Overview:
    def __init__(self, folder: Path, run: summary.Summary, status: Status) -> None:
        self.folder, self.run, self.status = folder, run, status
        self.duration = max(0.0, (time.time() if status == "running" else run.updated) - run.started)
        # `sync --to` may have begun with a backend that the run never named.
        begun = sorted(unquote(path.parent.name) for path in folder.glob(f"{positions.DELIVERY}/*/*.json"))
        reached = {name: positions.furthest(folder, name) for name in (*run.backends, *begun)}
        self.links = {name: position.url for name, position in reached.items() if position.url}
        self.unsent = [name for name, at in reached.items() if not positions.is_complete(folder, at)]

    def as_json(self) -> dict[str, Any]:
        return {
            **{name: getattr(self.run, name) for name in ("id", "name", "project", "tags")},
            "dir": str(self.folder),
            "status": self.status,
            "started": self.run.started,
            "duration": self.duration,
            "world_size": self.run.world_size,
            "last_step": self.run.last_step,
            "unsent": self.unsent,
        }


class Report:
    """Unlike a `Run`, it holds neither the points nor the log, and can be brought up to date."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.points = folder, Points()
        self.params: dict[str, Any] = {}
        self.provenance: dict[str, str] = {}
        self.artifacts: dict[str, Path] = {}
        self.images: dict[str, Path] = {}
        self._outcome, self._offset, self._warn = Outcome(), 0, Warnings()
        self._curves: dict[str, Curve] = {}
        self.update()

    def update(self) -> None:
        run = summary.load(self.folder)
        alive = run.writer_is_alive(self.folder)  # first: a writer found dead has written all that it will
        for entry, _, end in lines.read(self.folder, self._offset, self._warn):
            self._add(entry)
            self._offset = end
        self.points.store()
        self.overview = Overview(self.folder, summary.load(self.folder), self._outcome.status(alive))
        self.cause = self._outcome.cause(alive)

    def curve(self, key: str) -> Curve:
        if key not in self._curves:
            self._curves[key] = Curve(self.points, key)
        return self._curves[key]

    def _add(self, entry: lines.Entry) -> None:
        self._outcome.add(entry)
        self.points.add(entry)
        match entry["kind"]:
            case "points" if self._curves:
                for key in entry["keys"]:
                    self._curves.pop(key, None)
            case "params":
                self.params.update(entry["values"])
            case "provenance":
                self.provenance.update(entry["values"])
            case "artifact" if path := files.locate(self.folder, entry):
                self.artifacts[entry["name"]] = path
            case "image" if path := files.locate(self.folder, entry):
                self.images[entry["key"]] = path
