"""Reads GPUs through NVML and the counters of torch's allocator. Nothing here makes a CUDA call."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ranktrack._capture import stacks
from ranktrack._model.profiles import GpuClock
from ranktrack._model.resources import Gauge, GpuFault

_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
_CLOCK_REASONS = {0x04: "its power limit", 0x60: "heat", 0x88: "a hardware slowdown"}
"""What NVML's flags mean. A healthy, busy GPU is at its power limit too, so they only explain a low clock."""
_HARMLESS_XIDS = {13, 31, 43, 45, 63, 68, 69, 92, 109}
"""These follow from a program's own fault, such as a bad address, or tell of an error that was corrected."""
_MOST_XIDS = 100
"""One reading takes no more events than this."""


def sees_one_gpu() -> bool:
    """Returns whether this rank was given a single GPU, which its node's leader then cannot see."""
    visible = os.environ.get(_VISIBLE_DEVICES, "")
    return bool(visible) and "," not in visible


class Gpus:
    """Owns one rank's watch over its GPU's memory and health. Only the sampler's thread calls it.

    NVML is slow to load, so it is left alone until the process uses CUDA or a sample is wanted.
    """

    def __init__(self, *, watches_all: bool) -> None:
        self._watches_all = watches_all
        self._watched: dict[int, _Health] = {}
        self._device: int | None = None
        self.own: _Health | None = None

    @functools.cached_property
    def _nvml(self) -> Any:
        return _open_nvml()

    def sample(self, *, if_in_use: bool) -> dict[str, float]:
        return _sample_gpus(self._nvml) if (not if_in_use or _started_cuda()) and self._nvml else {}

    def faults(self) -> tuple[GpuFault, ...]:
        return tuple(fault for health in self._watched.values() for fault in health.faults())

    def memory(self, *, look_again: bool) -> Gauge | None:
        """Counts the tensors' peak and all that lies outside the allocator, whose cache can be freed."""
        if not (_started_cuda() and self._nvml) or _is_emptying_cache():
            return None
        if look_again or not self.own:
            self._find_own()
        if not self.own or self._device is None:
            return None
        reserved, peak = _allocator_bytes(self._device)
        with contextlib.suppress(self._nvml.NVMLError):
            info = self._nvml.nvmlDeviceGetMemoryInfo(self.own.handle)
            outside = max(0, info.total - info.free - reserved)
            return Gauge("gpu_memory", min(outside + peak, info.total), info.total, peak)
        return None

    def _find_own(self) -> None:
        uuids = _uuids(self._nvml)
        visible = visible_gpus(os.environ.get(_VISIBLE_DEVICES), uuids)
        device = _own_device()
        if device is None or device >= len(visible):
            return
        for index in visible if self._watches_all else [visible[device]]:
            if index not in self._watched:
                with contextlib.suppress(self._nvml.NVMLError):
                    self._watched[index] = _Health(self._nvml, index, uuids[index])
        self._device = device
        self.own = self._watched.get(visible[device])


class _Health:
    """Collects what one GPU has reported since this object was made."""

    def __init__(self, nvml: Any, index: int, uuid: str) -> None:
        self.uuid = uuid
        self.handle = nvml.nvmlDeviceGetHandleByIndex(index)
        self._nvml = nvml
        self._index = index
        self._texts: dict[str, None] = {}
        self._earlier_errors = self._count_ecc_errors()
        self._events = None
        with contextlib.suppress(nvml.NVMLError):
            events = nvml.nvmlEventSetCreate()
            nvml.nvmlDeviceRegisterEvents(self.handle, nvml.nvmlEventTypeXidCriticalError, events)
            self._events = events

    def faults(self) -> list[GpuFault]:
        errors = self._count_ecc_errors()
        if errors is not None and self._earlier_errors is not None and errors > self._earlier_errors:
            self._texts["has had an uncorrectable ECC error"] = None
        with contextlib.suppress(self._nvml.NVMLError):  # It raises once no event is left.
            for _ in range(_MOST_XIDS if self._events else 0):
                xid = self._nvml.nvmlEventSetWait(self._events, 0).eventData
                if xid not in _HARMLESS_XIDS:
                    self._texts[f"has reported Xid {xid}"] = None
        return [GpuFault(self.uuid, self._index, text) for text in self._texts]

    def _count_ecc_errors(self) -> int | None:
        nvml = self._nvml
        try:
            kind = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
            return int(nvml.nvmlDeviceGetTotalEccErrors(self.handle, kind, nvml.NVML_VOLATILE_ECC))
        except nvml.NVMLError as error:
            if error.value == nvml.NVML_ERROR_GPU_IS_LOST:
                self._texts["is lost: the driver cannot reach it"] = None
            return None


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
    nvml = _open_nvml() if _started_cuda() and not _is_emptying_cache() else None
    if not nvml:
        return None
    with contextlib.suppress(nvml.NVMLError, IndexError):
        visible = visible_gpus(os.environ.get(_VISIBLE_DEVICES), _uuids(nvml))
        gpu = nvml.nvmlDeviceGetHandleByIndex(visible[_own_device() or 0])
        flags = _clock_flags(nvml, gpu)
        reasons = " and ".join(reason for mask, reason in _CLOCK_REASONS.items() if flags & mask)
        return GpuClock(nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM), reasons)
    return None


def _started_cuda() -> Any:
    """Returns `torch.cuda` if the process uses it."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda and hasattr(cuda, "default_generators") and cuda.is_initialized() else None


def _own_device() -> int | None:
    """Returns CUDA's number of the GPU on which this process has most memory, if it has any."""
    # torch made an object for each GPU when it started CUDA. Asking it for their number would be a CUDA call.
    devices = range(len(_started_cuda().default_generators))
    reserved = [_allocator_bytes(device)[0] for device in devices]
    return reserved.index(max(reserved)) if any(reserved) else None


def _allocator_bytes(device: int) -> tuple[int, int]:
    """Returns what torch's allocator has reserved on a GPU, and the most that tensors have taken of it."""
    try:
        stats = _started_cuda().memory_stats_as_nested_dict(device)
        return stats["reserved_bytes"]["all"]["current"], stats["allocated_bytes"]["all"]["peak"]
    except (RuntimeError, KeyError):  # An allocator that the user has plugged in keeps no counts.
        return 0, 0


def _is_emptying_cache() -> bool:
    """That holds the allocator's lock until the GPU is idle. Whoever waits for the lock holds the GIL."""
    return stacks.is_any_thread_in("empty_cache")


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
