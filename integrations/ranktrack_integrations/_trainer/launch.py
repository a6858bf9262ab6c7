"""Joins the process group of whatever launched this process: torchrun, mpirun, srun, or nothing."""

from __future__ import annotations

import os
import subprocess
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

from ranktrack import TrackerError
from ranktrack._model import launchers

_PORTS = range(20000, 30000)
"""Jobs that share a node need different ports, below those that the kernel hands out."""


class RankLayout(NamedTuple):
    """This process's rank among all ranks, and among those of its node."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


def find_layout(environ: Mapping[str, str]) -> RankLayout:
    """Reads the layout from the variables of the first launcher that gives all of it."""
    found = list(launchers.present(environ))
    for launcher in found:
        rank = launcher.rank
        size = launcher.size
        local_rank = launcher.local_rank
        local_size = launcher.ranks_per_node
        if not (size and local_rank and local_size and size in environ):
            continue
        # `srun --mpi=pmi2` sets PMI_RANK without the local variables; Slurm's own row has them.
        if rank == "PMI_RANK" and local_rank not in environ and "SLURM_STEP_NUM_TASKS" in environ:
            continue
        try:
            counts = environ.get(local_size, "1").split(",")  # Slurm writes "4(x2),3".
            most = max(int(count.partition("(")[0]) for count in counts)
            return RankLayout(int(environ[rank]), int(environ[size]), int(environ.get(local_rank, 0)), most)
        except ValueError as error:
            names = ", ".join((rank, size, local_rank, local_size))
            raise TrackerError(f"{names} must be whole numbers: {error}") from None
    for launcher in found:
        if not launcher.local_rank and environ[launcher.rank].strip() != "0":  # Each would train alone.
            raise TrackerError(
                f"{launcher.rank} is set, but process_group cannot join that launcher: "
                "set RANK, WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE from its variables."
            )
    return RankLayout()


def find_master(environ: Mapping[str, str], layout: RankLayout) -> tuple[str, str]:
    """Returns the address and the port at which rank 0 listens.

    Only torchrun and its kin announce them. Under srun, rank 0 is taken to be on the step's first node.
    Unless MASTER_PORT is set, the port comes from the job's id.
    """
    if "MASTER_ADDR" in environ:
        address = environ["MASTER_ADDR"]
    elif layout.local_size == layout.size:
        address = "127.0.0.1"
    elif environ.get("SLURM_STEP_NODELIST"):
        nodes = environ["SLURM_STEP_NODELIST"]
        address = subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()[0]
    else:
        raise TrackerError(
            "Cannot tell which host rank 0 is on. Set MASTER_ADDR on every rank, "
            "for example with `mpirun -x MASTER_ADDR=HOST`."
        )
    job = [environ.get(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")]
    port = _PORTS[zlib.crc32(repr(job).encode()) % len(_PORTS)]
    return address, environ.get("MASTER_PORT", str(port))


def find_gpu(environ: Mapping[str, str], layout: RankLayout, gpus: int) -> int | None:
    """Returns the index of this rank's own GPU, or None if there is not one for each rank."""
    if gpus >= max(layout.local_size, layout.local_rank + 1):
        return layout.local_rank
    if gpus and "SLURM_GPUS_PER_TASK" in environ and "TORCHELASTIC_RUN_ID" not in environ:
        return 0  # Slurm shows each task only its own GPUs.
    if (
        gpus and layout.local_rank >= layout.local_size
    ):  # The lower ranks could not tell, and have taken a GPU.
        raise TrackerError(
            f"Local rank {layout.local_rank} has none of the {gpus} GPUs: start fewer ranks, "
            "or set LOCAL_WORLD_SIZE so that all use the CPU."
        )
    return None


@contextmanager
def process_group() -> Iterator[torch.device]:
    """Joins the ranks that torchrun, mpirun or srun has started, or makes a world of one.

    It gives this rank's device. The ranks use NCCL if each can have a GPU of its own, and otherwise gloo.
    """
    layout = find_layout(os.environ)
    gpus = torch.cuda.device_count()
    gpu = find_gpu(os.environ, layout, gpus)
    device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
    if gpu is not None:
        torch.cuda.set_device(device)
    elif gpus and layout.rank == 0:
        warnings.warn(f"{layout.local_size} ranks cannot share {gpus} GPUs: using the CPU.", stacklevel=3)

    backend = "gloo" if gpu is None else "nccl"
    device_id = None if gpu is None else device
    if layout.size == 1:
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1, device_id=device_id)
    else:
        os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = find_master(os.environ, layout)
        dist.init_process_group(backend, rank=layout.rank, world_size=layout.size, device_id=device_id)
    yield device
    # An error skips this on purpose: NCCL would wait here for ranks that are stuck in a collective.
    dist.destroy_process_group()
