"""What the commands know of a run: `Overview` from its summary alone, `Report` from its journal."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ranktrack._cli.curves import Curve
from ranktrack._delivery import positions, registry
from ranktrack._journal import lines, summary
from ranktrack._journal.contents import Contents
from ranktrack._journal.sorting import Points
from ranktrack._model.records import Status
from ranktrack._runtime import Warnings


class Overview:
    def __init__(self, folder: Path, run: summary.Summary, status: Status) -> None:
        self.folder, self.run, self.status = folder, run, status
        self.duration = max(0.0, (time.time() if status == "running" else run.updated) - run.started)
        # `sync --to` may have begun with a backend that the run never named.
        begun = sorted(unquote(path.parent.name) for path in folder.glob(f"{positions.DELIVERY}/*/*.json"))
        reached = {name: positions.furthest(folder, name) for name in (*run.backends, *begun)}
        self.links = {name: position.url for name, position in reached.items() if position.url}
        behind = [name for name, at in reached.items() if not positions.is_complete(folder, at)]
        # A `Backend` instance also leaves a position, but `sync` cannot reach it.
        self.unsent = [name for name in behind if name in run.backends or name in registry.installed()]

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


class Report(Contents):
    """Unlike a `Run`, it holds neither the points nor the log, and can be brought up to date."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.points, self._offset, self._warn = Points(), 0, Warnings()
        self._curves: dict[str, Curve] = {}
        self.update()

    def update(self) -> None:
        run = summary.load(self.folder)
        alive = run.writer_is_alive(self.folder)  # first: a writer found dead has written all that it will
        for entry, _, end in lines.read(self.folder, self._offset, self._warn):
            self.add(entry)
            self._offset = end
        self.points.store()
        self.overview = Overview(self.folder, summary.load(self.folder), self.outcome.status(alive))
        self.cause = self.outcome.cause(alive)

    def curve(self, key: str) -> Curve:
        if key not in self._curves:
            self._curves[key] = Curve(self.points, key)
        return self._curves[key]

    def add(self, entry: lines.Entry) -> None:
        super().add(entry)
        self.points.add(entry)
        if entry["kind"] == "points" and self._curves:
            for key in entry["keys"]:
                self._curves.pop(key, None)

    @property
    def last_images(self) -> dict[str, Path]:
        return {key: images[-1][1] for key, images in self.images.items()}
