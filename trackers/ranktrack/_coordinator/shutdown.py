"""How rank 0 ends its runs. `shut_down` is the whole sequence, from top to bottom.

The worker's shutdown (`_worker/shutdown.py`) comes first. It sends all that rank 0 has logged, passes what is
left of its time limit to `Coordinator.limit_shutdown`, sends `Finished`, and waits for the coordinator to
end. The lengths of all waits are in `_runtime/timeouts.py`.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping

from ranktrack._coordinator.dispatcher import Dispatcher
from ranktrack._coordinator.mailbox import Mailbox
from ranktrack._coordinator.membership import Membership
from ranktrack._coordinator.runs.runs import Runs
from ranktrack._model.entries import StepsWanted
from ranktrack._model.messages import Poll
from ranktrack._model.records import Status
from ranktrack._model.text import rank_ranges
from ranktrack._runtime import timeouts
from ranktrack._runtime.warnings import Warnings
from ranktrack._transport import wire

_SHARE_FOR_UPLOADS = 0.25
"""Late ranks may not use this share of the time limit, so that the backends still get the run's end."""


def shut_down(
    mailbox: Mailbox,
    dispatcher: Dispatcher,
    runs: Runs,
    limit: ShutdownLimit,
    warn: Warnings,
    *,
    may_hand_over: bool,
) -> Iterator[float]:
    """Ends all runs, after rank 0's `Finished` has arrived.

    It is a generator, which the coordinator advances once a tick. Where it has to wait, it yields the seconds
    until the next tick. So it also gets on where no thread can be started, and the worker runs the ticks.
    """
    membership = dispatcher.membership
    short_pause = wire.flush_tick(mailbox.store_tick)

    # 1. If another tracker replaces this one, an unused pending run stays open for it, and that is all.
    if may_hand_over and runs.is_unused:
        if mailbox.other_ranks:
            # What was acknowledged must be in the run. The ranks keep the rest for their next tracker.
            mailbox.other_ranks.close()
            dispatcher.tick()
        if runs.is_unused:
            runs.is_handed_over = True
            return

    # 2. Tell the ranks where their automatic steps go on. They hold values back until they know, and there
    # may be no time left for them to ask.
    with warn.on_error("ending the run"):
        runs.latest.add(StepsWanted())

    # 3. Keep storing what the other ranks send, until all have finished, the rest are not worth waiting for,
    # or only the backends' share of the time is left.
    reserve = min(limit.seconds_left * _SHARE_FOR_UPLOADS, timeouts.COORDINATOR_RESERVE_FOR_UPLOADS)
    poller = _Poller(mailbox, membership)
    is_waiting = True
    while is_waiting:
        yield 0 if mailbox.has_batches else short_pause
        dispatcher.tick()
        limit.restart_at(dispatcher.bulk_arrived_at)
        is_waiting = limit.seconds_left > reserve and poller.poll(runs.latest.outcome.status)

    # 4. Let the other ranks go, and account for each that did not finish. One that has died fails the run.
    if mailbox.other_ranks:
        with warn.on_error("letting the other ranks go"):
            could_hear_ranks = mailbox.other_ranks.is_healthy
            mailbox.other_ranks.close()
            dispatcher.tick()
            vanished = membership.vanished(time.monotonic()) if could_hear_ranks else {}
            _report_unfinished(dispatcher, runs, vanished, mailbox.other_ranks.world_size, warn)

    # 5. Store all that is still open as complete, and end each run's journal. A pending run is committed now.
    dispatcher.tick(final=True)
    runs.end_all(limit.seconds_left)

    # 6. Wait for the disk and the backends, and for the other ranks to hear that the run is closed.
    while True:
        yield short_pause
        if limit.seconds_left <= 0:
            break
        with warn.on_error("ending the deliveries"):
            is_delivered = runs.close_delivered(limit.seconds_left)
            if is_delivered and (mailbox.other_ranks is None or mailbox.other_ranks.has_ended):
                break

    # 7. Close what is left. `ranktrack sync` can deliver what a backend has not got.
    with warn.on_error("closing the run"):
        runs.close()
        dispatcher.close()


class ShutdownLimit:
    """How long the coordinator's shutdown may still take.

    The limit is for waiting, so it does not run out while data is being stored. The worker only ever
    shortens it, and the coordinator only notes when it last stored such data. Each writes fields of its own,
    so no lock is needed, and `seconds_left` is right even while the coordinator's thread is stuck.
    """

    def __init__(self) -> None:
        # The worker's side sets these.
        self._ends_at = math.inf
        self._full_limit = math.inf
        # The coordinator's thread sets these.
        self._extended_to = -math.inf
        self._restarted_at = -math.inf

    @property
    def seconds_left(self) -> float:
        """It is negative once the limit has passed."""
        if self._ends_at == math.inf:
            return math.inf
        ends_at = max(self._ends_at, self._extended_to)
        if self._restarted_at > -math.inf:
            ends_at = max(ends_at, self._restarted_at + self._full_limit)
        return ends_at - time.monotonic()

    def shorten(self, seconds_left: float, full_limit: float) -> None:
        """Leaves at most `seconds_left` from now, and at most `full_limit` after each restart."""
        self._ends_at = time.monotonic() + min(seconds_left, self.seconds_left)
        self._full_limit = min(self._full_limit, full_limit)

    def extend_to_now(self) -> None:
        """Keeps the limit from passing while the coordinator works through rank 0's own messages."""
        self._extended_to = time.monotonic()

    def restart_at(self, moment: float) -> None:
        """Counts the full limit from `moment`, when a part of another rank's large table or file arrived."""
        self._restarted_at = moment


class _Poller:
    """Asks the ranks that have not finished whether they are still there. `Membership` gets their answers."""

    def __init__(self, mailbox: Mailbox, membership: Membership) -> None:
        self._mailbox = mailbox
        self._membership = membership
        self._last_status: Status | None = None
        self._last_polled_at = -math.inf
        membership.begin_waiting(time.monotonic(), mailbox.store_tick)

    def poll(self, status: Status) -> bool:
        """Sends a `Poll` if one is due. Returns whether any rank is still worth waiting for.

        `status` is what the run would get now. After a fault the ranks are asked for their stacks too.
        """
        other_ranks = self._mailbox.other_ranks
        if not (other_ranks and other_ranks.is_up):
            return False
        now = time.monotonic()
        has_fault = status != "finished"
        has_changed = status != self._last_status
        if has_changed or now - self._last_polled_at > timeouts.COORDINATOR_POLL:
            self._last_status = status
            self._last_polled_at = now
            self._mailbox.send(Poll(wants_stack=has_fault))
            if has_fault and has_changed:
                self._membership.note_fault(len(self._mailbox.requests), now)
        world_size = other_ranks.world_size
        if not has_fault and not other_ranks.is_healthy:
            # The store is out of reach, so the silence says nothing about the other ranks.
            self._membership.begin_waiting(now, wire.tick(world_size))
        return self._membership.should_wait(world_size, now)


def _report_unfinished(
    dispatcher: Dispatcher, runs: Runs, vanished: Mapping[int, float], world_size: int, warn: Warnings
) -> None:
    """Adds a cause for each rank that has vanished, and warns of those that are merely late.

    `vanished` has the time of `time.monotonic` at which each was last known to be alive.
    """
    outcome = runs.latest.outcome
    for rank, moment in vanished.items():
        dispatcher.add_cause(outcome.vanished(rank, moment + time.time() - time.monotonic()))
    late = set(range(world_size)) - dispatcher.membership.finished - vanished.keys()
    if late and outcome.status == "finished":
        warn(f"the run is closed, but {rank_ranges(late)} did not finish: later values are not in it")
