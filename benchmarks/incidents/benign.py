"""Draws healthy launched jobs, each with a way of training that could be mistaken for a silent fault."""

from __future__ import annotations

from msgspec.structs import replace

from .ordinary import Dice, with_pause, without_accidental_straggler
from .plans import Backend, Plan

_STEPS = 200
"""The models have learnt what they can by about half of these steps."""


def draw(backend: Backend, seed: int) -> Plan:
    dice = Dice(backend, "benign", seed)
    scenario = _SCENARIOS[seed % len(_SCENARIOS)]
    plan = without_accidental_straggler(scenario(dice))
    return replace(plan, family="benign", seed=seed, scenario=scenario.__name__, steps=_STEPS)


def _with_layout(dice: Dice, layout: str) -> Plan:
    return replace(dice.launched_job("ddp"), layout=layout, accumulation=1, has_scaler=False)


def ordinary(dice: Dice) -> Plan:
    return dice.launched_job("fsdp", "pipeline")


def accumulation(dice: Dice) -> Plan:
    plan = dice.launched_job("ddp", "fsdp")
    return replace(plan, accumulation=dice.choice((2, 4)) if plan.layout == "ddp" else 2)


def overflowing_scaler(dice: Dice) -> Plan:
    return replace(dice.launched_job("ddp"), has_scaler=True)


def gan(dice: Dice) -> Plan:
    return replace(_with_layout(dice, "gan"), optimizer="Adam", learning_rate=0.02)


def reinforcement_learning(dice: Dice) -> Plan:
    return replace(_with_layout(dice, "rl"), optimizer="Adam", learning_rate=0.02)


def curriculum(dice: Dice) -> Plan:
    return replace(dice.launched_job("ddp", "fsdp"), level_every=dice.randint(50, 90))


def learning_rate_restarts(dice: Dice) -> Plan:
    """The peak is a little more than the model bears, so that each restart raises the loss for a while."""
    plan = replace(dice.launched_job("ddp", "fsdp"), optimizer="SGD", clips_gradients=True)
    return replace(plan, learning_rate=dice.between(5.5, 6.5), restart_every=dice.randint(50, 90))


def local_sgd(dice: Dice) -> Plan:
    return _with_layout(dice, "local_sgd")


def post_local_sgd(dice: Dice) -> Plan:
    return _with_layout(dice, "post_local_sgd")


def parameters_that_differ(dice: Dice) -> Plan:
    return _with_layout(dice, "experts")


def evaluations_and_checkpoints(dice: Dice) -> Plan:
    plan = replace(dice.launched_job("ddp", "fsdp"), test_every=dice.randint(10, 40))
    return with_pause(plan, dice, dice.randint(50, 100), dice.uniform(2, 6))


_SCENARIOS = (
    ordinary,
    accumulation,
    overflowing_scaler,
    gan,
    reinforcement_learning,
    curriculum,
    learning_rate_restarts,
    local_sgd,
    post_local_sgd,
    parameters_that_differ,
    evaluations_and_checkpoints,
)
"""Consecutive seeds take these in turn."""
