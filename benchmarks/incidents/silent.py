"""Draws launched jobs with a fault that neither stops them nor shows in what their one logging rank logs.

Each scenario's docstring gives the sizes that a user would call a fault, and the report prints it. They were
chosen without regard to the rules. A rank that skips a whole step is left out: it only takes the next batch.
"""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from .faulty import on_host, with_bad_data, with_fault, without_other_barriers
from .ordinary import Dice, without_accidental_straggler
from .plans import Backend, Plan


def draw(backend: Backend, seed: int) -> Plan:
    dice = Dice(backend, "silent", seed)
    # The factor has no divisor in common with their number, and gives a few seeds several scenarios.
    scenario = _SCENARIOS[seed * 8 % len(_SCENARIOS)]
    plan = without_accidental_straggler(scenario(dice))
    return replace(plan, family="silent", seed=seed, scenario=scenario.__name__)


def _any_step(dice: Dice) -> int:
    """Returns a step at which the loss may still be falling, or may have settled."""
    return dice.randint(40, 140)


def _whole_job(plan: Plan) -> tuple[int, ...]:
    return tuple(range(plan.ranks))


def nan_loss(dice: Dice) -> Plan:
    """One label of one batch is NaN or infinite."""
    way = dice.choice(("nan", "inf"))
    return with_bad_data(dice.launched_job(), dice, "nonfinite", way, step=_any_step(dice), leeway=0)


def nan_gradient(dice: Dice) -> Plan:
    """One activation of either block has a NaN gradient. There is no scaler, which would make it routine."""
    plan = replace(dice.launched_job(), has_scaler=False)
    way = f"root_in_block_{dice.randrange(2)}"
    return with_fault(plan, dice, "nonfinite", way, step=_any_step(dice), leeway=0)


def bad_batch(dice: Dice) -> Plan:
    """One batch has 3 to 100 times the usual loss."""
    way = dice.choice(("noisy_batch", "scaled_batch"))
    size = dice.magnitude(3, 100)
    return with_bad_data(dice.launched_job(), dice, "spike", way, size=size, step=_any_step(dice), leeway=0)


def sudden_divergence(dice: Dice) -> Plan:
    """The learning rate jumps. Within 8 steps the loss is 5 times its best or far more, and stays there."""
    # Clipping keeps the values finite.
    plan = replace(dice.launched_job(), optimizer="SGD", learning_rate=0.3, clips_gradients=True)
    details = {"ranks": _whole_job(plan), "size": dice.magnitude(10, 100), "step": _any_step(dice)}
    return with_fault(replace(plan, has_scaler=False), dice, "divergence", "rate", leeway=8, **details)


def slow_divergence(dice: Dice) -> Plan:
    """The updates go uphill. The loss doubles in 50 to 300 steps, and rises on."""
    plan = replace(dice.launched_job(), optimizer="Adam", learning_rate=0.02)
    rate = dice.magnitude(0.001, 0.004)
    details = {"ranks": _whole_job(plan), "size": -rate, "step": _any_step(dice)}
    # The leeway is about the time in which the loss doubles.
    return with_fault(plan, dice, "divergence", "rate", leeway=round(0.35 / rate), **details)


def sudden_slowdown(dice: Dice) -> Plan:
    """One function makes the steps of all ranks 1.5 to 10 times as long."""
    return _slowdown(dice, "sleep", dice.magnitude(1.5, 10))


def creeping_slowdown(dice: Dice) -> Plan:
    """One function takes ever longer. After 30 s the steps are 1.5 to 4 times as long."""
    return _slowdown(dice, "creep", dice.magnitude(1.5, 4))


def _slowdown(dice: Dice, way: str, size: float) -> Plan:
    plan = dice.launched_job()
    step = plan.steps_in(dice.uniform(10, 25))
    return on_host(plan, dice, "slowdown", way, ranks=_whole_job(plan), size=size, step=step)


def drifted_replica(dice: Dice) -> Plan:
    """One weight moves by 0.0001 to 0.1, or one rank's learning rate falls by 10 to 90%."""
    plan = dice.launched_job("ddp")
    if dice.chance(0.5):
        return with_fault(
            plan, dice, "mismatch", "nudge", size=dice.magnitude(1e-4, 0.1), step=_any_step(dice)
        )
    rate = plan.learning_rate * dice.between(0.1, 0.9)
    return with_fault(plan, dice, "mismatch", "rate", size=rate, step=_any_step(dice))


def skipped_backward(dice: Dice) -> Plan:
    """One rank skips one backward pass, and the job goes on."""
    # The rank may now be a collective behind, and a scaler refuses a step without gradients.
    plan = replace(without_other_barriers(dice.launched_job("ddp")), has_scaler=False)
    return with_fault(plan, dice, "mismatch", "skipped_backward", step=_any_step(dice), leeway=0)


def skipped_update(dice: Dice) -> Plan:
    """One rank skips one optimizer step."""
    plan = replace(dice.launched_job("ddp", "fsdp"), has_scaler=False)
    return with_fault(plan, dice, "mismatch", "skipped_update", step=_any_step(dice), leeway=0)


_COUNTS: dict[Callable[[Dice], Plan], int] = {
    # How many of 25 consecutive seeds have the scenario.
    nan_loss: 3,
    nan_gradient: 3,
    bad_batch: 4,
    sudden_divergence: 2,
    slow_divergence: 2,
    sudden_slowdown: 2,
    creeping_slowdown: 2,
    drifted_replica: 3,
    skipped_backward: 2,
    skipped_update: 2,
}
_SCENARIOS = [scenario for scenario, count in _COUNTS.items() for _ in range(count)]
SIZES = {scenario.__name__: scenario.__doc__ for scenario in _COUNTS}
