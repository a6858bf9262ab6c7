"""A tracker that stores: its pump's thread, from the first call to the end of the run."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from ranktrack._api import process
from ranktrack._api.link import Link, introduction
from ranktrack._api.placement import Placement
from ranktrack._api.session import WAIT_FOR_GROUP, Session
from ranktrack._api.settings import Settings
from ranktrack._api.writer import Writer
from ranktrack._capture import signals
from ranktrack._capture.console import Listener
from ranktrack._capture.hardware import Sampler
from ranktrack._coordinator.roll import SILENCE
from ranktrack._model.entries import Cause
from ranktrack._model.records import Status
from ranktrack._model.secrets import Masker
from ranktrack._model.tables import Event
from ranktrack._model.text import cut
from ranktrack._runtime import Deadline, start_thread, wait_until
from ranktrack._transport.mail import EAGER
from ranktrack._transport.slots import Phase
from ranktrack._worker.outbox import Outbox

TICK = 0.2
AFTER_A_SIGNAL = 20.0
_FLUSH_WAIT = 2.0
_GPU_WAIT = 3.0
_OVERTIME = 3.0  # past the limit, for the journal's last entries
_FINISHED = "this tracker has finished, so what is logged now is not stored"


class RecordingSession(Session):
    _rank_zero_tracks = False
    """Once one tracker of this process has been answered, later ones wait longer for rank 0."""

    def __init__(self, settings: Settings, place: Placement, prefix: str, masker: Masker) -> None:
        super().__init__(place, prefix, settings.run_id, masker, threaded=True)
        self.settings = settings
        self.signal: Cause | None = None
        """The last one that the program handled."""
        self._deadline = Deadline()
        self._endings: list[Cause | None] = []
        self._outbox = self.pump.outbox = Outbox(self.warn)
        self._hello: dict[str, Any] | None = None
        """What rank 0 tells every rank at the start."""
        self._unanswered: int | None = None
        """What the last flush waited for in vain."""
        self._announced = 0
        self._sampler = Sampler(lambda values: self._post({"kind": "system", "values": values}))
        self._standby = (
            None
            if place.rank
            else Writer(settings, prefix, place, self._outbox, self._deadline, masker, self.warn)
        )
        self.warn.copy_to(self._keep_warning)
        self._link = Link(prefix, place, self._outbox, self._on_hello, self._on_phase)
        self._console = None if settings.console == "off" else Listener(settings.console)
        self.pump.thread = self._thread = start_thread("pump", self._run)

    @property
    def _writer(self) -> Writer | None:
        """None once this is known not to be rank 0."""
        return None if self.place.rank or self.is_inert else self._standby

    # Called by the user's threads and the signal watcher.

    def identify(self) -> None:
        self.locate()
        if (writer := self._writer) and self.place.rank == 0:
            wait_until(lambda: writer.recorder or not writer.thread.is_alive(), 30)
            if writer.recorder:
                self.run_id, self.run_dir = writer.recorder.run_id, writer.recorder.folder

    def wants_files(self) -> bool:
        if not self._writer:
            return super().wants_files()
        if self._endings:
            self.warn(_FINISHED)
        return not self._endings

    def keep(self, entry: Event, write: Callable[[Path], object] | None = None, name: str = "") -> None:
        self.identify()
        if writer := self._writer:
            writer.keep(entry, write, name)

    def flush(self) -> None:
        self.place.settle()
        self._hand_on({"kind": "flush"})

    def note_signal(self, cause: Cause) -> None:
        self.signal = cause
        self._post(msgspec.to_builtins(cause))
        self._hand_on({"kind": "hurry"})  # no flush: the program may go on with the points that it has begun

    def finish(self, status: Status | None, error: BaseException | None) -> None:
        if not self._endings:
            self.begin_finish(process.ending(self, status, error))
        self.wait()
        process.leave(self)

    def begin_finish(self, cause: Cause | None) -> None:
        limit = self.settings.finish_timeout
        self._deadline.within(min(limit, AFTER_A_SIGNAL) if cause and cause.status == "killed" else limit)
        self._endings.append(cause)
        self.pump.wakeup.wake()

    def wait(self) -> None:
        try:
            wait_until(lambda: not self._thread.is_alive() or self._deadline.left < -_OVERTIME - 1)
        except KeyboardInterrupt:
            self._deadline.within(0)
            raise

    def _hand_on(self, mark: Event) -> None:
        """Wait for rank 0 to have all so far, unless it has yet to answer the last time."""
        outbox = self._outbox

        def put() -> int:
            outbox.put_mark(mark)
            self._link.outbound.eager_until = outbox.put_bytes
            return outbox.put_bytes

        def has(target: int) -> bool:
            return outbox.is_started and outbox.confirmed_bytes >= target

        def is_pointless() -> bool:
            return bool(self._endings) or not (self.place.rank == 0 or self._link.is_up)

        if not self._endings:
            end = time.monotonic() + _FLUSH_WAIT * (self._unanswered is None or has(self._unanswered))
            self.pump.call(self._connect)
            wait_until(lambda: outbox.is_started or is_pointless(), end - time.monotonic())
            target = self.pump.call(put)
            in_time = wait_until(lambda: has(target) or is_pointless(), end - time.monotonic())
            self._unanswered = None if in_time else target

    def _post(self, event: Event) -> None:
        self.pump.post(lambda: self._outbox.put_events([event]))

    def _keep_warning(self, line: str) -> None:
        if self._writer and self.place.rank == 0:
            self._writer.collector.notes.append(line)
        else:
            self._post({"kind": "console", "stream": "stderr", "text": cut(line, 10_000) + "\n"})

    # Called by the mail thread.

    def _on_hello(self, hello: dict[str, Any]) -> None:
        RecordingSession._rank_zero_tracks = True
        self.run_id, self._hello = hello["run_id"], hello
        if hello["leads_node"]:
            self._start_sampler()
        self.pump.wakeup.wake()

    def _on_phase(self, phase: Phase) -> None:
        if phase in (Phase.CLOSING, Phase.KILLED):
            wanted = phase == Phase.KILLED and not (self._endings or self.signal)
            stack = f"was here when the run was killed:\n{signals.main_stack()}" if wanted else ""
            self._post({"kind": "present", "phase": int(phase), "text": stack})

    # The pump's thread.

    def _run(self) -> None:
        try:
            was_rung = True
            while not self._endings:
                self._turn(urgent=was_rung)
                is_settled = self._outbox.is_started and self.place.world_size
                was_rung = self.pump.wakeup.sleep(TICK if is_settled else 2 * EAGER)
            self._close()
        finally:
            self._link.close(min(2, max(self._deadline.left, 0.2)))
            self.pump.outbox = None
            self.pump.complain(_FINISHED)
            super().finish(None, None)

    def _turn(self, *, urgent: bool = True, skip_stuck: bool = False) -> None:
        self.locate()
        self._connect()
        self.pump.turn(self._take_console, skip_stuck=skip_stuck)
        # Waking a thread costs more than a tick's values do, so routine news waits for its next turn.
        taker = self._writer.collector if self._writer else self._link.outbound
        if self._outbox.put_bytes != self._announced and (urgent or taker.is_due()):
            self._announced = self._outbox.put_bytes
            taker.wakeup.wake()
        first = self.pump.first_logged
        if first and (
            time.time() - first > WAIT_FOR_GROUP or (self._link.is_started and not self._link.is_up)
        ):
            self._warn_if_alone()

    def _take_console(self) -> None:
        if self._console:
            self._outbox.put_events(self._console.take())

    def _connect(self) -> None:
        """Take whichever steps have become possible."""
        place, link, writer = self.place, self._link, self._writer
        if writer and writer.recorder and writer.next_steps is not None:
            if self._hello is None:
                self._hello = {"run_id": writer.recorder.run_id, "next_steps": writer.next_steps}
                self._outbox.put_events([introduction()])
                self._start_sampler()
            link.receive(writer.collector.inbound, self._hello)
        elif place.rank:
            link.send()
        # Without a group nothing is reduced, under any launcher, though torchrun's store could carry it.
        if self._hello and not self._outbox.is_started and (place.rank == 0 or place.group):
            self._outbox.start(self._hello["next_steps"])

    def _start_sampler(self) -> None:
        if self.settings.system_metrics and not self._endings:
            self._sampler.start()

    def _warn_if_alone(self) -> None:
        if problem := self._link.problem(was_answered=self._hello is not None):
            self.warn(problem, "alone")

    def _until(self, condition: Callable[[], object], timeout: float = math.inf, overtime: float = 0) -> None:
        end = time.monotonic() + timeout
        while not condition() and time.monotonic() < end and self._deadline.left > -overtime:
            self.pump.wakeup.sleep(EAGER / 2)
            self._turn()

    def _close(self) -> None:
        self.place.settle()
        self._sampler.stop()
        if console := self._console:
            console.close()
            self._outbox.put_events(console.take(everything=True))
            self._console = None
        asked, cause = time.time(), self._endings[0]
        self._turn()
        self._until(lambda: self.pump.buffer.has_given_all_before(asked), _GPU_WAIT if cause else math.inf)
        self._turn(skip_stuck=True)
        self.pump.outbox = None
        if self._outbox.dropped:
            self.warn(f"rank {self.place.rank} dropped {self._outbox.dropped} values in all")
        if cause:
            self._outbox.put_events([msgspec.to_builtins(cause)])
        if self._writer:
            self._close_run(self._writer)
        else:
            self._leave_run()

    def _close_run(self, writer: Writer) -> None:
        self._until(lambda: self._outbox.is_started or not writer.thread.is_alive(), overtime=_OVERTIME)
        writer.wait_for_checkout()
        self._warn_if_alone()
        self._outbox.put_mark({"kind": "done"})
        writer.collector.wakeup.wake()
        self._until(lambda: not writer.thread.is_alive(), overtime=_OVERTIME)

    def _leave_run(self) -> None:
        link, outbox = self._link, self._outbox
        link.outbound.eager_until = math.inf
        self._until(lambda: self._hello or not link.is_up, SILENCE)
        if self._rank_zero_tracks and not self._endings[0]:  # it may be uploading the run before this one
            self._until(lambda: self._hello or not link.is_up or link.outbound.last_phase == Phase.CLOSED)
        self._turn()
        if self._hello:
            if not outbox.is_started:
                self._warn_if_alone()
                outbox.abandon_values()
                self._turn()
            outbox.put_mark({"kind": "done"})
            link.outbound.wakeup.wake()
            self._until(lambda: outbox.confirmed_bytes == outbox.put_bytes or not link.is_up)
        link.close(0)
        self._warn_if_alone()
        if self._standby:
            self._standby.thread.join(1)
