"""The live run's deliveries, and what the user is told about them."""

from __future__ import annotations

import functools
import math
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ranktrack._delivery.delivery import Delivery, ProcessDelivery, ThreadDelivery
from ranktrack._delivery.follower import Task
from ranktrack._model.records import Backend
from ranktrack._runtime import say


class Uploads:
    def __init__(self, folder: Path, attempt: int, warn: Callable[..., None]) -> None:
        self._folder, self._attempt, self._warn = folder, attempt, warn
        self._deliveries: list[Delivery] = []
        self._announced: set[tuple[str, str]] = set()
        self._troubles: dict[str, str] = {}

    def start(self, name: str, instance: Backend | None, options: Mapping[str, Any], patience: float) -> None:
        task = Task(self._folder, name, options, self._attempt, patience)
        tell = functools.partial(self._tell, name)
        self._deliveries.append(
            ProcessDelivery(task, tell) if instance is None else ThreadDelivery(task, tell, instance)
        )

    @property
    def saved(self) -> float:
        return min((delivery.saved for delivery in self._deliveries), default=math.inf)

    def poll(self) -> bool:
        """Returns whether all have ended."""
        for delivery in self._deliveries:
            delivery.poll()
        return all(delivery.delivered is not None for delivery in self._deliveries)

    def hurry(self) -> None:
        for delivery in self._deliveries:
            delivery.hurry()

    def close(self) -> None:
        for delivery in self._deliveries:
            delivery.close()
            if not delivery.delivered:
                name = delivery.task.backend
                to = name if isinstance(delivery, ProcessDelivery) else "BACKEND"
                command = sync_command(self._folder, to)
                why = f" ({self._troubles[name]})" if name in self._troubles else ""
                how = ", with its options as the vendor's variables" if delivery.task.options else ""
                say(f"{name} does not have the whole run{why}. To deliver it{how}: {command}")

    def _tell(self, name: str, kind: str, text: str) -> None:
        if kind == "trouble":
            self._troubles[name] = text
            self._warn(f"{name}: {text}. The run is safe on disk, and delivery is retried", f"trouble {name}")
        elif kind == "warning":
            self._warn(f"{name}: {text}")
        elif (name, text) not in self._announced:
            self._announced.add((name, text))
            say(f"see the run on {name}: {text}")


def sync_command(folder: Path | str, to: str = "") -> str:
    return shlex.join(["ranktrack", "sync", str(folder), *(["--to", to] if to else [])])
