"""What the commands know of a run: `Overview` from its summary alone, `Report` from its journal."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ranktrack._cli.curves import Curve
from ranktrack._delivery import positions, registry
from ranktrack._journal import summary
from ranktrack._journal.replay import Replay
from ranktrack._model.entries import Summary
from ranktrack._model.records import Status
from ranktrack._runtime import Warnings


class Overview:
    def __init__(self, folder: Path, run: Summary, status: Status) -> None:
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


class Report:
    """A run as the commands show it. Unlike a `Run`, it can be brought up to date."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._replay = folder, Replay(folder, skipped=Warnings())
        self.update()

    def update(self) -> None:
        # First: a writer that is found dead has written all that it will.
        alive = summary.writer_is_alive(summary.load(self.folder), self.folder)
        replay = self._replay.advance()
        self.overview = Overview(self.folder, summary.load(self.folder), replay.status(alive))
        self.points, self.params, self.provenance = replay.points, replay.params, replay.provenance
        self.cause, self.artifacts = replay.cause(alive), replay.artifact_paths()
        latest = {key: next(replay.image_paths(key), None) for key in replay.images}
        self.last_images = {key: image[1] for key, image in latest.items() if image}
        self._curves: dict[str, Curve] = {}

    def curve(self, key: str) -> Curve:
        if key not in self._curves:
            self._curves[key] = Curve(self.points, key)
        return self._curves[key]
