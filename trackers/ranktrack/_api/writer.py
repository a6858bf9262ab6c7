"""Rank 0's part of a tracker: the run folder, the collector's thread and the uploaders."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from ranktrack._api.placement import Placement
from ranktrack._api.session import new_run_id
from ranktrack._api.settings import Settings
from ranktrack._capture import provenance
from ranktrack._coordinator.collector import Collector
from ranktrack._coordinator.recorder import Recorder
from ranktrack._delivery.uploads import Uploads, sync_command
from ranktrack._journal import files, resume
from ranktrack._journal.summary import Summary
from ranktrack._model.records import TrackerError
from ranktrack._model.secrets import Masker
from ranktrack._model.tables import Event
from ranktrack._runtime import Deadline, say, start_thread, wait_until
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
        warn: Callable[..., None],
    ) -> None:
        self.collector = Collector(outbox, lambda: place.world_size, deadline, warn)
        self.recorder: Recorder | None = None
        self.next_steps: dict[str, int] | None = None
        """Set once earlier attempts have been read."""
        self._settings, self._place, self._masker, self._warn = settings, place, masker, warn
        self._marks = resume.launch_marks(os.environ, masker.command(provenance.command()), identity)
        self._staging: Path | None = None
        self._cwd = Path.cwd()
        if place.rank == 0:
            self._open()
        self.thread = start_thread("collector", self._run)

    def keep(self, entry: Event, write: Callable[[Path], object] | None, name: str) -> None:
        entry = {**entry, "time": time.time()}
        if write:
            try:
                if self.recorder is None:
                    self._staging = self._staging or Path(tempfile.mkdtemp(prefix="ranktrack-"))
                    entry["staged"] = root = self._staging
                else:
                    root = self.recorder.folder
                entry["path"] = files.store(root, name, write)
            except OSError as error:
                self._warn(f"could not keep {name!r}: {error}. Training goes on", f"keep {name}")
                return
        self.collector.logged.append(entry)

    def wait_for_checkout(self) -> None:
        wait_until(lambda: not (self.recorder and self._checkout.is_alive()), 2)

    def _open(self) -> None:
        settings = self._settings
        run_id = settings.run_id or resume.restarted_run(settings.root, self._marks) or new_run_id()
        run = Summary(
            id=run_id,
            name=settings.name,
            project=settings.project,
            tags=list(settings.tags),
            backends=[name for name, instance in settings.backends.items() if instance is None],
            started=time.time(),
            world_size=self._place.world_size or 1,
            launch=self._marks,
        )
        recorder = Recorder(settings.root / run_id, run, self._masker, self._warn)
        self._uploads = Uploads(recorder.folder, recorder.attempt, self._warn)
        online = settings.backends if settings.mode == "online" else {}
        self.collector.keeps_copies = not online.keys() >= set(recorder.summary.backends)
        for name, instance in online.items():
            self._uploads.start(name, instance, settings.options.get(name, {}), settings.finish_timeout)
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
            if self._staging:
                shutil.rmtree(self._staging, ignore_errors=True)

    def _collect(self) -> None:
        if self.recorder is None:
            self._open()
        assert self.recorder
        if self.recorder.attempt:
            self.recorder.history.read()
        self.next_steps = dict(self.recorder.history.next_steps)
        self._note(provenance.of_process(self._masker))
        self.collector.run(self.recorder, self._uploads)
        if self._settings.mode == "offline":
            to = "" if self.recorder.summary.backends else "BACKEND"
            say(f"the run is offline. To deliver it: {sync_command(self.recorder.folder, to)}")
