"""Compares the ranks' calls of `check_same`."""

from __future__ import annotations

import dataclasses
import math
from array import array
from collections import OrderedDict
from typing import NamedTuple

from ranktrack._diagnosis.votes import largest_first, minority, one_line, where_it_differs, who_has_what
from ranktrack._diagnosis.wording import Hosts
from ranktrack._model.claims import PART_BYTES, Fingerprint, Position
from ranktrack._model.records import Finding

PATIENCE = 10.0
"""After this many seconds a call is judged without the ranks that have not made it, and again if they do."""
MAX_BYTES = 32 << 20
"""When the calls that some rank has yet to make take more, the oldest are forgotten."""
MAX_KEYS = 10_000
_CALL_BYTES, _SIDE_BYTES, _RANK_BYTES = 600, 400, 4


class _Side(NamedTuple):
    value: str
    digest: bytes
    parts: bytes


class _Call:
    """What each rank had in one call."""

    def __init__(self, arrived: float) -> None:
        self.sides: dict[_Side, array[int]] = {}
        self.arrived, self.count, self.size = arrived, 0, 0
        self.time = math.inf  # when the first rank made it


class _Outcome(NamedTuple):
    position: Position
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
    shown: Position = (0, 0, 0)
    """The call that the finding describes."""
    differed: _Outcome | None = None
    """The latest call that differed."""
    agreed: _Outcome | None = None
    """The latest call that all ranks made alike."""


class Sameness:
    """Owns the calls that some rank has yet to make, and one finding for each key."""

    def __init__(self) -> None:
        self._keys: dict[str, _Key] = {}
        self._calls: OrderedDict[tuple[str, Position], _Call] = OrderedDict()
        self._unjudged: dict[tuple[str, Position], _Call] = {}
        self.size = 0
        """About how many bytes the calls take."""

    def add(self, rank: int, claim: Fingerprint, now: float) -> None:
        if claim.key not in self._keys:
            if len(self._keys) >= MAX_KEYS:
                return
            self._keys[claim.key] = _Key()
        if claim.names:
            self._keys[claim.key].names = claim.names
        which, side = (claim.key, claim.position), _Side(claim.value, claim.digest, claim.parts)
        size = _RANK_BYTES
        if (call := self._calls.get(which)) is None:
            call = self._calls[which] = _Call(now)
            size += _CALL_BYTES
        if (ranks := call.sides.get(side)) is None:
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
            if final or call.count >= world_size > 1 or now - call.arrived >= PATIENCE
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

    def _judge(self, key: str, position: Position, call: _Call, world_size: int, hosts: Hosts) -> None:
        state, is_whole = self._keys[key], call.count >= world_size
        took_part = None if is_whole else frozenset(rank for ranks in call.sides.values() for rank in ranks)
        outcome, old = _Outcome(position, took_part), state.finding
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
    suspects, order = minority(call.sides, size), largest_first(call.sides)
    lines = [f"'{one_line(key)}' differs {where_it_differs(suspects, hosts)} at step {step}"]
    if len({side.value for side in order}) == len(order):
        lines.append(who_has_what(call.sides, lambda side: side.value))
    else:
        lines.append(who_has_what(call.sides, lambda s: f"{s.value} with fingerprint {s.digest[:3].hex()}"))
    if call.count < size:
        lines[-1] += f"; nothing from {size - call.count:,} of {size:,} ranks"
    usual, odd = order[0].parts, order[1].parts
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
