"""Runs the rules of `_diagnosis` on what the ranks send, and stores what they find."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import socket
import time
from collections.abc import Callable

from msgspec.structs import replace

from ranktrack._capture.exits import is_interactive
from ranktrack._coordinator.membership import Membership
from ranktrack._coordinator.reducer.findings import NamedValues
from ranktrack._coordinator.reopening import Reopening
from ranktrack._coordinator.roster import Roster
from ranktrack._coordinator.writer.run_writer import RunWriter
from ranktrack._diagnosis.findings import FindingRegistry
from ranktrack._diagnosis.rules import departures
from ranktrack._diagnosis.rules.base import FindingUpdate
from ranktrack._diagnosis.rules.consistency import ConsistencyRule
from ranktrack._diagnosis.rules.stalls import StallRule
from ranktrack._diagnosis.rules.stragglers import StragglerRule
from ranktrack._diagnosis.timeline import Timeline
from ranktrack._journal.diagnosis_files import RanksFile, RankSnapshot
from ranktrack._model.entries import CauseEntry, ConsoleEntry, FindingEntry, NewFile, NewMedia, TextEntry
from ranktrack._model.evidence import (
    Beacon,
    CollectiveCounts,
    CollectiveCountsRequest,
    ConsistencyReport,
    DetailedProfile,
    Evidence,
    EvidenceRequest,
    Heartbeat,
    RankState,
    WatchdogRequest,
)
from ranktrack._model.records import Finding
from ranktrack._runtime.warnings import Warnings, say
from ranktrack._transport import wire

PICTURE = "findings/ranks"
_CALM_SECONDS = 2.5
_SAVE_EVERY = 5.0
_RANKS_PER_SAVE_SECOND = 500


class Diagnosis:
    """Owns the evidence and the findings of one attempt. Only the coordinator's thread calls it."""

    def __init__(
        self,
        storage: RunWriter,
        membership: Membership,
        values: NamedValues,
        ask: Callable[[EvidenceRequest], None],
        warn: Warnings,
    ) -> None:
        self._storage = storage
        self._membership = membership
        self._ask = ask
        self._roster = Roster(membership)
        self._book = FindingRegistry()
        self._timeline = Timeline()
        self._stalls = StallRule()
        self._stragglers = StragglerRule()
        self._values = values
        self._agreement = ConsistencyRule()
        self._ranks_file = RanksFile(warn)
        self._warn = warn
        self._collectives: dict[int, CollectiveCounts] = {}
        self._own_stalls: dict[str, FindingEntry] = {}
        """What rank 1 found while rank 0 was frozen."""
        self._called = time.monotonic()
        self._due = self._trusts_silence_from = self._calm_until = 0.0
        self._is_calm = False
        self._save_due = self._called + 1
        self._step_seconds: float | None = None
        self._has_deputy = self._has_finding = self._has_picture = False

    def add(
        self, rank: int, message: Evidence | ConsistencyReport | FindingEntry | CauseEntry, now: float
    ) -> None:
        if isinstance(message, DetailedProfile):
            self._stragglers.add(rank, message)
            self._is_calm = False
        elif isinstance(message, FindingEntry):
            self._own_stalls[message.id] = replace(message, alerts=False)
        elif isinstance(message, ConsistencyReport):
            self._agreement.add(rank, message, now)
        elif isinstance(message, CollectiveCounts):
            self._collectives[rank] = message
        else:
            self._roster.add(rank, message)
            self._is_calm &= isinstance(message, Heartbeat) and message.idle < _CALM_SECONDS
            if isinstance(message, CauseEntry):  # the launcher is about to end the job
                self._due = self._save_due = 0
                if self._is_first_failure(message) and self._membership.joined > 1:
                    self._ask(CollectiveCountsRequest())

    def watches(self, values: NamedValues) -> bool:
        return values is self._values

    def move_to(self, storage: RunWriter, values: NamedValues, now: float) -> None:
        """Follows a deferred tracker from one run to the next."""
        if values is not self._values:
            reports = self._reports_of(self._values.take(self._membership.host_of, now, final=True))
            for report in [*reports, *self._stalls.resolve(time.time())]:
                self._enter(report)
            self._values, self._book = values, FindingRegistry()
            self._has_finding = self._has_picture = False
        if storage is not self._storage:
            self._storage = storage
            self._has_deputy = False
            self._save_due = 0

    def lag(self) -> dict[str, float] | None:
        """The system metrics that name the rank which holds up the job. None if there is no such finding."""
        stall = self._stalls.current
        if stall:
            suspects = stall.finding.ranks
            seconds = time.time() - stall.began
        elif straggler := self._stragglers.current:
            suspects = straggler.finding.ranks
            seconds = self._stragglers.share * (self._step_seconds or 0)
        else:
            return None
        found = {"slowest_rank": float(suspects[0])} if suspects and self._membership.joined > 1 else {}
        return found | ({"lag_seconds": seconds} if found and seconds else {})

    def update(self, world_size: int, now: float, *, final: bool) -> None:
        called = self._called
        self._called = now
        if now - called > wire.heartbeat_interval(world_size) + 1:  # rank 0 was frozen, so its news is old
            self._trusts_silence_from = now + wire.silent_after(world_size)
        self._appoint_deputy(world_size)
        if now < self._due and not final:
            return
        self._due = now + wire.heartbeat_interval(world_size)
        has_departure = final and self._judge_departures(world_size, now)
        if not final and 0 in self._membership.finished and len(self._membership.finished) < world_size:
            self._ask(CollectiveCountsRequest())
        reports = self._judge_values(world_size, now, final=final)
        # While every rank goes on, the other rules can wait, and waking them is most of their cost.
        if self._is_calm and now < self._calm_until and not (reports or final):
            return
        self._is_calm = True
        self._calm_until = now + _CALM_SECONDS
        states = self._roster.states(now, wire.silent_after(world_size))
        if final and self._storage.verdict.status == "finished":
            reports += self._stalls.resolve(time.time())
        elif now >= self._trusts_silence_from and not has_departure:
            reports += self._judge_progress(states, world_size)
        if final or now >= self._trusts_silence_from:
            self._store_own_stalls()
        self._timeline.add(states, time.time())
        for report in reports:
            self._enter(report)
        if self._has_finding and not self._has_picture and (final or any(r.alerts for r in reports)):
            self._draw()
        if reports or final or now >= self._save_due:
            self._save_due = now + max(_SAVE_EVERY, world_size / _RANKS_PER_SAVE_SECOND)
            self._save(states, world_size, final=final)

    def _appoint_deputy(self, world_size: int) -> None:
        beacon: Beacon | None = self._roster.beacons.get(0)
        if beacon and world_size > 1 and not self._has_deputy:
            self._has_deputy = True
            self._ask(WatchdogRequest(os.fsencode(self._storage.folder), socket.gethostname(), beacon))

    def _is_first_failure(self, cause: CauseEntry) -> bool:
        first = self._storage.verdict.first
        return first is not None and first.status == "failed" and first.time == cause.time

    def _judge_departures(self, world_size: int, now: float) -> bool:
        """At the end. Returns whether it has reported a rank that left the job too early."""
        reports = self._collectives
        hosts = self._membership.host_of
        cause = self._storage.verdict.first
        if cause:
            endings = {state.rank: state.ending for state in self._roster.states(now, math.inf)}
            departure = departures.behind_failure(cause, reports, endings, hosts)
            is_named = self._stalls.current and self._stalls.current.finding.ranks
            if departure and not is_named:
                self._report_departure(departure, self._storage)
                return True
        elif departure := departures.if_rank_zero_leaves(reports, hosts):
            fail = functools.partial(self._report_departure, departure)
            if reports[0].has_left:
                fail(self._storage)
                return True
            Reopening(self._storage, world_size, fail, self._warn)
        return False

    def _report_departure(self, departure: departures.Departure, storage: RunWriter) -> None:
        now = time.time()
        self._storage = storage
        if not storage.verdict.first:
            storage.add(CauseEntry("failed", "stopped early, while other ranks waited for it", now))
        finding = Finding(kind="stall", ranks=departure.ranks, text=departure.text, time=now)
        self._enter(FindingUpdate(finding, "departure", "departure", alerts=True, began=now))

    def _judge_values(self, world_size: int, now: float, *, final: bool) -> list[FindingUpdate]:
        hosts = self._membership.host_of
        found = self._agreement.take_findings(world_size, hosts, now, final=final)
        return self._reports_of([*found, *self._values.take(hosts, now, final=final)])

    def _reports_of(self, found: list[Finding | TextEntry]) -> list[FindingUpdate]:
        """Stores the texts that go with them."""
        reports = []
        now = time.time()
        for item in found:
            if isinstance(item, Finding):
                reports.append(self._book.report_of(item, now))
            else:
                self._storage.add(item)
        return reports

    def _judge_progress(self, states: list[RankState], world_size: int) -> list[FindingUpdate]:
        has_failed = self._storage.verdict.status != "finished"
        if has_failed and self._stalls.current:  # the ranks are leaving, and no longer show what happened
            return []
        if (not has_failed and 0 in self._membership.finished) or (world_size == 1 and is_interactive()):
            return []
        for inspection in self._roster.inspections(states):
            self._ask(inspection)
        reports = self._stalls.update(states, world_size, time.time())
        self._step_seconds = next(
            (s.pulse.step_seconds for s in states if s.pulse and s.pulse.step_seconds), None
        )
        delay = wire.silent_after(world_size) / 2
        for item in [] if has_failed else self._stragglers.update(states, time.time(), delay):
            if isinstance(item, FindingUpdate):
                reports.append(item)
            else:
                self._ask(item)
        return reports

    def _store_own_stalls(self) -> None:
        """They are over, unless the job has failed meanwhile."""
        while self._own_stalls:
            entry = self._own_stalls.popitem()[1]
            self._has_finding = True
            if self._storage.verdict.status == "finished":
                entry = replace(entry, text=f"{entry.text}\n  it has gone on since", resolved=True)
            self._storage.add(replace(entry, time=time.time()))

    def _enter(self, report: FindingUpdate) -> None:
        report = report._replace(finding=self._values.on_common_axis(report.finding))
        entry, is_to_print = self._book.enter(report, time.time())
        self._storage.add(entry)
        self._has_finding = True
        self._timeline.mark(report.finding)
        if is_to_print:  # not as a warning, since only so many of a kind are shown
            say(entry.text)
            self._storage.add(ConsoleEntry("stderr", f"ranktrack: {entry.text}\n", entry.time))

    def _draw(self) -> None:
        self._has_picture = True
        with contextlib.suppress(OSError):  # the journal reports a full disk
            path = self._storage.store_file("ranks.png", self._timeline.draw)
            self._storage.add(NewMedia(PICTURE, None, "image", [NewFile(path)], time.time()))

    def _save(self, states: list[RankState], world_size: int, *, final: bool) -> None:
        distances = self._values.distances()
        for state in states:
            state.distance = distances.get(state.rank)
        self._ranks_file.save(self._storage.folder, RankSnapshot(time.time(), world_size, states), wait=final)
