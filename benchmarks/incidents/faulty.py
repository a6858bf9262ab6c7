"""Draws jobs with a fault that has a right answer. A straggler always costs at least a fifth of the step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from .ordinary import Dice, with_pause, without_accidental_straggler
from .plans import DATA_PLACES, Backend, Fault, Plan

_BLOCKING_WAYS = ("sleep", "lock", "queue", "pipe")
_GIL_WAYS = ("c_sleep", "c_mutex")
_SHORT_TIMEOUT_SECONDS = 20.0
"""A collective's timeout, if the job is to reach it. It leaves the time in which a stall should be found."""


def draw(backend: Backend, seed: int) -> Plan:
    dice = Dice(backend, "faulty", seed)
    scenarios = _SCENARIOS[backend]
    # The factor has no divisor in common with their number, and gives a few seeds several scenarios.
    scenario = scenarios[seed * 13 % len(scenarios)]
    plan = without_accidental_straggler(scenario(dice))
    return replace(plan, family="faulty", seed=seed, scenario=scenario.__name__)


def with_fault(plan: Plan, dice: Dice, kind: str, way: str, **details: Any) -> Plan:
    """Adds a fault. Unless `details` say otherwise, it strikes any one rank after a few seconds."""
    details.setdefault("ranks", (dice.randrange(plan.trainers),))
    # The first steps have collectives of their own, and may be slow.
    details.setdefault("step", max(5, plan.steps_in(dice.uniform(3, 8))))
    return replace(plan, fault=Fault(kind=kind, way=way, **details))


def on_host(
    plan: Plan, dice: Dice, kind: str, way: str, places: Sequence[str] | None = None, **details: Any
) -> Plan:
    """Adds a fault in one of the `places`, or else in any function that the rank's training thread runs."""
    ranks = details.setdefault("ranks", (dice.randrange(plan.trainers),))
    if places is None:
        places = ["prepare_step", "update_average", "housekeeping"]
        if plan.layout != "graph":
            places += ["forward", "forward"]
        if plan.loads_data(ranks[0]) and not plan.workers:
            places += DATA_PLACES
    return with_fault(plan, dice, kind, way, place=dice.choice(places), **details)


def without_other_barriers(plan: Plan) -> Plan:
    """Removes the collectives that a stray one would pair with, so that the job does hang."""
    pause = replace(plan.pause, has_barrier=False) if plan.pause else None
    return replace(plan, pause=pause, joins=False, has_buffers=False)


def _pair_in_one_stage(plan: Plan, dice: Dice) -> tuple[int, ...]:
    """Returns two ranks of which neither can keep the other from reaching the fault."""
    first = dice.randrange(plan.stages) * plan.stage_ranks
    return tuple(sorted(dice.sample(range(first, first + plan.stage_ranks), 2)))


def _loading_rank(plan: Plan, dice: Dice) -> tuple[int]:
    return (dice.choice([rank for rank in range(plan.trainers) if plan.loads_data(rank)]),)


def _is_eager(plan: Plan) -> bool:
    """Whether Python runs the model at every step, as it does not for a CUDA graph."""
    return plan.layout != "graph"


def _counts_starts(plan: Plan) -> bool:
    """Whether torch's counters say which collectives a GPU has started. `unanswerable` has the others."""
    return plan.layout not in ("graph", "ring")


# Stalls


def hang(dice: Dice) -> Plan:
    return on_host(dice.job(), dice, "stall", dice.choice((*_BLOCKING_WAYS, "spin")))


def lasting_hang(dice: Dice) -> Plan:
    """The job is watched for longer, since the finding must not be resolved or changed."""
    return replace(on_host(dice.job(), dice, "stall", dice.choice(_BLOCKING_WAYS)), linger_seconds=20.0)


def hang_after_a_long_pause(dice: Dice) -> Plan:
    plan = dice.job()
    every = max(8, plan.steps_in(5))
    plan = with_pause(plan, dice, every, dice.uniform(11, 13))
    return on_host(plan, dice, "stall", dice.choice(_BLOCKING_WAYS), step=2 * every - 2)


def hang_beside_an_evaluator(dice: Dice) -> Plan:
    plan = dice.job(lambda plan: plan.layout == "ddp" and plan.ranks >= 3 and not plan.joins)
    plan = replace(plan, evaluator=dice.choice(("idle", "polling")), evaluate_every=5)
    return on_host(plan, dice, "stall", dice.choice(_BLOCKING_WAYS))


def hang_in_an_installed_package(dice: Dice) -> Plan:
    return on_host(dice.job(lambda plan: plan.is_installed), dice, "stall", dice.choice(_BLOCKING_WAYS))


def hang_with_the_gil(dice: Dice) -> Plan:
    return on_host(dice.job(), dice, "stall", dice.choice(_GIL_WAYS))


def hang_while_a_victim_holds_the_gil(dice: Dice) -> Plan:
    plan = dice.job(lambda plan: plan.ranks >= 3)
    victim, culprit = dice.sample(range(plan.ranks), 2)
    plan = replace(plan, gil_reader=victim, readers=dice.choice(("none", "chief")), read_every=10)
    return on_host(plan, dice, "stall", dice.choice(_BLOCKING_WAYS), ranks=(culprit,))


def hang_in_a_worker(dice: Dice) -> Plan:
    plan = replace(dice.job(lambda plan: not plan.joins and plan.ranks <= 6), workers=dice.choice((1, 2)))
    way = dice.choice((*_BLOCKING_WAYS, "c_mutex"))
    return on_host(plan, dice, "stall", way, DATA_PLACES, ranks=_loading_rank(plan, dice))


def hang_in_a_backward_hook(dice: Dice) -> Plan:
    return on_host(dice.job(_is_eager), dice, "stall", dice.choice(_BLOCKING_WAYS), ["scale_gradient"])


def hang_before_the_first_step(dice: Dice) -> Plan:
    way = dice.choice((*_BLOCKING_WAYS, "c_mutex", "sigstop"))
    return on_host(dice.job(), dice, "stall", way, ["build_index", "build_index", "prepare_step"], step=0)


def hang_until_the_timeout(dice: Dice) -> Plan:
    """The waiting ranks die, by NCCL's watchdog or by gloo's error, and the launcher leaves the rest."""
    # Other groups than the default one would keep torch's ten minutes.
    plan = dice.job(lambda plan: plan.layout in ("ddp", "fsdp", "ring"))
    # The timeout of a queued collective is already running, so no host may be far ahead.
    plan = replace(plan, readers="all", read_every=1, timeout_seconds=_SHORT_TIMEOUT_SECONDS)
    plan = on_host(plan, dice, "stall", dice.choice(_BLOCKING_WAYS), is_fatal=True)
    return replace(plan, linger_seconds=_SHORT_TIMEOUT_SECONDS + 5)


def two_hangs(dice: Dice) -> Plan:
    plan = dice.job(lambda plan: plan.stage_ranks >= 2 and plan.ranks >= 4 and not plan.joins)
    ranks = _pair_in_one_stage(plan, dice)
    places = DATA_PLACES if plan.loads_data(ranks[0]) and not plan.workers else ["prepare_step"]
    return on_host(plan, dice, "stall", dice.choice((*_BLOCKING_WAYS, "c_sleep")), places, ranks=ranks)


def hung_gpu(dice: Dice) -> Plan:
    return with_fault(dice.job(_counts_starts), dice, "stall", "gpu")


def two_hung_gpus(dice: Dice) -> Plan:
    plan = dice.job(lambda plan: plan.stage_ranks >= 2 and plan.ranks >= 4 and _counts_starts(plan))
    return with_fault(plan, dice, "stall", "gpu", ranks=_pair_in_one_stage(plan, dice))


def stopped_process(dice: Dice) -> Plan:
    return with_fault(dice.job(), dice, "stall", "sigstop")


def rank_that_never_starts(dice: Dice) -> Plan:
    """Only a launched script has a tracker before its group has formed. Rank 0 must be there to write."""
    plan = dice.job(lambda plan: plan.is_launched)
    return with_fault(plan, dice, "stall", "absent", ranks=(dice.randrange(1, plan.ranks),), step=0)


def stray_collective(dice: Dice) -> Plan:
    plan = without_other_barriers(dice.job(lambda plan: plan.ranks >= 3 and _is_eager(plan)))
    way = dice.choice(("barrier", "broadcast")) if plan.backend == "gloo" else "barrier"
    return on_host(plan, dice, "stall", way)


def early_stop_on_one_rank(dice: Dice) -> Plan:
    plan = without_other_barriers(dice.job(lambda plan: plan.ranks >= 3 and _is_eager(plan)))
    return with_fault(replace(plan, has_last_barrier=True), dice, "stall", "early_stop")


def validation_on_one_rank(dice: Dice) -> Plan:
    """After the loop, rank 0 validates through DDP's wrapper, which broadcasts the buffers."""
    plan = dice.job(lambda plan: plan.has_buffers and plan.ranks >= 3 and not plan.joins)
    # Without a last barrier the others leave. That makes gloo raise an error, and NCCL wait.
    is_fatal = plan.backend == "gloo" and not plan.has_last_barrier
    plan = with_fault(plan, dice, "stall", "validation", ranks=(0,), place="validate", is_fatal=is_fatal)
    return replace(plan, steps=plan.fault.step)


# Stragglers


def _slowed(plan: Plan, dice: Dice) -> dict[str, Any]:
    """Returns the size of a straggler, and its first step if that is not to be the usual one."""
    details = {"size": dice.choice((0.2, dice.between(0.2, 0.5)))}
    if plan.stage_ranks == 1:  # A lone stage can only be compared with its own past.
        details["step"] = plan.steps_in(dice.uniform(15, 20))
    elif dice.chance(0.4):
        details["step"] = 0
    return details


def _cannot_catch_up(plan: Plan) -> bool:
    """Whether a slow host stays behind. One that may run ahead would make up for it in rank 0's pauses."""
    return plan.backend == "gloo" or not plan.pause or (plan.readers == "all" and plan.read_every == 1)


def slow_host(dice: Dice) -> Plan:
    plan = dice.job(_cannot_catch_up)
    return on_host(plan, dice, "straggler", "sleep", **_slowed(plan, dice))


def busy_host(dice: Dice) -> Plan:
    """The rank computes for the extra time, where the others of this kind sleep."""
    plan = replace(dice.job(lambda plan: plan.stages == 1), readers="all", read_every=1)
    places = ["prepare_step"] if plan.workers else DATA_PLACES
    return on_host(plan, dice, "straggler", "spin", places, size=dice.between(0.2, 0.3))


def slow_worker(dice: Dice) -> Plan:
    # The worker would make up for its delay during a pause.
    plan = replace(dice.job(lambda plan: not plan.joins and plan.ranks <= 6), workers=1, pause=None)
    ranks = _loading_rank(plan, dice)
    return on_host(plan, dice, "straggler", "sleep", DATA_PLACES, ranks=ranks, **_slowed(plan, dice))


def slow_backward_hook(dice: Dice) -> Plan:
    plan = dice.job(lambda plan: _is_eager(plan) and _cannot_catch_up(plan))
    return on_host(plan, dice, "straggler", "sleep", ["scale_gradient"], **_slowed(plan, dice))


def two_slow_hosts(dice: Dice) -> Plan:
    plan = dice.job(lambda plan: plan.stage_ranks >= 5 and _cannot_catch_up(plan))
    return on_host(
        plan, dice, "straggler", "sleep", ranks=_pair_in_one_stage(plan, dice), **_slowed(plan, dice)
    )


def slow_gpu(dice: Dice) -> Plan:
    # A slow GPU on a light stage would hide behind a heavier one.
    plan = dice.job(lambda plan: _counts_starts(plan) and len(set(plan.stage_costs)) == 1)
    return with_fault(plan, dice, "straggler", "gpu", **_slowed(plan, dice))


def collections_on_one_rank(dice: Dice) -> Plan:
    """One rank holds the GIL at every tenth step. No host is ahead, since a backlog would hide that."""
    plan = replace(dice.job(lambda plan: plan.stage_ranks > 1), readers="all", read_every=1)
    way = dice.choice(("gc", "c_call"))
    return on_host(plan, dice, "straggler", way, ["prepare_step"], size=dice.between(0.2, 0.3))


# Values and settings


def job_with_own_losses(dice: Dice, fewest: int, most: int = 8) -> Plan:
    """Draws a job in which between `fewest` and `most` ranks each log the loss of their own batch."""

    def fits(plan: Plan) -> bool:
        return plan.loggers != "chief" and plan.tensor_ranks == 1 and fewest <= plan.stage_ranks <= most

    return replace(dice.job(fits), joins=False)


def with_bad_data(plan: Plan, dice: Dice, kind: str, way: str, **details: Any) -> Plan:
    """Spoils the labels of one rank that computes a loss."""
    details.setdefault("ranks", (dice.randrange(plan.trainers - plan.stage_ranks, plan.trainers),))
    return with_fault(plan, dice, kind, way, place="read_shard", **details)


def nonfinite_loss(dice: Dice) -> Plan:
    plan = replace(job_with_own_losses(dice, 2), log_every=1)
    return with_bad_data(plan, dice, "nonfinite", dice.choice(("nan", "inf")))


def loss_that_stays_apart(dice: Dice) -> Plan:
    start = {"step": 0} if dice.chance(0.5) else {}
    plan = job_with_own_losses(dice, 3)
    return with_bad_data(plan, dice, "outlier", "labels", size=dice.between(3, 10), **start)


def differing_weights(dice: Dice) -> Plan:
    plan = dice.job(lambda plan: plan.check_every and plan.ranks >= 3 and not plan.joins)
    plan = replace(plan, check_every=dice.choice((1, 5, 10)))
    way = dice.choice(("nudge", "skipped_update"))
    return with_fault(plan, dice, "mismatch", way, size=10.0 ** -dice.randint(2, 6))


def differing_param(dice: Dice) -> Plan:
    plan = dice.job(lambda plan: plan.ranks >= 3 and not plan.is_launched)
    return with_fault(plan, dice, "mismatch", dice.choice(("first_params", "later_params")), step=0)


def differing_torch(dice: Dice) -> Plan:
    return with_fault(dice.job(lambda plan: plan.ranks >= 3), dice, "mismatch", "version", step=0)


_COUNTS: dict[Callable[[Dice], Plan], tuple[int, int]] = {
    # How many of 50 consecutive seeds have the scenario, on gloo and on NCCL.
    hang: (5, 3),
    lasting_hang: (1, 1),
    hang_after_a_long_pause: (1, 1),
    hang_beside_an_evaluator: (1, 1),
    hang_in_an_installed_package: (1, 1),
    hang_with_the_gil: (2, 2),
    hang_while_a_victim_holds_the_gil: (0, 2),
    hang_in_a_worker: (2, 2),
    hang_in_a_backward_hook: (2, 2),
    hang_before_the_first_step: (3, 2),
    hang_until_the_timeout: (1, 2),
    two_hangs: (2, 1),
    hung_gpu: (0, 4),
    two_hung_gpus: (0, 1),
    stopped_process: (3, 2),
    rank_that_never_starts: (1, 1),
    stray_collective: (3, 1),
    early_stop_on_one_rank: (1, 1),
    validation_on_one_rank: (1, 1),
    slow_host: (5, 4),
    busy_host: (1, 1),
    slow_worker: (1, 1),
    slow_backward_hook: (1, 1),
    two_slow_hosts: (1, 1),
    slow_gpu: (0, 3),
    collections_on_one_rank: (2, 1),
    nonfinite_loss: (3, 2),
    loss_that_stays_apart: (2, 2),
    differing_weights: (2, 1),
    differing_param: (1, 1),
    differing_torch: (1, 1),
}
_SCENARIOS = {
    backend: [scenario for scenario, counts in _COUNTS.items() for _ in range(counts[column])]
    for column, backend in enumerate(("gloo", "nccl"))
}
