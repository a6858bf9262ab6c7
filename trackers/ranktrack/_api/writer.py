"""Rank 0's part of a tracker: the run folder, the collector's thread and the uploaders."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path

from ranktrack._api.placement import Placement
from ranktrack._api.session import new_run_id
from ranktrack._api.settings import Settings
from ranktrack._capture import provenance
from ranktrack._coordinator.collector import Collector
from ranktrack._coordinator.storage import RunPlan, Storage
from ranktrack._journal import files, resume
from ranktrack._model.records import TrackerError
from ranktrack._model.secrets import Masker
from ranktrack._model.tables import Event
from ranktrack._runtime import Deadline, Warnings, start_thread, wait_until
from ranktrack._worker.outbox import Outbox


class Writer:
    """It exists from the start on any rank that may turn out to be rank 0, and touches no run until then."""

    def __init__(
        self,
        settings: Settings,
        identity: str,
        place: Placement,
        outbox: Outbox,
        deadline: Deadline,
        masker: Masker,
        warn: Warnings,
    ) -> None:
        self.collector = Collector(outbox, lambda: place.world_size, deadline, warn)
        self.recorder: Storage | None = None
        self.next_steps: dict[str, int] | None = None
        """Set once earlier attempts have been read."""
        self._settings, self._place, self._masker, self._warn = settings, place, masker, warn
        self._marks = resume.launch_marks(os.environ, masker.command(provenance.command()), identity)
        self._staging = files.Staging()
        self._cwd = Path.cwd()
        if place.rank == 0:
            self._open()
        self.thread = start_thread("collector", self._run)

    def keep(self, entry: Event, write: Callable[[Path], object] | None, name: str) -> None:
        entry = {**entry, "time": time.time()}
        if write:
            try:
                entry["path"] = (self.recorder or self._staging).store_file(name, write)
            except OSError as error:
                self._warn(f"could not keep {name!r}: {error}. Training goes on", f"keep {name}")
                return
        self.collector.logged.append(entry)

    def wait_for_checkout(self) -> None:
        wait_until(lambda: not (self.recorder and self._checkout.is_alive()), 2)

    def _open(self) -> None:
        settings = self._settings
        run_id = settings.run_id or resume.restarted_run(settings.root, self._marks) or new_run_id()
        s = settings
        plan = RunPlan(
            s.root,
            run_id,
            s.name,
            s.project,
            s.tags,
            s.backends,
            s.options,
            s.mode,
            s.finish_timeout,
            self._marks,
        )
        recorder = Storage(plan, self._place.world_size or 1, self._masker, self._warn)
        self._checkout = start_thread("git", lambda: self._note(provenance.of_checkout(self._cwd)))
        self.recorder = recorder

    def _note(self, values: dict[str, str]) -> None:
        if values:
            self.keep({"kind": "provenance", "values": values}, None, "")

    def _run(self) -> None:
        try:
            wait_until(lambda: self._place.rank is not None)
            if self._place.rank == 0:
                self._collect()
        except TrackerError as error:
            self._warn(f"{error}. Training goes on, but nothing is stored")
        finally:
            self._staging.close()

    def _collect(self) -> None:
        if self.recorder is None:
            self._open()
        assert self.recorder
        self.next_steps = self.recorder.read_history()
        self._note(provenance.of_process(self._masker))
        self.collector.run(self.recorder)
