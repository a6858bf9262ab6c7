"""Describes one job of the campaign: its layout, its habits, and its fault if it has one."""

from __future__ import annotations

from typing import Literal, get_args

import msgspec

Backend = Literal["gloo", "nccl"]
Family = Literal["faulty", "healthy", "unanswerable", "silent", "benign"]
Ending = Literal["death", "leak", "cache", "restart", "marathon", "armed"]
"""These are the families of `endings/`."""
Method = Literal["local_sgd", "post_local_sgd", "experts", "gan", "rl"]
"""These layouts are ways of training under DDP."""

PLAN_FILE = "plan.json"
"""The ranks read their plan from this file in the job's folder."""

KINDS_WITH_A_PLACE = ("stall", "straggler", "slowdown")
"""A finding of these kinds should name the function in which the fault strikes."""

DATA_PLACES = ("read_shard", "augment", "collate")
"""These functions of the workload make a batch. They run in the loader's workers if it has any."""


class Fault(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What goes wrong in a job, which is also the answer that a finding should give.

    Attributes:
        kind: The kind of finding that it calls for, or "death".
        way: How the injector brings it about.
        ranks: The ranks that it strikes.
        place: The function of the workload in which it strikes.
        step: The first step that it affects.
        size: A straggler's share of the step, a factor on the loss or on the step's time, a change to a
            weight, a learning rate, or the bytes that a leak or a cache has taken after `seconds`.
        shape: How it gets there.
        leeway: By how many steps a finding may miss `step`, or None if it need not give one.
        is_fatal: Whether ranks die of it.
    """

    kind: str
    way: str
    ranks: tuple[int, ...]
    place: str | None = None
    step: int = 0
    size: float = 0.0
    shape: str = ""
    seconds: float = 0.0
    leeway: int | None = None
    is_fatal: bool = False

    @property
    def guilty(self) -> tuple[int, ...]:
        """The ranks that a finding may name. No rank is to blame for a fault of the whole job."""
        return () if self.kind in ("divergence", "slowdown") else self.ranks


class Pause(msgspec.Struct, frozen=True, kw_only=True):
    """Work that rank 0 does alone at regular steps, by design."""

    work: Literal["evaluate", "save_checkpoint"]
    every: int
    seconds: float
    has_barrier: bool
    is_busy: bool = False
    """Whether it really runs a model or writes files, where others only sleep."""


class Plan(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Everything that decides how a job behaves."""

    backend: Backend
    family: Family | Ending = "healthy"
    seed: int = 0
    scenario: str = ""
    """The job's row in the report."""
    fault: Fault | None = None
    later_faults: tuple[Fault, ...] = ()
    """Each restart has the next of these for its fault."""
    linger_seconds: float = 3.0
    """How long the job goes on after the right finding, so that a wrong sequel is seen."""

    # How the work is divided.
    layout: Literal["ddp", "fsdp", "pipeline", "mesh", "ring", "graph"] | Method
    ranks: int
    stage_costs: tuple[float, ...] = (1.0,)
    """Each pipeline stage's relative amount of work."""
    tensor_ranks: int = 1
    expert_ranks: int = 1
    evaluator: Literal["idle", "polling", "waited_for"] | None = None
    """If set, the last rank does not train."""

    # How the job starts and ends.
    tool: Literal["make_tracker", "tensorboard", "wandb", "lm-resiliency"] = "make_tracker"
    """What the script calls. With TensorBoard and W&B, it is started by `ranktrack run`."""
    is_installed: bool = False
    """Whether the workload is a package in site-packages."""
    has_agent: bool = True
    """Whether the store lives outside the ranks, as under torchrun, or in rank 0, as under srun."""
    binds_device: bool = False
    """Whether `init_process_group` gets the device, and so makes NCCL's communicator at once."""
    timeout_seconds: float = 600.0
    compile_seconds: float = 0.0
    last_checkpoint_seconds: float = 0.0
    has_last_barrier: bool = False
    has_loaded_cores: bool = False
    abort_on: str = ""
    runs: str = "runs"
    has_finally: bool = False
    """Whether a `finally` destroys the process group, while the tool still runs."""

    # What a real launcher starts. Without one, the campaign forks the ranks itself.
    launcher: Literal["torchrun", "spawn", "mpirun", "srun"] | None = None
    forks_ranks: bool = False
    """Whether torchrun forks its ranks, which saves importing torch in each."""
    second_node: Literal["sharing", "apart"] | None = None
    """If set, the upper half of the ranks is on another node, which shares the run folder or does not."""
    limit: tuple[Literal["memory", "shared_memory", "disk"], int] | None = None
    checkpoint_every: int = 0
    """If set, torchrun restarts the job after each fault, and it goes on from its checkpoint."""

    # What a step does.
    steps: int = 100_000
    compute_seconds: float
    loading_seconds: float = 0.0
    jitter: float = 0.05
    workers: int = 0
    slow_loader: tuple[int, float] | None = None
    """A rank whose loading takes this many seconds instead, which other work hides."""
    has_buffers: bool = False
    has_uneven_batches: bool = False
    has_uneven_lengths: bool = False
    joins: bool = False
    """Whether the ranks' epochs differ in length, under DDP's `join`."""
    clips_gradients: bool = False
    accumulation: int = 1
    has_scaler: bool = False
    """Whether gradients pass through float16, under a `GradScaler` that overflows every few dozen steps."""

    # What shapes the loss.
    optimizer: Literal["SGD", "Adam"] = "SGD"
    learning_rate: float = 0.1
    restart_every: int = 0
    """After so many steps the learning rate has fallen to zero, and starts again."""
    level_every: int = 0
    """After so many steps a curriculum moves on to a harder problem."""
    difficulty_spread: float = 0.0
    """The batches' losses vary by this share, beyond the 4% that their size explains."""

    # Which hosts wait for their GPUs.
    readers: Literal["all", "chief", "none"] = "all"
    read_every: int = 1
    has_blocking_copy: bool = False
    gil_reader: int | None = None
    """A rank that waits for its GPU at every step without releasing the GIL."""

    # What is logged.
    loggers: Literal["all", "last_stage", "chief"] = "all"
    log_every: int = 1
    smoothing: Literal["mean", "exponential"] | None = None
    check_every: int = 0
    has_phases: bool = False

    # What happens between steps.
    pause: Pause | None = None
    collection_seconds: float = 0.0
    """How long each rank's garbage collections take. They come at different steps on different ranks."""
    generate_every: int = 0
    longest_completion_seconds: float = 0.0
    test_every: int = 0
    """After so many steps all ranks compute the loss of a held-out batch."""
    evaluate_every: int = 0
    evaluator_delay_seconds: float = 0.0
    """By how much one of the evaluator's turns outlasts the training between two of them."""

    @property
    def name(self) -> str:
        return f"{self.backend}-{self.family[0]}{self.seed}"

    @property
    def is_launched(self) -> bool:
        return self.tool in ("tensorboard", "wandb")

    @property
    def is_about_endings(self) -> bool:
        return self.family in get_args(Ending)

    @property
    def faults(self) -> tuple[Fault, ...]:
        return (self.fault, *self.later_faults) if self.fault else ()

    @property
    def destination(self) -> str:
        """The backend that ranktrack is given."""
        return "webhook" if self.family in ("leak", "cache") else "local"

    @property
    def command(self) -> list[str]:
        return (
            ["ranktrack", "run", "--backend", self.destination, "train.py"]
            if self.is_launched
            else ["train.py"]
        )

    @property
    def load(self) -> float:
        """The job takes as much CPU time as so many ordinary ranks. Short lives and imports cost more."""
        cost = {"death": 4 if self.forks_ranks else 9, "restart": 8, "leak": 0.8, "cache": 0.8}
        return self.ranks * cost.get(self.family, 1)

    @property
    def trainers(self) -> int:
        """The number of ranks that train."""
        return self.ranks - 1 if self.evaluator else self.ranks

    @property
    def stages(self) -> int:
        return len(self.stage_costs)

    @property
    def stage_ranks(self) -> int:
        """The number of ranks that run each stage."""
        return self.trainers // self.stages

    @property
    def microbatches(self) -> int:
        return 2 if self.stages > 1 else self.accumulation

    @property
    def chief(self) -> int:
        """The rank that logs if only one does. In a pipeline, only the last stage has a loss."""
        return self.trainers - 1 if self.stages > 1 else 0

    @property
    def step_seconds(self) -> float:
        """How long a healthy step takes, without jitter, pauses and overheads."""
        if self.workers:
            return self.compute_seconds
        if self.backend == "gloo":
            return self.compute_seconds + self.loading_seconds
        intervals = [self.waits_every(rank) for rank in range(self.trainers)]
        return self.compute_seconds + self.loading_seconds / min(intervals)

    def stage_of(self, rank: int) -> int:
        return rank // self.stage_ranks

    def loads_data(self, rank: int) -> bool:
        return self.stage_of(rank) in (0, self.stages - 1)

    def logs(self, rank: int) -> bool:
        if self.loggers == "chief":
            return rank == self.chief
        return self.loggers == "all" or self.stage_of(rank) == self.stages - 1

    def reads_loss(self, rank: int) -> bool:
        return self.readers == "all" or (self.readers == "chief" and rank == self.chief)

    def waits_every(self, rank: int) -> float:
        """Returns after how many steps the rank's host waits until its GPU has nothing left to do."""
        intervals = [float("inf")]
        if self.reads_loss(rank):
            intervals.append(self.read_every)
        if self.is_launched and self.logs(rank):
            intervals.append(self.log_every)
        if rank == self.gil_reader:
            intervals.append(1)
        return min(intervals)

    def microbatch_seconds(self, rank: int) -> float:
        """Returns how long the rank computes for one microbatch, so that all take `compute_seconds`."""
        critical_path = sum(self.stage_costs) + (self.microbatches - 1) * max(self.stage_costs)
        return self.compute_seconds * self.stage_costs[self.stage_of(rank)] / critical_path

    def steps_in(self, seconds: float) -> int:
        return max(1, round(seconds / self.step_seconds))
