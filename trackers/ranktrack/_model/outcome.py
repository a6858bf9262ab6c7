"""Decides how an attempt ended, and which ranks are at fault, from the causes of its ranks.

When one rank fails, the others' collectives break and the launcher kills them, and they report that too. So
the earliest original cause leads, whatever the clocks say of the rest. Without one, a rank that vanished
leads, and without that the earliest signal or failed collective. A rank is blamed only on positive evidence.

The coordinator keeps an `Outcome`. Readers call `judge`, which uses one too, and therefore they agree.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ranktrack._model.causes import SIZES_DIFFER, Reading, Role, reading_of
from ranktrack._model.entries import CauseEntry
from ranktrack._model.records import Finding, Reason, Status
from ranktrack._model.text import rank_ranges

SIGNAL_WINDOW = 120.0
"""An end within this many seconds of a signal that the program handled is put down to that signal."""
SIGNALS_TOGETHER = 0.5
_LOSSES_TOGETHER = 2.0
"""Ranks that are signalled, or vanish, within this many seconds may have been hit by the same kill."""
_SHORTEST_GRACE = 0.9
_LONG_AFTER = 10.0
"""Launchers send SIGKILL one to thirty seconds after SIGTERM. So a rank that vanishes this long after another
has ended does not lead, and from `_SHORTEST_GRACE` on it is not blamed."""
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+")


class Verdict(NamedTuple):
    """How an attempt ended, as it is shown and delivered."""

    cause: CauseEntry
    """This is the cause that leads. Its `rank` is the rank that gave the text, which may be innocent."""
    suspects: tuple[int, ...]
    """These ranks are at fault, and the first of them failed first. It is empty if none is singled out."""
    reason: Reason
    line: str
    """This is the line of the cause's text that says most."""
    where: str | None
    restart_helps: bool | None
    may_be_machine: bool
    """Whether the suspects' hosts may be at fault. It is false if there is no suspect."""
    note: str
    """Unless the suspect is just the cause's rank, this says who is blamed and why, or why nobody."""

    @property
    def rank(self) -> int | None:
        return self.suspects[0] if self.suspects else None


class _Ending(NamedTuple):
    cause: CauseEntry
    reading: Reading


class _Blame(NamedTuple):
    suspects: Sequence[int]
    note: str = ""
    where: str | None = None
    """This is the suspects' line, if they are blamed for another rank's error."""


class Outcome:
    """Owns one cause for each rank of an attempt, and each rank's latest signal that the program handled."""

    def __init__(self) -> None:
        self._endings: dict[int, _Ending] = {}
        self._earliest: dict[Role, _Ending] = {}
        self._signals: dict[int, CauseEntry] = {}

    def add(self, cause: CauseEntry) -> None:
        """Notes a cause. A handled signal ends nothing by itself, but may explain a later death."""
        if cause.handled:
            self._signals[cause.rank] = cause
            return
        ending = _Ending(cause, reading_of(cause))
        if ending.reading.role == "lost":
            ending = self._after_signal(cause) or ending
        known = self._endings.get(cause.rank)
        if known and _order_on_one_rank(known) <= _order_on_one_rank(ending):
            return
        self._endings[cause.rank] = ending
        candidates: Iterable[_Ending] = [ending]
        if known and self._earliest[known.reading.role] is known:
            self._earliest.clear()
            candidates = self._endings.values()
        for each in candidates:
            earliest = self._earliest.setdefault(each.reading.role, each)
            if _order(each) < _order(earliest):
                self._earliest[each.reading.role] = each

    @property
    def first(self) -> CauseEntry | None:
        """The cause that leads."""
        earliest = {role: ending.cause for role, ending in self._earliest.items()}
        if "original" in earliest:
            return earliest["original"]
        # A timeout breaks the others' collectives, whichever of them is reported first.
        timeout = earliest.get("timeout")
        others = filter(None, [earliest.get("signal"), timeout or earliest.get("broken")])
        other = min(others, key=lambda cause: cause.time, default=None)
        lost = earliest.get("lost")
        if not (lost and other):
            return lost or other
        if other is timeout:  # A rank that has only fallen silent may be stuck, as its victim or its cause.
            return lost if _order(self._earliest["lost"]) < (False, other.time) else other
        return lost if lost.time < other.time + _LONG_AFTER else other

    @property
    def status(self) -> Status:
        first = self.first
        return first.status if first else "finished"

    def vanished(self, rank: int, time: float) -> CauseEntry:
        """Returns the cause for a rank that was last seen at `time` and left no word."""
        text = "vanished without a word, as after SIGKILL or the loss of its node"
        cause = CauseEntry("failed", text, time, rank, reason="lost", restart_helps=True)
        ending = self._after_signal(cause)
        return ending.cause if ending else cause

    def if_writer_died(self, time: float) -> CauseEntry:
        """Returns the cause that holds if rank 0 dies at `time` without writing the run's end."""
        first = self.first
        is_explained = 0 in self._endings or self._earliest.keys() & {"original", "lost", "timeout"}
        if first and is_explained:
            return first
        vanished = self.vanished(0, time)
        return first if first and vanished.reason == "signal" else vanished

    def _after_signal(self, lost: CauseEntry) -> _Ending | None:
        """Puts a silent death down to a handled signal. One that came only afterwards is the launcher's."""
        signal = self._signals.get(lost.rank) or next(reversed(self._signals.values()), None)
        if signal is None or lost.time - signal.time >= SIGNAL_WINDOW:
            return None
        if signal.rank != lost.rank and signal.time >= lost.time:
            return None
        text = f"ended without a word after a signal: {reading_of(signal).line}"
        cause = replace(lost, status="killed", text=text, time=signal.time, reason="signal")
        return _Ending(cause, reading_of(cause))

    def verdict(
        self, findings: Iterable[Finding], world_size: int, died_at: float | None, *, is_live: bool
    ) -> Verdict | None:
        """Does the work of `judge`."""
        cause = self.first if died_at is None else self.if_writer_died(died_at)
        if cause is None:
            return None
        reading = reading_of(cause)
        is_alone = reading.role == "signal" and len(self._endings) == 1 < world_size
        if reading.role == "signal" and (cause.suspects == () or (is_live and is_alone)):
            blame = _Blame(
                (), "The signal may be the launcher's, and the other ranks' ends are not all known."
            )
        elif cause.suspects is not None:
            blame = _Blame(cause.suspects, where=cause.where)
        elif world_size == 1:
            blame = _Blame([cause.rank])
        elif SIZES_DIFFER.search(reading.line):
            blame = self._blame_for_sizes(cause, world_size)
        elif reading.role in ("timeout", "broken"):
            blame = _blame_for_wait(cause, findings)
        elif reading.reason in ("signal", "lost"):
            blame = self._blame_for_kill(_Ending(cause, reading), world_size, has_end=died_at is None)
        else:
            blame = self._blame_for_error(_Ending(cause, reading), world_size)
        is_own = not blame.suspects or cause.rank in blame.suspects
        return Verdict(
            cause=cause,
            suspects=tuple(blame.suspects),
            reason=reading.reason,
            line=reading.line,
            where=blame.where or (cause.where if is_own else None),
            restart_helps=reading.restart_helps,
            may_be_machine=reading.may_be_machine and bool(blame.suspects),
            note=blame.note,
        )

    def _blame_for_error(self, first: _Ending, world_size: int) -> _Blame:
        """Blames the ranks that have the same error, unless most have it."""
        signature = _signature(first)
        alike = [ending.cause for ending in self._endings.values() if _signature(ending) == signature]
        return _blame_few(alike, world_size, "had this error")

    def _blame_for_kill(self, first: _Ending, world_size: int, *, has_end: bool) -> _Blame:
        """Blames the ranks that were signalled or vanished first, if the others were spared."""
        if first.reading.role == "original":
            return _Blame((), "Slurm ended the job, so no rank is at fault.")
        role = first.reading.role
        reactions = {each: ending.cause.time for each, ending in self._earliest.items() if each != role}
        if first.cause.time > reactions.get("signal", math.inf) + _SHORTEST_GRACE:
            return _Blame((), "Another rank had got a signal before, so no rank is blamed.")
        if "lost" in reactions:
            return _Blame((), "Other ranks vanished too, so no rank is blamed.")
        # Once some rank has noticed, the launcher may be at work.
        together = _LOSSES_TOGETHER if role == "lost" else SIGNALS_TOGETHER
        until = max(first.cause.time, min([first.cause.time + together, *reactions.values()]))
        endings = {first.cause.rank: first, **self._endings}
        last = _order(first)[0], until
        alike = [
            each.cause for each in endings.values() if each.reading.role == role and _order(each) <= last
        ]
        # Without the run's end, a rank that has said nothing may have been hit as well, and even first.
        was_witnessed = role == "lost" and first.cause.rank in self._endings
        if not (has_end or was_witnessed or len(endings) == world_size):
            silent = rank_ranges(set(range(world_size)) - self._endings.keys())
            return _Blame((), f"Nothing is known of how {silent} ended, so no rank is blamed.")
        if role == "signal" and len(alike) > 1 and not reactions:  # One node's clock may merely be behind.
            alike = [each.cause for each in endings.values() if each.reading.role == role]
        return _blame_few(alike, world_size, "vanished" if role == "lost" else "got a signal")

    def _blame_for_sizes(self, cause: CauseEntry, world_size: int) -> _Blame:
        """Blames the ranks whose last collective differs from that of most, rather than the receiver."""
        calls = {rank: each.cause.collective for rank, each in self._endings.items() if each.cause.collective}
        numbers = Counter(call[0] for call in calls.values())
        number = numbers.most_common(1)[0][0] if numbers else None
        sizes = {rank: call[1] for rank, call in calls.items() if call[0] == number}
        usual, count = Counter(sizes.values()).most_common(1)[0] if sizes else ("", 0)
        odd = sorted(rank for rank in sizes if sizes[rank] != usual)
        if odd and count > len(odd):
            note = f"In {number}, {rank_ranges(odd)} passed {sizes[odd[0]]}, and most ranks {usual}."
            return _Blame(odd, note, self._endings[odd[0]].cause.where)
        # Sends are not recorded, so they may differ where all collectives agree.
        is_receiving = re.search(r" in i?recv$", cause.text, re.MULTILINE)
        if count > 1 and count == world_size - 1 and cause.rank not in sizes and not is_receiving:
            return _Blame([cause.rank], f"In {number}, all other ranks passed {usual}.")
        return _Blame((), f"Rank {cause.rank} received what did not fit. Which rank is wrong is not known.")


def judge(
    causes: Iterable[CauseEntry],
    findings: Iterable[Finding],
    world_size: int,
    died_at: float | None = None,
    *,
    is_live: bool = False,
) -> Verdict | None:
    """Returns the verdict on an attempt, given its causes and findings, or None if nothing went wrong.

    `died_at` is the journal's last time, if its writer has died without writing the end. While the
    attempt `is_live`, more causes may be on their way.
    """
    outcome = Outcome()
    for cause in sorted(causes, key=lambda cause: not cause.handled):
        outcome.add(cause)
    return outcome.verdict(findings, world_size, died_at, is_live=is_live)


def _order(ending: _Ending) -> tuple[bool, float]:
    """Orders causes of one role by time. Of a rank that has only fallen silent, the time is a guess."""
    return ending.reading.line.startswith("vanished"), ending.cause.time


def _order_on_one_rank(ending: _Ending) -> tuple[bool, tuple[bool, float]]:
    """Orders the causes of one rank. Any word beats none, and what follows the first is its consequence."""
    return ending.reading.role == "lost", _order(ending)


def _signature(ending: _Ending) -> tuple[str | None, str]:
    """Returns what is equal for the same error on different ranks."""
    return ending.cause.where, _NUMBER.sub("0", ending.reading.line)


def _blame_few(alike: Sequence[CauseEntry], world_size: int, what: str) -> _Blame:
    ranks = [cause.rank for cause in sorted(alike, key=lambda cause: cause.time)]
    if 2 * len(ranks) > world_size:
        who = f"All {world_size}" if len(ranks) >= world_size else f"{len(ranks)} of {world_size}"
        return _Blame((), f"{who} ranks {what}, so none is singled out.")
    return _Blame(ranks, f"{rank_ranges(ranks).capitalize()} {what}." if len(ranks) > 1 else "")


def _blame_for_wait(cause: CauseEntry, findings: Iterable[Finding]) -> _Blame:
    """Blames the suspects of the stall, departure or skipped step after which a collective failed."""
    with_suspects = [each for each in findings if each.ranks and not each.resolved]
    stalls = [each for each in with_suspects if each.kind == "stall"]
    # A mismatch without a key is one in the counts of backward passes or steps.
    skips = [each for each in with_suspects if each.kind == "mismatch" and each.key is None]
    if skips and not stalls:
        return _Blame(
            skips[0].ranks, f"A collective failed after {rank_ranges(skips[0].ranks)} got out of step."
        )
    if not stalls:
        return _Blame((), f"Rank {cause.rank} failed in waiting for another rank. Which one is not known.")
    stall = max(stalls, key=lambda each: each.time)
    if cause.rank in stall.ranks:
        return _Blame(stall.ranks, "The other ranks did not take part in its collective.", stall.where)
    return _Blame(
        stall.ranks, f"Rank {cause.rank} failed in waiting for {rank_ranges(stall.ranks)}.", stall.where
    )
