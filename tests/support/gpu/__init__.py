"""A stand-in for the CUDA runtime, NCCL and NVML, on which torch's unmodified CUDA wheel runs without a GPU.

A process gets GPUs from `environment`, which preloads the stand-in. A fork server can preload it without
GPUs, and import torch; each child that then takes over `environment` has them. The other functions are for
the code that runs on those GPUs.

torch's own code is real: its allocator, `ProcessGroupNCCL`, the watchdog and the flight recorder. Beneath it,

- a stream is a thread with a bounded queue, so the host runs ahead and waits only where it would on a GPU;
- device memory is host memory, and each operator's CPU version computes in the order of its stream;
- collectives move data through shared memory, and hang if their kinds or sizes differ;
- graphs replay what was captured, and a capture breaks if another thread waits for or queries the GPU.

It cannot show:

- any speed, or what a CUDA kernel computes: rounding, random numbers and faults are those of the CPU's;
- the order in which a real GPU's writes reach the host, or the driver's locks, such as the wait for the GPU
  when a kernel is first loaded, or whether a query can hang;
- a stray read of device memory by the host, which works here;
- capture rules other than the one above, and branches of a graph that run side by side;
- NCCL's algorithms and network. Every collective waits for all ranks and every send for its receive, where
  NCCL may let small ones pass. A mismatch always hangs, where NCCL may also crash or return garbage. A
  peer's death is never reported, and only creating a communicator blocks the host;
- cuDNN, fused attention and recurrent cells, solvers, FFTs, sparse tensors, Triton and so `torch.compile`'s
  kernels, the profiler, CUDA IPC, expandable segments, MIG, and over 16 ranks;
- what a real NVML reports. Its figures are whatever `set_state` has set.
"""

import ctypes
import functools
import multiprocessing.forkserver
import os
import subprocess
import threading
from pathlib import Path
from unittest import mock

from tests.support.gpu.build import built, what_is_missing

ECC_ERROR = 214
DEVICE_SIDE_ASSERT = 710

_CYCLES_PER_SECOND = 2e9
_STATE_FIELDS = {"clock", "ecc_errors", "load", "lost", "memory_used", "milliwatts", "reasons", "temperature"}


# Starting processes


def environment(folder, count=8):
    """Returns the variables that give a job's processes one node with `count` GPUs, at most 16.

    The job's ranks meet in `folder`, which also holds the GPUs' state. CUDA_VISIBLE_DEVICES works as usual.
    """
    shared = Path(folder).absolute() / ".gpus"
    shared.mkdir(parents=True, exist_ok=True)
    return {
        **_libraries(),
        "TEST_GPU_FOLDER": str(shared),
        "TEST_GPU_COUNT": str(count),
        "USE_PYTORCH_KERNEL_CACHE": "0",  # Otherwise torch leaves the kernels that it compiles in ~/.cache.
    }


@functools.cache
def preload():
    """Returns the variables that load the stand-in without any GPUs.

    There are none if it cannot be built, so that only the tests which need GPUs fail.
    """
    try:
        return {} if what_is_missing() else _libraries()
    except (OSError, subprocess.CalledProcessError):
        return {}


def _libraries():
    return {"LD_PRELOAD": f"{built() / 'libcuda.so.1'}:{built() / 'libnvidia-ml.so.1'}"}


def start_fork_server():
    """Starts `multiprocessing`'s fork server with the stand-in, unless that server is running already."""
    with mock.patch.dict(os.environ, preload()):
        multiprocessing.forkserver.ensure_running()


# Work and faults


def work(seconds):
    """Queues work of this length on the current stream. It uses no CPU, and a graph can capture it."""
    import torch

    torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))


def hang():
    """Queues a kernel on the current stream that runs until `resume`."""
    work(10**6)


def resume():
    """Ends every hang that this process has queued. Any thread may call it."""
    _library().gpu_resume()


def fail(error=ECC_ERROR):
    """Stops this process's streams for good, and makes every CUDA call return the error."""
    _library().gpu_fail(error)


def background_calls():
    """Returns the CUDA and NCCL calls of all threads but the main one and torch's own, by thread name.

    A thread that has ended goes by its number.
    """
    names = {str(thread.native_id): thread.name for thread in threading.enumerate()}
    read = _library().gpu_background_calls
    read.restype = ctypes.c_char_p
    calls = {}
    for line in read().decode().splitlines():
        thread, call = line.split(maxsplit=1)
        calls.setdefault(names.get(thread, thread), set()).add(call)
    return calls


def _library():
    return ctypes.CDLL("libcuda.so.1")


# What NVML reports


def set_state(index, **fields):
    """Changes what NVML tells all of the job's processes about one GPU. It does not affect CUDA.

    A healthy GPU has `clock=1755` of 1980 MHz, `reasons=0x04` (the power cap), `load=100`, `temperature=60`,
    `milliwatts=690_000`, a `memory_used` of 20 of its 80 GiB in bytes, `ecc_errors=0` and `lost=False`.
    """
    assert fields.keys() <= _STATE_FIELDS
    folder = Path(os.environ["TEST_GPU_FOLDER"])
    for name, value in fields.items():
        draft = folder / f"{index}.{name}.{os.getpid()}"
        draft.write_text(str(int(value)))
        draft.replace(folder / f"{index}.{name}")


def report_xid(index, xid):
    """Sends an Xid error to the NVML event sets that watch this GPU."""
    with Path(os.environ["TEST_GPU_FOLDER"], "xids").open("a") as file:
        file.write(f"{index} {xid}\n")
