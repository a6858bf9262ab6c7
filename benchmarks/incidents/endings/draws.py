"""Draws the plans of the six families. A seed decides the backend too, and scenarios take turns."""

from __future__ import annotations

from msgspec.structs import replace

from .. import healthy
from ..ordinary import Dice, without_accidental_straggler
from ..plans import DATA_PLACES, Backend, Fault, Pause, Plan

_MB = 1 << 20
_EVERY_KIND = "stall,straggler,slowdown,spike,divergence,nonfinite,outlier,mismatch,resource"
_HOST_PLACES = ("prepare_step", "forward", "update_average", "housekeeping")
_LAUNCHERS = ("torchrun",) * 8 + ("spawn", "spawn", "mpirun", "mpirun", "srun")
_DEATHS = (
    # The scenario, the injector's way, and the backend if only one will do.
    ("error", "error", None),
    ("error_before_finally", "error", "gloo"),
    ("exit", "exit", None),
    ("exit_without_hooks", "bare_exit", None),
    ("segfault", "segfault", None),
    ("abort", "abort", None),
    ("bus_error", "bus_error", None),
    ("cgroup_kill", "memory", None),
    ("full_disk", "disk", None),
    ("worker_raises", "error", None),
    ("worker_crashes", "segfault", None),
    ("worker_killed", "sigkill", None),
    ("sigkill", "sigkill", None),
    ("sigterm", "sigterm", None),
    ("sigterm_to_the_job", "terminate_job", None),
    ("size_mismatch", "size", "gloo"),
    ("collective_timeout", "sleep", "gloo"),
    ("cuda_error", "cuda_error", "nccl"),
    ("gpu_out_of_memory", "gpu_memory", "nccl"),
    ("watchdog_abort", "sleep", "nccl"),
)
_LEAKS = ("memory", "worker_memory", "disk", "shared_memory", "gpu_memory")
_CACHES = ("memory", "disk", "worker_memory", "shared_memory", "disk", "gpu_memory")
_HANGS = (("gloo", "sleep"), ("gloo", "sigstop"), ("nccl", "c_sleep"), ("nccl", "gpu"))
_LONG_PAUSES = {
    0: ("evaluate", 330),
    25: ("save_checkpoint", 330),
    50: ("evaluate", 100),
    75: ("save_checkpoint", 100),
}
"""In each hundred healthy jobs, these outlast the 60 s until a stall alerts, or the 300 s of `abort_on`."""


def death(seed: int) -> Plan:
    scenario, way, backend = _DEATHS[seed % len(_DEATHS)]
    dice = _dice("death", seed, backend)
    launcher = dice.choice([each for each in _LAUNCHERS if (each, way) != ("srun", "terminate_job")])
    fewest = 3 if way == "size" else 2  # Of two sizes, neither is the odd one.
    most = 4 if launcher == "torchrun" else 3
    plan = dice.job(lambda plan: fewest <= plan.ranks <= most and plan.layout != "graph" and not plan.joins)
    rank = dice.randrange(plan.ranks)
    is_in_worker = scenario.startswith("worker")
    while is_in_worker and not plan.loads_data(rank):
        rank = dice.randrange(plan.ranks)
    workers = 1 if is_in_worker else plan.workers
    places = _HOST_PLACES + DATA_PLACES if plan.loads_data(rank) and not workers else _HOST_PLACES
    fault = Fault(
        kind="stall" if way == "sleep" else "death",
        way=way,
        ranks=(rank,),
        place=dice.choice(DATA_PLACES if is_in_worker else places),
        step=plan.steps_in(dice.uniform(0.5, 8)),
    )
    if way == "size":
        fault = replace(fault, place="reduce_metrics", size=dice.choice((0.5, 2)))
    elif scenario == "watchdog_abort":
        fault = replace(fault, way="gpu", place=None) if dice.chance(0.4) else fault
    elif not is_in_worker and dice.chance(0.1):
        fault = replace(fault, place="build_index", step=0)
    has_two_nodes = launcher == "torchrun" and way != "terminate_job" and dice.chance(0.35)
    plan = replace(
        without_accidental_straggler(replace(plan, workers=workers, pause=None, is_installed=False)),
        family="death",
        seed=seed,
        scenario=scenario,
        fault=fault,
        launcher=launcher,
        forks_ranks=launcher == "torchrun",
        second_node=dice.choice(("sharing", "apart")) if has_two_nodes else None,
        has_finally=scenario == "error_before_finally" or dice.chance(0.2),
        timeout_seconds=dice.choice((12.0, 20.0)) if way == "sleep" else plan.timeout_seconds,
    )
    return _limited(plan, dice, way, 300 * _MB) if way in ("memory", "disk") else plan


def leak(seed: int) -> Plan:
    """Twenty seeds give each resource each shape."""
    shape = ("steady", "bursts", "noisy", "quickening")[seed % 4]
    return _growing("leak", seed, _LEAKS[seed % len(_LEAKS)], shape)


def cache(seed: int) -> Plan:
    scenario = _CACHES[seed % len(_CACHES)]
    shape = ("saturating", "capped")[(seed + seed // len(_CACHES)) % 2]
    return _growing("cache", seed, scenario, "rotating" if scenario == "disk" else shape)


def _growing(family: str, seed: int, scenario: str, shape: str) -> Plan:
    way = scenario.removeprefix("worker_")
    dice = _dice(family, seed, "nccl" if way == "gpu_memory" else "gloo")
    plan = replace(_small_ddp(dice, 2), compute_seconds=dice.between(0.8, 1.2), workers=int(way != scenario))
    room = {"memory": 400 * _MB, "gpu_memory": 78 << 30}.get(way, dice.choice((64, 128)) * _MB)
    is_leak = family == "leak"
    fault = Fault(
        kind="resource",
        way=way,
        ranks=(0, 1) if way != "disk" and dice.chance(0.2) else (dice.randrange(2),),
        place="read_shard" if plan.workers else "housekeeping",
        step=plan.steps_in(dice.uniform(0, 20)),
        shape=shape,
        seconds=dice.between(150, 190) if is_leak else dice.between(40, 90),
    )
    share = 1 if is_leak else dice.uniform(0.3, 0.6)
    sharers = 1 if way == "gpu_memory" else len(fault.ranks)
    plan = replace(
        plan,
        family=family,
        seed=seed,
        scenario=f"{scenario}_{shape}",
        fault=replace(fault, size=round(share * room / sharers)),
        forks_ranks=True,
        steps=plan.steps if is_leak else plan.steps_in(160),
    )
    return plan if way == "gpu_memory" else _limited(plan, dice, way, room)


def restart(seed: int) -> Plan:
    """Eight seeds give each hang to rank 0 and to another rank. Each start really imports torch."""
    backend, way = _HANGS[seed % len(_HANGS)]
    dice = _dice("restart", seed, backend)
    plan = _small_ddp(dice, dice.choice((2, 2, 3)))
    rank = 0 if (seed + seed // len(_HANGS)) % 2 else dice.randrange(1, plan.ranks)
    place = None if way == "gpu" else dice.choice(_HOST_PLACES)
    fault = Fault(kind="stall", way=way, ranks=(rank,), place=place, step=plan.steps_in(dice.uniform(4, 10)))
    return replace(
        plan,
        family="restart",
        seed=seed,
        scenario=f"hang_{way}",
        fault=fault,
        abort_on="stall:20",
        checkpoint_every=8,
        steps=fault.step + 3,
    )


def marathon(seed: int) -> Plan:
    """One of its five faults is a hang. With the restarts, it takes ten minutes."""
    dice = _dice("marathon", seed, None)
    plan = replace(_small_ddp(dice, 3), tool="make_tracker", loggers="all", log_every=1)
    steps = plan.steps_in(420)
    ways = [dice.choice(("sleep", "sigstop", "c_sleep"))]
    ways += dice.sample(("error", "exit", "segfault", "abort", "bus_error", "sigkill", "sigterm"), 4)
    dice.shuffle(ways)
    faults = [
        Fault(
            kind="stall" if way in ("sleep", "sigstop", "c_sleep") else "death",
            way=way,
            ranks=(dice.randrange(plan.ranks),),
            place=dice.choice(_HOST_PLACES + DATA_PLACES),
            step=round(steps * (index + dice.uniform(0.2, 1)) / 5.2),
        )
        for index, way in enumerate(ways)
    ]
    return replace(
        plan,
        family="marathon",
        seed=seed,
        scenario="five_faults",
        fault=faults[0],
        later_faults=tuple(faults[1:]),
        abort_on="stall:20",
        checkpoint_every=plan.steps_in(25),
        steps=steps,
    )


def armed(seed: int) -> Plan:
    """This is a healthy job of the main campaign, which any kind of finding may end."""
    dice = _dice("armed", seed, None)
    plan = healthy.draw(dice.backend, seed)
    if seed % 100 in _LONG_PAUSES:
        work, seconds = _LONG_PAUSES[seed % 100]
        pause = Pause(work=work, every=30, seconds=seconds, has_barrier=dice.chance(0.5), is_busy=True)
        plan = replace(
            _small_ddp(dice, 3), launcher=None, scenario=f"{work}_{seconds}_s", pause=pause, steps=40
        )
    return replace(plan, family="armed", seed=seed, abort_on=_EVERY_KIND)


def _dice(family: str, seed: int, backend: Backend | None) -> Dice:
    backend = backend or Dice("gloo", f"the backend of {family}", seed).choice(("gloo", "gloo", "nccl"))
    return Dice(backend, family, seed)


def _small_ddp(dice: Dice, ranks: int) -> Plan:
    plan = dice.job(lambda plan: (plan.layout, plan.ranks) == ("ddp", ranks) and not plan.joins)
    return replace(
        plan,
        launcher="torchrun",
        pause=None,
        workers=0,
        is_installed=False,
        compute_seconds=0.4,
        loading_seconds=0.01,
    )


def _limited(plan: Plan, dice: Dice, resource: str, room: int) -> Plan:
    if resource == "memory":
        # A healthy job takes about this much, since a forked process shares most of its memory.
        room += (100 + plan.ranks * (25 * plan.workers + (25 if plan.forks_ranks else 420))) * _MB
    elif plan.family == "death":
        room = 16 * _MB
    has_runs_on_disk = resource == "disk" and not plan.second_node and dice.chance(0.4)
    return replace(plan, limit=(resource, room), runs="disk/runs" if has_runs_on_disk else plan.runs)


DRAWS = {"m": marathon, "l": leak, "c": cache, "r": restart, "d": death, "a": armed}
COUNTS = {"m": 1, "l": 20, "c": 12, "r": 8, "d": 100, "a": 100}
