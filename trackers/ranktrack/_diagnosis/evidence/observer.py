"""The thread that tells rank 0 where this rank is, also while the training hangs."""

from __future__ import annotations

import random
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from typing_extensions import assert_never

from ranktrack._capture import exits, hardware
from ranktrack._diagnosis.evidence import collectives, watchdog
from ranktrack._diagnosis.evidence.sampling import StackSample, StackSampler
from ranktrack._diagnosis.evidence.watchdog import Watchdog
from ranktrack._model.evidence import (
    Beacon,
    CollectiveCountsRequest,
    DetailedProfile,
    EvidenceRequest,
    Heartbeat,
    InspectRequest,
    PhaseTotal,
    ProfileRequest,
    WatchdogRequest,
)
from ranktrack._model.messages import Message
from ranktrack._runtime.threads import Loop, drain
from ranktrack._runtime.warnings import Warnings
from ranktrack._transport import wire
from ranktrack._transport.outbox import Outbox
from ranktrack._worker.metrics.calls import Calls
from ranktrack._worker.metrics.intake import Intake
from ranktrack._worker.phases import Phases

_BETWEEN_SAMPLES = 0.2
_SAMPLES_PER_LOOK = 500
_BETWEEN_BEATS = 0.8
_STOP_TIME = 2.0


@dataclass
class _Look:
    request: ProfileRequest
    end: float
    totals: Mapping[str, PhaseTotal]
    samples: list[StackSample] = field(default_factory=list)


class Observer:
    """Make it on the training thread. The worker's thread calls the public methods.

    `place` gives the rank and the world size, as far as they are known.
    """

    def __init__(
        self,
        place: Callable[[], tuple[int | None, int | None]],
        intake: Intake,
        phases: Phases,
        outbox: Outbox,
        warn: Warnings,
    ) -> None:
        self._place = place
        self._phase_totals = phases.totals
        self._outbox = outbox
        self._warn = warn
        self._sampling = StackSampler(intake, phases)
        self._inquiries: deque[EvidenceRequest] = deque()
        self._messages: deque[Message] = deque()
        self._beacon: Beacon | None = None
        self._deputy: Watchdog | None = None
        self._look: _Look | None = None
        self._random = random.Random()  # the module's own belongs to the training
        self._beat_at = self._pulse_at = 0.0
        self._is_stopped = False
        self._loop = Loop("observer", self._turn, warn)
        self._loop.start()

    def add_calls(self, calls: Calls, automatic_step: int | None) -> None:
        self._sampling.add_calls(calls, automatic_step)

    def ask(self, inquiry: EvidenceRequest) -> None:
        self._inquiries.append(inquiry)
        self._loop.wake()

    def take(self, *, has_coordinator: bool) -> list[Message]:
        self._beat()  # also here, so that a stale heartbeat never means only that the observer is stuck
        if not has_coordinator:
            self._deputy = None
        return [each for each in drain(self._messages) if has_coordinator or not isinstance(each, Heartbeat)]

    def stop(self) -> None:
        """It says once more where the rank last was."""
        self._is_stopped = True
        self._loop.wake()
        self._loop.wait_until(lambda: self._loop.has_ended, _STOP_TIME)

    def _turn(self) -> float | None:
        if self._is_stopped:
            with self._warn.on_error("observing the training"):
                self._send_pulse(is_last=True)
                self._send_collectives()
            return None
        now = time.monotonic()
        with self._warn.on_error("observing the training"):
            self._observe(now)
        for _ in range(len(self._inquiries)):
            self._answer(self._inquiries.popleft(), now)
        pause = self._look.request.seconds / _SAMPLES_PER_LOOK if self._look else _BETWEEN_SAMPLES
        return min(pause, _BETWEEN_SAMPLES) * self._random.uniform(0.5, 1.5)  # out of step with the training

    def _observe(self, now: float) -> None:
        sample = self._sampling.sample(now)
        if self._beacon is None:
            self._beacon = watchdog.make_beacon(self._sampling.thread)
            self._messages.append(self._beacon)
        self._beat()
        look = self._look
        if look and sample:
            look.samples.append(sample)
            if now >= look.end:
                self._look = None
                self._send_look(look)
        if now >= self._pulse_at:
            self._pulse_at = now + wire.heartbeat_interval(self._place()[1] or 1) - _BETWEEN_SAMPLES / 2
            self._send_pulse(is_last=False)

    def _beat(self) -> None:
        if self._beacon and time.monotonic() >= self._beat_at:
            self._beat_at = time.monotonic() + _BETWEEN_BEATS
            watchdog.beat(self._beacon)

    def _send_pulse(self, *, is_last: bool) -> None:
        pulse = self._sampling.pulse(is_last=is_last)
        if pulse:
            self._messages.append(pulse)
            deputy = self._deputy
            if deputy and not is_last:
                self._messages.extend(deputy.update(pulse))

    def _send_collectives(self) -> None:
        if (self._place()[1] or 1) > 1:
            self._messages.append(collectives.collective_counts(is_exiting=exits.is_ending()))

    def _send_look(self, look: _Look) -> None:
        profile = self._sampling.profile(look.samples[1:], look.totals)
        if profile:
            group = collectives.gradient_group() if look.request.wants_group else None
            self._messages.append(
                DetailedProfile(look.request.look, profile, group, hardware.why_throttled())
            )

    def _answer(self, inquiry: EvidenceRequest, now: float) -> None:
        rank, world_size = self._place()
        locate = self._sampling.locator.locate
        match inquiry:
            case ProfileRequest():
                self._look = _Look(inquiry, now + inquiry.seconds, self._phase_totals())
            case InspectRequest():
                if inquiry.by == rank and (
                    inspection := watchdog.inspect(inquiry.of, inquiry.beacon, locate)
                ):
                    self._messages.append(inspection)
            case WatchdogRequest():
                if rank == 1:
                    self._deputy = Watchdog(inquiry, world_size or 2, self._outbox, locate)
            case CollectiveCountsRequest():
                if collectives.may_have_pending_collective() or collectives.has_no_group():
                    self._send_collectives()
            case _:
                assert_never(inquiry)
