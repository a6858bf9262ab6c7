"""Draws faults that have no right answer in any evidence that ranktrack's threads may read.

The only mistake in such a job is to name an innocent rank. Each scenario's docstring gives its reason, and
the report prints it.
"""

from __future__ import annotations

from msgspec.structs import replace

from . import faulty
from .ordinary import Dice, without_accidental_straggler
from .plans import Backend, Plan


def draw(backend: Backend, seed: int) -> Plan:
    dice = Dice(backend, "unanswerable", seed)
    scenarios = _SCENARIOS[backend]
    scenario = scenarios[seed % len(scenarios)]
    plan = without_accidental_straggler(scenario(dice))
    return replace(plan, family="unanswerable", seed=seed, scenario=scenario.__name__)


def two_ranks_in_different_collectives(dice: Dice) -> Plan:
    """Each of the two waits for the other, and there is no majority."""
    plan = dice.job(lambda plan: plan.ranks == 2 and plan.layout != "graph")
    return faulty.on_host(faulty.without_other_barriers(plan), dice, "stall", "barrier")


def two_ranks_with_different_values(dice: Dice) -> Plan:
    """A loss, a param or a version differs, and there is no majority."""
    plan = faulty.job_with_own_losses(dice, 2, 2)
    if plan.ranks > 2 or dice.chance(0.5):
        return faulty.with_bad_data(plan, dice, "outlier", "labels", size=dice.between(3, 10))
    return faulty.with_fault(plan, dice, "mismatch", dice.choice(("first_params", "version")), step=0)


def nan_that_its_rank_does_not_log(dice: Dice) -> Plan:
    """By the time that a NaN is logged, every rank has it. The silent faults ask for its rank."""
    plan = dice.job(lambda plan: plan.stages == 1 and plan.tensor_ranks == 1 and plan.log_every > 1)
    plan = replace(plan, joins=False)
    return faulty.with_bad_data(plan, dice, "nonfinite", "nan", step=plan.log_every + 2)


def lone_stage_that_is_always_slow(dice: Dice) -> Plan:
    """No other rank runs that stage, so it looks like a larger one."""
    plan = dice.job(lambda plan: plan.stage_ranks == 1)
    return faulty.on_host(plan, dice, "straggler", "sleep", ["forward"], size=dice.between(0.2, 0.5), step=0)


def stray_queued_collective(dice: Dice) -> Plan:
    """The host goes on, and only the flight recorder's entries say which collective each rank has queued."""
    plan = dice.job(lambda plan: plan.layout in ("ddp", "fsdp") and plan.ranks >= 3)
    return faulty.on_host(faulty.without_other_barriers(plan), dice, "stall", "queued_broadcast")


def hung_gpu_in_a_graph(dice: Dice) -> Plan:
    """A replayed graph moves no counter, and every host waits for its own GPU."""
    return faulty.with_fault(dice.job(lambda plan: plan.layout == "graph"), dice, "stall", "gpu")


def faulty_gpu_in_a_ring(dice: Dice) -> Plan:
    """A group has one counter of what has started, in which the sends hide the collectives."""
    plan = dice.job(lambda plan: plan.layout == "ring" and not plan.has_phases)
    kind = dice.choice(("stall", "stall", "straggler"))
    return faulty.with_fault(plan, dice, kind, "gpu", size=dice.between(0.2, 0.5))


_ON_BOTH = (
    two_ranks_in_different_collectives,
    two_ranks_with_different_values,
    nan_that_its_rank_does_not_log,
    lone_stage_that_is_always_slow,
)
_SCENARIOS = {
    "gloo": _ON_BOTH,
    "nccl": (stray_queued_collective, hung_gpu_in_a_graph, faulty_gpu_in_a_ring, *_ON_BOTH),
}
REASONS = {scenario.__name__: scenario.__doc__ for each in _SCENARIOS.values() for scenario in each}
