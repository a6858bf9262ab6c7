"""The thread that tells rank 0 where this rank is, also while the training hangs.

At each tick it samples the training thread's stack, and about once a second it turns the samples into a
`Heartbeat`. It also answers rank 0's requests. It sends nothing itself: the worker takes its messages.
"""

from __future__ import annotations

import random
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

import psutil
from msgspec.structs import replace
from typing_extensions import assert_never

from ranktrack._capture import exits
from ranktrack._diagnosis import aborts
from ranktrack._diagnosis.evidence import beacons, collectives, watchdog
from ranktrack._diagnosis.evidence.moments import PhaseTotals
from ranktrack._diagnosis.evidence.motion import Motion
from ranktrack._diagnosis.evidence.profiles import Profiler
from ranktrack._diagnosis.evidence.sampling import StackSampler
from ranktrack._model.arrays import Floats
from ranktrack._model.evidence import (
    AbortOn,
    AbortRequest,
    Beacon,
    CollectiveCounts,
    CollectiveCountsRequest,
    EvidenceRequest,
    Heartbeat,
    InspectRequest,
    WatchdogRequest,
)
from ranktrack._model.messages import Message
from ranktrack._model.profiles import ProfileRequest
from ranktrack._model.records import FindingKind
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import Loop, drain
from ranktrack._runtime.warnings import Warnings
from ranktrack._transport import wire
from ranktrack._transport.outbox import Outbox
from ranktrack._transport.placement import Placement

_SIGN_OF_LIFE_INTERVAL = 0.8
"""The beacon is refreshed this often, so that three refreshes are missed before it counts as stale."""


class _Armed(NamedTuple):
    """What an observer has only under `abort_on`. `Observer.arm` explains the fields."""

    limits: Mapping[FindingKind, float]
    abort: Callable[[AbortRequest], None]
    is_over: Callable[[], bool]
    motion: Motion


class Observer:
    """Owns the observer's thread, this rank's sampler and beacon, and its watch over rank 0.

    Make it on the training thread, which is the one that it then samples. The worker's thread calls the
    public methods, and the observer's thread runs the rest.

    `last_logged` and `phase_totals` read two of the training thread's counters. They are read directly, and
    not passed on by the worker, so that a worker which has fallen behind is not mistaken for a stall.
    """

    def __init__(
        self,
        placement: Placement,
        store_prefix: str,
        last_logged: Callable[[], float],
        phase_totals: Callable[[], PhaseTotals],
        outbox: Outbox,
        warn: Warnings,
    ) -> None:
        self._placement = placement
        self._store_prefix = store_prefix
        self._outbox = outbox
        self._warn = warn
        self._sampler = StackSampler(last_logged)
        self._profiler = Profiler(self._sampler.progress, self._sampler.groups, phase_totals)
        self._requests: deque[EvidenceRequest] = deque()
        self._messages: deque[Message] = deque()
        self.beacon: Beacon | None = None
        """The first tick makes it. Any thread may read it."""
        self._watchdog: watchdog.Watchdog | None = None
        self._armed: _Armed | None = None
        self._has_heard_rank_zero = False
        self._sent_counts: CollectiveCounts | None = None
        self._random = random.Random()  # The module's own generator belongs to the training.
        self._sign_of_life_due = 0.0
        self._heartbeat_due = 0.0
        self._has_coordinator = True
        self._is_stopped = False
        with warn.on_error("observing the training"):
            self._sampler.groups.read()  # A short program may destroy its groups before the first tick.
        self._loop = Loop("observer", self._tick, warn)
        self._loop.start()

    def arm(
        self,
        limits: Mapping[FindingKind, float],
        *,
        abort: Callable[[AbortRequest], None],
        is_over: Callable[[], bool],
    ) -> None:
        """Turns `abort_on` on. `is_over` says whether the script has finished its run, and so cannot hang."""
        self._armed = _Armed(limits, abort, is_over, Motion(self._sampler.thread))
        self._messages.append(AbortOn(dict(limits)))

    def note_calls(self, times: Floats, steps: Floats, automatic_step: int | None) -> None:
        """Counts calls of `log_metrics` as progress. `steps` has NaN for a call that gave none."""
        self._sampler.note_calls(times, steps, automatic_step)

    def ask(self, request: EvidenceRequest) -> None:
        """Hands a request of rank 0's to the observer's thread."""
        self._has_coordinator = True
        self._requests.append(request)
        self._loop.wake()

    def take(self, *, has_coordinator: bool) -> list[Message]:
        """Returns the messages for rank 0. Without a coordinator, the heartbeats are dropped."""
        # The worker refreshes the beacon too, so a stale one never means only that the observer is stuck.
        self._refresh_beacon()
        messages = drain(self._messages)
        self._has_coordinator = has_coordinator
        self._has_heard_rank_zero |= has_coordinator
        if has_coordinator or self._is_stopped:  # A rank that leaves at once must still show how far it came.
            return messages
        self._sent_counts = None
        return [message for message in messages if not isinstance(message, Heartbeat | CollectiveCounts)]

    def stop(self) -> None:
        """Ends the thread, after a last heartbeat that says where the rank last was."""
        self._is_stopped = True
        self._loop.wake()
        self._loop.wait_until(lambda: self._loop.has_ended, timeouts.OBSERVER_STOP)

    def _tick(self) -> float | None:
        if self._is_stopped:
            with self._warn.on_error("observing the training"):
                self._send_heartbeat(is_last=True)
                self._send_present_counts()
            self._stop_watching()
            return None
        now = time.monotonic()
        with self._warn.on_error("observing the training"):
            self._observe(now)
        for _ in range(len(self._requests)):
            self._answer(self._requests.popleft(), now)

        # Without the jitter, the samples could keep falling on the same part of a step.
        return self._profiler.interval * self._random.uniform(0.5, 1.5)

    def _observe(self, now: float) -> None:
        """Takes one sample, and sends whatever has become due with it."""
        sample = self._sampler.sample(now)
        if self.beacon is None:
            beacon = beacons.make_beacon(self._sampler.thread)
            self.beacon = replace(beacon, started=psutil.Process().create_time())
            self._messages.append(self.beacon)
        self._refresh_beacon()

        if sample:
            self._profiler.add(sample)
            if self._armed:
                self._armed.motion.look(sample, now - self._sampler.progress.last)

        if now >= self._heartbeat_due:
            interval = wire.heartbeat_interval(self._placement.world_size or 1)
            # The next tick after that moment comes half a tick later, on average.
            self._heartbeat_due = now + interval - timeouts.OBSERVER_TICK / 2
            self._send_heartbeat(is_last=False)

    def _answer(self, request: EvidenceRequest, now: float) -> None:
        locator = self._sampler.locator
        match request:
            case ProfileRequest():
                self._profiler.start(request, self._placement.rank or 0, now)
            case InspectRequest():
                if request.by == self._placement.rank:
                    inspection = beacons.inspect(request.of, request.beacon, locator)
                    if inspection:
                        self._messages.append(inspection)
            case WatchdogRequest():
                self._stop_watching()
                if self._placement.rank:
                    self._watchdog = watchdog.Watchdog(
                        request, self._placement, self._store_prefix, self._outbox, locator, self._warn
                    )
            case CollectiveCountsRequest():
                if collectives.has_pending_collective() or collectives.has_no_group():
                    self._send_present_counts()
            case AbortRequest():
                self._abort(request)
            case _:
                assert_never(request)

    def _refresh_beacon(self) -> None:
        if self.beacon and time.monotonic() >= self._sign_of_life_due:
            self._sign_of_life_due = time.monotonic() + _SIGN_OF_LIFE_INTERVAL
            beacons.refresh_beacon(self.beacon)

    def _send_heartbeat(self, *, is_last: bool) -> None:
        heartbeat = self._sampler.heartbeat(is_last=is_last)
        if heartbeat is None:
            return
        heartbeat = replace(heartbeat, profile=self._profiler.recent(is_last=is_last))
        if self._armed and not self._armed.is_over():
            still = min(heartbeat.idle, time.monotonic() - self._armed.motion.worked_at)
            heartbeat = replace(heartbeat, still=still)
        if self._sampler.counts:
            self._send_counts(self._sampler.counts)
        self._messages.append(heartbeat)
        answer = self._profiler.take_answer(time.monotonic())
        if answer:
            self._messages.append(answer)
        if not self._has_coordinator:
            self._stop_watching()
        if self._watchdog and not is_last:
            self._messages.extend(self._watchdog.update(heartbeat, self._sampler.counts))
        if self._armed and not is_last:
            self._abort(self._decide_without_rank_zero(self._armed.limits, heartbeat))

    def _decide_without_rank_zero(
        self, limits: Mapping[FindingKind, float], heartbeat: Heartbeat
    ) -> AbortRequest | None:
        """Returns the request that ends the job, if rank 0 is frozen or has never come."""
        if "stall" not in limits:
            return None
        if self._watchdog:
            return self._watchdog.decide(limits["stall"], heartbeat)
        # A job that trains although rank 0 was never heard has no tracker there, and its pauses are unknown.
        if self._placement.rank and not (self._has_heard_rank_zero or heartbeat.usual_gap):
            return aborts.after_waiting_for_rank_zero(heartbeat, limits["stall"], time.time(), None)
        return None

    def _abort(self, request: AbortRequest | None) -> None:
        if request and self._armed:
            self._armed.abort(request)

    def _stop_watching(self) -> None:
        if self._watchdog:
            self._watchdog.close()
        self._watchdog = None

    def _send_counts(self, counts: CollectiveCounts) -> None:
        if counts != self._sent_counts and (self._placement.world_size or 1) > 1:
            self._sent_counts = counts
            self._messages.append(counts)

    def _send_present_counts(self) -> None:
        self._send_counts(self._sampler.present_counts(is_exiting=exits.is_ending()))
