"""One node's CPU, memory and GPUs."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable
from typing import Any

import psutil

from ranktrack._runtime import Wakeup, Warnings, start_thread

FIRST_SAMPLE = 1.0
INTERVAL = 10.0


def node_name() -> str:
    """Launchers number their nodes, and containers on two of them may share a host name."""
    number = os.environ.get("GROUP_RANK") or os.environ.get("NODE_RANK") or ""
    return f"{socket.gethostname()}/{number}"


class Sampler:
    """It has a thread of its own, since a GPU driver can block."""

    def __init__(self, report: Callable[[dict[str, float]], None], warn: Warnings) -> None:
        self._report, self._warn = report, warn
        self._wakeup = Wakeup()
        self._started = self._stopped = False

    def start(self) -> None:
        """Once only, and not after `stop`."""
        if not (self._started or self._stopped):
            self._started = True
            start_thread("hardware", self._run, self._warn)

    def stop(self) -> None:
        self._stopped = True
        self._wakeup.wake()

    def _run(self) -> None:
        psutil.cpu_percent()  # the next call gives the load since this one
        self._wakeup.sleep(FIRST_SAMPLE)
        nvml = None if self._stopped else _open_nvml()
        while not self._stopped:
            with self._warn.on_error("sampling the hardware"):
                cpu, memory = psutil.cpu_percent(), psutil.virtual_memory().percent
                self._report({"cpu_percent": cpu, "memory_percent": memory} | (_gpus(nvml) if nvml else {}))
            self._wakeup.sleep(INTERVAL)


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
        for index in range(nvml.nvmlDeviceGetCount()):
            for name, read in readers.items():
                with contextlib.suppress(nvml.NVMLError):  # MIG devices, for one, report no load
                    sample[f"gpu/{index}/{name}"] = read(nvml.nvmlDeviceGetHandleByIndex(index))
    return sample
