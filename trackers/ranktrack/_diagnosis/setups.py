"""Compares how the ranks were set up: their versions, commits and params."""

from __future__ import annotations

import dataclasses
import itertools
import operator
import re
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ranktrack._diagnosis.key_names import WORD
from ranktrack._diagnosis.votes import largest_first, minority, one_line, who_has_what
from ranktrack._diagnosis.wording import Hosts, ranks_on_hosts
from ranktrack._model.claims import ParamValues, Setting, Versions
from ranktrack._model.records import Finding
from ranktrack._model.secrets import MASK

PATIENCE = 30.0
"""After this many seconds, versions are compared without the ranks that have sent none."""
MAX_SETTINGS = 100_000
"""Of those that some rank has yet to log. Beyond it, the oldest are forgotten."""
MAX_FINDINGS = 20
_MOST_VALUES = 16  # a param with more is taken to differ by design
_MOST_BATCHES = 64

_OF_A_PLACE = re.compile(
    r"\b((?<!lora )rank|device|gpu|cuda|host\w*|node|ip|pid|port|stage|shard|is|main|master|verbos\w+)\b"
)
_MOMENT = re.compile(r"\d\d:\d\d:\d\d|20\d\d[-_.]?\d\d[-_.]?\d\d[ _T/-]?\d\d|\b1[6-9]\d{8}\b")
_OF_TRAINING = re.compile(
    r"\b(lr|learning|batch|decay|momentum|dropout|warmup|clip|accum\w*|hidden|layers)\b"
)
_OF_A_CHORE = re.compile(
    r"\b(log\w*|print|eval\w*|val\w*|test|save|sample|out\w*|work\w*|run|id|mode|level|wandb|report|tags?|seed)\b"
)
_BLANKS = frozenset(["null", "true", "false", "0", '""', "[]"])

Sides = Mapping[str, Sequence[int]]
"""The ranks that have each value."""


class _Difference(NamedTuple):
    name: str
    sides: Sides
    suspects: tuple[int, ...]


class VersionCheck:
    """Owns each rank's versions and, from one rank of each node, the commit."""

    def __init__(self) -> None:
        self._sides: dict[str, dict[str, list[int]]] = {}
        self._count = self._judged = 0
        self._last = 0.0
        self._findings: dict[str | None, Finding] = {}

    def add(self, rank: int, claim: Versions, now: float) -> None:
        self._count, self._last = self._count + 1, now
        for name, value in claim.values.items():
            self._sides.setdefault(name, {}).setdefault(value, []).append(rank)

    def take(self, world_size: int, hosts: Hosts, now: float, *, final: bool) -> list[Finding]:
        missing = max(0, world_size - self._count)
        if self._judged == self._count or (missing and not final and now - self._last < PATIENCE):
            return []
        self._judged, changed = self._count, []
        found = [
            _Difference(name, sides, minority(sides, sum(map(len, sides.values())) + missing))
            for name, sides in self._sides.items()
            if len(sides) > 1
        ]
        for key, what, cure in (
            ("versions", "the version of", "start every node from the same environment or image"),
            ("git_commit", "the code's", "check out the same commit on every node"),
        ):
            if alike := [each for each in found if (each.name == "git_commit") == (key == "git_commit")]:
                new = _describe(key, what, alike, cure, hosts)
                old = self._findings.get(key)
                new = self._findings[key] = dataclasses.replace(new, time=(old or new).time)
                changed += [new] * (new != old)
        return changed


class _Poll:
    """One setting. The ranks with the value that came first are only counted."""

    __slots__ = ("count", "first", "others")

    def __init__(self, first: str) -> None:
        self.first, self.count = first, 0
        self.others: dict[str, list[int]] = {}


class _Batch:
    """The ranks that have lately sent the same settings. They are counted together."""

    def __init__(self, polls: dict[Setting, _Poll]) -> None:
        self.polls, self.count = polls, 0
        self.in_order, self.firsts = list(polls.values()), [poll.first for poll in polls.values()]


class ParamCheck:
    """Owns the settings that some rank has yet to log. Each is judged once, when all ranks have.

    A rank's second value of a param is compared with the others' second, however late either comes.
    """

    def __init__(self) -> None:
        self._polls: OrderedDict[Setting, _Poll] = OrderedDict()
        self._batches: dict[bytes, _Batch] = {}
        self._counted: dict[Setting, _Poll] = {}
        self._findings: dict[str, tuple[Finding, set[str]]] = {}  # with the names that still differ

    def add(self, rank: int, claim: ParamValues) -> None:
        values = claim.values.split("\n")
        if (batch := self._batches.get(claim.settings)) is None:
            if len(self._batches) >= _MOST_BATCHES:
                self._count_batches()
            pairs = zip(claim.unpack_settings(), values, strict=True)
            polls = {
                setting: self._polls.get(setting) or self._polls.setdefault(setting, _Poll(value))
                for setting, value in pairs
            }
            batch = self._batches[claim.settings] = _Batch(polls)
        batch.count += 1
        for place in itertools.compress(itertools.count(), map(operator.ne, values, batch.firsts)):
            if len(others := batch.in_order[place].others) < _MOST_VALUES:
                others.setdefault(values[place], []).append(rank)

    def take(self, world_size: int, hosts: Hosts) -> list[Finding]:
        self._count_batches()
        counted, self._counted = self._counted, {}
        whole = [(setting, poll) for setting, poll in counted.items() if poll.count >= world_size > 1]
        by_suspects: dict[tuple[int, ...], list[_Difference]] = {}
        changed: dict[str, Finding] = {}
        for _, polls in itertools.groupby(
            sorted(whole, key=lambda item: item[0][1]), lambda item: item[0][1]
        ):
            agreed = set()
            for setting, poll in polls:
                self._polls.pop(setting, None)
                if not poll.others:
                    agreed.add(setting[0])
                elif difference := _unintended(setting[0], poll, world_size, hosts):
                    by_suspects.setdefault(difference.suspects, []).append(difference)
            while by_suspects:
                changed |= self._report(by_suspects.popitem()[1], hosts)
            changed |= self._resolve(agreed)
        return list(changed.values())

    def _count_batches(self) -> None:
        for batch in self._batches.values():
            self._counted |= batch.polls
            for poll in batch.in_order:
                poll.count += batch.count
        self._batches.clear()
        while len(self._polls) > MAX_SETTINGS:
            self._counted.pop(self._polls.popitem(last=False)[0], None)

    def _report(self, alike: list[_Difference], hosts: Hosts) -> dict[str, Finding]:
        """One finding for all params in which the same ranks differ, as after a wrong config file."""
        known = {name for _, names in self._findings.values() for name in names}
        if not (alike := [each for each in alike if each.name not in known]):
            return {}
        key = alike[0].name
        if key not in self._findings and len(self._findings) >= MAX_FINDINGS:
            return {}
        new = _describe(key, "the param", alike, "give every rank the same arguments and config files", hosts)
        old, names = self._findings.get(key, (new, set()))
        new = dataclasses.replace(new, time=old.time)
        self._findings[key] = new, names | {each.name for each in alike}
        return {key: new}

    def _resolve(self, agreed: set[str]) -> dict[str, Finding]:
        changed = {}
        for key, (finding, names) in self._findings.items():
            names -= agreed
            if not names and not finding.resolved:
                changed[key] = dataclasses.replace(finding, resolved=True)
                self._findings[key] = changed[key], names
        return changed


def _unintended(name: str, poll: _Poll, world_size: int, hosts: Hosts) -> _Difference | None:
    """None for what may well differ by design: a wrong name is worse than none."""
    words = " ".join(WORD.findall(name.rpartition(".")[2])).lower()
    if len(poll.others) >= _MOST_VALUES or _OF_A_PLACE.search(words):
        return None
    values = [poll.first, *poll.others]
    # What one rank has masked, another may not know to be a secret.
    if MASK in values or all(map(_MOMENT.search, values)):
        return None
    rest = set(range(world_size)).difference(*poll.others.values())
    sides = {poll.first: sorted(rest), **poll.others}
    suspects = minority(sides, world_size)
    if not 0 < len(suspects) <= max(1, world_size // 4):
        return None
    is_switch = not _BLANKS.isdisjoint(values) and not _OF_TRAINING.search(words)
    if (is_switch or _OF_A_CHORE.search(" ".join(WORD.findall(name)).lower())) and _sets_leaders_apart(
        suspects, hosts
    ):
        return None
    return _Difference(name, sides, suspects)


def _sets_leaders_apart(ranks: tuple[int, ...], hosts: Hosts) -> bool:
    """Whether one side is rank 0 alone, or the first rank of each node, which programs set up differently."""
    firsts = set({host: rank for rank, host in sorted(hosts.items(), reverse=True)}.values())
    # Nodes can share a host name, as containers do. Their first ranks are still evenly spaced.
    is_regular = ranks == (0,) or (len(ranks) > 1 and ranks == tuple(range(0, len(hosts), ranks[1])))
    return is_regular or set(ranks) in (firsts, hosts.keys() - firsts)


def _describe(key: str, what: str, alike: list[_Difference], cure: str, hosts: Hosts) -> Finding:
    name, sides, suspects = alike[0]
    who = f"on {ranks_on_hosts(suspects, hosts)}" if suspects else "between the ranks"
    lines = [
        f"{what} {one_line(name)} differs {who}",
        who_has_what([(value, sides[value]) for value in largest_first(sides)]),
    ]
    if more := [one_line(each.name) for each in alike[1:]]:
        lines.append(
            f"also different: {', '.join(more[:4])}" + f" and {len(more) - 4:,} more" * (len(more) > 4)
        )
    return Finding(
        kind="mismatch", ranks=suspects, key=key, text="\n  ".join([*lines, cure]), time=time.time()
    )
