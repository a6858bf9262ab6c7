"""Reads the CPUs and the memory, relative to the limits that Slurm or a container has set."""

from __future__ import annotations

import math
import statistics
import time
from pathlib import Path

import psutil

_PROC = Path("/proc/self")


class MemoryLimits:
    """Knows which of the process's control groups limit its memory."""

    def __init__(self, proc: Path = _PROC) -> None:
        total = psutil.virtual_memory().total
        self._limited = [group for group in groups("memory", proc).values() if 0 < _limit(group) < total]

    def tightest(self) -> tuple[int, int]:
        """Returns the bytes in use, and the limit, of the group or the node that has least room left."""
        node = psutil.virtual_memory()
        pools = [(node.total - node.available, node.total)]
        for group in self._limited:
            used = read_number(group / "memory.current") or read_number(group / "memory.usage_in_bytes")
            # Reading a data set fills the limit with cached files and names, which the kernel can free.
            stat = read_table(group / "memory.stat")
            used -= sum(stat.get(f"total_{k}", stat.get(k, 0)) for k in ("active_file", "inactive_file"))
            used -= stat.get("slab_reclaimable") or read_number(group / "memory.kmem.usage_in_bytes")
            pools.append((int(max(used, 0)), _limit(group) or node.total))
        return min(pools, key=lambda pool: pool[1] - pool[0])


def _limit(group: Path) -> int:
    return int(read_number(group / "memory.max") or read_number(group / "memory.limit_in_bytes"))


class CgroupUsage:
    """Reads the process's control groups, of version 1 or 2. What they do not limit is the whole node's.

    Where two files are tried in turn, they are those of the two versions. Only the sampler's thread calls it.
    """

    def __init__(self, proc: Path = _PROC) -> None:
        self._groups = {name: groups(name, proc) for name in ("cpu", "cpuacct", "cpuset")}
        self._memory = MemoryLimits(proc)
        self._sampled_at = time.monotonic()
        _, self._cpu_seconds = self._quota()
        psutil.cpu_percent(percpu=True)  # The next call gives the load since this one.

    def sample(self) -> dict[str, float]:
        """Return the present use of memory, and the CPU load since the last sample."""
        used, limit = self._memory.tightest()
        return {"cpu_percent": self._cpu_percent(), "memory_percent": 100 * used / limit}

    def _cpu_percent(self) -> float:
        """Return the share of the job's quota that it has used, or else the mean load of its CPUs."""
        all_loads = psutil.cpu_percent(percpu=True)
        cpus = self._cpus()
        loads = [load for cpu, load in enumerate(all_loads) if cpu in cpus] or all_loads
        quota, cpu_seconds = self._quota()
        now = time.monotonic()
        used = cpu_seconds - self._cpu_seconds
        elapsed = now - self._sampled_at
        self._cpu_seconds = cpu_seconds
        self._sampled_at = now
        if quota < len(loads):
            return min(max(100 * used / elapsed / quota, 0), 100)
        return statistics.fmean(loads)

    def _quota(self) -> tuple[float, float]:
        """Return how many CPUs' worth of time the job may use, and the CPU seconds that it has used."""
        quota = math.inf
        used = 0.0
        for name, group in self._groups["cpu"].items():
            allowed = read_number(group / "cpu.max") or read_number(group / "cpu.cfs_quota_us")
            period = read_number(group / "cpu.max", 1) or read_number(group / "cpu.cfs_period_us")
            if allowed and period and allowed / period < quota:
                nanoseconds = read_number(self._groups["cpuacct"].get(name, group) / "cpuacct.usage")
                quota = allowed / period
                used = nanoseconds / 1e9 or read_table(group / "cpu.stat").get("usage_usec", 0) / 1e6
        return quota, used

    def _cpus(self) -> set[int]:
        """Return the job's CPUs. The process's affinity would not do: a launcher binds a rank to a few."""
        for group in reversed(self._groups["cpuset"].values()):
            listed = read(group / "cpuset.cpus.effective") or read(group / "cpuset.effective_cpus")
            if listed:
                spans = [span.split("-") for span in listed.split(",")]
                return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
        return set()


def groups(controller: str, proc: Path = _PROC) -> dict[Path, Path]:
    """Map each control group that the process is in to its folder, from the outermost inwards."""
    memberships = [line.split(":", 2) for line in read(proc / "cgroup").splitlines()]
    names = {each: Path(name) for _, controllers, name in memberships for each in controllers.split(",")}
    is_version_1 = controller in names
    name = names.get(controller if is_version_1 else "")
    if name is None:
        return {}
    for line in read(proc / "mountinfo").splitlines():
        _, _, _, root, folder, *_, kind, _, options = line.split(" ")
        serves_version_1 = kind == "cgroup" and controller in options.split(",")
        serves = serves_version_1 if is_version_1 else kind == "cgroup2"
        if serves and name.is_relative_to(root):  # A container sees only its own part of the tree.
            visible = [group for group in (*reversed(name.parents), name) if group.is_relative_to(root)]
            return {group: folder / group.relative_to(root) for group in visible}
    return {}


def read(file: Path) -> str:
    """Return a file's text, or none. Which files exist depends on the version and the active controllers."""
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def read_number(file: Path, index: int = 0) -> float:
    """Return a number from a file, or 0 if there is none, as for the "max" or -1 that mean no limit."""
    word = "".join(read(file).split()[index : index + 1])
    return float(word) if word.isdecimal() else 0.0


def read_table(file: Path) -> dict[str, float]:
    return {name: float(value) for name, value in map(str.split, read(file).splitlines())}
