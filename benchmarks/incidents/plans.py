"""Draws a job and its fault from a seed.

Only faults with a right answer are drawn. These have none, and are left out:

- A different collective, loss, weight or param among fewer than three ranks that could agree: there is no
  majority. In a pipeline only the last stage has a loss.
- Weights that differ under FSDP or in a pipeline, where they differ by design.
- A NaN that is not logged at its step, or that begins before a pipeline's last stage: by the time that
  it is logged, the ranks that have it are not the one that made it.
- A pipeline straggler whose delay hides in the bubble and costs nothing: outside `forward` on a later
  stage, or beside a slower stage.
- A straggler from the start on a stage that no other rank runs: it looks like a larger stage.
- A stray barrier in a job with barriers of its own, or under `join`: it would pair with one of those.
- A healthy shard that always takes over 5% longer than the others: that is a straggler.
"""

from __future__ import annotations

import random
from dataclasses import dataclass, fields, replace

# The kind of finding that each fault calls for, and how many of 25 consecutive seeds have that fault.
FAULTS = {
    "python": ("stall", 4),
    "gil": ("stall", 2),
    "stopped": ("stall", 2),
    "collective": ("stall", 2),
    "early": ("stall", 2),
    "straggler": ("straggler", 6),
    "nonfinite": ("nonfinite", 3),
    "outlier": ("outlier", 2),
    "weights": ("mismatch", 1),
    "param": ("mismatch", 1),
}
CYCLE = [name for name, (_, count) in FAULTS.items() for _ in range(count)]
WAYS = {
    "python": ("sleep", "lock", "queue", "spin", "pipe"),
    "gil": ("c_sleep", "c_mutex"),
    "stopped": ("sigstop",),
    "collective": ("barrier", "broadcast"),
    "early": ("sleep", "lock", "spin", "pipe", "c_mutex", "sigstop"),
    "straggler": ("sleep", "sleep", "sleep", "spin"),
    "nonfinite": ("nan", "inf"),
    "outlier": ("labels",),
    "weights": ("nudge", "skipped_update"),
    "param": ("make_tracker", "log_params"),
}
# The shortest step grows with the CPU time that a step takes, so that eight jobs fit on two cores.
SECONDS_PER_RANK = {"ddp": 0.025, "fsdp": 0.06, "pipeline": 0.04}
DATA_PLACES = ("read_shard", "augment", "collate")
STEP_PLACES = ("forward", "update_average", "housekeeping")


def _describe(record: Fault | Plan) -> str:
    changed = (field.name for field in fields(record) if getattr(record, field.name) != field.default)
    return " ".join(f"{name}={getattr(record, name)}" for name in changed)


@dataclass(frozen=True)
class Fault:
    name: str
    way: str
    rank: int
    place: str | None = None  # a function of training.py
    after: float = 0.0  # seconds into the training loop
    size: float = 0.0  # a straggler's share of the step, a factor on the loss, or a change to a weight

    @property
    def kind(self) -> str:
        return FAULTS[self.name][0]

    def __str__(self) -> str:
        return f"({_describe(self)})"


@dataclass(frozen=True)
class Plan:
    seed: int
    layout: str  # "ddp", "fsdp" or "pipeline"
    ranks: int
    step_seconds: float
    fault: Fault | None = None
    seconds: float | None = None  # of training, without the pauses; None goes on until it is ended
    stages: int = 1
    stage_costs: tuple[float, ...] = ()  # of unbalanced stages
    quiet_stages: bool = False  # only the last stage logs
    loading_share: float = 0.2
    jitter: float = 0.05
    uneven: bool = False  # batch sizes differ by rank
    join: bool = False  # so do the numbers of batches
    log_every: int = 1
    check_every: int = 0
    phases: bool = False
    grad_norm: bool = False
    pause: str | None = None  # rank 0's "evaluate" or "save_checkpoint"
    pause_every: int = 0
    pause_seconds: float = 0.0
    pause_barrier: bool = False
    last_checkpoint_seconds: float = 0.0
    compile_seconds: float = 0.0
    loaded: bool = False

    @property
    def name(self) -> str:
        return f"{'f' if self.fault else 'h'}{self.seed}"

    @property
    def replicas(self) -> int:
        return self.ranks // self.stages

    def stage_of(self, rank: int) -> int:
        return rank // self.replicas

    def __str__(self) -> str:
        return _describe(self)


def _job(seed: int, rng: random.Random) -> Plan:
    layout, ranks, stages = rng.choice(("ddp", "fsdp", "pipeline")), rng.randint(2, 8), 1
    if layout == "pipeline":
        stages = rng.choice([count for count in range(2, ranks + 1) if ranks % count == 0])
    step_seconds = round(rng.uniform(max(0.1, ranks * SECONDS_PER_RANK[layout]), 0.5), 2)
    uneven = rng.random() < 0.4
    plan = Plan(
        seed,
        layout,
        ranks,
        step_seconds,
        stages=stages,
        quiet_stages=stages > 1 and rng.random() < 0.3,
        loading_share=round(rng.uniform(0.05, 0.4), 2),
        jitter=rng.choice((0.05, 0.15, 0.3)),
        uneven=uneven,
        join=uneven and layout == "ddp",
        log_every=rng.choice((1, 1, 1, 5)),
        check_every=rng.choice((0, 10)) if layout == "ddp" else 0,
        phases=rng.random() < 0.4,
        grad_norm=rng.random() < 0.5,
    )
    if stages > 1 and rng.random() < 0.6:
        plan = replace(plan, stage_costs=tuple(round(rng.uniform(0.5, 1.5), 1) for _ in range(stages)))
    if rng.random() < 0.35:
        every = rng.randint(8, 25)
        plan = _with_pause(plan, rng, every, min(2.0, every * step_seconds * rng.uniform(0.1, 0.3)))
    return plan


def _with_pause(plan: Plan, rng: random.Random, every: int, seconds: float) -> Plan:
    return replace(
        plan,
        pause=rng.choice(("evaluate", "save_checkpoint")),
        pause_every=every,
        pause_seconds=round(seconds, 1),
        pause_barrier=not plan.join and rng.random() < 0.5,
    )


def healthy(seed: int) -> Plan:
    rng = random.Random(f"healthy {seed}")
    plan = replace(_job(seed, rng), seconds=rng.randint(40, 45), loaded=seed % 7 == 4)
    long = round(rng.uniform(11, 15), 1)
    match seed % 10:
        case 0 | 5:
            return _with_pause(plan, rng, int(rng.uniform(16, 30) / plan.step_seconds), long)
        case 1:
            return replace(plan, last_checkpoint_seconds=long)
        case 2:
            return replace(plan, compile_seconds=long)
        case 3:
            return replace(plan, log_every=rng.choice((10, 25, 50)))
    return plan


def _has_an_answer(name: str, plan: Plan) -> bool:
    match name:
        case "collective" | "param":
            return plan.ranks >= 3
        case "outlier":
            return plan.replicas >= 3
        case "weights":
            return plan.layout == "ddp" and plan.ranks >= 3
    return True


def fault_name(seed: int) -> str:
    return CYCLE[seed * 7 % len(CYCLE)]  # 7 mixes the faults, so that a few seeds have several


def faulty(seed: int) -> Plan:
    rng, name = random.Random(f"faulty {seed}"), fault_name(seed)
    while not _has_an_answer(name, plan := _job(seed, rng)):
        pass
    first = plan.ranks - plan.replicas if name in ("nonfinite", "outlier") else 0
    rank = rng.randrange(first, plan.ranks)
    stage = plan.stage_of(rank)
    places = STEP_PLACES + (DATA_PLACES if stage in (0, plan.stages - 1) else ())
    fault = Fault(name, rng.choice(WAYS[name]), rank, after=round(rng.uniform(3, 10), 1))
    match name:
        case "python" | "gil" | "stopped":
            fault = replace(fault, place=rng.choice(places))
        case "collective":
            fault = replace(fault, place=rng.choice(places))
            plan = replace(plan, pause_barrier=False, join=False)
        case "early":
            fault = replace(fault, place=rng.choice(("build_index", "build_index", *places[:1])), after=0.0)
        case "straggler":
            fault = replace(fault, place="forward" if stage else rng.choice(places))
            fault = replace(fault, size=rng.choice((0.2, round(rng.uniform(0.2, 0.5), 2))))
            if plan.replicas == 1:
                fault = replace(fault, after=round(rng.uniform(15, 20), 1))
            elif rng.random() < 0.4:
                fault = replace(fault, after=0.0)
            plan = replace(plan, stage_costs=())
        case "nonfinite":
            plan = replace(plan, log_every=1, join=False)
        case "outlier":
            fault = replace(fault, size=round(rng.uniform(3, 10), 1), after=rng.choice((0.0, fault.after)))
        case "weights":
            fault = replace(fault, size=10.0 ** -rng.randint(2, 6))
            plan = replace(plan, check_every=rng.choice((1, 5, 10)), join=False)  # a join would mend them
        case "param":
            fault = replace(fault, after=0.0)
    return replace(plan, fault=fault)
