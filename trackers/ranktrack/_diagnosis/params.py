"""Compares the ranks' params, except those that may differ by design."""

from __future__ import annotations

import dataclasses
import itertools
import operator
import re
from collections import OrderedDict

from ranktrack._diagnosis.votes import Difference, minority, mismatch
from ranktrack._diagnosis.wording import Hosts
from ranktrack._model.claims import ParamValues, Setting
from ranktrack._model.records import Finding
from ranktrack._model.secrets import MASK
from ranktrack._model.text import words_of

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
        self.first, self.count = first, 0
        self.others: dict[str, list[int]] = {}


class _Senders:
    """The ranks that have lately sent the same settings. They are counted together."""

    def __init__(self, tallies: dict[Setting, _Tally]) -> None:
        self.tallies, self.count = tallies, 0
        self.in_order, self.firsts = list(tallies.values()), [tally.first for tally in tallies.values()]


class ParamCheck:
    """Owns the settings that some rank has yet to log. Each is judged once, when all ranks have.

    A rank's second value of a param is compared with the others' second, however late either comes.
    """

    def __init__(self) -> None:
        self._tallies: OrderedDict[Setting, _Tally] = OrderedDict()
        self._senders: dict[bytes, _Senders] = {}
        self._counted: dict[Setting, _Tally] = {}
        self._findings: dict[str, tuple[Finding, set[str]]] = {}  # with the names that still differ

    def add(self, rank: int, claim: ParamValues) -> None:
        values = claim.values.split("\n")
        if (senders := self._senders.get(claim.settings)) is None:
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
            if len(others := senders.in_order[place].others) < _MOST_VALUES:
                others.setdefault(values[place], []).append(rank)

    def take(self, world_size: int, hosts: Hosts) -> list[Finding]:
        self._count_senders()
        counted, self._counted = self._counted, {}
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
        if not (alike := [each for each in alike if each.name not in known]):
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
