"""Ranks whose values stay apart, and the many ways in which healthy ranks differ."""

import math
import random

import pytest

from ranktrack._diagnosis.rules import outliers
from ranktrack._worker.metrics import encoder
from tests.support.world import World


def run(size, values, steps=200, every=10, weight=lambda rank: 1, reduce="mean"):
    """`values(step, rank, noise)` gives the metrics. One rank's batches are always a tick late."""
    world = World(size)
    draw = random.Random(size)
    for step in range(steps):
        for rank in range(size):
            logged = values(step, rank, lambda: draw.gauss(0, 1))
            if logged:
                world.log(rank, logged, step, weight=weight(rank), reduce=reduce)
        if step % every == 0:
            world.tick([1], 0.1)
        if step % every == every // 2:
            world.tick([0, *range(2, size)], 1.5)
    world.drain()
    return world


def loss(step, noise):
    return (1 + 2 * math.exp(-step / 80)) * (1 + 0.05 * noise())


def said(world):
    return [(f.kind, f.key, f.ranks, f.resolved) for f in world.reports]


@pytest.mark.parametrize(("size", "since", "factor"), [(3, 0, 2), (4, 60, 1.4), (8, 100, 0.5), (4, 60, 0)])
@pytest.mark.parametrize("every", [10, 1000])
def test_a_rank_whose_loss_stays_apart_is_named(size, since, factor, every):
    def values(step, rank, noise):
        return {"train/loss": loss(step, noise) * (factor if rank == 1 and step >= since else 1), "lr": 0.1}

    world = run(size, values, every=every)
    assert said(world) == [("outlier", "train/loss", (1,), False)]
    (finding,) = world.findings
    assert abs(finding.step - since) <= 15 and "rank 1 (node0)" in finding.text
    distances = world.reducer.values.distances()
    assert distances[1] == ("train/loss", pytest.approx(factor - 1, abs=0.15))
    assert all(abs(distances[rank][1]) < 0.1 for rank in range(size) if rank != 1)


def test_the_key_that_left_first_leads():
    def values(step, rank, noise):
        since = {"aux_loss": 100, "loss": 40}
        return {key: loss(step, noise) * (2 if rank == 1 and step >= at else 1) for key, at in since.items()}

    first, second = run(4, values, every=1000).reports
    assert (first.key, second.key) == ("loss", "aux_loss") and first.time < second.time


def test_scattered_values_of_a_few_ranks_and_their_return(monkeypatch):
    monkeypatch.setattr(encoder, "_MAX_TABLES", 0)

    def values(step, rank, noise):
        return {
            "score": loss(step, noise) * (3 if rank in (2, 5) and 40 < step < 130 else 1),
            f"k{step % 5}": 1,
        }

    assert said(run(8, values)) == [("outlier", "score", (2, 5), resolved) for resolved in (False, True)]


def test_a_large_world_that_is_thinned_and_skips_periods_still_finds_it(monkeypatch):
    monkeypatch.setattr(outliers, "_LARGE_JOB", 2)
    monkeypatch.setattr(outliers, "_ROWS_AT_ONCE", 20)

    def values(step, rank, noise):
        return {"loss": loss(step, noise) * (1 + (rank == 3 and step > 150))}

    assert said(run(4, values, 500)) == [("outlier", "loss", (3,), False)]


def test_a_loss_is_watched_after_any_number_of_other_keys():
    def values(step, rank, noise):
        others = {f"layer{index}": 0.5 for index in range(100)}
        return {**others, "loss": loss(step, noise) * (1 + (rank == 3))} if step > 20 else others

    assert said(run(4, values, 80)) == [("outlier", "loss", (3,), False)]


@pytest.mark.parametrize(
    ("of_rank_one", "expected"),
    [
        (lambda step, value: value * (3 if step > 100 else 1), [(1,)]),
        (lambda step, value: value * 3, []),
        (lambda step, value: max(value, 2.2), [()]),
    ],
    ids=["it jumps", "no common past", "it is stuck while the other learns"],
)
def test_one_of_two_ranks_is_named_only_if_it_left_their_common_past(of_rank_one, expected):
    world = run(
        2,
        lambda step, rank, noise: {
            "loss": of_rank_one(step, loss(step, noise)) if rank else loss(step, noise)
        },
    )
    assert [finding.ranks for finding in world.reports] == expected


@pytest.mark.parametrize("size", [2, 3, 4, pytest.param(8, marks=pytest.mark.slow)])
def test_healthy_ranks_that_differ_by_design_give_no_finding(size):
    walks = [0.0] * size

    def values(step, rank, noise):
        walks[rank] = 0.95 * walks[rank] + noise()
        is_last = rank == size - 1
        grown = 1 + 2 * (rank == 0 and step > 50)
        return {
            "noisy_loss": math.exp(1.5 * noise()),
            "smoothed_loss": 2 + 0.03 * walks[rank],
            "advantage": walks[rank],
            "spiky_loss": loss(step, noise) * (50 if rank == 0 and step % 20 == 0 else 1),
            "who": rank,
            "tokens": int(1000 * grown + 10 * noise()),
            "time/data": loss(step, noise) * grown,
            "dataLoadTime": loss(step, noise) * grown,
            "loss_time": loss(step, noise) * grown,
            "peak_mem_gb": 10.5 * grown,
            "grad_norm": loss(step, noise) * (5 if rank == 0 else 1),
            "pipeline_loss": loss(step, noise) * is_last,
            "first_has_no_loss": loss(step, noise) if rank else -1,
            "late_loss": loss(step, noise) * (is_last and step > 50),
            **({"eval_loss": loss(step, noise)} if is_last else {}),
        }

    assert not run(size, values, 400).reports


def test_uneven_shards_weights_and_sums_give_no_finding():
    def values(step, rank, noise):
        return {"loss": loss(step, noise) * (1 if rank else 0.5)} if rank < 3 or step < 90 else {}

    assert not run(4, values, weight=lambda rank: 64 if rank else 2).reports
    assert not run(4, values, reduce="sum").reports
