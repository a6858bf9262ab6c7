"""What the variables of torchrun, MPI and Slurm say about this process.

`_LAUNCHERS` is the table of launchers, and `detect` finds the global rank in it. The functions after that
read what torchrun's agent and Slurm say about restarts. All take the environment as an argument, and a
variable that is malformed raises a `TrackerError` that names it.
"""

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
    return Launcher(name, f"{prefix}_RANK", f"{prefix}_SIZE", f"{prefix}_LOCAL_RANK", f"{prefix}_LOCAL_SIZE")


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
_BATCH_STEPS = 0xFFFFFFF0
"""Slurm's step ids from here on are the batch, extern and interactive pseudo-steps, which have no ranks."""
_SLURM_ENFORCES_WITHIN = 120
"""Slurm looks for jobs that are over their time limit only about twice a minute."""


@dataclass(frozen=True)
class DetectedRank:
    """A global rank, with the launcher and the variable that gave it."""

    launcher: str
    variable: str
    rank: int
    world_size: int | None


def present(environ: Mapping[str, str]) -> Iterator[Launcher]:
    """Yields the launchers that have set a rank, the innermost first."""
    for launcher in _LAUNCHERS:
        if _is_set(environ, launcher.rank) and (launcher is not _SLURM or _in_slurm_step(environ)):
            yield launcher


def detect(environ: Mapping[str, str]) -> DetectedRank | None:
    """Returns the global rank that the variables give, if any. A local or inherited rank is not one."""
    launcher = next(present(environ), None)
    if launcher is None:
        return None
    rank = _number(environ, launcher.rank) or 0
    size = _number(environ, launcher.size) if launcher.size else None
    is_task = _in_slurm_step(environ) and environ.get(_SLURM.rank) == environ[launcher.rank]
    if size is None and is_task and launcher is not _TORCHRUN:  # `srun --mpi=pmix` sets only a rank.
        size = _number(environ, "SLURM_STEP_NUM_TASKS")
    if _is_inherited(environ, rank, size):
        return None
    if size is not None and rank >= size:
        raise TrackerError(
            f"{launcher.rank}={rank} must be below {launcher.size}={size}: correct or unset them"
        )
    return DetectedRank(launcher.name, launcher.rank, rank, size)


def _is_inherited(environ: Mapping[str, str], rank: int, size: int | None) -> bool:
    """Returns whether `rank` is the parent's, because an inner launcher that sets none started this process.

    Lightning is such a launcher. Scripts also set its variables themselves, from their real rank,
    so only values that contradict `rank` and `size` count.
    """
    local_rank = _number_if_valid(environ, "LOCAL_RANK")
    node = _number_if_valid(environ, "NODE_RANK")
    world_size = _number_if_valid(environ, "WORLD_SIZE")
    # Torchrun gives each worker its own rank, and numbers the nodes without regard to NODE_RANK.
    if local_rank is None or world_size == 1 or "TORCHELASTIC_RUN_ID" in environ:
        return False
    if size and world_size and world_size > size:
        return True
    # Each earlier node, and each earlier process on this node, accounts for at least one lower rank.
    return local_rank > 0 and rank < (node or 0) + local_rank


def has_local_rank(environ: Mapping[str, str]) -> bool:
    return _number(environ, "LOCAL_RANK") is not None


def agent_address(environ: Mapping[str, str]) -> tuple[str, int] | None:
    """Returns where torchrun's agent hosts its store, which is up before any process group."""
    if environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    host = environ.get("MASTER_ADDR")
    port = _number(environ, "MASTER_PORT")
    return (host, port) if host and port else None


def agent_restarts(environ: Mapping[str, str]) -> int:
    """Returns how often this node's torchrun agent has restarted its workers."""
    return _number(environ, "TORCHELASTIC_RESTART_COUNT") or 0


def agent_folder(environ: Mapping[str, str]) -> str | None:
    """Returns a name that only one launch of torchrun has, through all restarts. Its run id can repeat."""
    error_file = PurePath(environ.get("TORCHELASTIC_ERROR_FILE", ""))
    attempt = error_file.parent.parent
    return str(attempt.parent) if attempt.name.startswith("attempt_") else None


def slurm_job(environ: Mapping[str, str]) -> tuple[str | None, int]:
    """Returns a name for the job that is unique across clusters, and how often it was requeued."""
    job = environ.get("SLURM_JOB_ID")
    name = f"{environ.get('SLURM_CLUSTER_NAME', '')}/{job}" if job else None
    return name, _number(environ, "SLURM_RESTART_COUNT") or 0


def is_at_slurms_time_limit(environ: Mapping[str, str], now: float) -> bool:
    """Returns whether the job's time has just run out. A job that is far beyond it has been given more."""
    end = _number_if_valid(environ, "SLURM_JOB_END_TIME")
    return end is not None and 0 <= now - end < _SLURM_ENFORCES_WITHIN


def slurm_task(environ: Mapping[str, str]) -> int:
    """Returns which of an `srun`'s tasks this is, or 0 if a launcher inside the task gives out the ranks."""
    launcher = next(present(environ), None)
    return (_number(environ, _SLURM.rank) or 0) if launcher is _SLURM else 0


def _in_slurm_step(environ: Mapping[str, str]) -> bool:
    """Returns whether `srun` started this process. A batch script has SLURM_PROCID too, but is no rank."""
    step = environ.get("SLURM_STEP_ID", "")
    is_pseudo_step = step.isdecimal() and int(step) >= _BATCH_STEPS
    return bool(environ.get("SLURM_STEP_NUM_TASKS")) and not is_pseudo_step


def _is_set(environ: Mapping[str, str], name: str) -> bool:
    text = environ.get(name, "").strip()
    means_not_distributed = text == "-1" and name.endswith("RANK")
    return bool(text) and not means_not_distributed


def _number(environ: Mapping[str, str], name: str) -> int | None:
    if not _is_set(environ, name):
        return None
    text = environ[name].strip()
    if not text.isdecimal():
        raise TrackerError(f"{name}={text!r} must be a whole number from 0 up: correct or unset it")
    return int(text)


def _number_if_valid(environ: Mapping[str, str], name: str) -> int | None:
    text = environ.get(name, "").strip()
    return int(text) if text.isdecimal() else None
