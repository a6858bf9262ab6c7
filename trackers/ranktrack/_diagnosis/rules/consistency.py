"""Finds ranks that should agree and do not."""

from __future__ import annotations

import dataclasses
import math
from array import array
from collections import OrderedDict
from typing import NamedTuple

from typing_extensions import assert_never

from ranktrack._diagnosis.rules.settings import (
    ParamCheck,
    VersionCheck,
    largest_first,
    minority,
    one_line,
    where_it_differs,
    who_has_what,
)
from ranktrack._diagnosis.rules.wording import Hosts
from ranktrack._model.evidence import (
    PART_BYTES,
    CallId,
    ConsistencyReport,
    Fingerprint,
    ParamValues,
    Versions,
)
from ranktrack._model.records import Finding


class ConsistencyRule:
    """Hands each claim to the rule for its kind. Only the coordinator's thread calls it."""

    def __init__(self) -> None:
        self._sameness = FingerprintCheck()
        self._versions = VersionCheck()
        self._params = ParamCheck()
        self._rule_of_key: dict[str | None, str] = {}

    def add(self, rank: int, claim: ConsistencyReport, now: float) -> None:
        match claim:
            case Fingerprint():
                self._sameness.add(rank, claim, now)
            case Versions():
                self._versions.add(rank, claim, now)
            case ParamValues():
                self._params.add(rank, claim)
            case _:
                assert_never(claim)

    def take_findings(self, world_size: int, hosts: Hosts, now: float, *, final: bool) -> list[Finding]:
        """New ones, and changes to earlier ones with the same key."""
        by_rule = {
            "version": self._versions.take(world_size, hosts, now, final=final),
            "param": self._params.take(world_size, hosts),
            "check_same": self._sameness.take(world_size, hosts, now, final=final),
        }
        return [self._with_own_key(finding, rule) for rule, found in by_rule.items() for finding in found]

    def _with_own_key(self, finding: Finding, rule: str) -> Finding:
        """A param may be named like a key of `check_same`, and one finding must not replace the other."""
        if self._rule_of_key.setdefault(finding.key, rule) == rule:
            return finding
        return dataclasses.replace(finding, key=f"{finding.key} ({rule})")


# MERGED from sameness: Compares the ranks' calls of `check_same`.


CALL_TIMEOUT = 10.0
"""After this many seconds a call is judged without the ranks that have not made it, and again if they do."""
MAX_BYTES = 32 << 20
"""When the calls that some rank has yet to make take more, the oldest are forgotten."""
MAX_KEYS = 10_000
_CALL_BYTES = 600
_SIDE_BYTES = 400
_RANK_BYTES = 4


class _Side(NamedTuple):
    value: str
    digest: bytes
    parts: bytes


class _Call:
    """What each rank had in one call."""

    def __init__(self, arrived: float) -> None:
        self.sides: dict[_Side, array[int]] = {}
        self.arrived = arrived
        self.count = 0
        self.size = 0
        self.time = math.inf  # when the first rank made it


class _Outcome(NamedTuple):
    position: CallId
    ranks: frozenset[int] | None
    """Those that took part. None stands for all."""

    def supersedes(self, earlier: _Outcome) -> bool:
        """Whether it came later, and had at least the same ranks."""
        has_all = self.ranks is None or (earlier.ranks is not None and self.ranks >= earlier.ranks)
        return has_all and self.position > earlier.position


@dataclasses.dataclass
class _Key:
    names: tuple[str, ...] = ()
    finding: Finding | None = None
    shown: CallId = (0, 0, 0)
    """The call that the finding describes."""
    differed: _Outcome | None = None
    """The latest call that differed."""
    agreed: _Outcome | None = None
    """The latest call that all ranks made alike."""


class FingerprintCheck:
    """Owns the calls that some rank has yet to make, and one finding for each key."""

    def __init__(self) -> None:
        self._keys: dict[str, _Key] = {}
        self._calls: OrderedDict[tuple[str, CallId], _Call] = OrderedDict()
        self._unjudged: dict[tuple[str, CallId], _Call] = {}
        self.size = 0
        """About how many bytes the calls take."""

    def add(self, rank: int, claim: Fingerprint, now: float) -> None:
        if claim.key not in self._keys:
            if len(self._keys) >= MAX_KEYS:
                return
            self._keys[claim.key] = _Key()
        if claim.names:
            self._keys[claim.key].names = claim.names
        which = (claim.key, claim.position)
        side = _Side(claim.value, claim.digest, claim.parts)
        size = _RANK_BYTES
        call = self._calls.get(which)
        if call is None:
            call = self._calls[which] = _Call(now)
            size += _CALL_BYTES
        ranks = call.sides.get(side)
        if ranks is None:
            ranks = call.sides[side] = array("i")
            size += _SIDE_BYTES + len(side.parts)
        ranks.append(rank)
        call.count += 1
        call.time = min(call.time, claim.time)
        call.size += size
        self.size += size
        self._unjudged[which] = call

    def take(self, world_size: int, hosts: Hosts, now: float, *, final: bool) -> list[Finding]:
        before: dict[str, Finding | None] = {}
        due = {
            which: call
            for which, call in self._unjudged.items()
            if final or call.count >= world_size > 1 or now - call.arrived >= CALL_TIMEOUT
        }
        for which, call in due.items():
            if call.count >= world_size:
                self.size -= self._calls.pop(which).size
        while self.size > MAX_BYTES and len(self._calls) > 1:
            which, call = self._calls.popitem(last=False)
            self.size -= call.size
            if which in self._unjudged:
                due[which] = call
        for (key, position), call in sorted(due.items(), key=lambda item: item[0]):
            del self._unjudged[key, position]
            before.setdefault(key, self._keys[key].finding)
            self._judge(key, position, call, world_size, hosts)
        changed = [new for key, old in before.items() if (new := self._keys[key].finding) and new != old]
        return sorted(changed, key=lambda finding: finding.time)

    def _judge(self, key: str, position: CallId, call: _Call, world_size: int, hosts: Hosts) -> None:
        state = self._keys[key]
        is_whole = call.count >= world_size
        took_part = None if is_whole else frozenset(rank for ranks in call.sides.values() for rank in ranks)
        outcome = _Outcome(position, took_part)
        old = state.finding
        if len(call.sides) == 1:
            if is_whole and not (state.agreed and state.agreed.position > position):
                state.agreed = outcome
            if old and state.differed and outcome.supersedes(state.differed):
                state.finding = dataclasses.replace(old, resolved=True)
            return
        is_latest = not state.differed or position >= state.differed.position
        is_over = state.agreed is not None and state.agreed.supersedes(outcome)
        if is_latest:
            state.differed = outcome
        resolved = is_over if is_latest or not old else old.resolved
        # The first difference shows the cause, and later ones only how it has spread.
        if not old or position <= state.shown or (old.resolved and not resolved):
            new = _describe(key, position[1], call, state.names, world_size, hosts)
            state.shown = position
            state.finding = dataclasses.replace(new, resolved=resolved)


def _describe(key: str, step: int, call: _Call, names: tuple[str, ...], size: int, hosts: Hosts) -> Finding:
    suspects = minority(call.sides, size)
    order = largest_first(call.sides)
    lines = [f"'{one_line(key)}' differs {where_it_differs(suspects, hosts)} at step {step}"]
    if len({side.value for side in order}) == len(order):
        lines.append(who_has_what(call.sides, lambda side: side.value))
    else:
        lines.append(who_has_what(call.sides, lambda s: f"{s.value} with fingerprint {s.digest[:3].hex()}"))
    if call.count < size:
        lines[-1] += f"; nothing from {size - call.count:,} of {size:,} ranks"
    usual = order[0].parts
    odd = order[1].parts
    if len(usual) == len(odd) == PART_BYTES * len(names):
        starts = range(0, len(usual), PART_BYTES)
        differ = [at for at in starts if usual[at : at + PART_BYTES] != odd[at : at + PART_BYTES]]
        if differ:
            first = one_line(names[differ[0] // PART_BYTES])
            lines.append(
                f"the first parameter that differs is {first} ({len(differ):,} of {len(names):,} do)"
            )
    lines.append(
        "look for a seed or checkpoint that differs, or an update that not every rank makes"
        if usual
        else "look at how each rank computes it, or broadcast it from one"
    )
    text = "\n  ".join(lines)
    return Finding(kind="mismatch", ranks=suspects, step=step, key=key, text=text, time=call.time)
