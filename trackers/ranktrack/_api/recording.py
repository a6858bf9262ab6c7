"""Wires up a tracker that stores what it is given."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

from ranktrack._api import process
from ranktrack._api.hosting import Host
from ranktrack._api.routing import Router
from ranktrack._api.session import Session
from ranktrack._api.settings import Settings
from ranktrack._capture.console import Listener
from ranktrack._capture.hardware import Sampler
from ranktrack._model.entries import Cause, ConsoleEntry, Logged
from ranktrack._model.messages import SystemSample
from ranktrack._model.records import Status
from ranktrack._model.text import cut, encodable
from ranktrack._runtime import Deadline
from ranktrack._worker.channel import Channel
from ranktrack._worker.worker import FINISHED, Worker

_LIMIT_AFTER_A_SIGNAL = 20.0
_OPENING_TIME = 30.0


class Recording:
    """What a tracker has beside its `Session` unless it is disabled. The user's threads call it."""

    def __init__(self, settings: Settings, session: Session) -> None:
        self.settings, self._session = settings, session
        intake, warn = session.intake, session.warn
        self._deadline = deadline = Deadline()
        channel = Channel(intake.buffer.keys, warn)
        self._host = Host(settings, session, channel, deadline)
        sampler = Sampler(lambda values: self.worker.send(SystemSample(values)), warn)
        if not settings.system_metrics:
            sampler.stop()
        route = Router(session, channel, self._host, sampler, deadline)
        console = None
        with warn.on_error("capturing the console"):
            console = None if settings.console == "off" else Listener(settings.console)
        self.worker = Worker(intake, route, console, deadline, warn)
        warn.copy_to(self._log_warning)
        self.worker.start()
        self._watch = process.ProcessWatch(self, intake, warn)

    def known_run(self) -> tuple[str | None, Path | None]:
        """The run's id and, on rank 0, its folder, as far as they are known yet."""
        storage = self._host.storage
        return (
            (storage.run_id, storage.folder)
            if storage
            else (self.worker.run_id or self.settings.run_id, None)
        )

    def wait_for_run(self) -> None:
        """On rank 0, the run may still be opening, if the rank has only just become known."""
        if self._session.find_rank() == 0 and not self._host.has_tried_to_open:
            self._session.intake.wake()
            self.worker.wait_until(lambda: self._host.has_tried_to_open, _OPENING_TIME)

    def accepts_records(self) -> bool:
        """Whether this rank's params, artifacts and media count, or may turn out to."""
        if not self._session.place.rank and self.worker.is_finishing:
            self._session.warn(FINISHED)
        return not (self._session.place.rank or self.worker.is_finishing)

    def log(self, entry: Logged) -> None:
        self._session.intake.post(lambda: self._host.log(entry))

    def log_file(self, name: str, write: Callable[[Path], object], entry: Callable[[str], Logged]) -> None:
        """`write` makes the file, and `entry` gets its path."""
        self.wait_for_run()
        try:
            self.log(entry(self._host.store_file(name, write)))
        except OSError as error:
            self._session.warn(f"could not keep {name!r}: {error}. Training goes on", f"keep {name}")

    def warn_if_rank_zero(self, text: str) -> None:
        self._session.intake.post(lambda: self._host.if_rank_zero(lambda: self._session.warn(text)))

    def finish(self, status: Status | None, error: BaseException | None, *, may_be_old: bool = False) -> None:
        if not self.worker.is_finishing:
            self.begin_finish(self._watch.cause(status, error, may_be_old=may_be_old))
        self.wait_until_closed()
        self._watch.stop()

    def report_signal(self, cause: Cause) -> None:
        self.worker.report_signal(cause)

    def begin_finish(self, cause: Cause | None) -> None:
        limit = self.settings.finish_timeout
        self._deadline.within(
            min(limit, _LIMIT_AFTER_A_SIGNAL) if cause and cause.status == "killed" else limit
        )
        self.worker.begin_finish(cause)

    def wait_until_closed(self) -> None:
        self.worker.wait_until_closed()
        self._session.release()

    def _log_warning(self, line: str) -> None:
        line = encodable(cut(line, 10_000))
        if not self._host.add_warning(line):
            self.worker.send(ConsoleEntry("stderr", line + "\n", time.time()))
