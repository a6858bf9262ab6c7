"""Finds ranks that should agree and do not.

`ConsistencyRule` hands each consistency report to one of four checks. Those of the fingerprints, from
`check_same` and from DDP's replicas, are here. Those of versions and params are in `settings.py`.
"""

from __future__ import annotations

import dataclasses
import math
from array import array
from collections import OrderedDict
from typing import NamedTuple

from typing_extensions import assert_never

from ranktrack._diagnosis.rules.base import JobState, Rule
from ranktrack._diagnosis.rules.settings import (
    ParamCheck,
    VersionCheck,
    largest_first,
    minority,
    where_it_differs,
    who_has_what,
)
from ranktrack._diagnosis.rules.wording import one_line, paragraph
from ranktrack._model.evidence import (
    PART_BYTES,
    CallId,
    ConsistencyReport,
    Fingerprint,
    ParamValues,
    Versions,
)
from ranktrack._model.records import Finding

CALL_TIMEOUT = 10.0
"""After this many seconds a call is judged without the ranks that have not made it, and again if they do."""
MAX_BYTES = 32 << 20
"""When the calls that some rank has yet to make take more memory than this, the oldest are forgotten."""
_MOST_KEYS = 10_000
"""Further keys are ignored. Each rank has the same limit, and warns about it."""
_MOST_SIDES = 8
_CALL_BYTES = 600
_SIDE_BYTES = 400
_RANK_BYTES = 4
"""These estimate the memory that a call, each of its sides and each of its ranks take."""


class ConsistencyRule(Rule):
    """Owns the four checks, and keeps their findings apart."""

    subscribes_to = (Fingerprint, Versions, ParamValues)
    reads_states = False

    def __init__(self) -> None:
        self._fingerprints = FingerprintCheck()
        self._replicas = ReplicaCheck()
        self._versions = VersionCheck()
        self._params = ParamCheck()
        self._check_of_key: dict[str | None, str] = {}

    @property
    def equal_replicas_step(self) -> int:
        """Returns the optimizer step at which DDP's replicas were last known to be equal, or 0."""
        return self._replicas.equal_at

    @property
    def equal_check_same(self) -> int:
        """Returns how many of the run's calls of `check_same` came out equal on several ranks."""
        return self._fingerprints.equal_calls

    def begin_run(self) -> None:
        """Forgets the replicas and the count of calls, since a deferred tracker's next run has others."""
        self._fingerprints.equal_calls = 0
        self._replicas = ReplicaCheck()

    def add(self, rank: int, message: ConsistencyReport, now: float) -> None:
        match message:
            case Fingerprint() if message.replicas:
                self._replicas.add(rank, message, now)
            case Fingerprint():
                self._fingerprints.add(rank, message, now)
            case Versions():
                self._versions.add(rank, message, now)
            case ParamValues():
                self._params.add(rank, message)
            case _:
                assert_never(message)

    def check(self, job: JobState) -> list[Finding]:
        by_check = {
            "version": self._versions.check(job),
            "param": self._params.check(job),
            "check_same": self._fingerprints.check(job),
            "DDP": self._replicas.check(job),
        }
        return [self._with_own_key(finding, check) for check, found in by_check.items() for finding in found]

    def _with_own_key(self, finding: Finding, check: str) -> Finding:
        """Changes the key if another check has used it, since one finding would replace the other."""
        if self._check_of_key.setdefault(finding.key, check) == check:
            return finding
        return dataclasses.replace(finding, key=f"{finding.key} ({check})")


class _Side(NamedTuple):
    """The part of a fingerprint that is compared."""

    value: str
    digest: bytes
    parts: bytes


class _CheckSameCall:
    """What each rank had in one call of `check_same`."""

    def __init__(self, arrived_at: float, first: Fingerprint) -> None:
        self.arrived_at = arrived_at
        self.replicas = first.replicas
        self.is_last = first.is_last
        self.first_made_at = math.inf
        self.sides: dict[_Side, array[int]] = {}
        self.rank_count = 0
        self.was_equal = False
        self.nbytes = 0


class _JudgedCall(NamedTuple):
    call_id: CallId
    ranks: frozenset[int] | None
    """These ranks took part. None stands for all."""

    def supersedes(self, earlier: _JudgedCall) -> bool:
        """Returns whether this call came later, and had at least the same ranks."""
        has_all = self.ranks is None or (earlier.ranks is not None and self.ranks >= earlier.ranks)
        return has_all and self.call_id > earlier.call_id


@dataclasses.dataclass
class _KeyHistory:
    """What has been judged for one key. Calls may be judged out of order, since ranks may skip some."""

    parameter_names: tuple[str, ...] = ()
    finding: Finding | None = None
    call_of_finding: CallId = (0, 0, 0)
    last_different: _JudgedCall | None = None
    last_agreed: _JudgedCall | None = None
    """This is the latest call that all ranks of the job made alike."""


class FingerprintCheck:
    """Owns the calls of `check_same` that some rank has yet to make, and one finding for each key."""

    def __init__(self) -> None:
        self.nbytes = 0
        """The calls take about this much memory."""
        self.equal_calls = 0
        self._keys: dict[str, _KeyHistory] = {}
        self._calls: OrderedDict[tuple[str, CallId], _CheckSameCall] = OrderedDict()
        self._unjudged: dict[tuple[str, CallId], _CheckSameCall] = {}
        """These calls have got a fingerprint since they were last judged."""

    def add(self, rank: int, fingerprint: Fingerprint, now: float) -> None:
        key = fingerprint.key
        if key not in self._keys:
            if len(self._keys) >= _MOST_KEYS:
                return
            self._keys[key] = _KeyHistory()
        if fingerprint.names:
            self._keys[key].parameter_names = fingerprint.names

        added_bytes = _RANK_BYTES
        which = key, fingerprint.call_id
        call = self._calls.get(which)
        if call is None:
            call = _CheckSameCall(now, fingerprint)
            self._calls[which] = call
            added_bytes += _CALL_BYTES
        side = _Side(fingerprint.value, fingerprint.digest, fingerprint.parts)
        ranks = call.sides.get(side)
        if ranks is None:
            ranks = array("i")
            call.sides[side] = ranks
            added_bytes += _SIDE_BYTES + len(side.parts)
        ranks.append(rank)
        call.rank_count += 1
        call.first_made_at = min(call.first_made_at, fingerprint.time)
        call.nbytes += added_bytes
        self.nbytes += added_bytes
        self._unjudged[which] = call

    def check(self, job: JobState) -> list[Finding]:
        """Judges the calls that are complete, overdue or about to be forgotten. Returns what has changed."""
        due = {
            which: call
            for which, call in self._unjudged.items()
            if job.is_final
            or call.rank_count >= (call.replicas or job.world_size) > 1
            or job.now - call.arrived_at >= CALL_TIMEOUT
        }
        for which, call in due.items():
            if call.rank_count >= (call.replicas or job.world_size):
                self.nbytes -= self._calls.pop(which).nbytes
        while self.nbytes > MAX_BYTES and len(self._calls) > 1:
            which, call = self._calls.popitem(last=False)
            self.nbytes -= call.nbytes
            if which in self._unjudged:
                due[which] = call

        before: dict[str, Finding | None] = {}
        for key, call_id in sorted(due):
            before.setdefault(key, self._keys[key].finding)
            self._judge(key, call_id, self._unjudged.pop((key, call_id)), job)
        changed = []
        for key, old in before.items():
            new = self._keys[key].finding
            if new and new != old:
                changed.append(new)
        return sorted(changed, key=lambda finding: finding.time)

    def _judge(self, key: str, call_id: CallId, call: _CheckSameCall, job: JobState) -> None:
        """Updates a key's finding with one call, which may be older than those judged before."""
        history = self._keys[key]
        old = history.finding
        is_complete = call.rank_count >= job.world_size
        ranks = None if is_complete else frozenset(rank for side in call.sides.values() for rank in side)
        judged = _JudgedCall(call_id, ranks)

        if len(call.sides) == 1:
            if call.rank_count > 1 and not call.was_equal:  # A call is judged again if more ranks make it.
                call.was_equal = True
                self.equal_calls += 1
            if is_complete and not (history.last_agreed and history.last_agreed.call_id > call_id):
                history.last_agreed = judged
            if old and history.last_different and judged.supersedes(history.last_different):
                history.finding = dataclasses.replace(old, resolved=True)
            return

        is_resolved = history.last_agreed is not None and history.last_agreed.supersedes(judged)
        if not history.last_different or call_id >= history.last_different.call_id:
            history.last_different = judged
        elif old:  # Only the latest difference can say whether the trouble is over.
            is_resolved = old.resolved
        # The first difference shows the cause, and later ones only how it has spread.
        if not old or call_id <= history.call_of_finding or (old.resolved and not is_resolved):
            _, step, _ = call_id
            finding = _describe(key, step, call, history.parameter_names, job)
            history.finding = dataclasses.replace(finding, resolved=is_resolved)
            history.call_of_finding = call_id


@dataclasses.dataclass
class _Agreement:
    """How far one module's replicas have been equal."""

    step: int = 0
    first: list[set[bytes]] | None = None
    """For each parameter, this has the fingerprints that it had in the first call that all ranks made."""
    has_moved: bool = False
    """They have stayed equal while they changed. Equal initial weights alone prove nothing."""
    differs_until: int = 0


class ReplicaCheck(FingerprintCheck):
    """Finds DDP replicas that have drifted apart.

    Each key stands for one module in one group. There is one finding at a time, since a cause may reach all.
    """

    def __init__(self) -> None:
        super().__init__()
        self.equal_at = 0
        self._agreements: dict[str, _Agreement] = {}
        self._key_of_finding: str | None = None

    def _judge(self, key: str, call_id: CallId, call: _CheckSameCall, job: JobState) -> None:
        _, step, _ = call_id
        agreement = self._agreements.setdefault(key, _Agreement())
        history = self._keys[key]
        is_whole = call.rank_count >= call.replicas
        if step < agreement.step:
            return
        moved = []
        if is_whole and not agreement.has_moved:
            parameters = _by_parameter(call)
            agreement.first = agreement.first or parameters
            moved = [now for now, first in zip(parameters, agreement.first, strict=False) if now != first]
        if len(call.sides) == 1:
            if is_whole:
                agreement.has_moved |= bool(moved)
                agreement.step = step
                if agreement.has_moved:
                    self.equal_at = step
                is_repaired = step > agreement.differs_until and not job.had_nonfinite_loss
                if history.finding and self._key_of_finding == key and is_repaired:
                    history.finding = dataclasses.replace(history.finding, resolved=True)
                    self._key_of_finding = None
            return

        suspects = minority(call.sides, call.replicas)
        if call.is_last:
            # After the training, the first rank may have changed its weights unseen, as for their average.
            is_drift = agreement.has_moved and is_whole and bool(suspects)
            is_drift = is_drift and min(suspects) > min(map(min, call.sides.values()))
        else:
            # Where some parameters differ by design, the others still move together.
            is_unsynced = bool(moved) and all(len(values) > 1 for values in moved)
            is_drift = agreement.has_moved or bool(suspects) or is_unsynced
        if not is_drift:
            return
        agreement.differs_until = max(agreement.differs_until, step)
        # The first difference shows the cause. It is judged again if more ranks have reported it.
        is_again = self._key_of_finding == key and call_id <= history.call_of_finding
        if self._key_of_finding is None or is_again:
            self._key_of_finding = key
            history.call_of_finding = call_id
            history.finding = _describe_drift(agreement, step, call, history.parameter_names, job)


def _by_parameter(call: _CheckSameCall) -> list[set[bytes]]:
    """Returns for each parameter the fingerprints that it has. A few sides show whether they differ."""
    sides = [side.parts for side in largest_first(call.sides)[:_MOST_SIDES]]
    starts = range(0, len(sides[0]), PART_BYTES)
    return [{parts[start : start + PART_BYTES] for parts in sides} for start in starts]


def _describe_drift(
    agreement: _Agreement, step: int, call: _CheckSameCall, names: tuple[str, ...], job: JobState
) -> Finding:
    suspects = minority(call.sides, call.replicas)
    cause = "a backward pass or step that not every rank makes"
    if not (suspects or agreement.has_moved):
        cause = "a forward pass that goes around DDP, such as model.module(x)"
    sides = largest_first(call.sides)
    text = paragraph(
        f"DDP's replica differs {where_it_differs(suspects, job.hosts)}, "
        f"by a change between optimizer steps {agreement.step} and {step}",
        who_has_what(call.sides, lambda side: f"fingerprint {side.digest[:3].hex()}"),
        _first_different_parameter(sides[0].parts, sides[1].parts, names),
        f"look for {cause}, a learning rate that differs, or a write to the weights",
    )
    return Finding(kind="mismatch", ranks=suspects, key="replicas", text=text, time=call.first_made_at)


def _describe(key: str, step: int, call: _CheckSameCall, names: tuple[str, ...], job: JobState) -> Finding:
    suspects = minority(call.sides, job.world_size)
    sides = largest_first(call.sides)
    if len({side.value for side in sides}) == len(sides):
        values = who_has_what(call.sides, lambda side: side.value)
    else:
        values = who_has_what(
            call.sides, lambda side: f"{side.value} with fingerprint {side.digest[:3].hex()}"
        )
    if call.rank_count < job.world_size:
        values += f"; nothing from {job.world_size - call.rank_count:,} of {job.world_size:,} ranks"
    if sides[0].parts:
        advice = "look for a seed or checkpoint that differs, or an update that not every rank makes"
    else:
        advice = "look at how each rank computes it, or broadcast it from one"
    text = paragraph(
        f"'{one_line(key)}' differs {where_it_differs(suspects, job.hosts)} at step {step}",
        values,
        _first_different_parameter(sides[0].parts, sides[1].parts, names),
        advice,
    )
    return Finding(kind="mismatch", ranks=suspects, step=step, key=key, text=text, time=call.first_made_at)


def _first_different_parameter(usual: bytes, odd: bytes, names: tuple[str, ...]) -> str:
    """Returns a line that names it, or "" unless both sides are modules like rank 0's."""
    if not len(usual) == len(odd) == PART_BYTES * len(names):
        return ""
    different = [
        name
        for name, start in zip(names, range(0, len(usual), PART_BYTES), strict=True)
        if usual[start : start + PART_BYTES] != odd[start : start + PART_BYTES]
    ]
    if not different:
        return ""
    counts = f"{len(different):,} of {len(names):,} do"
    return f"the first parameter that differs is {one_line(different[0])} ({counts})"
