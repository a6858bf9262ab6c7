"""How much of its memory and CPUs a job uses, where Slurm or a container gives it a part of a node."""

from __future__ import annotations

import math
import statistics
import time
from pathlib import Path

import psutil


class Usage:
    """Reads the process's control groups, of version 1 or 2. What they do not limit is the whole node's.

    Only the sampler's thread calls it.
    """

    def __init__(self, proc: Path = Path("/proc/self")) -> None:
        self._groups = {name: _groups(proc, name) for name in ("memory", "cpu", "cpuacct", "cpuset")}
        self._last = time.monotonic(), self._quota()[1]
        psutil.cpu_percent(percpu=True)  # the next call gives the load since this one

    def sample(self) -> dict[str, float]:
        """The CPU load is that since the last sample."""
        return {"cpu_percent": self._cpu_percent(), "memory_percent": self._memory_percent()}

    def _memory_percent(self) -> float:
        node = psutil.virtual_memory()
        limit, percent = float(node.total), float(node.percent)
        # From the outside in, so that of equal limits the job's counts and not one task's.
        for group in self._groups["memory"].values():
            own_limit = _number(group / "memory.max") or _number(group / "memory.limit_in_bytes")
            if 0 < own_limit < limit:
                used = _number(group / "memory.current") or _number(group / "memory.usage_in_bytes")
                # Reading a data set fills the limit with cached files, which the kernel frees when needed.
                stat = _table(group / "memory.stat")
                cached = sum(stat.get(f"total_{k}", stat.get(k, 0)) for k in ("active_file", "inactive_file"))
                limit, percent = own_limit, 100 * max(used - cached, 0) / own_limit
        return percent

    def _cpu_percent(self) -> float:
        loads, cpus = psutil.cpu_percent(percpu=True), self._cpus()
        loads = [load for cpu, load in enumerate(loads) if cpu in cpus] or loads
        quota, used = self._quota()
        (then, used_then), now = self._last, time.monotonic()
        self._last = now, used
        if quota < len(loads):
            return min(max(100 * (used - used_then) / (now - then) / quota, 0), 100)
        return statistics.fmean(loads)

    def _quota(self) -> tuple[float, float]:
        """How many CPUs' worth of time the job may use, and the seconds that it has used."""
        quota, used = math.inf, 0.0
        for name, group in self._groups["cpu"].items():
            allowed = _number(group / "cpu.max") or _number(group / "cpu.cfs_quota_us")
            period = _number(group / "cpu.max", 1) or _number(group / "cpu.cfs_period_us")
            if allowed and period and allowed / period < quota:
                nanoseconds = _number(self._groups["cpuacct"].get(name, group) / "cpuacct.usage")
                quota = allowed / period
                used = nanoseconds / 1e9 or _table(group / "cpu.stat").get("usage_usec", 0) / 1e6
        return quota, used

    def _cpus(self) -> set[int]:
        """Not the process's affinity: a launcher binds each rank to only a few of the job's CPUs."""
        for group in reversed(self._groups["cpuset"].values()):
            if listed := _read(group / "cpuset.cpus.effective") or _read(group / "cpuset.effective_cpus"):
                spans = [span.split("-") for span in listed.split(",")]
                return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
        return set()


def _groups(proc: Path, controller: str) -> dict[Path, Path]:
    """The folder of each group that the process is in, by the group's name, from the outermost."""
    memberships = [line.split(":", 2) for line in _read(proc / "cgroup").splitlines()]
    names = {each: Path(name) for _, controllers, name in memberships for each in controllers.split(",")}
    is_version_1 = controller in names
    if (name := names.get(controller if is_version_1 else "")) is None:
        return {}
    for line in _read(proc / "mountinfo").splitlines():
        _, _, _, root, folder, *_, kind, _, options = line.split(" ")
        serves = kind == "cgroup" and controller in options.split(",") if is_version_1 else kind == "cgroup2"
        if serves and name.is_relative_to(root):  # a container sees only its own part of the tree
            visible = [group for group in (*reversed(name.parents), name) if group.is_relative_to(root)]
            return {group: folder / group.relative_to(root) for group in visible}
    return {}


def _read(file: Path) -> str:
    """Which files exist depends on the version and on the controllers that are switched on."""
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def _number(file: Path, position: int = 0) -> float:
    """0 where there is none, as for the "max" or -1 that mean no limit."""
    word = "".join(_read(file).split()[position : position + 1])
    return float(word) if word.isdecimal() else 0.0


def _table(file: Path) -> dict[str, float]:
    return {name: float(value) for name, value in map(str.split, _read(file).splitlines())}
