"""Draws an ordinary job: a layout, and the habits that real scripts have. Every scenario starts from one."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from .plans import Backend, Pause, Plan

_LAYOUTS = {
    "gloo": ("ddp", "ddp", "ddp", "fsdp", "fsdp", "pipeline", "pipeline", "mesh", "mesh", "ring"),
    "nccl": ("ddp", "ddp", "ddp", "fsdp", "fsdp", "pipeline", "pipeline", "mesh", "mesh", "ring", "graph"),
}
_RANKS = (2, 2, 3, 3, 3, 4, 4, 4, 4, 5, 6, 6, 7, 8)
_MESHES = (
    # The numbers of stages, of replicas, and of the ranks in a tensor group and in an expert group.
    (1, 2, 2, 1),
    (1, 2, 2, 2),
    (1, 3, 2, 1),
    (1, 4, 1, 2),
    (1, 4, 2, 2),
    (2, 1, 2, 1),
    (2, 2, 1, 2),
    (2, 2, 2, 1),
    (2, 2, 2, 2),
    (3, 1, 2, 1),
)
_SECONDS_PER_RANK = {"ddp": 0.06, "fsdp": 0.12, "pipeline": 0.09, "mesh": 0.07, "ring": 0.08, "graph": 0.05}
"""The shortest step grows with the CPU time that a step takes, so that ten jobs fit on two cores."""
_LONGEST_STEP_SECONDS = 0.7
_LAUNCHED_LAYOUTS = ("ddp", "ddp", "ddp", "ddp", "ddp", "ddp", "fsdp", "pipeline")
_LAUNCHED_RANKS = {
    "ddp": (2, 2, 3, 3, 3, 3, 3, 3, 3, 4, 4, 5, 6),
    "fsdp": (2, 3, 3, 4),
    "pipeline": (2, 4, 4),
}
_LAUNCHED_SECONDS_PER_RANK = {"ddp": 0.038, "fsdp": 0.06, "pipeline": 0.045}
"""These jobs need hundreds of steps for their curves, so their steps are shorter."""
_HARMLESS_SHARE = 0.03
"""One rank may add this share to the step without being a straggler."""


class Dice(random.Random):
    """The random choices for one plan."""

    def __init__(self, backend: Backend, family: str, seed: int) -> None:
        super().__init__(f"{backend} {family} {seed}")
        self.backend = backend

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def between(self, low: float, high: float) -> float:
        return round(self.uniform(low, high), 2)

    def magnitude(self, low: float, high: float) -> float:
        """Draws a number whose logarithm is uniform."""
        return round(math.exp(self.uniform(math.log(low), math.log(high))), 5)

    def job(self, fits: Callable[[Plan], object] = lambda _: True) -> Plan:
        """Draws ordinary jobs until one fits."""
        while True:
            plan = _draw_job(self)
            if fits(plan):
                return plan

    def launched_job(self, *layouts: str) -> Plan:
        """Draws an unedited script in which one rank logs every few steps, with one of any `layouts`."""
        layout = self.choice([each for each in _LAUNCHED_LAYOUTS if each in layouts or not layouts])
        ranks = self.choice(_LAUNCHED_RANKS[layout])

        def fits(plan: Plan) -> bool:
            is_small = plan.ranks == ranks and plan.stages <= 2 and not plan.workers
            return plan.layout == layout and plan.is_launched and is_small and not plan.joins

        plan = self.job(fits)
        seconds = round(ranks * _LAUNCHED_SECONDS_PER_RANK[layout] * self.uniform(0.8, 1.2), 3)
        optimizer, learning_rate = self.choice((("SGD", 0.3), ("Adam", 0.01), ("Adam", 0.02)))
        plan = replace(
            plan,
            compute_seconds=seconds,
            loading_seconds=round(seconds * self.uniform(0.05, 0.3), 3),
            log_every=self.choice((2, 5, 10, 10, 20)),
            optimizer=optimizer,
            learning_rate=learning_rate,
            difficulty_spread=self.choice((0.0, 0.05, 0.1)),
            accumulation=self.choice((1, 1, 1, 2)) if layout == "ddp" else 1,
            has_scaler=layout == "ddp" and self.chance(0.2),
        )
        return with_pause(plan, self, self.randint(30, 80), self.uniform(0.5, 1.5)) if plan.pause else plan


def with_pause(plan: Plan, dice: Dice, every: int, seconds: float) -> Plan:
    """Gives rank 0 a regular evaluation or checkpoint."""
    pause = Pause(
        work=dice.choice(("evaluate", "save_checkpoint")),
        every=every,
        seconds=round(seconds, 1),
        has_barrier=not plan.joins and dice.chance(0.5),
    )
    return replace(plan, pause=pause)


def without_accidental_straggler(plan: Plan) -> Plan:
    """Shortens the loading if only some hosts wait for their GPUs.

    Such a host loads its next batch while its GPU is idle, and the others do not. With slow loading it would
    really make the step longer.
    """
    intervals = {plan.waits_every(rank) for rank in range(plan.trainers)}
    if plan.backend == "gloo" or plan.workers or len(intervals) == 1:
        return plan
    harmless = round(_HARMLESS_SHARE * min(intervals) * plan.compute_seconds, 3)
    return replace(plan, loading_seconds=min(plan.loading_seconds, harmless))


def _draw_job(dice: Dice) -> Plan:
    plan = _draw_layout(dice)
    plan = replace(plan, **_draw_start(dice))
    plan = replace(plan, **_draw_step(dice, plan))
    plan = replace(plan, **_draw_logging(dice, plan))
    if plan.backend == "nccl":
        plan = replace(plan, **_draw_gpu_habits(dice))
    if dice.chance(0.3):
        every = dice.randint(8, 25)
        plan = with_pause(plan, dice, every, min(2.0, every * plan.step_seconds * dice.uniform(0.1, 0.3)))
    return plan


def _draw_layout(dice: Dice) -> Plan:
    layout = dice.choice(_LAYOUTS[dice.backend])
    ranks = dice.choice(_RANKS)
    stages = 1
    groups = {}
    if layout == "pipeline":
        stages = dice.choice([count for count in range(2, ranks + 1) if ranks % count == 0])
    elif layout == "mesh":
        stages, replicas, tensor_ranks, expert_ranks = dice.choice(_MESHES)
        ranks = stages * replicas * tensor_ranks
        groups = {"tensor_ranks": tensor_ranks, "expert_ranks": expert_ranks}
    costs = (1.0,) * stages
    if stages > 1 and dice.chance(0.5):
        costs = tuple(dice.between(0.5, 1.5) for _ in range(stages))
    shortest = min(ranks * _SECONDS_PER_RANK[layout], _LONGEST_STEP_SECONDS)
    seconds = dice.between(shortest, _LONGEST_STEP_SECONDS)
    return Plan(
        backend=dice.backend, layout=layout, ranks=ranks, stage_costs=costs, compute_seconds=seconds, **groups
    )


def _draw_start(dice: Dice) -> dict[str, Any]:
    return {
        "tool": dice.choice(("make_tracker", "make_tracker", "tensorboard", "wandb")),
        "is_installed": dice.chance(0.15),
        "has_agent": dice.chance(0.7),
        "has_last_barrier": dice.chance(0.5),
    }


def _draw_step(dice: Dice, plan: Plan) -> dict[str, Any]:
    workers = int(dice.chance(0.1))
    has_uneven_batches = plan.layout in ("ddp", "fsdp") and dice.chance(0.3)
    return {
        "loading_seconds": round(plan.compute_seconds * dice.uniform(0.05, 0.5), 3),
        "jitter": dice.choice((0.05, 0.15, 0.3)),
        "workers": workers,
        "has_buffers": plan.layout == "ddp" and dice.chance(0.3),
        "has_uneven_batches": has_uneven_batches,
        "joins": has_uneven_batches and plan.layout == "ddp" and plan.backend == "gloo" and not workers,
        "clips_gradients": dice.chance(0.4),
    }


def _draw_logging(dice: Dice, plan: Plan) -> dict[str, Any]:
    if plan.is_launched:
        return {"loggers": "chief", "log_every": dice.choice((1, 5, 10, 10))}
    return {
        "loggers": dice.choice(("all", "all", "all", "last_stage", "chief")),
        "log_every": dice.choice((1, 1, 1, 5)),
        "check_every": dice.choice((0, 10)) if plan.layout == "ddp" else 0,
        "has_phases": dice.chance(0.4),
    }


def _draw_gpu_habits(dice: Dice) -> dict[str, Any]:
    return {
        "readers": dice.choice(("all", "all", "chief", "chief", "none")),
        "read_every": dice.choice((1, 1, 10, 50)),
        "has_blocking_copy": dice.chance(0.3),
        "binds_device": dice.chance(0.5),
    }
