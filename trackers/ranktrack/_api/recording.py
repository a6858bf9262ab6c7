"""The part of a tracker that stores what it is given. In disabled mode there is none."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Protocol

from ranktrack._api.backlog import Backlog, Waiting
from ranktrack._api.process import ProcessWatch
from ranktrack._api.routes.coordinators import Coordinators
from ranktrack._api.routes.router import Router
from ranktrack._api.session import Session
from ranktrack._api.settings import Settings
from ranktrack._api.surroundings import Surroundings
from ranktrack._coordinator.storage import Storage
from ranktrack._journal.files import Staging
from ranktrack._model.entries import ConsoleEntry, Logged
from ranktrack._model.records import Status
from ranktrack._model.text import cut, encodable
from ranktrack._runtime import Deadline
from ranktrack._worker.device import Capturing
from ranktrack._worker.worker import FINISHED, Worker

_OPENING_TIME = 30.0


class Accepting(Protocol):
    def __call__(self, *, any_rank: bool) -> Recording | None:
        """The recording, if what this rank logs now goes into it."""


class Recording:
    """Wires a `Worker` to its route, and hands it what the user's threads log."""

    def __init__(self, settings: Settings, session: Session, param_names: Collection[str]) -> None:
        self.settings, self._session = settings, session
        deadline, self._staging = Deadline(), Staging()
        self._router = router = Router(session, Coordinators(settings, session, deadline, param_names))
        surroundings = Surroundings(settings, session, router)
        self.worker = Worker(
            session.intake, router, surroundings, settings.finish_timeout, deadline, session.warn
        )
        outbox = router.channels[0].outbox
        self.backlog = Backlog(lambda: outbox.end - outbox.taken, session.warn)
        session.warn.copy_to(self._log_warning)
        self.worker.start()
        if settings.diagnose:
            session.claims.attach(self.worker.send_later)
        self._watch = ProcessWatch(self.worker, session, self._release)

    def known_run(self) -> tuple[str | None, Path | None]:
        """The run's id and, on rank 0, its folder, as far as they are known yet."""
        if storage := self._storage:
            return storage.run_id, storage.folder
        return self.worker.run_id or self.settings.run_id, None

    def urls(self) -> dict[str, str]:
        return dict(storage.urls) if (storage := self._storage) else {}

    def wait_for_run(self) -> None:
        """On rank 0, the run may still be opening, if the rank has only just become known."""

        def has_tried() -> bool:
            return self._router.coordinator is not None and self._router.coordinator.has_tried_to_open

        if self._session.find_rank() == 0 and not has_tried():
            self._session.intake.wake()
            self.worker.wait_until(has_tried, _OPENING_TIME)

    def accepts(self, *, any_rank: bool = False) -> bool:
        """Whether what is logged now counts, or may turn out to. Without `any_rank`, only rank 0's does."""
        counts = any_rank or not self._session.placement.rank
        if counts and self.worker.is_finishing:
            self._session.warn(FINISHED)
        return counts and not self.worker.is_finishing

    def log(self, entry: Logged, *, any_rank: bool = False) -> None:
        if any_rank:
            self.worker.send(entry)
        else:
            self._session.intake.post(lambda: self._router.put_if_rank_zero(entry))

    def log_later(
        self, make: Callable[[], Logged | None], waiting: Waiting, size: int, *, any_rank: bool
    ) -> None:
        """The worker's thread calls `make` until it gives the entry. So long, `size` bytes are `waiting`."""

        def later() -> list[Logged] | None:
            try:
                if (entry := make()) is None:
                    return None
            except Exception:
                waiting.remove(size)
                raise
            waiting.remove(size)
            if any_rank:
                return [entry]
            self._router.put_if_rank_zero(entry)
            return []

        waiting.add(size)
        self.worker.send_later(later)

    @contextlib.contextmanager
    def unless_capturing(self, key: str) -> Iterator[None]:
        try:
            yield
        except Capturing:
            self._session.warn(
                f"skipped {key!r}, since a CUDA graph is being captured and its tensors have no values yet: "
                "log them after each replay",
                "capture",
            )

    def store_file(self, name: str, write: Callable[[Path], object]) -> str | None:
        """For rank 0, since only the path travels. `write` makes the file. Returns its entry's path."""
        self.wait_for_run()
        try:
            return (self._storage or self._staging).store_file(name, write)
        except OSError as error:
            self._session.warn(f"could not keep {name!r}: {error}. Training goes on", f"keep {name!r}")
            return None

    def warn_if_rank_zero(self, text: str) -> None:
        self._session.intake.post(lambda: self._router.if_rank_zero(lambda: self._session.warn(text)))

    def finish(self, status: Status | None, error: BaseException | None, *, may_be_old: bool = False) -> None:
        if not self.worker.is_finishing:
            self.backlog.report()
            self._watch.begin_finish(self._watch.cause(status, error, may_be_old=may_be_old))
        self._watch.wait_until_closed()
        self._watch.stop()

    @property
    def _storage(self) -> Storage | None:
        coordinator = self._router.coordinator
        return coordinator.storage if coordinator else None

    def _release(self) -> None:
        self._staging.close()
        self._session.release()

    def _log_warning(self, line: str) -> None:
        line = encodable(cut(line, 10_000))
        if coordinator := self._router.coordinator:
            coordinator.add_warning(line)
        else:
            self.log(ConsoleEntry("stderr", line + "\n", time.time()), any_rank=True)
