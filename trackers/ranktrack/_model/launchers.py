"""What a launcher's variables say about this process."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath

from ranktrack._model.records import TrackerError


@dataclass(frozen=True)
class Launcher:
    """A launcher's name, and the names of the variables that it sets."""

    name: str
    rank: str
    size: str | None = None
    local_rank: str | None = None
    ranks_per_node: str | None = None


def _prefixed(name: str, prefix: str) -> Launcher:
    return Launcher(name, *(f"{prefix}_{part}" for part in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")))


_TORCHRUN = Launcher("torchrun or compatible", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_SLURM = Launcher(
    "Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"
)
# Inner launchers come first, because torchrun and mpirun inherit the variables of an srun around them.
_LAUNCHERS = (
    _TORCHRUN,
    _prefixed("Open MPI", "OMPI_COMM_WORLD"),
    _prefixed("MVAPICH2", "MV2_COMM_WORLD"),
    _prefixed("jsrun", "JSM_NAMESPACE"),
    Launcher("MPICH or Intel MPI", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    Launcher("MPICH or Intel MPI", "PMI_ID", "PMI_SIZE"),
    Launcher("Cray PALS", "PALS_RANKID"),
    Launcher("PMIx", "PMIX_RANK"),
    _SLURM,
)
_BATCH_STEPS = 0xFFFFFFF0  # Slurm's ids from here on are the batch, extern and interactive pseudo-steps


@dataclass(frozen=True)
class DetectedRank:
    launcher: str
    variable: str
    rank: int
    world_size: int | None


def present(environ: Mapping[str, str]) -> Iterator[Launcher]:
    """The launchers that have set a rank, innermost first."""
    for launcher in _LAUNCHERS:
        if _is_set(environ, launcher.rank) and (launcher is not _SLURM or _in_slurm_step(environ)):
            yield launcher


def detect(environ: Mapping[str, str]) -> DetectedRank | None:
    """The global rank that the variables give, if any. A local or inherited rank is never taken for one."""
    launcher = next(present(environ), None)
    if launcher is None:
        return None
    rank = _number(environ, launcher.rank) or 0
    size = _number(environ, launcher.size) if launcher.size else None
    is_task = _in_slurm_step(environ) and environ.get(_SLURM.rank) == environ[launcher.rank]
    if size is None and is_task and launcher is not _TORCHRUN:  # srun --mpi=pmix
        size = _number(environ, "SLURM_STEP_NUM_TASKS")
    if _is_inherited(environ, rank, size):
        return None
    if size is not None and rank >= size:
        raise TrackerError(
            f"{launcher.rank}={rank} must be below {launcher.size}={size}: correct or unset them"
        )
    return DetectedRank(launcher.name, launcher.rank, rank, size)


def _is_inherited(environ: Mapping[str, str], rank: int, size: int | None) -> bool:
    """Whether `rank` is the parent's, and an inner launcher that sets no global rank started this process.

    Lightning is such a launcher. Scripts also set its variables themselves, from their real rank,
    so only values that contradict `rank` and `size` count.
    """
    local_rank, node, world_size = (
        int(text) if (text := environ.get(name, "").strip()).isdecimal() else None
        for name in ("LOCAL_RANK", "NODE_RANK", "WORLD_SIZE")
    )
    # torchrun gives each worker its own rank, and numbers the nodes without regard to NODE_RANK.
    if local_rank is None or world_size == 1 or "TORCHELASTIC_RUN_ID" in environ:
        return False
    if size and world_size and world_size > size:
        return True
    # Each earlier node, and each earlier process on this node, accounts for at least one lower rank.
    return local_rank > 0 and rank < (node or 0) + local_rank


def has_local_rank(environ: Mapping[str, str]) -> bool:
    return _number(environ, "LOCAL_RANK") is not None


def agent_address(environ: Mapping[str, str]) -> tuple[str, int] | None:
    """Where torchrun's agent hosts its store, which is up before any process group."""
    if environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    host = environ.get("MASTER_ADDR")
    port = _number(environ, "MASTER_PORT")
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


def slurm_task(environ: Mapping[str, str]) -> int:
    """Which of an `srun`'s tasks this is, if no launcher inside the task has given out ranks of its own."""
    launcher = next(present(environ), None)
    return (_number(environ, _SLURM.rank) or 0) if launcher is _SLURM else 0


def _in_slurm_step(environ: Mapping[str, str]) -> bool:
    step = environ.get("SLURM_STEP_ID", "")
    return bool(environ.get("SLURM_STEP_NUM_TASKS")) and not (step.isdecimal() and int(step) >= _BATCH_STEPS)


def _is_set(environ: Mapping[str, str], name: str) -> bool:
    text = environ.get(name, "").strip()
    return bool(text) and not (text == "-1" and name.endswith("RANK"))  # how scripts say "not distributed"


def _number(environ: Mapping[str, str], name: str) -> int | None:
    if not _is_set(environ, name):
        return None
    text = environ[name].strip()
    if not text.isdecimal():
        raise TrackerError(f"{name}={text!r} must be a whole number from 0 up: correct or unset it")
    return int(text)
