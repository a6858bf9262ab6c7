"""Samples the job's share of one node: its CPUs, its memory and its GPUs.

`HardwareSampler` runs the thread. GPUs are read through NVML, which creates no CUDA context. `CgroupUsage`
reads the CPUs and the memory, relative to the limits that Slurm or a container has set. The coordinator
combines the nodes' samples into the keys under `system/`.
"""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ranktrack._capture.cgroups import CgroupUsage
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
