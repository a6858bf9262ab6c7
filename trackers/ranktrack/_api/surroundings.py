"""What a tracker records without being told to: the console, the hardware, its origin and its state."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable

from ranktrack._api.routes.router import Router
from ranktrack._api.session import Session
from ranktrack._api.settings import Settings
from ranktrack._capture import provenance
from ranktrack._capture.console import Listener
from ranktrack._capture.hardware import Sampler
from ranktrack._model.entries import ProvenanceEntry
from ranktrack._model.evidence import Inquiry
from ranktrack._model.messages import Message, SystemSample
from ranktrack._runtime import drain, start_thread, wait_until
from ranktrack._worker.calls import Calls
from ranktrack._worker.observer import Observer
from ranktrack._worker.worker import RankZero

_GIT_TIME = 2.0


class Surroundings:
    """Collects messages from the threads that capture. The worker's thread takes them."""

    def __init__(self, settings: Settings, session: Session, router: Router) -> None:
        self._router, self._warn, self._cwd = router, session.warn, settings.cwd
        self._messages: deque[Message] = deque()
        self._is_git_running: Callable[[], bool] = lambda: False
        self._sampler: Sampler | None = None
        self._console: Listener | None = None
        self._observer: Observer | None = None
        if settings.system_metrics:
            self._sampler = Sampler(lambda values: self._messages.append(SystemSample(values)), session.warn)
        with session.warn.on_error("capturing the console"):
            if settings.console != "off":
                self._console = settings.listener or Listener(settings.console)
        if settings.diagnose:
            placement, outbox = session.placement, router.channel.outbox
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

    def ask(self, inquiry: Inquiry) -> None:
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
            if values := provenance.of_checkout(self._cwd):
                self._messages.append(ProvenanceEntry(values, time.time()))

        self._is_git_running = start_thread("git", read_checkout, self._warn).is_alive
