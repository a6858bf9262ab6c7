"""Samples the job's share of one node: its CPUs, its memory and its GPUs.

`HardwareSampler` runs the thread. GPUs are read through NVML, which creates no CUDA context. `CgroupUsage`
reads the CPUs and the memory, relative to the limits that Slurm or a container has set. The coordinator
combines the nodes' samples into the keys under `system/`.
"""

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

from ranktrack._model.profiles import GpuClock
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import Wakeup, start_thread
from ranktrack._runtime.warnings import Warnings

_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
_CLOCK_REASONS = {0x04: "its power limit", 0x60: "heat", 0x88: "a hardware slowdown"}
"""What NVML's flags mean. A healthy, busy GPU is at its power limit too, so they only explain a low clock."""


def node_name() -> str:
    """Name this node. Containers on two nodes may share a host name, so the launcher's number is added."""
    number = os.environ.get("GROUP_RANK") or os.environ.get("NODE_RANK") or ""
    return f"{socket.gethostname()}/{number}"


class HardwareSampler:
    """Owns the thread that samples, and calls `report` on it. The worker's thread starts and stops it.

    It needs a thread of its own because a GPU driver can block.
    """

    def __init__(self, report: Callable[[dict[str, float]], None], warn: Warnings) -> None:
        self._report = report
        self._warn = warn
        self._wakeup = Wakeup()
        self._has_started = self._is_stopped = self._leads_node = False

    def start(self, *, leads_node: bool) -> None:
        """Start sampling, unless it has been started or stopped before.

        The rank that leads a node samples it. Another rank takes part only if it was given a single GPU,
        which the leader then cannot see.
        """
        self._leads_node = leads_node
        visible = os.environ.get(_VISIBLE_DEVICES, "")
        has_own_gpu = bool(visible) and "," not in visible
        if (leads_node or has_own_gpu) and not (self._has_started or self._is_stopped):
            self._has_started = True
            start_thread("hardware", self._run, self._warn)

    def stop(self) -> None:
        self._is_stopped = True
        self._wakeup.wake()

    def _run(self) -> None:
        usage = CgroupUsage()
        self._wakeup.sleep(timeouts.HARDWARE_FIRST_SAMPLE)
        nvml = None if self._is_stopped else _open_nvml()
        while not self._is_stopped:
            with self._warn.on_error("sampling the hardware"):
                sample = usage.sample() if self._leads_node else {}
                if nvml:
                    sample |= _sample_gpus(nvml)
                if sample:
                    self._report(sample)
            self._wakeup.sleep(timeouts.HARDWARE_TICK)


# GPUs


def _sample_gpus(nvml: Any) -> dict[str, float]:
    """Read the load, the memory and the power of each visible GPU, as far as it reports them."""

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
        for index in visible_gpus(os.environ.get(_VISIBLE_DEVICES), _uuids(nvml)):
            for name, read in readers.items():
                with contextlib.suppress(nvml.NVMLError):  # A MIG device, for one, reports no load.
                    sample[f"gpu/{index}/{name}"] = read(nvml.nvmlDeviceGetHandleByIndex(index))
    return sample


def visible_gpus(variable: str | None, uuids: Sequence[str]) -> list[int]:
    """Return the numbers of the node's GPUs that CUDA_VISIBLE_DEVICES names, by number or by UUID prefix.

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


def gpu_clock() -> GpuClock | None:
    """Read the clock of the GPU on which this process has most memory. It makes no CUDA call."""
    torch: Any = sys.modules.get("torch")
    nvml = _open_nvml() if torch and torch.cuda.is_initialized() else None
    if not nvml:
        return None
    # torch made an object for each GPU when it started CUDA. Asking it for their number would be a CUDA call.
    reserved = [torch.cuda.memory_reserved(index) for index in range(len(torch.cuda.default_generators))]
    with contextlib.suppress(nvml.NVMLError, IndexError, ValueError):
        visible = visible_gpus(os.environ.get(_VISIBLE_DEVICES), _uuids(nvml))
        gpu = nvml.nvmlDeviceGetHandleByIndex(visible[reserved.index(max(reserved))])
        flags = _clock_flags(nvml, gpu)
        reasons = " and ".join(reason for mask, reason in _CLOCK_REASONS.items() if flags & mask)
        return GpuClock(nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM), reasons)
    return None


def _clock_flags(nvml: Any, gpu: Any) -> int:
    """Return what holds the clock down. Older drivers know only the second name."""
    for name in ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"):
        with contextlib.suppress(nvml.NVMLError, AttributeError):
            return int(getattr(nvml, name)(gpu))
    return 0


def _uuids(nvml: Any) -> list[str]:
    def uuid(index: int) -> str:
        with contextlib.suppress(nvml.NVMLError):  # One broken GPU must not hide the others.
            return str(nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetHandleByIndex(index)))
        return ""

    return [uuid(index) for index in range(nvml.nvmlDeviceGetCount())]


def _open_nvml() -> Any:
    """Return the initialised `pynvml` module, or None where there is no NVIDIA driver."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


# CPUs and memory


class CgroupUsage:
    """Reads the process's control groups, of version 1 or 2. What they do not limit is the whole node's.

    Where two files are tried in turn, they are those of the two versions. Only the sampler's thread calls it.
    """

    def __init__(self, proc: Path = Path("/proc/self")) -> None:
        self._groups = {name: _groups(proc, name) for name in ("memory", "cpu", "cpuacct", "cpuset")}
        self._sampled_at = time.monotonic()
        _, self._cpu_seconds = self._quota()
        psutil.cpu_percent(percpu=True)  # The next call gives the load since this one.

    def sample(self) -> dict[str, float]:
        """Return the present use of memory, and the CPU load since the last sample."""
        return {"cpu_percent": self._cpu_percent(), "memory_percent": self._memory_percent()}

    def _memory_percent(self) -> float:
        """Return the use of memory as a share of the tightest limit."""
        node = psutil.virtual_memory()
        limit = float(node.total)
        percent = float(node.percent)
        # The outermost group comes first, so that of equal limits the job's counts and not one task's.
        for group in self._groups["memory"].values():
            own_limit = _read_number(group / "memory.max") or _read_number(group / "memory.limit_in_bytes")
            if 0 < own_limit < limit:
                used = _read_number(group / "memory.current") or _read_number(group / "memory.usage_in_bytes")
                # Reading a data set fills the limit with cached files, which the kernel frees when needed.
                stat = _read_table(group / "memory.stat")
                cached = sum(stat.get(f"total_{k}", stat.get(k, 0)) for k in ("active_file", "inactive_file"))
                limit = own_limit
                percent = 100 * max(used - cached, 0) / own_limit
        return percent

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
            allowed = _read_number(group / "cpu.max") or _read_number(group / "cpu.cfs_quota_us")
            period = _read_number(group / "cpu.max", 1) or _read_number(group / "cpu.cfs_period_us")
            if allowed and period and allowed / period < quota:
                nanoseconds = _read_number(self._groups["cpuacct"].get(name, group) / "cpuacct.usage")
                quota = allowed / period
                used = nanoseconds / 1e9 or _read_table(group / "cpu.stat").get("usage_usec", 0) / 1e6
        return quota, used

    def _cpus(self) -> set[int]:
        """Return the job's CPUs. The process's affinity would not do: a launcher binds a rank to a few."""
        for group in reversed(self._groups["cpuset"].values()):
            listed = _read(group / "cpuset.cpus.effective") or _read(group / "cpuset.effective_cpus")
            if listed:
                spans = [span.split("-") for span in listed.split(",")]
                return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
        return set()


def _groups(proc: Path, controller: str) -> dict[Path, Path]:
    """Map each control group that the process is in to its folder, from the outermost inwards."""
    memberships = [line.split(":", 2) for line in _read(proc / "cgroup").splitlines()]
    names = {each: Path(name) for _, controllers, name in memberships for each in controllers.split(",")}
    is_version_1 = controller in names
    name = names.get(controller if is_version_1 else "")
    if name is None:
        return {}
    for line in _read(proc / "mountinfo").splitlines():
        _, _, _, root, folder, *_, kind, _, options = line.split(" ")
        serves_version_1 = kind == "cgroup" and controller in options.split(",")
        serves = serves_version_1 if is_version_1 else kind == "cgroup2"
        if serves and name.is_relative_to(root):  # A container sees only its own part of the tree.
            visible = [group for group in (*reversed(name.parents), name) if group.is_relative_to(root)]
            return {group: folder / group.relative_to(root) for group in visible}
    return {}


def _read(file: Path) -> str:
    """Return a file's text, or none. Which files exist depends on the version and the active controllers."""
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def _read_number(file: Path, index: int = 0) -> float:
    """Return a number from a file, or 0 if there is none, as for the "max" or -1 that mean no limit."""
    word = "".join(_read(file).split()[index : index + 1])
    return float(word) if word.isdecimal() else 0.0


def _read_table(file: Path) -> dict[str, float]:
    return {name: float(value) for name, value in map(str.split, _read(file).splitlines())}
