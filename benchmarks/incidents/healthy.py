"""Draws healthy jobs, each with a habit that could be mistaken for a fault."""

from __future__ import annotations

from msgspec.structs import replace

from .ordinary import Dice, with_pause, without_accidental_straggler
from .plans import Backend, Plan

_SECONDS = 45.0
"""A healthy job lasts as long as the search for a straggler may take."""


def draw(backend: Backend, seed: int) -> Plan:
    dice = Dice(backend, "healthy", seed)
    scenarios = _SCENARIOS[backend]
    scenario = scenarios[seed % len(scenarios)]
    plan = without_accidental_straggler(scenario(dice))
    return replace(plan, family="healthy", seed=seed, scenario=scenario.__name__, steps=_count_steps(plan))


def _count_steps(plan: Plan) -> int:
    """Returns how many steps fill the job's time, together with what happens between them."""
    elapsed = plan.compile_seconds + plan.last_checkpoint_seconds + plan.evaluator_delay_seconds
    steps = 0
    while elapsed < _SECONDS:
        steps += 1
        # The longest of several ranks' sequences is about a third longer than the mean.
        elapsed += plan.step_seconds * (1.3 if plan.has_uneven_lengths else 1.0)
        elapsed += plan.collection_seconds * plan.trainers / 10
        if plan.pause and steps % plan.pause.every == 0:
            elapsed += plan.pause.seconds
        if plan.generate_every and steps % plan.generate_every == 0:
            elapsed += plan.longest_completion_seconds
    return steps


def _long_seconds(dice: Dice) -> float:
    """Returns the length of a pause that is long enough to look like a stall."""
    return dice.between(11, 15)


def _plain_ddp(dice: Dice) -> Plan:
    return dice.job(lambda plan: plan.layout == "ddp" and plan.ranks >= 3 and not plan.joins)


def ordinary(dice: Dice) -> Plan:
    return dice.job()


def long_pause_on_rank_0(dice: Dice) -> Plan:
    plan = dice.job()
    return with_pause(plan, dice, plan.steps_in(dice.uniform(8, 25)), _long_seconds(dice))


def long_last_checkpoint(dice: Dice) -> Plan:
    return replace(dice.job(), last_checkpoint_seconds=_long_seconds(dice))


def long_compilation(dice: Dice) -> Plan:
    return replace(dice.job(), compile_seconds=_long_seconds(dice))


def rare_logging(dice: Dice) -> Plan:
    return replace(dice.job(), log_every=dice.choice((25, 50)))


def short_generations(dice: Dice) -> Plan:
    every = dice.choice((1, 2, 4))
    seconds = dice.between(1, 3)
    return replace(_plain_ddp(dice), generate_every=every, longest_completion_seconds=seconds, pause=None)


def long_generations(dice: Dice) -> Plan:
    plan = _plain_ddp(dice)
    every = plan.steps_in(dice.uniform(2, 8))
    return replace(plan, generate_every=every, longest_completion_seconds=dice.between(12, 16), pause=None)


def idle_evaluator(dice: Dice) -> Plan:
    return replace(_plain_ddp(dice), evaluator="idle")


def polling_evaluator(dice: Dice) -> Plan:
    plan = _plain_ddp(dice)
    return replace(plan, evaluator="polling", evaluate_every=plan.steps_in(dice.uniform(8, 20)))


def evaluator_that_is_waited_for(dice: Dice) -> Plan:
    plan = _plain_ddp(dice)
    every = plan.steps_in(dice.uniform(5, 8))
    delay = dice.choice((dice.between(1, 4), _long_seconds(dice)))
    return replace(plan, evaluator="waited_for", evaluate_every=every, evaluator_delay_seconds=delay)


def uneven_epochs(dice: Dice) -> Plan:
    return dice.job(lambda plan: plan.joins)


def hosts_far_ahead(dice: Dice) -> Plan:
    plan = dice.job(lambda plan: not plan.pause)
    log_every = 50 if plan.is_launched else plan.log_every
    return replace(plan, read_every=50, log_every=log_every, has_blocking_copy=False)


def hidden_slow_loader(dice: Dice) -> Plan:
    """One rank loads slowly, while its GPU or its training thread still works on the batch before."""
    plan = dice.job(lambda plan: plan.stages == 1 and not plan.joins and plan.ranks <= 6)
    slow_loader = (dice.randrange(plan.ranks), round(plan.compute_seconds * dice.uniform(0.4, 0.65), 2))
    plan = replace(plan, slow_loader=slow_loader, loading_seconds=0.02)
    if plan.backend == "gloo":
        return replace(plan, workers=1)
    log_every = 25 if plan.is_launched else plan.log_every
    return replace(plan, workers=0, read_every=25, log_every=log_every, has_blocking_copy=dice.chance(0.6))


def uneven_lengths(dice: Dice) -> Plan:
    return replace(dice.job(lambda plan: plan.layout in ("ddp", "fsdp")), has_uneven_lengths=True)


def staggered_collections(dice: Dice) -> Plan:
    plan = dice.job(lambda plan: plan.ranks >= 3)
    return replace(plan, collection_seconds=dice.between(0.3, 1.0))


def unbalanced_stages(dice: Dice) -> Plan:
    return dice.job(lambda plan: max(plan.stage_costs) > 1.5 * min(plan.stage_costs))


def running_means(dice: Dice) -> Plan:
    plan = dice.job(lambda plan: plan.loggers == "all" and plan.stages == 1 and plan.ranks >= 4)
    return replace(plan, smoothing=dice.choice(("mean", "exponential")), log_every=1, readers="all")


def loaded_cores(dice: Dice) -> Plan:
    return replace(dice.job(), has_loaded_cores=True)


_ON_BOTH = (
    long_pause_on_rank_0,
    short_generations,
    idle_evaluator,
    hidden_slow_loader,
    uneven_lengths,
    long_last_checkpoint,
    long_generations,
    polling_evaluator,
    staggered_collections,
    unbalanced_stages,
    long_compilation,
    evaluator_that_is_waited_for,
    running_means,
    rare_logging,
    loaded_cores,
    long_pause_on_rank_0,
    ordinary,
)
_SCENARIOS = {
    "gloo": (*_ON_BOTH, uneven_epochs, long_generations, ordinary),
    "nccl": (*_ON_BOTH, hosts_far_ahead, hidden_slow_loader, hosts_far_ahead),
}
"""Consecutive seeds take these in turn."""
