"""Samples the job's share of one node: its CPUs, memory and GPUs."""

from __future__ import annotations

import contextlib
import math
import os
import socket
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil

from ranktrack._runtime.threads import Wakeup, start_thread
from ranktrack._runtime.warnings import Warnings

FIRST_SAMPLE = 1.0
INTERVAL = 10.0
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_THROTTLES = {0x04: "its power limit", 0x60: "heat", 0x88: "a hardware slowdown"}  # NVML's flags


def node_name() -> str:
    """Launchers number their nodes, and containers on two of them may share a host name."""
    number = os.environ.get("GROUP_RANK") or os.environ.get("NODE_RANK") or ""
    return f"{socket.gethostname()}/{number}"


class HardwareSampler:
    """It has a thread of its own, since a GPU driver can block."""

    def __init__(self, report: Callable[[dict[str, float]], None], warn: Warnings) -> None:
        self._report = report
        self._warn = warn
        self._wakeup = Wakeup()
        self._started = self._stopped = self._leads_node = False

    def start(self, *, leads_node: bool) -> None:
        """Once only, and not after `stop`.

        One rank samples the node. Another takes part only if it was given a single GPU, which the
        first then cannot see.
        """
        self._leads_node = leads_node
        visible = os.environ.get(_VISIBLE, "")
        if (leads_node or (visible and "," not in visible)) and not (self._started or self._stopped):
            self._started = True
            start_thread("hardware", self._run, self._warn)

    def stop(self) -> None:
        self._stopped = True
        self._wakeup.wake()

    def _run(self) -> None:
        usage = CgroupUsage()
        self._wakeup.sleep(FIRST_SAMPLE)
        nvml = None if self._stopped else _open_nvml()
        while not self._stopped:
            with self._warn.on_error("sampling the hardware"):
                sample = (usage.sample() if self._leads_node else {}) | (_gpus(nvml) if nvml else {})
                if sample:
                    self._report(sample)
            self._wakeup.sleep(INTERVAL)


def visible_gpus(variable: str | None, uuids: Sequence[str]) -> list[int]:
    """The numbers of the node's GPUs that CUDA_VISIBLE_DEVICES names, by number or by the start of a UUID.

    As in CUDA, the list ends at the first entry that names none. A MIG instance names none, because its
    card's figures include other people's instances.
    """
    if variable is None:
        return list(range(len(uuids)))
    visible: list[int] = []
    for entry in map(str.strip, variable.split(",")):
        named = [
            index
            for index, uuid in enumerate(uuids)
            if entry == str(index) or (entry.startswith("GPU-") and uuid.startswith(entry))
        ]
        if len(named) != 1:
            break
        visible += named
    return visible


def why_throttled() -> str | None:
    """What slows down the one GPU on which this process has memory. It makes no CUDA call."""
    torch: Any = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized() and (nvml := _open_nvml())):
        return None
    used = [index for index in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(index)]
    with contextlib.suppress(nvml.NVMLError, IndexError):
        index = visible_gpus(os.environ.get(_VISIBLE), _uuids(nvml))[used[0]]
        gpu = nvml.nvmlDeviceGetHandleByIndex(index)
        flags = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)
        clock, most = (
            read(gpu, nvml.NVML_CLOCK_SM)
            for read in (nvml.nvmlDeviceGetClockInfo, nvml.nvmlDeviceGetMaxClockInfo)
        )
        reasons = [reason for mask, reason in _THROTTLES.items() if flags & mask]
        if reasons:
            return f"{' and '.join(reasons)}, at {clock} of {most} MHz"
    return None


def _uuids(nvml: Any) -> list[str]:
    def uuid(index: int) -> str:
        with contextlib.suppress(nvml.NVMLError):  # one broken GPU must not hide the others
            return str(nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetHandleByIndex(index)))
        return ""

    return [uuid(index) for index in range(nvml.nvmlDeviceGetCount())]


def _open_nvml() -> Any:
    """NVML creates no CUDA context."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def _gpus(nvml: Any) -> dict[str, float]:
    def memory(gpu: Any) -> float:
        info = nvml.nvmlDeviceGetMemoryInfo(gpu)
        return float(100 * info.used / info.total)

    readers: dict[str, Callable[[Any], float]] = {
        "load_percent": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
        "memory_percent": memory,
        "power_watts": lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    }

    sample = {}
    with contextlib.suppress(nvml.NVMLError):
        for index in visible_gpus(os.environ.get(_VISIBLE), _uuids(nvml)):
            for name, read in readers.items():
                with contextlib.suppress(nvml.NVMLError):  # MIG devices, for one, report no load
                    sample[f"gpu/{index}/{name}"] = read(nvml.nvmlDeviceGetHandleByIndex(index))
    return sample


# MERGED from cgroups: How much of its memory and CPUs a job uses, where Slurm or a container gives it a
# part of a node.


class CgroupUsage:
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
        limit = float(node.total)
        percent = float(node.percent)
        # From the outside in, so that of equal limits the job's counts and not one task's.
        for group in self._groups["memory"].values():
            own_limit = _number(group / "memory.max") or _number(group / "memory.limit_in_bytes")
            if 0 < own_limit < limit:
                used = _number(group / "memory.current") or _number(group / "memory.usage_in_bytes")
                # Reading a data set fills the limit with cached files, which the kernel frees when needed.
                stat = _table(group / "memory.stat")
                cached = sum(stat.get(f"total_{k}", stat.get(k, 0)) for k in ("active_file", "inactive_file"))
                limit = own_limit
                percent = 100 * max(used - cached, 0) / own_limit
        return percent

    def _cpu_percent(self) -> float:
        loads = psutil.cpu_percent(percpu=True)
        cpus = self._cpus()
        loads = [load for cpu, load in enumerate(loads) if cpu in cpus] or loads
        quota, used = self._quota()
        (then, used_then), now = self._last, time.monotonic()
        self._last = now, used
        if quota < len(loads):
            return min(max(100 * (used - used_then) / (now - then) / quota, 0), 100)
        return statistics.fmean(loads)

    def _quota(self) -> tuple[float, float]:
        """How many CPUs' worth of time the job may use, and the seconds that it has used."""
        quota = math.inf
        used = 0.0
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
            listed = _read(group / "cpuset.cpus.effective") or _read(group / "cpuset.effective_cpus")
            if listed:
                spans = [span.split("-") for span in listed.split(",")]
                return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
        return set()


def _groups(proc: Path, controller: str) -> dict[Path, Path]:
    """The folder of each group that the process is in, by the group's name, from the outermost."""
    memberships = [line.split(":", 2) for line in _read(proc / "cgroup").splitlines()]
    names = {each: Path(name) for _, controllers, name in memberships for each in controllers.split(",")}
    is_version_1 = controller in names
    name = names.get(controller if is_version_1 else "")
    if name is None:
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
