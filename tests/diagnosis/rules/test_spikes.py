"""Spikes and divergence in logged keys."""

import math
import random

import pytest

from ranktrack._diagnosis.rules.base import LoopFacts
from ranktrack._model.records import Finding
from tests.support.world import World


def run(size, values, steps=range(300)):
    """`values(step, rank, loss)` makes metrics of a healthy loss. It returns each rise's last update."""
    world = World(size)
    draw = random.Random(0)
    for count, step in enumerate(steps):
        for rank in range(size):
            logged = values(step, rank, (1 + 3 * math.exp(-step / 20)) * draw.gauss(1, 0.03))
            if logged:
                world.log(rank, logged, step)
        if count % 20 == 0:
            world.tick(range(size - 1), 2.5)
        if count % 20 == 10:
            world.tick([size - 1], 0.1)
    world.drain()
    return list({each.identity: each for each in world.reports if not isinstance(each, Finding)}.values())


def said(updates):
    return [(each.finding.kind, each.finding.key, each.finding.ranks, each.alerts) for each in updates]


def test_a_bad_batch_is_named_if_all_ranks_log_their_loss():
    [update] = run(3, lambda step, rank, loss: {"loss": loss * (5 if (step, rank) == (200, 2) else 1)})
    assert said([update]) == [("spike", "loss", (2,), True)]
    assert update.finding.step == 200 and update.finding.resolved
    assert "'loss' jumped at step 200, first on rank 2 (node0)" in update.finding.text


def test_one_rank_that_logs_every_tenth_step_is_no_suspect():
    def values(step, rank, loss):
        return None if rank else {"train/loss": loss * 1.05 ** max(0, step - 600)}

    [update] = run(2, values, range(0, 900, 10))
    assert said([update]) == [("divergence", "train/loss", (), True)]
    assert 590 <= update.finding.step <= 620


def test_only_training_losses_and_gradient_norms_are_judged_among_any_number_of_keys():
    def values(step, rank, loss):
        names = ["loss", "grad_norm", "val/loss", "value_loss", "g_loss", "loss_scale", "lr"]
        others = {f"layer{number}/mean": 1 for number in range(5000 * (step == 0))}
        return others | dict.fromkeys(names, loss * (1e4 if step == 200 else 1))

    assert said(run(1, values)) == [("spike", "loss", (), True), ("spike", "grad_norm", (), True)]


def test_the_stages_of_a_pipeline_are_no_suspects():
    def values(step, rank, loss):
        factor = 1e4 if (step, rank) == (200, 3) else 1
        return {"loss": loss * factor * (rank >= 2), "grad_norm": loss * factor}

    assert [update.finding.ranks for update in run(4, values)] == [(), ()]


@pytest.mark.parametrize(
    ("key", "count"), [("accuracy", 1), ("mean_reward", 0), ("kl_weight", 0), ("losses/td_loss", 0)]
)
def test_a_job_whose_keys_tell_of_a_moving_goal_may_have_a_rising_loss(key, count):
    assert len(run(1, lambda step, rank, loss: {"loss": loss * 1.02 ** max(0, step - 150), key: 1})) == count


def test_a_rewind_is_no_jump():
    assert not run(2, lambda step, rank, loss: {"loss": loss}, [*range(200), *range(5, 200)])


@pytest.mark.parametrize(("loop", "at_once"), [(None, 1), (LoopFacts(), 0)])
def test_a_nan_without_a_suspect_lets_the_ranks_own_evidence_speak_first(loop, at_once):
    world = World(2)
    world.reducer.values.loop = loop
    for rank in range(2):
        world.log(rank, {"loss": math.nan}, 0)
    world.tick()
    assert len(world.findings) == at_once
    world.tick(seconds=2)
    assert len(world.findings) == 1


@pytest.mark.parametrize(
    ("loop", "keys"),
    [
        (LoopFacts(), ["grad_norm", "loss"]),
        (LoopFacts(is_scaled=True), ["loss"]),
        (LoopFacts(has_traced_nan=True), []),
    ],
)
def test_a_logged_nan_is_no_finding_if_a_scaler_or_a_named_rank_explains_it(loop, keys):
    world = World(2)
    for rank in range(2):
        world.log(rank, {"grad_norm": math.inf, "loss": math.nan}, 0)
    world.tick()
    world.reducer.values.loop = loop
    world.tick(seconds=2)
    assert sorted(finding.key for finding in world.findings) == keys
