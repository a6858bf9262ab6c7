"""Diagnosis on rank 0: it keeps each rank's state, runs the rules, and reports what they find.

The coordinator hands `Diagnoser` the ranks' messages, and calls `tick` and `check`. It then takes the entries
to store, the requests to send and the picture to draw. The diagnoser itself prints findings, and saves the
ranks' states and curves in the run folder, from which `ranktrack why` and `ranktrack ranks` read them.
"""

from __future__ import annotations

import dataclasses
import math
import os
import socket
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ranktrack._capture.exits import is_interactive
from ranktrack._diagnosis import aborts
from ranktrack._diagnosis.evidence.beacons import MOST_INSPECTIONS
from ranktrack._diagnosis.evidence.locations import line_in_traceback
from ranktrack._diagnosis.findings import FindingRegistry
from ranktrack._diagnosis.rules import departures
from ranktrack._diagnosis.rules.base import FindingUpdate, Hosts, JobState, Rule
from ranktrack._diagnosis.rules.consistency import ConsistencyRule
from ranktrack._diagnosis.rules.departures import Departure
from ranktrack._diagnosis.rules.resources import ResourceRule
from ranktrack._diagnosis.rules.slowdowns import SlowdownRule
from ranktrack._diagnosis.rules.stalls import StallRule, WaitsForWork
from ranktrack._diagnosis.rules.stragglers.rule import StragglerRule
from ranktrack._diagnosis.rules.training.rule import TrainingRule
from ranktrack._diagnosis.rules.values import ValueWatch
from ranktrack._diagnosis.timeline import Timeline
from ranktrack._journal.attached import role_of
from ranktrack._journal.diagnosis_files import DiagnosisWriter, RankSnapshot
from ranktrack._model.entries import CauseEntry, ConsoleEntry, FindingEntry, TextEntry
from ranktrack._model.evidence import (
    AbortOn,
    AbortRequest,
    Beacon,
    CollectiveCounts,
    CollectiveCountsRequest,
    ConsistencyReport,
    Evidence,
    EvidenceRequest,
    Heartbeat,
    Inspection,
    InspectRequest,
    RankState,
    WatchdogRequest,
)
from ranktrack._model.records import Finding
from ranktrack._model.resources import Usage
from ranktrack._model.training import OptimizerSteps
from ranktrack._runtime.threads import drain
from ranktrack._runtime.warnings import Warnings, say
from ranktrack._transport import wire

_QUIET_INTERVAL = 2.5
"""While no rank has been idle this long, the states are checked only this often, which saves CPU time."""
_FIRST_SAVE = 1.0
_SAVE_INTERVAL = 5.0
_RANKS_PER_SAVE_SECOND = 500
"""Without a finding, ranks.json is saved at these intervals, and less often the larger it is."""
_INSPECTION_RETRY = 4.0
"""A silent rank is inspected again after this many seconds, and later at growing intervals."""


class RunStatus(NamedTuple):
    """What the coordinator knows of the job and its run, at one check."""

    world_size: int
    folder: Path
    hosts: Hosts
    last_heard: Mapping[int, float]
    """For each rank that has joined, this has the monotonic time of its latest message."""
    finished: Set[int]
    has_failed: bool
    first_to_end: int | None = None


class Diagnoser:
    """Owns the rules, the ranks' states and the findings. Only the coordinator's thread calls it.

    The exception is `report_departure`, which may come from another thread once the coordinator has ended.
    Each `now` is a time of `time.monotonic`.
    """

    def __init__(self, values: ValueWatch, warn: Warnings) -> None:
        self._warn = warn
        self._stalls = StallRule()
        self._stragglers = StragglerRule()
        self._slowdowns = SlowdownRule(self._stragglers)
        self._training = TrainingRule()
        self._consistency = ConsistencyRule()
        self._rules: list[Rule] = [
            self._training,
            self._consistency,
            self._stalls,
            self._stragglers,
            self._slowdowns,
            ResourceRule(),
        ]
        self._subscribers: dict[type, list[Rule]] = defaultdict(list)
        for rule in self._rules:
            for message_type in rule.subscribes_to:
                self._subscribers[message_type].append(rule)
        self.values = values
        """This has the present run's rules about logged values, which its reducer feeds."""

        # These fields hold the evidence.
        self._roster = _Roster()
        self._collective_counts: dict[int, CollectiveCounts] = {}
        self._watchdog_findings: dict[str, FindingEntry] = {}
        self._step_seconds: float | None = None
        self._step_counts: Counter[int] = Counter()
        """This counts each rank's reports of optimizer steps."""
        self._latest_step: int | None = None
        self._last_checked: RunStatus | None = None
        self._waits_for_work: WaitsForWork | None = None
        """Only an attached tracker has it."""
        self._world_size = 1
        self._folder: Path | None = None
        """The run was here at the last tick. It is None if the run has gone elsewhere since."""

        # These fields hold what has been found, and what the coordinator has yet to take.
        self._registry = FindingRegistry()
        self._timeline = Timeline()
        self._files = DiagnosisWriter(warn)
        self._suspects: dict[str, tuple[int, ...]] = {}
        """This has the ranks of the unresolved findings, by their ids."""
        self._entries: deque[FindingEntry | ConsoleEntry | TextEntry] = deque()
        self._requests: deque[EvidenceRequest] = deque()
        self._policy = aborts.AbortPolicy({})
        self.abort: AbortRequest | None = None
        """This is set once `abort_on` ends the job. The evidence then stays as it was at that moment."""
        self._has_finding = False
        self._has_departure = False
        self._has_picture = False
        self._is_picture_due = False

        # These fields say when to do what.
        self._ticked_at = time.monotonic()
        self._check_due = 0.0
        self._save_due = self._ticked_at + _FIRST_SAVE
        self._quiet_until = 0.0
        self._trusts_states_from = 0.0
        self._awake_since = self._ticked_at
        self._has_watchdog = False

    def add(self, rank: int, message: Evidence | ConsistencyReport | FindingEntry, now: float) -> None:
        """Takes a rank's message. A `FindingEntry` is a stall of rank 0 that the watchdog has found."""
        if isinstance(message, Heartbeat):
            if self._waits_for_work:
                message = self._waits_for_work.discounted(rank, message, now, is_alone=self._world_size == 1)
            self._roster.state(rank).heartbeat = message
            if message.idle >= _QUIET_INTERVAL:
                self._quiet_until = 0.0
            return
        if isinstance(message, FindingEntry):
            self._watchdog_findings[message.id] = replace(message, alerts=False)
        elif isinstance(message, Usage):
            self._roster.state(rank).usage = message
        elif isinstance(message, AbortOn):
            self._policy.limits = message.limits
        elif isinstance(message, OptimizerSteps):
            self._step_counts[rank] += 1
        elif isinstance(message, CollectiveCounts):
            self._collective_counts[rank] = message
        elif not isinstance(message, ConsistencyReport):
            self._quiet_until = 0.0
            if isinstance(message, Beacon):
                self._roster.beacons[rank] = message
            elif isinstance(message, Inspection):
                self._roster.state(message.of).inspection = message
        for rule in self._subscribers[type(message)]:
            rule.add(rank, message, now)

    def add_cause(self, cause: CauseEntry, *, wants_counts: bool) -> None:
        """Notes that a rank is ending. The launcher is about to end the job, so the next tick checks.

        With `wants_counts`, the ranks are asked for what `find_departure` will need.
        """
        if not cause.handled and cause.status != "running":
            self._roster.state(cause.rank).ending = cause.status
        self._check_due = 0.0
        self._save_due = 0.0
        self._quiet_until = 0.0
        if wants_counts:
            self._requests.append(CollectiveCountsRequest())

    def begin_run(self, values: ValueWatch, hosts: Hosts, now: float) -> None:
        """Closes the findings of a deferred tracker's run, and follows it into its next one."""
        job = JobState(world_size=max(hosts, default=0) + 1, hosts=hosts, now=now, is_final=True)
        updates = self._accept(self._training.check(job))
        updates += self._accept(self._consistency.check(dataclasses.replace(job, is_final=False)))
        updates += self._accept(self.values.take(hosts, now, final=True))
        for update in [*updates, *self._stalls.resolve(now)]:
            self._enter(update)
        if self._last_checked and self._folder:
            run = self._last_checked._replace(folder=self._folder)
            self._save(run, self._roster.states(run, now, math.inf), is_last=True)
        self._files = DiagnosisWriter(self._warn)
        self._suspects.clear()
        self._policy = aborts.AbortPolicy(self._policy.limits)
        self._training.begin_run()
        self._consistency.begin_run()
        self._slowdowns.begin_run()
        self.values = values
        self._registry = FindingRegistry()
        self._has_finding = False
        self._has_picture = False

    def note_new_folder(self) -> None:
        """Has ranks.json saved and the watchdog appointed again, since the run is in another folder."""
        self._folder = None
        self._has_watchdog = False
        self._save_due = 0.0

    def tick(self, world_size: int, folder: Path, now: float) -> bool:
        """Does the little that each of the coordinator's ticks needs, and returns whether `check` is due."""
        if now - self._ticked_at > wire.heartbeat_interval(world_size) + 1:
            # Rank 0 itself was frozen, so the other ranks only seem silent until their messages are read.
            self._trusts_states_from = now + wire.silent_after(world_size)
        if now - self._ticked_at > wire.silent_after(world_size):
            self._awake_since = now
        self._ticked_at = now
        self._world_size = world_size
        if folder is not self._folder:
            self._waits_for_work = (self._waits_for_work or WaitsForWork()) if role_of(folder) else None
        self._folder = folder
        beacon = self._roster.beacons.get(0)
        if beacon and world_size > 1 and not self._has_watchdog:
            self._has_watchdog = True
            self._requests.append(WatchdogRequest(os.fsencode(folder), socket.gethostname(), beacon))
        return now >= self._check_due

    def check(self, run: RunStatus, now: float, *, final: bool) -> None:
        """Runs the rules, reports what they find, and saves the ranks' states and curves."""
        if self.abort:
            return
        self._last_checked = run
        self._check_due = now + wire.heartbeat_interval(run.world_size)
        if not final and 0 in run.finished and len(run.finished) < run.world_size:
            self._requests.append(CollectiveCountsRequest())  # Rank 0 may have left the others waiting.
        silent_after = wire.silent_after(run.world_size)
        job = JobState(
            world_size=run.world_size,
            hosts=run.hosts,
            finished=run.finished,
            counts=self._collective_counts,
            now=now,
            wall_time=time.time(),
            message_delay=silent_after / 2,
            has_moving_goal=self.values.has_moving_goal,
            has_failed=run.has_failed,
            first_to_end=run.first_to_end,
            is_final=final,
        )
        updates = self._run_rules(job, reading_states=False)
        self.values.loop = self._training.facts
        updates += self._accept(self.values.take(run.hosts, now, final=final))
        if now < self._quiet_until and not (updates or final or self._policy.has_pending):
            return
        self._quiet_until = now + _QUIET_INTERVAL

        states = self._roster.states(run, now, silent_after)
        if final and not run.has_failed:
            updates += self._stalls.resolve(now)
        elif self._can_judge_states(job):
            self._requests.extend(self._roster.due_inspections(states))
            updates += self._run_rules(dataclasses.replace(job, states=states), reading_states=True)
            step_times = (state.heartbeat.step_seconds for state in states if state.heartbeat)
            self._step_seconds = next(filter(None, step_times), None)
        if final or now >= self._trusts_states_from:
            self._store_watchdog_findings(has_failed=run.has_failed)

        if self._policy.limits and not final and 0 not in run.finished and now >= self._trusts_states_from:
            updates += self._abort_if_due(dataclasses.replace(job, states=states))

        self._timeline.add(states, time.time())
        for update in updates:
            self._enter(update)
        if self._has_finding and not self._has_picture and (final or any(each.alerts for each in updates)):
            self._has_picture = True
            self._is_picture_due = True
        if updates or final or self.abort or now >= self._save_due:
            self._save_due = now + max(_SAVE_INTERVAL, run.world_size / _RANKS_PER_SAVE_SECOND)
            self._save(run, states, is_last=final or self.abort is not None)
        else:
            self._save(run, None)
        if final:
            self._files.wait()

    def find_departure(
        self, run: RunStatus, first_failure: CauseEntry | None, now: float
    ) -> tuple[Departure | None, bool]:
        """Looks, at the end, for ranks that left the job early. It also returns whether that is certain.

        It is not certain while rank 0 has only finished its tracker, and may yet join the others.
        """
        if self.abort:
            return None, False
        counts = self._collective_counts
        states = self._roster.states(run, now, silent_after=math.inf)
        job = JobState(world_size=run.world_size, hosts=run.hosts, states=states, counts=counts)
        if first_failure is None:
            departure = departures.if_rank_zero_leaves(job)
            return departure, departure is not None and counts[0].has_left
        if self._stalls.current and self._stalls.current.finding.ranks:  # The suspect is known already.
            return None, False
        return departures.behind_failure(first_failure, job, line_in_traceback(first_failure.text)), True

    def report_departure(self, departure: Departure) -> None:
        """Reports what `find_departure` has found, once it is certain."""
        now = time.time()
        finding = Finding(
            kind="stall", ranks=departure.ranks, where=departure.where, text=departure.text, time=now
        )
        self._has_departure = True
        self._enter(FindingUpdate(finding, "departure", "departure", alerts=True, began=now))

    def take_entries(self) -> list[FindingEntry | ConsoleEntry | TextEntry]:
        """Returns what is to be stored in the present run: findings, their texts, and what was printed."""
        return drain(self._entries)

    def take_requests(self) -> list[EvidenceRequest]:
        """Returns what is to be sent to all ranks."""
        return drain(self._requests)

    def take_picture(self) -> Timeline | None:
        """Returns the timeline when it is to be drawn. That is once a run, at its first alert or its end."""
        is_due = self._is_picture_due
        self._is_picture_due = False
        return self._timeline if is_due else None

    def lag_metrics(self, joined: int) -> dict[str, float] | None:
        """Returns the system metrics that name the rank which holds up the job, or None if none does.

        `slowest_rank` is the suspect of an unresolved stall or straggler. `lag_seconds` is the stall's
        length, or the straggler's delay for each step.
        """
        stall = self._stalls.current
        straggler = self._stragglers.current
        if stall:
            suspects = stall.finding.ranks
            seconds = self._stalls.seconds(time.monotonic())
        elif straggler:
            suspects = straggler.finding.ranks
            seconds = self._stragglers.share * (self._step_seconds or 0)
        else:
            return None
        metrics = {}
        if suspects and joined > 1:
            metrics["slowest_rank"] = float(suspects[0])
            if seconds:
                metrics["lag_seconds"] = seconds
        return metrics

    def _abort_if_due(self, job: JobState) -> list[FindingUpdate]:
        """Ends the job if `abort_on` says so. It returns the alert of a stall that has had none."""
        logged = (state.heartbeat.step for state in job.states if state.heartbeat)
        step = max(self._step_counts.values(), default=None) or max(filter(None, logged), default=None)
        self._policy.note_steps(job, self.values.stays_bad, has_stepped=step != self._latest_step)
        self._latest_step = step
        found = self._policy.decide(job, self._stalls.current, self._awake_since)
        if found is None:
            return []
        update, seconds = found
        finding = self.values.on_common_axis(update.finding)
        self.abort = aborts.request_for(finding, seconds, job, self._roster.beacons)
        self._requests.append(self.abort)
        return self._stalls.alert_now() if finding.kind == "stall" else []

    def _can_judge_states(self, job: JobState) -> bool:
        """Returns whether the ranks' states show how the training is going."""
        if job.now < self._trusts_states_from or self._has_departure:
            return False
        if job.has_failed and self._stalls.current:  # The ranks are leaving, and show nothing more.
            return False
        if not job.has_failed and 0 in job.finished:  # The other ranks may take their time to finish.
            return False
        return not (job.world_size == 1 and is_interactive())  # A notebook is idle between its cells.

    def _run_rules(self, job: JobState, *, reading_states: bool) -> list[FindingUpdate]:
        updates = []
        # A role's pace is that at which its work arrives, and so is no evidence against it.
        skipped = (self._stragglers, self._slowdowns) if self._waits_for_work else ()
        for rule in self._rules:
            if rule.reads_states == reading_states and rule not in skipped:
                updates += self._accept(rule.check(job))
                if rule is self._training and self._training.had_nonfinite_loss:
                    job = dataclasses.replace(job, had_nonfinite_loss=True)
        return updates

    def _accept(
        self, results: Iterable[Finding | FindingUpdate | TextEntry | EvidenceRequest]
    ) -> list[FindingUpdate]:
        """Queues the texts and requests among a rule's results, and returns its findings as updates."""
        updates = []
        now = time.time()
        for result in results:
            if isinstance(result, Finding):
                updates.append(self._registry.update_for(result, now))
                self._policy.note(updates[-1], time.monotonic(), is_serious=True)
            elif isinstance(result, FindingUpdate):
                updates.append(result)
                self._policy.note(result, time.monotonic(), is_serious=result.alerts)
            elif isinstance(result, TextEntry):
                self._entries.append(result)
            else:
                self._requests.append(result)
        return updates

    def _enter(self, update: FindingUpdate) -> None:
        """Queues a finding for the journal, marks it on the timeline, and prints it if it is news."""
        finding = self.values.on_common_axis(update.finding)
        entry, is_to_print = self._registry.enter(update._replace(finding=finding), time.time())
        self._entries.append(entry)
        self._has_finding = True
        self._timeline.mark(finding)
        self._suspects.pop(entry.id, None)
        if not finding.resolved:
            self._suspects[entry.id] = finding.ranks
        if is_to_print:
            say(entry.text)  # It is no warning, since only so many of those are shown.
            self._entries.append(ConsoleEntry("stderr", f"ranktrack: {entry.text}\n", entry.time))

    def _store_watchdog_findings(self, *, has_failed: bool) -> None:
        """Stores rank 0's own stalls. As rank 0 runs again, they are over unless the job has failed."""
        while self._watchdog_findings:
            _, entry = self._watchdog_findings.popitem()
            if not has_failed:
                entry = replace(entry, text=f"{entry.text}\n  it has gone on since", resolved=True)
            self._entries.append(replace(entry, time=time.time()))
            self._has_finding = True

    def _save(self, run: RunStatus, states: list[RankState] | None, *, is_last: bool = False) -> None:
        """Has the curves' new rows written, and ranks.json too if there are states."""
        curves = self._training.curves
        suspects = dict.fromkeys(rank for ranks in sorted(self._suspects.values(), key=len) for rank in ranks)
        rows = curves.take_rows(run.world_size, list(suspects))
        snapshot = None
        if states is not None:
            distances = self.values.distances()
            for state in states:
                state.distance = distances.get(state.rank)
            snapshot = RankSnapshot(
                time.time(),
                run.world_size,
                states,
                watched=curves.watched(run.world_size),
                equal_replicas_step=self._consistency.equal_replicas_step,
                equal_check_same=self._consistency.equal_check_same,
            )
        if rows or snapshot:
            self._files.save(run.folder, rows, snapshot, is_last=is_last)


class _Roster:
    """Owns each rank's state and beacon, and decides who inspects a rank that has fallen silent."""

    def __init__(self) -> None:
        self.beacons: dict[int, Beacon] = {}
        self._states: dict[int, RankState] = {}
        self._next_inspection: dict[int, float] = {}
        """For each silent rank, this has the length of silence at which it is next inspected."""

    def state(self, rank: int) -> RankState:
        if rank not in self._states:
            self._states[rank] = RankState(rank, host="")
        return self._states[rank]

    def states(self, run: RunStatus, now: float, silent_after: float) -> list[RankState]:
        """Brings the states of the ranks that have joined up to date, and returns them in order."""
        states = []
        for rank, heard_at in sorted(run.last_heard.items()):
            state = self.state(rank)
            state.host = run.hosts.get(rank, "")
            if not state.ending and rank in run.finished:
                state.ending = "finished"
            state.silence = round(now - heard_at, 1)
            state.is_silent = state.silence > silent_after and rank != 0 and not state.ending
            if not state.is_silent:
                state.inspection = None
            states.append(state)
        return states

    def due_inspections(self, states: list[RankState]) -> Iterator[InspectRequest]:
        """Gives a request for each silent rank that is due, if a rank that answers shares its node."""
        silences = {
            state.rank: state.silence for state in states if state.is_silent and state.rank in self.beacons
        }
        self._next_inspection = {rank: self._next_inspection.get(rank, 0) for rank in silences}
        due = [rank for rank, silence in silences.items() if silence >= self._next_inspection[rank]]
        if not due or len(silences) > MOST_INSPECTIONS:
            return
        inspector_of_node: dict[str | None, int] = {}
        for state in states:
            if state.rank in self.beacons and not (state.is_silent or state.ending):
                node, _ = self.beacons[state.rank].process
                inspector_of_node.setdefault(node, state.rank)
        for rank in due:
            self._next_inspection[rank] = max(silences[rank] + _INSPECTION_RETRY, 1.5 * silences[rank])
            node, _ = self.beacons[rank].process
            if node in inspector_of_node:
                yield InspectRequest(inspector_of_node[node], rank, self.beacons[rank])
