"""Compares the ranks' versions and commits."""

from __future__ import annotations

import dataclasses
import itertools
import operator
import re
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ranktrack._diagnosis.rules.wording import Hosts, ranks_on_hosts, some_ranks
from ranktrack._model.evidence import ParamChange, ParamValues, Versions
from ranktrack._model.records import Finding
from ranktrack._model.secrets import MASK
from ranktrack._model.text import printable, words_of

VERSIONS_TIMEOUT = 30.0
"""After this many seconds, versions are compared without the ranks that have sent none."""


class VersionCheck:
    """Owns each rank's versions and, from one rank of each node, the commit."""

    def __init__(self) -> None:
        self._sides: dict[str, dict[str, list[int]]] = {}
        self._count = self._judged = 0
        self._last = 0.0
        self._findings: dict[str | None, Finding] = {}

    def add(self, rank: int, claim: Versions, now: float) -> None:
        self._count = self._count + 1
        self._last = now
        for name, value in claim.values.items():
            self._sides.setdefault(name, {}).setdefault(value, []).append(rank)

    def take(self, world_size: int, hosts: Hosts, now: float, *, final: bool) -> list[Finding]:
        missing = max(0, world_size - self._count)
        if self._judged == self._count or (missing and not final and now - self._last < VERSIONS_TIMEOUT):
            return []
        self._judged = self._count
        changed = []
        found = [
            Difference(name, sides, minority(sides, sum(map(len, sides.values())) + missing))
            for name, sides in self._sides.items()
            if len(sides) > 1
        ]
        for key, what, cure in (
            ("versions", "the version of", "start every node from the same environment or image"),
            ("git_commit", "the code's", "check out the same commit on every node"),
        ):
            alike = [each for each in found if (each.name == "git_commit") == (key == "git_commit")]
            if alike:
                new = mismatch(key, what, alike, cure, hosts)
                old = self._findings.get(key)
                new = self._findings[key] = dataclasses.replace(new, time=(old or new).time)
                changed += [new] * (new != old)
        return changed


# MERGED from params: Compares the ranks' params, except those that may differ by design.


MAX_SETTINGS = 100_000
"""Of those that some rank has yet to log. Beyond it, the oldest are forgotten."""
MAX_FINDINGS = 20
_MOST_VALUES = 16  # a param with more is taken to differ by design
_MOST_UNCOUNTED = 64

_PER_RANK_WORDS = re.compile(
    r"\b((?<!lora )rank|device|gpu|cuda|host\w*|node|ip|pid|port|stage|shard|is|main|master|verbos\w+)\b"
)
_TIMESTAMP = re.compile(r"\d\d:\d\d:\d\d|20\d\d[-_.]?\d\d[-_.]?\d\d[ _T/-]?\d\d|\b1[6-9]\d{8}\b")
_TRAINING_WORDS = re.compile(
    r"\b(lr|learning|batch|decay|momentum|dropout|warmup|clip|accum\w*|hidden|layers)\b"
)
_HOUSEKEEPING_WORDS = re.compile(
    r"\b(log\w*|print|eval\w*|val\w*|test|save|sample|out\w*|work\w*|run|id|mode|level|wandb|report|tags?|seed)\b"
)
_SWITCH_VALUES = frozenset(["null", "true", "false", "0", '""', "[]"])


class _Tally:
    """One setting. The ranks with the value that came first are only counted."""

    __slots__ = ("count", "first", "others")

    def __init__(self, first: str) -> None:
        self.first = first
        self.count = 0
        self.others: dict[str, list[int]] = {}


class _Senders:
    """The ranks that have lately sent the same settings. They are counted together."""

    def __init__(self, tallies: dict[ParamChange, _Tally]) -> None:
        self.tallies = tallies
        self.count = 0
        self.in_order = list(tallies.values())
        self.firsts = [tally.first for tally in tallies.values()]


class ParamCheck:
    """Owns the settings that some rank has yet to log. Each is judged once, when all ranks have.

    A rank's second value of a param is compared with the others' second, however late either comes.
    """

    def __init__(self) -> None:
        self._tallies: OrderedDict[ParamChange, _Tally] = OrderedDict()
        self._senders: dict[bytes, _Senders] = {}
        self._counted: dict[ParamChange, _Tally] = {}
        self._findings: dict[str, tuple[Finding, set[str]]] = {}  # with the names that still differ

    def add(self, rank: int, claim: ParamValues) -> None:
        values = claim.values.split("\n")
        senders = self._senders.get(claim.settings)
        if senders is None:
            if len(self._senders) >= _MOST_UNCOUNTED:
                self._count_senders()
            pairs = zip(claim.unpack_settings(), values, strict=True)
            tallies = {
                setting: self._tallies.get(setting) or self._tallies.setdefault(setting, _Tally(value))
                for setting, value in pairs
            }
            senders = self._senders[claim.settings] = _Senders(tallies)
        senders.count += 1
        for place in itertools.compress(itertools.count(), map(operator.ne, values, senders.firsts)):
            others = senders.in_order[place].others
            if len(others) < _MOST_VALUES:
                others.setdefault(values[place], []).append(rank)

    def take(self, world_size: int, hosts: Hosts) -> list[Finding]:
        self._count_senders()
        counted = self._counted
        self._counted = {}
        whole = [(setting, tally) for setting, tally in counted.items() if tally.count >= world_size > 1]
        by_suspects: dict[tuple[int, ...], list[Difference]] = {}
        changed: dict[str, Finding] = {}
        whole.sort(key=lambda item: item[0][1])  # every param's first value, then every second one, and so on
        for _, tallies in itertools.groupby(whole, lambda item: item[0][1]):
            agreed = set()
            for setting, tally in tallies:
                self._tallies.pop(setting, None)
                if not tally.others:
                    agreed.add(setting[0])
                elif difference := _unintended(setting[0], tally, world_size, hosts):
                    by_suspects.setdefault(difference.suspects, []).append(difference)
            while by_suspects:
                changed |= self._report(by_suspects.popitem()[1], hosts)
            changed |= self._resolve(agreed)
        return list(changed.values())

    def _count_senders(self) -> None:
        for senders in self._senders.values():
            self._counted |= senders.tallies
            for tally in senders.in_order:
                tally.count += senders.count
        self._senders.clear()
        while len(self._tallies) > MAX_SETTINGS:
            self._counted.pop(self._tallies.popitem(last=False)[0], None)

    def _report(self, alike: list[Difference], hosts: Hosts) -> dict[str, Finding]:
        """One finding for all params in which the same ranks differ, as after a wrong config file."""
        known = {name for _, names in self._findings.values() for name in names}
        alike = [each for each in alike if each.name not in known]
        if not alike:
            return {}
        key = alike[0].name
        if key not in self._findings and len(self._findings) >= MAX_FINDINGS:
            return {}
        new = mismatch(key, "the param", alike, "give every rank the same arguments and config files", hosts)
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


def _unintended(name: str, tally: _Tally, world_size: int, hosts: Hosts) -> Difference | None:
    """None for what may well differ by design: a wrong name is worse than none."""
    words = " ".join(words_of(name.rpartition(".")[2]))
    if len(tally.others) >= _MOST_VALUES or _PER_RANK_WORDS.search(words):
        return None
    values = [tally.first, *tally.others]
    # What one rank has masked, another may not know to be a secret.
    if MASK in values or all(map(_TIMESTAMP.search, values)):
        return None
    rest = set(range(world_size)).difference(*tally.others.values())
    sides = {tally.first: sorted(rest), **tally.others}
    suspects = minority(sides, world_size)
    if not 0 < len(suspects) <= max(1, world_size // 4):
        return None
    is_switch = not _SWITCH_VALUES.isdisjoint(values) and not _TRAINING_WORDS.search(words)
    is_housekeeping = _HOUSEKEEPING_WORDS.search(" ".join(words_of(name)))
    if (is_switch or is_housekeeping) and _sets_leaders_apart(suspects, hosts):
        return None
    return Difference(name, sides, suspects)


def _sets_leaders_apart(ranks: tuple[int, ...], hosts: Hosts) -> bool:
    """Whether one side is rank 0 alone, or the first rank of each node, which programs set up differently."""
    firsts = set({host: rank for rank, host in sorted(hosts.items(), reverse=True)}.values())
    # Nodes can share a host name, as containers do. Their first ranks are still evenly spaced.
    is_regular = ranks == (0,) or (len(ranks) > 1 and ranks == tuple(range(0, len(hosts), ranks[1])))
    return is_regular or set(ranks) in (firsts, hosts.keys() - firsts)


# MERGED from votes: Says who is in the minority, and words what each side has.


T = TypeVar("T")

_MOST_SIDES = 3


class Difference(NamedTuple):
    """In one version or param."""

    name: str
    sides: Mapping[str, Sequence[int]]
    """The ranks that have each value."""
    suspects: tuple[int, ...]


def minority(sides: Mapping[T, Sequence[int]], voters: int) -> tuple[int, ...]:
    """Nobody unless over half of the `voters` agree, so that those still to come cannot overturn it."""
    largest = max(sides.values(), key=len)
    if 2 * len(largest) <= voters:
        return ()
    return tuple(sorted(rank for ranks in sides.values() if ranks is not largest for rank in ranks))


def largest_first(sides: Mapping[T, Sequence[int]]) -> list[T]:
    return sorted(sides, key=lambda side: (-len(sides[side]), min(sides[side])))


def where_it_differs(suspects: Sequence[int], hosts: Hosts) -> str:
    return f"on {ranks_on_hosts(suspects, hosts)}" if suspects else "between the ranks"


def who_has_what(sides: Mapping[T, Sequence[int]], label: Callable[[T], str] = str) -> str:
    """As in "0.1 on ranks 0-2; 0.5 on rank 3"."""
    largest = largest_first(sides)[:_MOST_SIDES]
    shown = [f"{one_line(label(side), 120)} on {some_ranks(sides[side])}" for side in largest]
    if len(sides) > _MOST_SIDES:
        shown.append(f"and {len(sides) - _MOST_SIDES:,} more")
    return "; ".join(shown)


def mismatch(key: str, what: str, differences: Sequence[Difference], cure: str, hosts: Hosts) -> Finding:
    """It shows the first difference, and only names the others."""
    (name, sides, suspects), *others = differences
    lines = [f"{what} {one_line(name)} differs {where_it_differs(suspects, hosts)}", who_has_what(sides)]
    if others:
        names = ", ".join(one_line(other.name) for other in others[:4])
        lines.append(f"also different: {names}" + f" and {len(others) - 4:,} more" * (len(others) > 4))
    text = "\n  ".join([*lines, cure])
    return Finding(kind="mismatch", ranks=suspects, key=key, text=text, time=time.time())


def one_line(text: str, limit: int = 80) -> str:
    text = printable(text).replace("\n", "\\n")
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[-limit // 2 :]}"
