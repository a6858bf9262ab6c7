"""What rank 0 knows of the ranks: who has joined, who has finished, and whether it keeps up with them.

`Membership` also decides how long shutdown waits for the other ranks, and which of them have died. Nothing
here does I/O or reads a clock, so tests can simulate any ending. Times are those of `time.monotonic`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from ranktrack._model.evidence import ProcessId
from ranktrack._model.messages import Join, PollAnswer
from ranktrack._runtime import timeouts

_STORE_TICKS_TO_ANSWER = 2.5
"""A poll and its answer each take up to one of the store's ticks, and the rest is a margin."""

BEHIND = 3.0
"""A batch that has waited for this many seconds on its rank shows a backlog."""
WARN_AFTER = 3.0
"""A backlog must last for this many seconds to be reported. That after an outage is usually gone sooner."""
_BACKLOG_ENDS_AFTER = 2.0
"""A backlog is over after this many seconds without a delayed batch, since not every tick brings one."""


@dataclass(slots=True)
class _Member:
    join: Join
    last_heard: float
    last_answered: int = 0
    """The number of the latest poll that the rank has answered."""
    has_results: bool = False
    """Whether it has logged anything, as opposed to what is captured without a call."""


class Membership:
    """Owns each rank's join, last message and last answer. Only the coordinator's thread calls it.

    `is_alive` checks a process on this node, and returns None for one on another node.
    """

    def __init__(self, is_alive: Callable[[ProcessId], bool | None]) -> None:
        self.finished: set[int] = set()
        self.nodes: set[str] = set()
        self.host_of: dict[int, str] = {}
        self._is_alive = is_alive
        self._members: dict[int, _Member] = {}
        self._last_active = -math.inf
        """When a rank other than 0 last logged, or was busy on its own."""
        self._waiting_since = -math.inf
        self._answer_time = timeouts.COORDINATOR_POLL_ANSWER
        self._fault_poll: int | None = None
        """The number of the poll that told the ranks of a fault."""

    @property
    def joined(self) -> int:
        """How many ranks have joined."""
        return len(self._members)

    def hosts(self) -> list[str]:
        """Returns each host once, in the order of the ranks."""
        return list(dict.fromkeys(self.host_of[rank] for rank in sorted(self.host_of)))

    def last_heard(self) -> dict[int, float]:
        """Returns when each rank's latest batch arrived."""
        return {rank: member.last_heard for rank, member in self._members.items()}

    def join(self, rank: int, message: Join, now: float) -> None:
        self._members[rank] = _Member(message, now)
        self.nodes.add(message.node)
        self.host_of[rank] = message.host

    def note_batch(self, rank: int, now: float, *, has_results: bool) -> None:
        """Notes that a batch has arrived. One without results, such as a heartbeat, is no reason to wait."""
        member = self._members[rank]
        member.last_heard = now
        if has_results and rank != 0:
            member.has_results = True
            self._last_active = now

    def note_answer(self, rank: int, message: PollAnswer, now: float) -> None:
        """Notes the answer to a poll. A rank that has logged before and is still busy may log again."""
        member = self._members[rank]
        member.last_answered = message.request
        # A rank that waits in a collective is not late: it may well be waiting for rank 0.
        if member.has_results and not message.waits_for_others and self._fault_poll is None:
            self._last_active = now

    def finish(self, rank: int) -> None:
        self.finished.add(rank)

    def begin_waiting(self, now: float, tick: float = 0) -> None:
        """Starts shutdown's wait, or starts it again. `tick` is how often the ranks visit the store."""
        self._waiting_since = now
        self._answer_time = max(timeouts.COORDINATOR_POLL_ANSWER, _STORE_TICKS_TO_ANSWER * tick)

    def note_fault(self, poll: int, now: float) -> None:
        """Cuts the wait down to the answers to this poll, since the launcher is about to end the job."""
        self._fault_poll = poll
        self._waiting_since = now

    def should_wait(self, world_size: int, now: float) -> bool:
        """Returns whether shutdown should go on waiting for any rank."""
        if len(self.finished) >= world_size:
            return False
        quiet = now - max(self._last_active, self._waiting_since)
        if self._fault_poll is not None:
            return self._should_wait_after_fault(world_size, now, quiet)
        if quiet <= timeouts.COORDINATOR_QUIET:
            return True
        return any(self._may_yet_answer(member, quiet) for member in self._silent(now).values())

    def vanished(self, now: float) -> dict[int, float]:
        """Returns the ranks that joined and are gone without a word, with the earliest time of each death."""
        silent = self._silent(now)
        # A launcher reacts to a death within seconds, so none can lie long before the wait began.
        earliest = self._waiting_since - 2 * timeouts.COORDINATOR_QUIET
        found = {}
        for rank, member in sorted(self._unanswered().items()):
            is_alive = self._is_alive(member.join.process)
            if is_alive is False or (is_alive is None and rank in silent):
                found[rank] = max(member.last_heard - self._answer_time, earliest)
        return found

    def _should_wait_after_fault(self, world_size: int, now: float, quiet: float) -> bool:
        unanswered = [
            member
            for member in self._unanswered().values()
            if self._is_alive(member.join.process) is not False
        ]
        if unanswered:
            last_sign = max(self._waiting_since, *(member.last_heard for member in unanswered))
            return now - last_sign <= timeouts.COORDINATOR_QUIET
        if self.joined >= world_size and quiet > timeouts.COORDINATOR_QUIET_AFTER_FAULT:
            return False
        return now - self._waiting_since <= timeouts.COORDINATOR_QUIET

    def _may_yet_answer(self, member: _Member, quiet: float) -> bool:
        """Returns whether a silent rank is worth waiting for. It cannot answer while it holds the GIL."""
        is_alive = self._is_alive(member.join.process)
        if member.has_results:
            return is_alive is not False
        # It has no values to wait for, but on another node only an answer shows that it has not died.
        return is_alive is None and quiet <= timeouts.COORDINATOR_SILENT_RANK

    def _unanswered(self) -> dict[int, _Member]:
        """Returns the unfinished ranks, except those that have answered since a fault."""
        poll = self._fault_poll or math.inf
        return {
            rank: member
            for rank, member in self._members.items()
            if rank not in self.finished and member.last_answered < poll
        }

    def _silent(self, now: float) -> dict[int, _Member]:
        """Returns the unanswered ranks that have had the time to answer, and have sent nothing in it."""
        if now - self._waiting_since <= self._answer_time:
            return {}
        unanswered = self._unanswered().items()
        return {rank: member for rank, member in unanswered if now - member.last_heard > self._answer_time}


class OverloadDetector:
    """Notices when the ranks log more than rank 0 gets through, and warns if it stays so."""

    def __init__(self, warn: Callable[[str, str], None]) -> None:
        self._warn = warn
        self._began = math.inf
        self._last_seen = -math.inf

    def update(self, delay: float, now: float) -> bool:
        """Returns whether there is a backlog. `delay` is how long the latest batches had waited."""
        if delay > BEHIND:
            self._began = min(self._began, now)
            self._last_seen = now
            if now - self._began > WARN_AFTER:
                self._warn(
                    f"more is logged than rank 0 can keep up with. It is {delay:.0f} s behind, which a kill "
                    "would lose: log fewer keys, or less often",
                    "behind",
                )
        elif now - self._last_seen > _BACKLOG_ENDS_AFTER:
            self._began = math.inf
        return self._began <= now
