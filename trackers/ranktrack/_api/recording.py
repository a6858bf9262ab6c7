"""The part of a tracker that stores what it is given. In disabled mode there is none."""

from __future__ import annotations

import contextlib
import dataclasses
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
from ranktrack._coordinator.draft import Draft
from ranktrack._coordinator.plan import RunPlan
from ranktrack._coordinator.runs import Runs
from ranktrack._coordinator.storage import Storage
from ranktrack._journal.files import Staging
from ranktrack._model.entries import ConsoleEntry, Logged
from ranktrack._model.messages import NewRun
from ranktrack._model.records import Status
from ranktrack._model.text import cut, encodable
from ranktrack._runtime import Deadline
from ranktrack._worker.device import Capturing
from ranktrack._worker.worker import FINISHED, RankZero, Worker

_OPENING_TIME = 30.0
_WELCOME_TIME = 3.0
_MOST_DELIVERING = 4  # runs that are over, each with a process for each backend


class Accepting(Protocol):
    def __call__(self, *, any_rank: bool) -> Recording | None:
        """The recording, if what this rank logs now goes into it."""


class Recording:
    """Wires a `Worker` to its route, and hands it what the user's threads log."""

    def __init__(self, settings: Settings, session: Session, param_names: Collection[str]) -> None:
        self.settings, self._session = settings, session
        deadline, self._staging = Deadline(), Staging()
        coordinators = Coordinators(settings, session, deadline, param_names)
        self._router = router = Router(session, coordinators, is_deferred=settings.defer)
        surroundings = Surroundings(settings, session, router)
        self._given_id = settings.run_id
        self.worker = Worker(
            session.intake, router, surroundings, settings.finish_timeout, deadline, session.warn
        )
        outbox = router.channel.outbox
        self.backlog = Backlog(lambda: outbox.end - outbox.taken, session.warn)
        session.warn.copy_to(self._log_warning)
        self.worker.start()
        if settings.diagnose:
            session.claims.attach(self.worker.send_later)
        self._watch = ProcessWatch(self.worker, session, settings.before_finish, self._release)

    @property
    def wrongly_assumed_rank_zero(self) -> bool:
        self._session.placement.update()
        return self._session.placement.wrongly_assumed_rank_zero

    def known_run(self) -> tuple[str | None, Path | None]:
        """The run's id and, on rank 0, its folder, as far as they are known yet."""
        if storage := self._storage:
            return storage.run_id, storage.folder
        welcome = self.worker.welcome
        return (welcome.run_id if welcome else self._given_id), None

    def urls(self) -> dict[str, str]:
        source = self._storage or self.worker.welcome
        return dict(source.urls) if source else {}

    def wait_for_run(self) -> None:
        """On rank 0, the run may still be opening, if the rank has only just become known."""

        def has_tried() -> bool:
            coordinator = self._router.coordinator
            if not (coordinator and coordinator.has_tried_to_open):
                return False
            return not coordinator.runs or coordinator.has_ended or self._storage is not None

        if self._session.find_rank() == 0 and not (has_tried() or self._router.rank_zero is RankZero.GONE):
            self._session.intake.wake()
            self.worker.wait_until(has_tried, _OPENING_TIME)

    def start_run(self, message: NewRun) -> None:
        """Waits briefly for the run's id, and for the ranks that follow to be in the run."""
        router, worker, placement = self._router, self.worker, self._session.placement
        if has_started := router.channel.starts:  # a tentative run cannot follow
            placement.stop_waiting_for_group()
        worker.start_run(message)
        self._given_id = message.run_id or (None if has_started else self._given_id)
        self.wait_for_run()

        def is_welcome() -> bool:
            is_out_of_reach = placement.rank is None or router.rank_zero is RankZero.GONE
            return is_out_of_reach or (worker.welcome is not None and worker.welcome.is_followed)

        def has_caught_up(runs: Runs) -> bool:
            """A run stays a draft while an earlier one with its id is being closed."""
            is_open = not isinstance(self._storage, Draft)
            return (is_open and runs.delivering <= _MOST_DELIVERING) or worker.is_finishing

        worker.wait_until(is_welcome, _WELCOME_TIME)
        if runs := self._runs:
            worker.wait_until(lambda: has_caught_up(runs), self.settings.finish_timeout)

    def hand_over(self) -> tuple[RunPlan | None, list[ConsoleEntry]]:
        """Finishes a deferred tracker. Gives the run to continue, and the output that no run has kept."""
        self._router.note_replacement()
        if not self._router.is_used:
            self.worker.hurry_if_unconnected()
        self.finish("finished", None)
        if isinstance(storage := self._storage, Draft):  # it was discarded
            return None, storage.printed
        if storage:
            return dataclasses.replace(storage.plan, run_id=storage.folder.name), []
        left = self._router.channel.outbox.unconfirmed()
        return None, [message for message in left if isinstance(message, ConsoleEntry)]

    def accepts(self, *, any_rank: bool = False) -> bool:
        """Whether what is logged now counts, or may turn out to. Without `any_rank`, only rank 0's does."""
        counts = any_rank or not self._session.placement.rank
        if counts and self.worker.is_finishing:
            self._session.warn(FINISHED)
        elif counts:
            self._router.note_use()
        return counts and not self.worker.is_finishing

    def log(self, entry: Logged, *, any_rank: bool = False) -> None:
        if any_rank:
            self.worker.send(entry)
        else:
            self._session.intake.post(lambda: self._router.put_if_rank_zero(entry))

    def log_later(
        self, make: Callable[[], Logged | None], waiting: Waiting, size: int, *, any_rank: bool
    ) -> None:
        """The worker's thread calls `make` until it gives the entry. Till then, `waiting` has its `size`."""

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
        with self.keeping(name):
            # Before its first `start_run`, rank 0 is in whichever run is the latest when the entry arrives.
            is_certain = not self.settings.defer or self._router.channel.starts
            return ((is_certain and self._storage) or self._staging).store_file(name, write)
        return None

    @contextlib.contextmanager
    def keeping(self, name: str) -> Iterator[None]:
        """Around the reading or copying of a logged file, which may vanish meanwhile."""
        try:
            yield
        except OSError as error:
            self._session.warn(f"could not keep {name!r}: {error}. Training goes on", f"keep {name!r}")

    def warn_if_rank_zero(self, text: str) -> None:
        self._session.intake.post(lambda: self._router.if_rank_zero(lambda: self._session.warn(text)))

    def finish(self, status: Status | None, error: BaseException | None, *, may_be_old: bool = False) -> None:
        if not self.worker.is_finishing:
            self.backlog.report()
            self._watch.begin_finish(self._watch.cause(status, error, may_be_old=may_be_old))
        self._watch.wait_until_closed()
        self._watch.stop()

    @property
    def _runs(self) -> Runs | None:
        return coordinator.runs if (coordinator := self._router.coordinator) else None

    @property
    def _storage(self) -> Storage | None:
        return runs.of_rank_zero(self._router.channel.starts) if (runs := self._runs) else None

    def _release(self) -> None:
        self.backlog.report()  # a signal ends the run without `finish`
        self._staging.close()
        self._session.release()

    def _log_warning(self, line: str) -> None:
        line = encodable(cut(line, 10_000))
        if coordinator := self._router.coordinator:
            coordinator.add_warning(line)
        else:
            self.log(ConsoleEntry("stderr", line + "\n", time.time()), any_rank=True)
