"""What a launcher's variables say about this process."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath

from ranktrack._model.records import TrackerError

# Launcher, rank, world size. The first whose rank is set wins: torchrun may itself run under the others.
_FAMILIES = (
    ("torchrun or compatible", "RANK", "WORLD_SIZE"),
    ("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MVAPICH2", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    ("MPICH or Intel MPI", "PMI_RANK", "PMI_SIZE"),
    ("MPICH or Intel MPI", "PMI_ID", "PMI_SIZE"),
    ("Cray PALS", "PALS_RANKID", None),
    ("PMIx", "PMIX_RANK", None),
    ("Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_BATCH_STEPS = 0xFFFFFFF0  # Slurm's ids from here on are the batch, extern and interactive pseudo-steps


@dataclass(frozen=True)
class Detected:
    launcher: str
    variable: str
    rank: int
    world_size: int | None


def detect(environ: Mapping[str, str]) -> Detected | None:
    """The global rank that the variables give, if any. A local rank is never taken for one."""
    for launcher, rank_name, size_name in _FAMILIES:
        if launcher == "Slurm" and not _in_slurm_step(environ):
            continue
        rank = _number(environ, rank_name)
        if rank is None:
            continue
        size = _number(environ, size_name) if size_name else None
        is_task = _in_slurm_step(environ) and environ.get("SLURM_PROCID") == environ[rank_name]
        if size is None and is_task and rank_name != "RANK":  # srun --mpi=pmix
            size = _number(environ, "SLURM_STEP_NUM_TASKS")
        if size is not None and rank >= size:
            raise TrackerError(f"{rank_name}={rank} must be below {size_name}={size}: correct or unset them")
        return Detected(launcher, rank_name, rank, size)
    return None


def has_local_rank(environ: Mapping[str, str]) -> bool:
    return _number(environ, "LOCAL_RANK") is not None


def agent_address(environ: Mapping[str, str]) -> tuple[str, int] | None:
    """Where torchrun's agent hosts its store, which is up before any process group."""
    if environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    host, port = environ.get("MASTER_ADDR"), _number(environ, "MASTER_PORT")
    return (host, port) if host and port else None


def agent_restarts(environ: Mapping[str, str]) -> int:
    return _number(environ, "TORCHELASTIC_RESTART_COUNT") or 0


def agent_folder(environ: Mapping[str, str]) -> str | None:
    """A name that only one launch of torchrun has, through all its restarts. Its run id can repeat."""
    error_file = PurePath(environ.get("TORCHELASTIC_ERROR_FILE", ""))
    attempt = error_file.parent.parent
    return str(attempt.parent) if attempt.name.startswith("attempt_") else None


def slurm_job(environ: Mapping[str, str]) -> tuple[str | None, int]:
    """The job's name across clusters, and how often it was requeued."""
    job = environ.get("SLURM_JOB_ID")
    name = f"{environ.get('SLURM_CLUSTER_NAME', '')}/{job}" if job else None
    return name, _number(environ, "SLURM_RESTART_COUNT") or 0


def _in_slurm_step(environ: Mapping[str, str]) -> bool:
    step = environ.get("SLURM_STEP_ID", "")
    return bool(environ.get("SLURM_STEP_NUM_TASKS")) and not (step.isdecimal() and int(step) >= _BATCH_STEPS)


def _number(environ: Mapping[str, str], name: str) -> int | None:
    text = environ.get(name, "").strip()
    if not text or (text == "-1" and name.endswith("RANK")):  # -1 is how many scripts say "not distributed"
        return None
    if not text.isdecimal():
        raise TrackerError(f"{name}={text!r} must be a whole number from 0 up: correct or unset it")
    return int(text)
