"""Joins the process group of whatever launched this process."""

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


class RankLayout(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


def find_layout(environ: Mapping[str, str]) -> RankLayout:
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
            counts = environ.get(local_size, "1").split(",")  # Slurm writes "4(x2),3"
            most = max(int(count.partition("(")[0]) for count in counts)
            return RankLayout(int(environ[rank]), int(environ[size]), int(environ.get(local_rank, 0)), most)
        except ValueError as error:
            names = ", ".join((rank, size, local_rank, local_size))
            raise TrackerError(f"{names} must be whole numbers: {error}") from None
    for launcher in found:
        if not launcher.local_rank and environ[launcher.rank].strip() != "0":  # or each would train alone
            raise TrackerError(
                f"{launcher.rank} is set, but process_group cannot join that launcher: "
                "set RANK, WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE from its variables."
            )
    return RankLayout()


def find_master(environ: Mapping[str, str], place: RankLayout) -> tuple[str, str]:
    """The address and port where rank 0 listens. Only torchrun and its kin announce them."""
    if "MASTER_ADDR" in environ:
        address = environ["MASTER_ADDR"]
    elif place.local_size == place.size:
        address = "127.0.0.1"
    elif nodes := environ.get("SLURM_STEP_NODELIST"):
        address = subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()[0]
    else:
        raise TrackerError(
            "Cannot tell which host rank 0 is on. Set MASTER_ADDR on every rank, "
            "for example with `mpirun -x MASTER_ADDR=HOST`."
        )
    # Jobs that share a node need different ports, below those that the kernel hands out.
    job = [environ.get(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")]
    return address, environ.get("MASTER_PORT", str(20000 + zlib.crc32(repr(job).encode()) % 10000))


def find_gpu(environ: Mapping[str, str], place: RankLayout, gpus: int) -> int | None:
    """This rank's own GPU, or None if there is not one for each rank."""
    if gpus >= max(place.local_size, place.local_rank + 1):
        return place.local_rank
    if gpus and "SLURM_GPUS_PER_TASK" in environ and "TORCHELASTIC_RUN_ID" not in environ:
        return 0  # Slurm shows each task only its own
    if gpus and place.local_rank >= place.local_size:  # lower ranks could not tell, and have taken a GPU
        raise TrackerError(
            f"Local rank {place.local_rank} has none of the {gpus} GPUs: start fewer ranks, "
            "or set LOCAL_WORLD_SIZE so that all use the CPU."
        )
    return None


@contextmanager
def process_group() -> Iterator[torch.device]:
    """Join the ranks started by torchrun, mpirun or srun, or be a world of one. Gives this rank's device."""
    place = find_layout(os.environ)
    gpus = torch.cuda.device_count()
    gpu = find_gpu(os.environ, place, gpus)
    device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
    if gpu is not None:
        torch.cuda.set_device(device)
    elif gpus and place.rank == 0:
        warnings.warn(f"{place.local_size} ranks cannot share {gpus} GPUs: using the CPU.", stacklevel=3)

    backend, device_id = ("gloo", None) if gpu is None else ("nccl", device)
    if place.size == 1:
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1, device_id=device_id)
    else:
        os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = find_master(os.environ, place)
        dist.init_process_group(backend, rank=place.rank, world_size=place.size, device_id=device_id)
    yield device
    # Not after an error: NCCL would wait here for ranks that are stuck in a collective.
    dist.destroy_process_group()
