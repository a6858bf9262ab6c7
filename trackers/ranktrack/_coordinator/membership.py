"""Which ranks are there, and how long rank 0 waits for them at the end. No I/O, and no clock of its own."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from ranktrack._model.evidence import ProcessId
from ranktrack._model.messages import Join, PollAnswer

QUIET = 5.0
"""The wait ends once no rank has logged, or been busy on its own, for this long."""
_ANSWER_TIME = 3.0  # a live rank answers a poll sooner
_QUIET_AFTER_A_FAULT = 0.5
_MAY_HOLD_THE_GIL = 20.0  # a rank cannot answer while it does, as in a large pickle


@dataclass(slots=True)
class _Member:
    join: Join
    last_heard: float
    last_answered: int = 0
    has_logged: bool = False


class Membership:
    """Owns each rank's join, last message and last answer. Only the coordinator's thread calls it.

    `is_alive` gives None for a process on another node.
    """

    def __init__(self, is_alive: Callable[[ProcessId], bool | None]) -> None:
        self.finished: set[int] = set()
        self.nodes: set[str] = set()
        self.host_of: dict[int, str] = {}
        self._is_alive = is_alive
        self._members: dict[int, _Member] = {}
        self._last_active = self._waiting_since = -math.inf
        self._answer_time = _ANSWER_TIME
        self._fault_poll: int | None = None

    @property
    def joined(self) -> int:
        return len(self._members)

    def hosts(self) -> list[str]:
        return list(dict.fromkeys(self.host_of[rank] for rank in sorted(self.host_of)))

    def last_heard(self) -> dict[int, float]:
        return {rank: member.last_heard for rank, member in self._members.items()}

    def join(self, rank: int, message: Join, now: float) -> None:
        self._members[rank] = _Member(message, now)
        self.nodes.add(message.node)
        self.host_of[rank] = message.host

    def hear(self, rank: int, now: float, *, has_values: bool) -> None:
        member = self._members[rank]
        member.last_heard = now
        if has_values and rank:
            member.has_logged = True
            self._last_active = now

    def answer(self, rank: int, message: PollAnswer, now: float) -> None:
        member = self._members[rank]
        member.last_answered = message.request
        # A rank that waits in a collective is not late: it may well be waiting for rank 0.
        if member.has_logged and not message.waits_for_others and self._fault_poll is None:
            self._last_active = now

    def finish(self, rank: int) -> None:
        self.finished.add(rank)

    def begin_waiting(self, now: float, tick: float = 0) -> None:
        """`tick` is how often the ranks visit the store."""
        self._waiting_since, self._answer_time = now, max(_ANSWER_TIME, 2.5 * tick)

    def note_fault(self, poll: int, now: float) -> None:
        """The launcher is about to end the job: wait only for what the ranks have when they get `poll`."""
        self._fault_poll = poll
        self._waiting_since = now

    def should_wait(self, world_size: int, now: float) -> bool:
        if len(self.finished) >= world_size:
            return False
        quiet = now - max(self._last_active, self._waiting_since)
        if self._fault_poll is None:
            return quiet <= QUIET or any(
                self._may_yet_answer(member, quiet) for member in self._silent(now).values()
            )
        unanswered = [m for m in self._unanswered().values() if self._is_alive(m.join.process) is not False]
        if unanswered:
            return now - max(self._waiting_since, *(member.last_heard for member in unanswered)) <= QUIET
        is_settled = self.joined >= world_size and quiet > _QUIET_AFTER_A_FAULT
        return not is_settled and now - self._waiting_since <= QUIET

    def vanished(self, now: float) -> dict[int, float]:
        """The ranks that joined and are gone without a word, each with the earliest that it can have died."""
        silent = self._silent(now)
        found = {}
        for rank, member in sorted(self._unanswered().items()):
            is_alive = self._is_alive(member.join.process)
            if is_alive is False or (is_alive is None and rank in silent):
                # A launcher reacts to a death within seconds.
                found[rank] = max(member.last_heard - self._answer_time, self._waiting_since - 2 * QUIET)
        return found

    def _may_yet_answer(self, member: _Member, quiet: float) -> bool:
        is_alive = self._is_alive(member.join.process)
        return is_alive is not False if member.has_logged else is_alive is None and quiet <= _MAY_HOLD_THE_GIL

    def _unanswered(self) -> dict[int, _Member]:
        """The unfinished ranks, except those that have answered since a fault."""
        poll = self._fault_poll or math.inf
        return {r: m for r, m in self._members.items() if r not in self.finished and m.last_answered < poll}

    def _silent(self, now: float) -> dict[int, _Member]:
        if now - self._waiting_since <= self._answer_time:
            return {}
        return {rank: m for rank, m in self._unanswered().items() if now - m.last_heard > self._answer_time}


# MERGED from overload: Notices when the ranks log more than rank 0 gets through.


BEHIND = 3.0
"""A batch that has waited this long on its rank shows a backlog."""
WARN_AFTER = 3.0  # the backlog after an outage is usually gone sooner
_BETWEEN_BATCHES = 2.0


class OverloadDetector:
    """Knows whether rank 0 is behind, and warns if it stays so. Only the coordinator's thread calls it."""

    def __init__(self, warn: Callable[[str, str], None]) -> None:
        self._warn = warn
        self._began = math.inf
        self._last_seen = -math.inf

    def update(self, delay: float, now: float) -> bool:
        """`delay` is how long the latest batches had waited. Returns whether there is a backlog."""
        if delay > BEHIND:
            self._began = min(self._began, now)
            self._last_seen = now
            if now - self._began > WARN_AFTER:
                self._warn(
                    f"more is logged than rank 0 can keep up with. It is {delay:.0f} s behind, which a kill "
                    "would lose: log fewer keys, or less often",
                    "behind",
                )
        elif now - self._last_seen > _BETWEEN_BATCHES:
            self._began = math.inf
        return self._began <= now
