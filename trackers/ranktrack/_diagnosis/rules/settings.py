"""Compares what the ranks were started with: their versions, their commits and their params.

Each comparison is a vote. The ranks with one value are a *side*, and if one side has over half of the ranks,
the rest are the suspects. The functions at the end count and describe such votes, also for `check_same`.
"""

from __future__ import annotations

import dataclasses
import itertools
import operator
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ranktrack._diagnosis.rules.base import Hosts, JobState
from ranktrack._diagnosis.rules.wording import one_line, paragraph, ranks_on_hosts, some_ranks
from ranktrack._model.evidence import ParamChange, ParamValues, Versions
from ranktrack._model.records import Finding
from ranktrack._model.secrets import MASK
from ranktrack._model.text import words_of

T = TypeVar("T")

VERSIONS_TIMEOUT = 30.0
"""After this many seconds, versions are compared without the ranks that have sent none."""
_MOST_OPEN_VOTES = 100_000
"""This bounds the memory for params that some rank never logs. Beyond it, the oldest are forgotten."""
_MOST_PARAM_FINDINGS = 20
"""Further findings about params would tell a reader nothing new."""
_MOST_VALUES = 16
"""A param with more values than this is taken to differ by design."""
_MOST_SENDER_GROUPS = 64
"""The groups of senders are counted early when there are this many, which bounds their memory."""
_MOST_SIDES = 3
_MOST_OTHER_NAMES = 4
"""A finding shows so many sides of one difference, and names so many other differences."""

# These patterns match the words of a param's name, or its value.
_PER_RANK_WORDS = re.compile(
    r"\b((?<!lora )rank|device|gpu|cuda|host\w*|node|ip|pid|port|stage|shard|is|main|master|verbos\w+"
    r"|local|offset|samples|examples|batches)\b"
)
_TRAINING_WORDS = re.compile(
    r"\b(lr|learning|batch|decay|momentum|betas?|dropout|warmup|clip|accum\w*|optimizer|precision)\b"
)
_ROLE_WORDS = re.compile(r"\b(role|job type|stage|(pp|pipe|pipeline)( model)?( parallel)? rank)\b")
_ROLES = re.compile(
    r"\b(train(er|ing)?|eval(uat\w+)?|rollout|actor|learner|critic|teacher|generator|inference|server)\b"
)
_HOUSEKEEPING_WORDS = re.compile(
    r"\b(log(?!it)\w*|print|eval\w*|val(?!ue)\w*"
    r"|test|save|sample|out\w*|work\w*|run|id|mode|level|wandb|report|tags?)\b"
)
_TIMESTAMP = re.compile(r"\d\d:\d\d:\d\d|20\d\d[-_.]?\d\d[-_.]?\d\d[ _T/-]?\d\d|\b1[6-9]\d{8}\b")
_SWITCH_VALUES = frozenset(["null", "true", "false", "0", '""', "[]"])


class _Difference(NamedTuple):
    """One version or param in which the ranks differ."""

    name: str
    sides: Mapping[str, Sequence[int]]
    suspects: tuple[int, ...]


class VersionCheck:
    """Owns each rank's versions and, from one rank of each node, the commit."""

    def __init__(self) -> None:
        self._versions: dict[str, dict[int, str]] = {}
        """For each package, this has each rank's version."""
        self._senders: set[int] = set()
        self._unjudged: set[str] = set()
        self._differences: dict[str, _Difference] = {}
        self._last_received_at = 0.0
        self._findings: dict[str, Finding] = {}

    def add(self, rank: int, report: Versions, now: float) -> None:
        self._senders.add(rank)
        self._last_received_at = now
        self._unjudged.update(report.values)
        for name, value in report.values.items():
            self._versions.setdefault(name, {})[rank] = value

    def check(self, job: JobState) -> list[Finding]:
        """Returns at most two new or changed findings: one for all versions, and one for the commit."""
        is_overdue = job.is_final or job.now - self._last_received_at >= VERSIONS_TIMEOUT
        unjudged_count = len(self._unjudged)
        for name in list(self._unjudged):
            versions = self._versions[name]
            # A rank's first report has the commit if it ever will. It may import a package at any time.
            missing = max(0, job.world_size - len(self._senders if name == "git_commit" else versions))
            if is_overdue or not missing:
                self._unjudged.remove(name)
                sides: dict[str, list[int]] = {}
                for rank, version in versions.items():
                    sides.setdefault(version, []).append(rank)
                if len(sides) > 1:
                    suspects = minority(sides, len(versions) + missing)
                    self._differences[name] = _Difference(name, sides, suspects)
        if len(self._unjudged) == unjudged_count:
            return []

        differences = [self._differences[name] for name in self._versions if name in self._differences]
        of_versions = [difference for difference in differences if difference.name != "git_commit"]
        of_commit = [difference for difference in differences if difference.name == "git_commit"]
        changed = []
        for key, what, some, cure in (
            (
                "versions",
                "the version of",
                of_versions,
                "start every node from the same environment or image",
            ),
            ("git_commit", "the code's", of_commit, "check out the same commit on every node"),
        ):
            if some:
                old = self._findings.get(key)
                new = _mismatch(key, what, some, cure, job.hosts, old.time if old else job.wall_time)
                self._findings[key] = new
                if new != old:
                    changed.append(new)
        return changed


class _Vote:
    """The ranks' values for one change of a param.

    The ranks that have the first value to arrive are only counted, so that agreement costs no memory.
    """

    __slots__ = ("count", "first_value", "others")

    def __init__(self, first_value: str) -> None:
        self.first_value = first_value
        self.count = 0
        self.others: dict[str, list[int]] = {}


class _SenderGroup:
    """The ranks that have lately sent the same list of changes.

    They are added to each vote's count all at once, so a rank that agrees costs one comparison of strings
    for each param, and no Python loop.
    """

    def __init__(self, votes: dict[ParamChange, _Vote]) -> None:
        self.votes = votes
        self.votes_in_order = list(votes.values())
        self.first_values = [vote.first_value for vote in votes.values()]
        self.count = 0


class ParamCheck:
    """Owns the votes on the params that some rank has yet to log. Each is judged once, when all ranks have.

    A rank's second value of a param is compared with the others' second, however late either comes.
    """

    def __init__(self) -> None:
        self._votes: OrderedDict[ParamChange, _Vote] = OrderedDict()
        self._groups: dict[bytes, _SenderGroup] = {}
        self._newly_counted: dict[ParamChange, _Vote] = {}
        self._findings: dict[str, Finding] = {}
        self._still_different: dict[str, set[str]] = {}
        """For the key of each finding, this names its params that the ranks do not yet agree on."""
        self._roles: dict[str, list[set[int]]] = {}
        """For each param that gives the ranks different jobs, this has the ranks with each job."""

    def add(self, rank: int, report: ParamValues) -> None:
        values = report.values.split("\n")
        group = self._groups.get(report.changes) or self._new_group(report, values)
        group.count += 1
        differs = map(operator.ne, values, group.first_values)
        for index in itertools.compress(itertools.count(), differs):
            others = group.votes_in_order[index].others
            if len(others) < _MOST_VALUES:
                others.setdefault(values[index], []).append(rank)

    def check(self, job: JobState) -> list[Finding]:
        """Judges the votes that have become complete, and returns the new or changed findings."""
        self._count_groups()
        # Every param's first value is judged, then every second one, and so on.
        by_change_count: dict[int, dict[str, _Vote]] = {}
        for change, vote in self._newly_counted.items():
            if vote.count >= job.world_size > 1:
                name, change_count = change
                by_change_count.setdefault(change_count, {})[name] = vote
                self._votes.pop(change, None)
                if vote.others and _tells_roles(name, vote):
                    self._roles[name] = [set(ranks) for ranks in _sides(vote, job.world_size).values()]
        self._newly_counted = {}

        changed: dict[str, Finding] = {}
        for _, votes in sorted(by_change_count.items()):
            agreed = set()
            by_suspects: dict[tuple[int, ...], list[_Difference]] = {}
            for name, vote in votes.items():
                if not vote.others:
                    agreed.add(name)
                    continue
                difference = _unintended_difference(name, vote, job)
                if difference and not self._have_other_job(difference):
                    by_suspects.setdefault(difference.suspects, []).append(difference)
            for differences in reversed(by_suspects.values()):
                changed |= self._report(differences, job)
            changed |= self._resolve(agreed)
        return list(changed.values())

    def _have_other_job(self, difference: _Difference) -> bool:
        """Returns whether the odd ranks are a pipeline's stage, an evaluator or the like.

        Either a param such as `role` sets just them apart, or they lack a setting that training needs.
        """
        usual = difference.sides[largest_first(difference.sides)[0]]
        odd = {rank for ranks in difference.sides.values() if ranks is not usual for rank in ranks}
        for jobs in self._roles.values():
            if all(ranks <= odd or ranks.isdisjoint(odd) for ranks in jobs):
                return True
        return any(
            vote.count == len(usual) and _is_for_training(name) for (name, _), vote in self._votes.items()
        )

    def _new_group(self, report: ParamValues, values: Sequence[str]) -> _SenderGroup:
        if len(self._groups) >= _MOST_SENDER_GROUPS:
            self._count_groups()
        votes = {}
        for change, value in zip(report.unpack_changes(), values, strict=True):
            if change not in self._votes:
                self._votes[change] = _Vote(value)
            votes[change] = self._votes[change]
        self._groups[report.changes] = _SenderGroup(votes)
        return self._groups[report.changes]

    def _count_groups(self) -> None:
        for group in self._groups.values():
            self._newly_counted |= group.votes
            for vote in group.votes_in_order:
                vote.count += group.count
        self._groups.clear()
        while len(self._votes) > _MOST_OPEN_VOTES:
            oldest, _ = self._votes.popitem(last=False)
            self._newly_counted.pop(oldest, None)

    def _report(self, differences: list[_Difference], job: JobState) -> dict[str, Finding]:
        """Makes one finding for all params in which the same ranks differ, as after a wrong config file."""
        known = {name for names in self._still_different.values() for name in names}
        differences = [difference for difference in differences if difference.name not in known]
        if not differences:
            return {}
        key = differences[0].name
        old = self._findings.get(key)
        if not old and len(self._findings) >= _MOST_PARAM_FINDINGS:
            return {}
        cure = "give every rank the same arguments and config files"
        began = old.time if old else job.wall_time
        self._findings[key] = _mismatch(key, "the param", differences, cure, job.hosts, began)
        self._still_different.setdefault(key, set()).update(difference.name for difference in differences)
        return {key: self._findings[key]}

    def _resolve(self, agreed: set[str]) -> dict[str, Finding]:
        changed = {}
        for key, names in self._still_different.items():
            names -= agreed
            if not names and not self._findings[key].resolved:
                self._findings[key] = dataclasses.replace(self._findings[key], resolved=True)
                changed[key] = self._findings[key]
        return changed


def _unintended_difference(name: str, vote: _Vote, job: JobState) -> _Difference | None:
    """Returns the difference unless it may well be by design, since a wrong accusation is worse than none.

    It takes one rank, or at most a quarter of them, to be a suspect. Two more even sides are reported
    without suspects, and only for a setting of the training. Timestamps, secrets and names such as `rank` or
    `device` may always differ. On rank 0, or on each node's first rank, so may switches, seeds, blank values,
    and the settings for logging, evaluating and saving. Those settings may differ on the last rank too.
    """
    if len(vote.others) >= _MOST_VALUES or _PER_RANK_WORDS.search(_last_words(name)):
        return None
    values = [vote.first_value, *vote.others]
    # What one rank has masked, another may not know to be a secret.
    if MASK in values or all(map(_TIMESTAMP.search, values)):
        return None
    sides = _sides(vote, job.world_size)
    suspects = minority(sides, job.world_size)
    if not 0 < len(suspects) <= max(1, job.world_size // 4):
        return _Difference(name, sides, ()) if len(sides) == 2 and _is_for_training(name) else None
    words = " ".join(words_of(name))
    is_housekeeping = _HOUSEKEEPING_WORDS.search(words)
    is_switch = not _SWITCH_VALUES.isdisjoint(values) and not _is_for_training(name)
    if (is_switch or is_housekeeping or "seed" in words) and _sets_leaders_apart(suspects, job.hosts):
        return None
    if is_housekeeping and suspects == (job.world_size - 1,):
        return None
    return _Difference(name, sides, suspects)


def _sides(vote: _Vote, world_size: int) -> dict[str, list[int]]:
    with_first_value = set(range(world_size)).difference(*vote.others.values())
    return {vote.first_value: sorted(with_first_value), **vote.others}


def _last_words(name: str) -> str:
    """Returns the words of a param's name, without those of its sections."""
    return " ".join(words_of(name.rpartition(".")[2]))


def _is_for_training(name: str) -> bool:
    is_housekeeping = _HOUSEKEEPING_WORDS.search(" ".join(words_of(name)))
    return bool(_TRAINING_WORDS.search(_last_words(name))) and not is_housekeeping


def _tells_roles(name: str, vote: _Vote) -> bool:
    """Returns whether a param says what a rank is for, as `stage`, `is_evaluator` and `mode="eval"` do."""
    words = _last_words(name)
    if _ROLE_WORDS.search(words) or _ROLES.fullmatch(words.removeprefix("is ")):
        return True
    return all(_ROLES.fullmatch(value.strip('"').lower()) for value in [vote.first_value, *vote.others])


def _sets_leaders_apart(ranks: tuple[int, ...], hosts: Hosts) -> bool:
    """Returns whether one side is rank 0 alone or each node's first rank, which programs treat specially."""
    leaders = set({host: rank for rank, host in sorted(hosts.items(), reverse=True)}.values())
    # Nodes can share a host name, as containers do. Their first ranks are still evenly spaced.
    are_evenly_spaced = len(ranks) > 1 and ranks == tuple(range(0, len(hosts), ranks[1]))
    return ranks == (0,) or are_evenly_spaced or set(ranks) in (leaders, hosts.keys() - leaders)


def _mismatch(
    key: str, what: str, differences: Sequence[_Difference], cure: str, hosts: Hosts, began: float
) -> Finding:
    """Makes a finding that shows the first difference, and only names the others."""
    first, *others = differences
    also = ""
    if others:
        also = "also different: " + ", ".join(one_line(other.name) for other in others[:_MOST_OTHER_NAMES])
    if len(others) > _MOST_OTHER_NAMES:
        also += f" and {len(others) - _MOST_OTHER_NAMES:,} more"
    headline = f"{what} {one_line(first.name)} differs {where_it_differs(first.suspects, hosts)}"
    text = paragraph(headline, who_has_what(first.sides), also, cure)
    return Finding(kind="mismatch", ranks=first.suspects, key=key, text=text, time=began)


def minority(sides: Mapping[T, Sequence[int]], voters: int) -> tuple[int, ...]:
    """Returns the ranks outside the largest side.

    There are none unless that side has over half of the `voters`, so that late ranks cannot overturn it.
    """
    largest = max(sides.values(), key=len)
    if 2 * len(largest) <= voters:
        return ()
    return tuple(sorted(rank for ranks in sides.values() if ranks is not largest for rank in ranks))


def largest_first(sides: Mapping[T, Sequence[int]]) -> list[T]:
    return sorted(sides, key=lambda side: (-len(sides[side]), min(sides[side])))


def where_it_differs(suspects: Sequence[int], hosts: Hosts) -> str:
    return f"on {ranks_on_hosts(suspects, hosts)}" if suspects else "between the ranks"


def who_has_what(sides: Mapping[T, Sequence[int]], label: Callable[[T], str] = str) -> str:
    """Returns a phrase such as "0.1 on ranks 0-2; 0.5 on rank 3"."""
    largest = largest_first(sides)[:_MOST_SIDES]
    shown = [f"{one_line(label(side), 120)} on {some_ranks(sides[side])}" for side in largest]
    if len(sides) > _MOST_SIDES:
        shown.append(f"and {len(sides) - _MOST_SIDES:,} more")
    return "; ".join(shown)
