"""Finds memory or a disk that will run out, and GPUs that are lost or report errors.

Each rank judges its own readings, by the rule in `_model/growth.py`. This file makes one finding for each
resource of all that the ranks report, so a file system that many nodes share has only one.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ranktrack._diagnosis.rules.base import FindingUpdate, Hosts, JobState, Rule
from ranktrack._diagnosis.rules.wording import paragraph, ranks_on_hosts, some_ranks
from ranktrack._model.records import Finding
from ranktrack._model.resources import GPU_FAULT, Gauge, GpuFault, Shortage, Usage, period

_QUIET_SECONDS = 600.0
"""A shortage that comes back within this time is still the same finding."""
_MOST_FAULTS = 4
_ADVICE = {
    "host_memory": "look for a list or cache that keeps growing, also in the loader's workers",
    "address_space": "look for a list, cache or mapping that keeps growing",
    "gpu_memory": "look for tensors that are kept, such as losses with their graphs",
    "shared_memory": "look for batches of the loader that are kept",
}


class _Report(NamedTuple):
    gauge: Gauge
    shortage: Shortage


@dataclasses.dataclass
class _Warning:
    """What is known of one resource's shortage."""

    began: float
    reports: dict[int, _Report] = dataclasses.field(default_factory=dict)
    changed: float = 0.0
    has_news: bool = False
    told: FindingUpdate | None = None
    told_left: float = math.inf
    named: set[int] = dataclasses.field(default_factory=set)


class ResourceRule(Rule):
    subscribes_to = (Usage,)
    reads_states = False

    def __init__(self) -> None:
        self._warnings: dict[str, _Warning] = {}
        self._gpu_of: dict[int, str] = {}
        self._faults: dict[int, tuple[GpuFault, ...]] = {}
        self._has_gpu_news = False
        self._told_faults = ""

    def add(self, rank: int, message: Usage, now: float) -> None:
        for gauge in message.gauges:
            warning = self._warnings.get(gauge.key)
            if gauge.shortage:
                warning = warning or self._warnings.setdefault(gauge.key, _Warning(began=now))
                warning.reports[rank] = _Report(gauge, gauge.shortage)
            elif not (warning and warning.reports.pop(rank, None)):
                continue
            warning.changed = now
            warning.has_news = True
        if message.gpu and message.gpu != self._gpu_of.get(rank):
            self._gpu_of[rank] = message.gpu
            self._has_gpu_news = True
        if message.faults != self._faults.get(rank, ()):
            self._faults[rank] = message.faults
            self._has_gpu_news = True

    def check(self, job: JobState) -> Iterator[Finding | FindingUpdate]:
        if self._has_gpu_news and self._faults:
            self._has_gpu_news = False
            yield from self._check_gpus(job)
        for key, warning in list(self._warnings.items()):
            # The first rank to report may not be the one that grows.
            if warning.has_news and (job.is_final or job.now >= warning.began + job.message_delay):
                warning.has_news = False
                yield from _tell(key, warning, job)
            elif not warning.reports and job.now > warning.changed + _QUIET_SECONDS:
                del self._warnings[key]

    def _check_gpus(self, job: JobState) -> Iterator[Finding]:
        faults: dict[tuple[str | None, str], dict[str, int]] = defaultdict(dict)
        for rank, reported in self._faults.items():
            for fault in reported:
                faults[job.hosts.get(rank), fault.uuid][fault.text] = fault.index
        users = defaultdict(list)
        for rank, uuid in self._gpu_of.items():
            if (job.hosts.get(rank), uuid) in faults:
                users[job.hosts.get(rank), uuid].append(rank)
        lines = [
            f"GPU {min(faults[gpu].values())} of {ranks_on_hosts(ranks, job.hosts)} "
            + ", and ".join(list(faults[gpu])[:_MOST_FAULTS])
            for gpu, ranks in users.items()
        ]
        if not lines:
            return
        more = f"{len(lines):,} GPUs have faults in all" if len(lines) > _MOST_FAULTS else ""
        text = paragraph(*lines[:_MOST_FAULTS], more, "see `nvidia-smi -q` and `dmesg` on that host")
        if text != self._told_faults:
            self._told_faults = text
            suspects = tuple(sorted(rank for ranks in users.values() for rank in ranks))
            yield Finding(kind="resource", key=GPU_FAULT, ranks=suspects, text=text, time=job.wall_time)


def _tell(key: str, warning: _Warning, job: JobState) -> Iterator[FindingUpdate]:
    """Gives the finding when it is new or over, has a new suspect, or has only half as much time left."""
    told = warning.told
    is_open = told is not None and not told.finding.resolved
    if not warning.reports:
        if told and is_open:
            warning.told = told.as_resolved("it has stopped growing at that pace")
            yield warning.told
        return
    suspects = _growers(warning.reports, job.hosts)
    rank = min(suspects or warning.reports, key=lambda rank: warning.reports[rank].shortage.seconds_left)
    shortage = warning.reports[rank].shortage
    if is_open and warning.named.issuperset(suspects) and shortage.seconds_left >= warning.told_left / 2:
        return
    if is_open and warning.named and not suspects:  # A suspect that is ending may be the last to report.
        return
    warning.named.update(suspects)
    warning.told_left = shortage.seconds_left
    finding = Finding(
        kind="resource",
        key=key,
        ranks=tuple(suspects),
        text=_describe(rank, suspects, warning.reports, job),
        time=told.finding.time if told else job.wall_time,
    )
    identity = "resource", key, warning.began
    began = told.began if told else job.wall_time - shortage.rise.seconds
    warning.told = FindingUpdate(finding, identity, identity, alerts=not told, began=began)
    yield warning.told


def _growers(reports: Mapping[int, _Report], hosts: Hosts) -> list[int]:
    """Returns the ranks that grow most, wherever they account for at least half of the growth."""
    pools: dict[str | None, dict[int, float]] = defaultdict(dict)
    kind = next(iter(reports.values())).gauge.kind
    for rank, report in reports.items():
        pools[None if kind == "disk" else hosts.get(rank)][rank] = report.shortage.share
    growers: list[int] = []
    for shares in pools.values():
        most = max(shares.values())
        largest = {rank: share for rank, share in shares.items() if share >= most / 4}
        total = sum(largest.values())
        # Ranks that have the same file open all count it, whichever of them writes.
        is_counted_twice = kind in ("disk", "shared_memory") and total > 1.5
        if total >= 0.5 and not is_counted_twice:
            growers += largest
    return sorted(growers)


def _describe(rank: int, suspects: list[int], reports: Mapping[int, _Report], job: JobState) -> str:
    """Tells of the most urgent report, which is that of `rank`."""
    gauge, shortage = reports[rank]
    rise = shortage.rise
    if not suspects:
        who = "no rank was seen to account for it, so it may be another program's doing"
        if gauge.kind in ("disk", "inodes"):
            who = "the files that the ranks keep open do not account for it"
    elif len(suspects) == job.world_size > 1:
        who = "all ranks grow"
    else:
        who = f"{ranks_on_hosts(suspects, job.hosts)} {'grows' if len(suspects) == 1 else 'grow'}"
    hosts = {job.hosts.get(rank) for rank in reports}
    holds = f"{some_ranks([rank])} holds {gauge.amount(gauge.own)}"
    return paragraph(
        f"{gauge.name} will run out in about {period(shortage.seconds_left)} at the present pace: {who}",
        f"{job.hosts.get(rank) or 'its host'} has {gauge.amount(gauge.used)} of {gauge.amount(gauge.limit)} "
        f"in use, after growing by {gauge.amount(rise.amount)} in {period(rise.seconds)}",
        f"{holds}, and {min(shortage.share, 1):.0%} of the growth is its own" if suspects else "",
        f"{len(hosts):,} hosts report this" if len(hosts) > 1 else "",
        _ADVICE.get(gauge.kind, "delete what is no longer needed there, such as old checkpoints"),
    )
