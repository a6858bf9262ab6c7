"""What a tracker records without being told to: the console, the hardware, its origin and its state."""

from __future__ import annotations

import time
from collections import deque

from ranktrack._capture import provenance
from ranktrack._capture.console import ConsoleListener
from ranktrack._capture.disks import Places
from ranktrack._capture.hardware import HardwareSampler
from ranktrack._diagnosis.evidence.observer import Observer
from ranktrack._model.entries import ProvenanceEntry
from ranktrack._model.evidence import Beacon, EvidenceRequest
from ranktrack._model.messages import Message
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import drain, wait_until
from ranktrack._worker.code import CodeWatch
from ranktrack._worker.connection import Connection
from ranktrack._worker.consistency import VersionReporter
from ranktrack._worker.metrics.calls import Calls
from ranktrack._worker.session import Session
from ranktrack._worker.settings import Settings
from ranktrack._worker.training.rows import StepReporter


class Collectors:
    """Owns the console listener, the hardware sampler, the queries of the run's origin, and the evidence.

    Most of them capture on another thread. The worker's thread calls the methods, and takes their messages.
    """

    def __init__(self, session: Session, settings: Settings, connection: Connection) -> None:
        """Call it on the training thread, which is the one that the observer watches."""
        self._connection = connection
        self._warn = session.warn
        self._cwd = settings.cwd
        self._waiting: deque[Message] = deque()
        self._git: provenance.GitQuery | None = None

        self._code: CodeWatch | None = None
        if settings.code != "off":
            self._code = CodeWatch(settings.cwd, session.warn, uploads=settings.code == "upload")

        self._sampler: HardwareSampler | None = None
        if settings.system_metrics or settings.diagnose:
            texts = [value for value in settings.config.params.values() if isinstance(value, str)]
            self._sampler = HardwareSampler(
                self._waiting.append,
                session.warn,
                Places(settings.root, settings.cwd, [*settings.command, *texts]),
                system_metrics=settings.system_metrics,
                diagnose=settings.diagnose,
            )

        self._console: ConsoleListener | None = None
        if settings.console != "off":
            with session.warn.on_error("capturing the console"):
                self._console = settings.listener or ConsoleListener(settings.console)

        self.observer: Observer | None = None
        if settings.diagnose:
            self.observer = Observer(
                session.placement,
                session.store_prefix,
                lambda: session.intake.last_logged,
                session.phases.totals,
                connection.channel.outbox,
                session.warn,
            )

        self.steps = StepReporter(session, connection) if settings.diagnose else None

        self._versions = provenance.VersionWatch()
        self._version_reporter: VersionReporter | None = None
        if settings.diagnose and session.placement.world_size != 1:
            self._version_reporter = VersionReporter(settings.cwd, session.warn)

        command = provenance.command_line(session.masker.command(settings.command))
        self._report_origin({"command": command}, is_last=False)
        self._ask_git_if_rank_zero()

    @property
    def beacon(self) -> Beacon | None:
        """How to inspect this rank. It is None without diagnosis, and until the observer's first tick."""
        return self.observer.beacon if self.observer else None

    def take(self) -> list[Message]:
        """Returns what was captured since the last call. It also starts what had to wait for the rank."""
        self._ask_git_if_rank_zero()
        self._update_code()
        if self._sampler and self._connection.rank_zero.is_reachable:
            self._sampler.update(leads_node=self._connection.leads_node)
        return self._take_messages(is_last=False)

    def stop(self) -> list[Message]:
        """Ends all capturing, and returns the last messages."""
        self._ask_git_if_rank_zero()
        if self.steps:
            self.steps.stop()
        if self.observer:
            self.observer.stop()
        if self._sampler:
            self._sampler.stop()
        wait_until(self._knows_origin, timeouts.SHUTDOWN_GIT)
        if self._console:
            self._console.close()
        return self._take_messages(is_last=True)

    def report_origin_now(self) -> None:
        """Sends the commit and the code before a run ends, which a short trial may not have had time for."""
        wait_until(self._knows_origin, timeouts.SHUTDOWN_GIT)
        self._report_code()

    def note_calls(self, calls: Calls) -> None:
        """Shows the observer the `log_metrics` calls, from which it learns the training's pace."""
        if self.observer:
            self.observer.note_calls(calls.time, calls.step, self._connection.channel.last_step)
        if self.steps:
            self.steps.note_calls(calls)

    def ask(self, request: EvidenceRequest) -> None:
        """Passes on a request of rank 0's diagnosis. A later `take` returns the answer."""
        if self.observer:
            self.observer.ask(request)

    def _take_messages(self, *, is_last: bool) -> list[Message]:
        messages: list[Message] = []
        if self._console:
            messages += self._console.take(everything=is_last)
        if self.observer:
            messages += self.observer.take(has_coordinator=self._connection.knows_rank_zero)
        self._report_origin({}, is_last=is_last)
        self._report_code()
        return messages + drain(self._waiting)

    def _report_code(self) -> None:
        checkout = self._git.take() if self._git else None
        if checkout:
            self._connection.put(ProvenanceEntry(checkout, time.time()), any_rank=False)
        for entry in self._code.take() if self._code else ():
            self._connection.put(entry, any_rank=False)

    def _report_origin(self, facts: dict[str, str], *, is_last: bool) -> None:
        """Has the run store these facts and any new versions, and has rank 0 compare the versions."""
        versions = self._versions.take()
        if facts or versions:
            self._connection.put(ProvenanceEntry(facts | versions, time.time()), any_rank=False)
        if self._version_reporter:
            self._waiting.extend(self._version_reporter.take(versions, is_last=is_last))

    def _knows_origin(self) -> bool:
        return self._update_code() and not (self._git and self._git.is_running)

    def _update_code(self) -> bool:
        """Has rank 0 look for code that it has not kept yet. Returns whether there is none."""
        return not (self._code and self._connection.has_run) or self._code.update()

    def _ask_git_if_rank_zero(self) -> None:
        if self._connection.has_run and not self._git:
            self._git = provenance.GitQuery(self._cwd, self._warn, with_status=True)
