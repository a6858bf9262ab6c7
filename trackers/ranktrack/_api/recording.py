"""The part of a tracker that stores what it is given. In disabled mode there is none."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from ranktrack._coordinator.coordinator import Coordinator
from ranktrack._coordinator.runs.plan import Planner, RunPlan
from ranktrack._coordinator.runs.runs import Runs
from ranktrack._coordinator.writer.run_writer import RunWriter
from ranktrack._journal import files
from ranktrack._model.earlier import EarlierRun
from ranktrack._model.entries import ArtifactEntry, ConsoleEntry, FileChunk, Logged, NewMedia, SentFile
from ranktrack._model.messages import LookUp, Message, NewRun, encode
from ranktrack._model.records import Status, TrackerError
from ranktrack._model.run_config import RunConfig
from ranktrack._model.text import cut, encodable
from ranktrack._runtime.threads import Deadline
from ranktrack._transport.outbox import Outbox
from ranktrack._worker.collectors import Collectors
from ranktrack._worker.connection import Connection
from ranktrack._worker.device import GraphIsCapturing
from ranktrack._worker.pending import Backlog, File, Waiting
from ranktrack._worker.session import Session
from ranktrack._worker.settings import Settings
from ranktrack._worker.shutdown import ProcessWatch
from ranktrack._worker.worker import FINISHED, RankZero, Worker

_OPENING_TIME = 30.0
_WELCOME_TIME = 3.0
_CHUNK_BYTES = 1 << 20
_MOST_DELIVERING = 4  # runs that are over, each with a process for each backend


class _BridgedDeadline(Deadline):
    """Passes the worker's limit on to the coordinator, until the worker's shutdown does so itself."""

    coordinator: Coordinator | None = None

    @property
    def own_left(self) -> float:
        return super().left

    @property
    def left(self) -> float:
        if self.coordinator and not self.coordinator.has_ended:
            return max(self.own_left, self.coordinator.seconds_left)
        return self.own_left

    def shorten_to(self, seconds: float) -> None:
        super().shorten_to(seconds)
        if self.coordinator:
            self.coordinator.limit_shutdown(seconds, seconds)


class Accepting(Protocol):
    def __call__(self, *, any_rank: bool) -> Recording | None:
        """The recording, if what this rank logs now goes into it."""


@dataclasses.dataclass(frozen=True)
class Handover:
    """What a deferred tracker leaves to the one that takes its place. At most one field is set."""

    pending: RunWriter | None = None
    """Its run, still open, if nothing was logged into it."""
    plan: RunPlan | None = None
    """The run that it has finished, for the next tracker to continue."""
    printed: Sequence[ConsoleEntry] = ()
    """The output that no run has kept."""


class Recording:
    """Wires a `Worker` to its route, and hands it what the user's threads log."""

    def __init__(
        self,
        settings: Settings,
        session: Session,
        planner: Planner,
        run_id: str | None,
        pending: RunWriter | None,
    ) -> None:
        """`run_id` stands in until rank 0 has told the id. `pending` is from a `Handover`."""
        self.settings = settings
        self._session = session
        self._planner = planner
        self._given_id = run_id
        self._taken_over = pending
        self._staging = files.Staging()
        self._deadline = deadline = _BridgedDeadline()
        self._is_alone: Callable[[], bool] = lambda: False
        self._router = router = Connection(session, self._make_coordinator, is_deferred=settings.defer)
        self._is_alone = lambda: router.is_alone
        surroundings = Collectors(settings, session, router)
        self.worker = Worker(
            session.intake, router, surroundings, settings.finish_timeout, deadline, session.warn
        )
        self.backlog = Backlog(lambda: router.channel.outbox, session.warn)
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
        storage = self._storage
        if storage:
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
            if not coordinator.runs or coordinator.has_ended:
                return True
            storage = self._storage
            return storage is not None and (self.settings.defer or not storage.is_pending)

        if self._session.find_rank() == 0 and not (has_tried() or self._router.rank_zero is RankZero.GONE):
            self._session.intake.wake()
            self.worker.wait_until(has_tried, _OPENING_TIME)

    def look_up(self, config: RunConfig, up_to_step: int | None) -> EarlierRun | None:
        """What the run that `start_run` would give now holds from before. Only rank 0 is sure of it."""
        index = self._router.channel.starts
        self.worker.take_turn()  # It connects a rank whose group has only just formed.
        if self._can_reach_run:
            question = hashlib.sha256(encode([index, config, up_to_step])).hexdigest()
            self.worker.ask(LookUp(config, up_to_step, question))
            self.worker.wait_until(
                lambda: question in self._router.channel.found or not self._can_reach_run, _OPENING_TIME
            )
            found = self._router.channel.found.get(question)
            if found:
                return found.earlier
        with contextlib.suppress(TrackerError):  # `start_run` reports what cannot be planned.
            return self._planner.plan(index, config).read_earlier(up_to_step)
        return None

    def start_run(self, message: NewRun) -> None:
        """Waits briefly for the run's id, and for the ranks that follow to be in the run."""
        router = self._router
        worker = self.worker
        index = router.channel.starts
        if index:  # The run that ends has to be somebody's.
            self._session.placement.stop_waiting_for_group()
        worker.start_run(message)
        self._given_id = message.config.run_id or (None if index else self._given_id)
        self.wait_for_run()
        if not self._can_reach_run:
            with contextlib.suppress(TrackerError):
                self._given_id = self._planner.plan(index, message.config).run_id

        def is_welcome() -> bool:
            return not self._can_reach_run or (worker.welcome is not None and worker.welcome.is_followed)

        def has_caught_up(runs: Runs) -> bool:
            """A run stays pending while an earlier one with its id is being closed."""
            is_open = self._storage is not None and not self._storage.is_pending
            return (is_open and runs.delivering <= _MOST_DELIVERING) or worker.is_finishing

        worker.wait_until(is_welcome, _WELCOME_TIME)
        runs = self._runs
        if runs:
            worker.wait_until(lambda: has_caught_up(runs), self.settings.finish_timeout)

    def hand_over(self) -> Handover:
        """Finishes a deferred tracker."""
        self._router.note_replacement()
        if not self._router.is_used:
            self.worker.hurry_if_unconnected()
        self.finish("finished", None)
        coordinator = self._router.coordinator
        storage = self._storage
        if storage and coordinator and coordinator.is_handed_over:
            return Handover(pending=storage)
        if storage:
            return Handover(plan=dataclasses.replace(storage.plan, run_id=storage.folder.name))
        left = self._router.channel.outbox.unconfirmed()
        return Handover(printed=[message for message in left if isinstance(message, ConsoleEntry)])

    def accepts(self, *, any_rank: bool = False) -> bool:
        """Whether what is logged now counts, or may turn out to. Without `any_rank`, only rank 0's does."""
        counts = any_rank or self._router.may_have_run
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
                entry = make()
                if entry is None:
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
        except GraphIsCapturing:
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

    def send_file(
        self, name: str, source: Path, entry: Callable[[], ArtifactEntry | NewMedia | None]
    ) -> None:
        """For the other ranks. A copy waits on this rank's disk, and the worker sends it chunk by chunk.

        The worker's thread calls `entry` until that gives one.
        """

        def messages(copy: Path) -> Iterator[Message | None]:
            try:
                for number, part in enumerate(files.parts_of(copy, _CHUNK_BYTES)):
                    yield FileChunk(name, part, is_first=number == 0)
            finally:
                files.delete(copy)
            while (made := entry()) is None:
                yield None
            yield SentFile(made)

        with self.keeping(name):
            copy = Path(self._staging.store_file(name, lambda to: files.copy(source, to)))
            self._router.note_result()
            self.worker.send_file_later(File(messages(copy), name))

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
    def _can_reach_run(self) -> bool:
        """Whether this process has its run, or is in a group with the rank 0 that has it."""
        placement = self._session.placement
        placement.update()
        has_run = placement.rank == 0 or self._router.is_alone or placement.group is not None
        return has_run and self._router.rank_zero is not RankZero.GONE

    def _make_coordinator(self, outbox: Outbox, waits_for_group: bool) -> Coordinator:
        session = self._session

        def world_size() -> int | None:
            if session.placement.rank == 0:
                return session.placement.world_size
            return 1 if self._is_alone() else None

        deadline = self._deadline

        class Bridged(Coordinator):
            def stop_waiting_for_group(self) -> None:
                self.world_size = world_size()
                super().stop_waiting_for_group()

            def notify(self, *, flush: bool) -> None:
                self.world_size = world_size()
                super().notify(flush=flush)

        deadline.coordinator = Bridged(
            self._planner,
            outbox,
            session.names,
            session.warn,
            world_size=world_size(),
            is_deferred=self.settings.defer,
            waits_for_group=waits_for_group,
            diagnose=self.settings.diagnose,
            wake_worker=session.intake.wake,
            taken_over=self._taken_over,
        )
        deadline.coordinator.limit_shutdown(deadline.own_left, deadline.limit)
        return deadline.coordinator

    @property
    def _runs(self) -> Runs | None:
        coordinator = self._router.coordinator
        return coordinator.runs if coordinator else None

    @property
    def _storage(self) -> RunWriter | None:
        runs = self._runs
        return runs.writer_of_rank_zero(self._router.channel.starts) if runs else None

    def _release(self) -> None:
        self.backlog.report()  # a signal ends the run without `finish`
        self._staging.close()
        self._session.release()

    def _log_warning(self, line: str) -> None:
        line = encodable(cut(line, 10_000))
        coordinator = self._router.coordinator
        if coordinator:
            coordinator.add_warning(line)
        else:
            self.log(ConsoleEntry("stderr", line + "\n", time.time()), any_rank=True)
