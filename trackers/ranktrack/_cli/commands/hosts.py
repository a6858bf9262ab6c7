"""`ranktrack hosts`: how often each host held a suspect, and which hosts a job should avoid."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
import statistics
import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from rich.text import Text

from ranktrack._cli.render import grid, terminal
from ranktrack._journal.read import summary
from ranktrack._journal.read.attempts import RunAttempt, skim_attempts
from ranktrack._model.records import TrackerError
from ranktrack._model.resources import GPU_FAULT
from ranktrack._runtime.warnings import say

_CHANCE = 1 / 4
"""Incidents that fall on ranks at random make some host a repeat offender at most this often."""
_CAN_BE_MACHINE = "cuda_error", "native_crash"
"""These are as often the code's, which is why a single incident blames no host."""
_SINFO_TIMEOUT = 10.0
_MOST_ROWS = 30


@dataclass
class Host:
    """One host's part in all attempts."""

    name: str
    attempts: int = 0
    reasons: Counter[str] = field(default_factory=Counter)
    """The incidents in which it held a suspect."""
    ranks: set[int] = field(default_factory=set)
    """The first of its suspects in each of those."""
    is_repeat_offender: bool = False

    @property
    def incidents(self) -> int:
        return self.reasons.total()


class _Incident(NamedTuple):
    rank: int
    sizes: Counter[str]
    """How many of the job's ranks each host had; or for a job on one host, how many such runs."""


def show_hosts(root: Path, *, exclude: bool, as_json: bool) -> None:
    attempts: list[RunAttempt] = []
    for folder, run in summary.load_all(root, skipped=say):
        try:
            attempts += skim_attempts(folder, run)
        except (TrackerError, FileNotFoundError) as error:
            say(str(error))
    hosts = count_hosts(attempts)
    if exclude:
        print(",".join(_slurm_names([host.name for host in hosts if host.is_repeat_offender])))
    elif as_json:
        terminal.print_json([_as_json(host) for host in hosts])
    else:
        _print_table(hosts)


def count_hosts(attempts: Iterable[RunAttempt]) -> list[Host]:
    """Returns every host that took part, the worst first."""
    hosts: dict[str, Host] = {}
    incidents = defaultdict(list)
    # A job on one host cannot tell that host from the program. Only other runs can, so it counts once.
    lone_runs: set[tuple[Path, str]] = set()
    lone_incidents: dict[tuple[Path, str], int] = {}
    for attempt in attempts:
        sizes = Counter(attempt.hosts.values())
        for name in {*sizes, *attempt.provenance.get("hosts", "").split(", ")} - {""}:
            hosts.setdefault(name, Host(name)).attempts += 1
        if len(sizes) == 1:
            lone_runs.add((attempt.folder, next(iter(sizes))))
        for name, (rank, reason) in _incidents(attempt).items():
            hosts[name].reasons[reason] += 1
            hosts[name].ranks.add(rank)
            if len(sizes) == 1:
                lone_incidents[attempt.folder, name] = rank
            elif sizes.total() == attempt.world_size:
                incidents[name].append(_Incident(rank, sizes))

    telling = {name: _unexplained_by_rank(own, name, hosts.values()) for name, own in incidents.items()}
    lone_sizes = Counter(name for _, name in lone_runs)
    for (_, name), rank in lone_incidents.items():
        telling.setdefault(name, []).append(_Incident(rank, lone_sizes))
    chances = defaultdict(list)
    for incident in itertools.chain(*telling.values()):
        total = incident.sizes.total()
        for name, size in incident.sizes.items():
            chances[name].append(size / total)
    for name, host in hosts.items():
        count = len(telling.get(name, ()))
        is_beyond_chance = count > 1 and _chance_of_at_least(count, chances[name]) * len(hosts) <= _CHANCE
        host.is_repeat_offender = len(hosts) > 1 and (is_beyond_chance or host.reasons[GPU_FAULT] > 1)
    return sorted(hosts.values(), key=lambda host: (not host.is_repeat_offender, -host.incidents, host.name))


def _incidents(attempt: RunAttempt) -> dict[str, tuple[int, str]]:
    """Returns a suspect and a reason for each host that had one. The most telling reason comes first."""
    signs = [
        (entry.ranks, GPU_FAULT)
        for entry in attempt.findings
        if (entry.what, entry.key) == ("resource", GPU_FAULT)
    ]
    cause = attempt.cause
    if cause and cause.may_be_machine:
        signs.append((cause.suspects, GPU_FAULT if cause.reason == "cuda_error" else cause.reason))
    elif cause and cause.reason in _CAN_BE_MACHINE and cause.restart_helps is not False:
        signs.append((cause.suspects, cause.reason))
    for entry in attempt.findings:
        is_hang = entry.what == "stall" and not (entry.resolved or attempt.follows_from_ending(entry))
        # A stall in a live attempt may yet turn out to be an evaluation.
        if (is_hang and cause) or (entry.what == "straggler" and entry.alerts):
            signs.append((entry.ranks, entry.what))
    found: dict[str, tuple[int, str]] = {}
    for ranks, reason in signs:
        for rank in sorted(ranks):
            if rank in attempt.hosts:
                found.setdefault(attempt.hosts[rank], (rank, reason))
    return found


def _unexplained_by_rank(incidents: list[_Incident], name: str, hosts: Iterable[Host]) -> list[_Incident]:
    """Keeps only one of the incidents at a host's commonest rank number, if a bug may follow that number.

    That is so if it has been a suspect on another host too, and for rank 0, which has duties of its own.
    """
    commonest = statistics.mode(incident.rank for incident in incidents)
    if commonest != 0 and not any(commonest in host.ranks for host in hosts if host.name != name):
        return incidents
    first = next(incident for incident in incidents if incident.rank == commonest)
    return [first, *(incident for incident in incidents if incident.rank != commonest)]


def _chance_of_at_least(count: int, chances: Sequence[float]) -> float:
    """Returns the probability that at least so many of some independent events happen."""
    exactly = [1.0] + [0.0] * (count - 1)
    for chance in chances:
        exactly = [
            now * (1 - chance) + fewer * chance for now, fewer in zip(exactly, [0.0, *exactly], strict=False)
        ]
    return round(1 - math.fsum(exactly), 12)


def _slurm_names(hosts: Sequence[str]) -> list[str]:
    """Returns the hosts' nodes, as far as Slurm knows them, since sbatch refuses a list with any other name.

    Where Slurm cannot be asked, these are the hosts' names without their domain.
    """
    short = [host.partition(".")[0] for host in hosts]
    nodes = defaultdict(set)
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if hosts:
            command = "sinfo", "--all", "--noheader", "--Node", "--format=%N %n"
            listed = subprocess.run(
                command, capture_output=True, text=True, timeout=_SINFO_TIMEOUT, check=True
            )
            for names in map(str.split, listed.stdout.splitlines()):
                for name in names:
                    nodes[name.partition(".")[0]].add(names[0])
    if not nodes:
        return sorted({name for name in short if re.fullmatch(r"[\w-]+", name)})
    return sorted({node for name in short for node in nodes[name]})


def _as_json(host: Host) -> dict[str, object]:
    return {
        "host": host.name,
        "attempts": host.attempts,
        "incidents": host.incidents,
        "reasons": dict(host.reasons),
        "ranks": sorted(host.ranks),
        "is_repeat_offender": host.is_repeat_offender,
    }


def _print_table(hosts: Sequence[Host]) -> None:
    shown = [host for position, host in enumerate(hosts) if host.incidents or position < _MOST_ROWS]
    rows = [[Text(heading, "bold") for heading in ("HOST", "INCIDENTS", "ATTEMPTS", "REASONS")]]
    for host in shown:
        reasons = ", ".join(f"{count} {reason}" for reason, count in host.reasons.most_common())
        about = Text(f"repeat offender: {reasons}", "bold red") if host.is_repeat_offender else Text(reasons)
        rows.append([terminal.line(host.name), Text(str(host.incidents)), Text(str(host.attempts)), about])
    widths = grid.natural_widths(rows)
    lines = [grid.aligned(row, widths, [1, 2]) for row in rows] if hosts else [Text("no runs", "dim")]
    if len(shown) < len(hosts):
        lines.append(Text(f"and {len(hosts) - len(shown):,} more with no incident: --json has all", "dim"))
    terminal.console().print(Text("\n").join(lines), soft_wrap=True)
