"""The live run's deliveries, and what the user is told about them."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import shlex
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from typing_extensions import assert_never

from ranktrack._delivery.delivery import Delivery, ProcessDelivery, ThreadDelivery
from ranktrack._delivery.follower import Task, wrap_up_time
from ranktrack._delivery.reports import News, Opened, Remark, Trouble, Waiting
from ranktrack._model.records import Backend
from ranktrack._runtime import Warnings, say

_STOP_WAIT = 3.0
"""An uploader process that takes longer to leave a frozen folder is taken to be stuck in it."""


class Uploads:
    """Owns one `Delivery` for each backend. Only the coordinator's thread calls it."""

    def __init__(self, folder: Path, attempt: int, warn: Warnings, cwd: Path | None = None) -> None:
        self._folder, self._attempt, self._warn, self._cwd = folder, attempt, warn, cwd
        self.urls: dict[str, str] = {}
        """Of the backends that have opened. Any thread may read it."""
        self._deliveries: dict[str, Delivery] = {}
        self._instances: dict[str, Backend | None] = {}
        self._environs: dict[str, dict[str, str]] = {}
        """As each backend's first uploader had it. A sweep's agent changes it for the next trial."""
        self._moving: dict[str, float] = {}
        """The deliveries that are leaving the folder's old place, and until when they may take."""
        self._announced: set[tuple[str, str]] = set()
        self._troubles: dict[str, str] = {}
        self._is_hurried = False
        self._wrap_up_time: float | None = None

    def start(self, name: str, instance: Backend | None, options: Mapping[str, Any], patience: float) -> None:
        self._instances[name] = instance
        self._environs[name] = dict(os.environ)
        self._start(Task(self._folder, name, options, self._attempt, patience))

    @property
    def have_artifacts_to(self) -> float:
        """The offset before which all backends have the journal's artifacts."""
        return min((d.has_artifacts_to for d in self._deliveries.values()), default=math.inf)

    @property
    def have_ended(self) -> bool:
        return not self._moving and all(d.delivered is not None for d in self._deliveries.values())

    def poll(self) -> None:
        for name, delivery in list(self._deliveries.items()):
            delivery.poll()
            if name in self._moving and (
                delivery.delivered is not None or time.monotonic() > self._moving[name]
            ):
                del self._moving[name]
                delivery.close()
                self._start(dataclasses.replace(delivery.next_task, folder=self._folder))

    def move_to(self, folder: Path, *, is_old_frozen: bool) -> None:
        """The run folder has been moved or rebuilt. Each uploader stops, and a new one goes on from there."""
        self._folder = folder
        for name, delivery in self._deliveries.items():
            # A thread cannot be ended, and a backend must never be called by two.
            can_be_killed = is_old_frozen and self._instances[name] is None
            self._moving[name] = time.monotonic() + (_STOP_WAIT if can_be_killed else math.inf)
            delivery.stop()

    def hurry(self) -> None:
        self._is_hurried = True
        for delivery in self._deliveries.values():
            delivery.hurry()

    def watch_time(self, seconds_left: float) -> None:
        """After `hurry`. Shortly before the time is up, the runs are closed with what they have."""
        if self._wrap_up_time is None:
            self._wrap_up_time = wrap_up_time(seconds_left)
        if seconds_left <= self._wrap_up_time:
            for delivery in self._deliveries.values():
                delivery.wrap_up()

    def close(self) -> None:
        for name, delivery in self._deliveries.items():
            delivery.close()
            if not delivery.delivered:
                command = sync_command(self._folder, name if self._instances[name] is None else "BACKEND")
                why = f" ({self._troubles[name]})" if name in self._troubles else ""
                how = ", with its options as the vendor's variables" if delivery.task.options else ""
                say(f"{name} does not have the whole run{why}. To deliver it{how}: {command}")

    def _start(self, task: Task) -> None:
        instance, tell = self._instances[task.backend], functools.partial(self._tell, task.backend)
        delivery = self._deliveries[task.backend] = (
            ProcessDelivery(task, tell, self._cwd, self._environs[task.backend])
            if instance is None
            else ThreadDelivery(task, tell, instance, self._warn)
        )
        if self._is_hurried:
            delivery.hurry()

    def _tell(self, name: str, news: News) -> None:
        match news:
            case Trouble():
                if name in self._moving:  # it misses the folder, which has been said
                    return
                self._troubles[name] = news.text
                if news.is_shortage:
                    self._warn.of_shortage(OSError(news.text))
                elif news.is_final:
                    if not self._is_hurried:  # or `close` is about to say it
                        self._warn(f"{name}: {news.text}. Training goes on without it", f"final {name}")
                else:
                    self._warn(
                        f"{name}: {news.text}. Training goes on, and delivery is retried", f"trouble {name}"
                    )
            case Remark():
                self._warn(f"{name}: {news.text}", news.topic and f"{news.topic} on {name}")
            case Waiting():
                self._troubles[name] = news.text
                self._warn(f"{name}: {news.text}. Delivery goes on at that pace", f"waiting {name}")
            case Opened():
                self.urls[name] = news.url
                if (name, news.url) not in self._announced:
                    self._announced.add((name, news.url))
                    say(f"see the run on {name}: {news.url}")
            case _:
                assert_never(news)


def sync_command(folder: Path | str, to: str = "") -> str:
    return shlex.join(["ranktrack", "sync", str(folder), *(["--to", to] if to else [])])
