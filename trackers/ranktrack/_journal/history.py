"""Where a run left off."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ranktrack._journal import lines, points
from ranktrack._journal.files import Superseded
from ranktrack._model.params import is_long


class History:
    """What a writer must know of earlier attempts."""

    def __init__(self, folder: Path) -> None:
        self.next_steps: dict[str, int] = {}
        self.next_image_steps: dict[str, int] = {}
        self.long_params: dict[str, Any] = {}
        self.superseded = Superseded(folder)
        self._folder = folder

    def read(self) -> None:
        attempt = 0
        last: dict[str, tuple[int, points.Place]] = {}
        for entry, begin, end in lines.read(self._folder):
            match entry["kind"]:
                case "start":
                    attempt = begin
                case "points":
                    place = attempt, points.places(entry)[-1]
                    last.update((key, max(place, last.get(key, place))) for key in entry["keys"])
                case "image":
                    self.next_image_steps[entry["key"]] = entry["step"] + 1
                case "artifact":
                    self.superseded.add(entry, end)
                case "params":
                    self.long_params.update(item for item in entry["values"].items() if is_long(item[1]))
        self.next_steps = {key: place[2] + 1 for key, (_, place) in last.items()}
