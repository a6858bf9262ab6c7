"""Samples the job's share of one node: its CPUs, memory and GPUs."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ranktrack._capture.cgroups import Usage
from ranktrack._runtime import Wakeup, Warnings, start_thread

FIRST_SAMPLE = 1.0
INTERVAL = 10.0
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_THROTTLES = {0x04: "its power limit", 0x60: "heat", 0x88: "a hardware slowdown"}  # NVML's flags


def node_name() -> str:
    """Launchers number their nodes, and containers on two of them may share a host name."""
    number = os.environ.get("GROUP_RANK") or os.environ.get("NODE_RANK") or ""
    return f"{socket.gethostname()}/{number}"


class Sampler:
    """It has a thread of its own, since a GPU driver can block."""

    def __init__(self, report: Callable[[dict[str, float]], None], warn: Warnings) -> None:
        self._report, self._warn = report, warn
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
        usage = Usage()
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
        if reasons := [reason for mask, reason in _THROTTLES.items() if flags & mask]:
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
