"""What a tracker records without being told to: the console, the hardware, its origin and its state."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable

from ranktrack._capture import provenance
from ranktrack._capture.console import ConsoleListener
from ranktrack._capture.hardware import HardwareSampler
from ranktrack._diagnosis.evidence.observer import Observer
from ranktrack._model.entries import ProvenanceEntry
from ranktrack._model.evidence import EvidenceRequest
from ranktrack._model.messages import Message, SystemSample
from ranktrack._runtime.threads import drain, start_thread, wait_until
from ranktrack._worker.connection import Connection
from ranktrack._worker.metrics.calls import Calls
from ranktrack._worker.session import Session
from ranktrack._worker.settings import Settings
from ranktrack._worker.worker import RankZero

_GIT_TIME = 2.0


class Collectors:
    """Collects messages from the threads that capture. The worker's thread takes them."""

    def __init__(self, settings: Settings, session: Session, router: Connection) -> None:
        self._router = router
        self._warn = session.warn
        self._cwd = settings.cwd
        self._messages: deque[Message] = deque()
        self._is_git_running: Callable[[], bool] = lambda: False
        self._sampler: HardwareSampler | None = None
        self._console: ConsoleListener | None = None
        self._observer: Observer | None = None
        if settings.system_metrics:
            self._sampler = HardwareSampler(
                lambda values: self._messages.append(SystemSample(values)), session.warn
            )
        with session.warn.on_error("capturing the console"):
            if settings.console != "off":
                self._console = settings.listener or ConsoleListener(settings.console)
        if settings.diagnose:
            placement = session.placement
            outbox = router.channel.outbox
            self._observer = Observer(
                lambda: (placement.rank, placement.world_size),
                session.intake,
                session.phases,
                outbox,
                session.warn,
            )
        router.put_if_rank_zero(
            ProvenanceEntry(provenance.of_process(session.masker.command(settings.command)), time.time())
        )
        router.if_rank_zero(self._start_git)

    def take(self, *, is_last: bool) -> list[Message]:
        """With `is_last`, all capturing ends first."""
        has_coordinator = self._router.rank_zero in (RankZero.LOCAL, RankZero.CONNECTED)
        if self._sampler and has_coordinator and not is_last:
            self._sampler.start(leads_node=self._router.leads_node)
        if is_last:
            self._stop()
        lines = self._console.take(everything=is_last) if self._console else ()
        evidence = self._observer.take(has_coordinator=has_coordinator) if self._observer else []
        return [*lines, *evidence, *drain(self._messages)]

    def note_calls(self, calls: Calls) -> None:
        if self._observer:
            self._observer.add_calls(calls, self._router.channel.last_step)

    def ask(self, inquiry: EvidenceRequest) -> None:
        if self._observer:
            self._observer.ask(inquiry)

    def _stop(self) -> None:
        if self._observer:
            self._observer.stop()
        if self._sampler:
            self._sampler.stop()
        wait_until(lambda: not self._is_git_running(), _GIT_TIME)
        if self._console:
            self._console.close()

    def _start_git(self) -> None:
        def read_checkout() -> None:
            values = provenance.of_checkout(self._cwd)
            if values:
                self._messages.append(ProvenanceEntry(values, time.time()))

        self._is_git_running = start_thread("git", read_checkout, self._warn).is_alive
