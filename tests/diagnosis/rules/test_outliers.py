"""Ranks whose values stay apart, and the many ways in which healthy ranks differ."""

import math
import random
import re

import numpy as np
import pytest

from ranktrack._diagnosis.rules import lineup
from ranktrack._diagnosis.rules import values as value_watch
from ranktrack._diagnosis.rules.base import JobState
from ranktrack._diagnosis.rules.batches import ValueBatch
from ranktrack._diagnosis.rules.nonfinite import NonfiniteRule
from ranktrack._diagnosis.rules.outliers import OutlierRule
from ranktrack._model.messages import Values
from ranktrack._worker.metrics import encoder
from tests.diagnosis.rules.series import NOISES, SMOOTHINGS
from tests.support.world import World


@pytest.fixture(autouse=True)
def without_the_spike_rule(monkeypatch):
    """A rank that leaves the others at once has a spike too, which is tested elsewhere."""
    monkeypatch.setattr(value_watch, "VALUE_RULES", [NonfiniteRule, OutlierRule])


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


@pytest.mark.parametrize(("size", "since", "factor"), [(3, 0, 2), (4, 60, 1.8), (8, 100, 0.5), (4, 60, 0)])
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


def test_a_large_world_that_is_thinned_still_finds_it(monkeypatch):
    monkeypatch.setattr(lineup, "_ROWS_AT_ONCE", 20)

    def values(step, rank, noise):
        return {"loss": loss(step, noise) * (1 + (rank == 3 and step > 150))}

    assert said(run(4, values, 500)) == [("outlier", "loss", (3,), False)]


def test_a_loss_is_watched_after_any_number_of_other_keys():
    def values(step, rank, noise):
        others = {f"layer{index}": 0.5 for index in range(100)}
        return {**others, "loss": loss(step, noise) * (1 + (rank == 3))} if step > 20 else others

    assert said(run(4, values, 80)) == [("outlier", "loss", (3,), False)]


@pytest.mark.parametrize(("size", "odd", "usual"), [(2, "rank 1", "rank 0"), (4, "ranks 2, 3", "ranks 0, 1")])
def test_halves_that_move_apart_are_described_and_nobody_is_named(size, odd, usual):
    def values(step, rank, noise):
        return {"loss": (1 + 0.01 * noise()) * (5.5 if rank >= size // 2 and step > 100 else 1.5)}

    (finding,) = run(size, values).reports
    assert (finding.ranks, finding.step) == ((), 101)
    assert re.search(rf"about 5\.\d+ on {odd}, and 1\.\d+ on {usual};", finding.text)


def test_a_pipeline_s_last_stage_is_compared_without_the_placeholders():
    def values(step, rank, noise):
        return {"loss": loss(step, noise) * (rank >= 5) * (4 if rank == 6 else 1)}

    assert said(run(8, values, 80)) == [("outlier", "loss", (6,), False)]


def first_findings(series):
    """Logs each series as a loss, and returns for each key with a finding its suspects, and when it came."""
    keys = list(series)
    values = np.stack(list(series.values()), axis=2)
    count, size, _ = values.shape
    rule = OutlierRule([f"{key} loss" for key in keys], ["mean"] * len(keys))
    found = {}
    for steps in np.arange(count).reshape(-1, 8):
        rows = np.c_[steps, steps, np.ones(8), np.zeros((8, 2))].tobytes()
        sent = [Values("mean", 0, True, b"ids", rows, values[steps, rank].tobytes()) for rank in range(size)]
        batch = ValueBatch(np.arange(len(keys)), list(range(size)), sent, is_finite=True)
        for finding in rule.check([batch], JobState(world_size=size, now=steps[0])):
            found.setdefault(finding.key.removesuffix(" loss"), (finding.ranks, steps[-1]))
    return found


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("size", [2, 3, 4, 100])
def test_equal_ranks_give_no_finding_however_their_loss_is_smoothed(size, noise):
    values = NOISES[noise](np.random.default_rng(size), (240, size))
    assert first_findings({name: smooth(values) for name, smooth in SMOOTHINGS.items()}) == {}


@pytest.mark.parametrize("since", [0, 100])
@pytest.mark.parametrize(("size", "factor", "noise"), [(3, 3, "calm"), (4, 10, "noisy"), (100, 5, "noisy")])
def test_a_higher_loss_is_found_soon_through_any_running_mean(size, factor, noise, since):
    values = NOISES[noise](np.random.default_rng(size), (232, size))
    values[since:, 1] *= factor
    series = {name: smooth(values) for name, smooth in SMOOTHINGS.items() if "median" not in name}
    found = first_findings(series)
    assert {
        key: ranks for key, (ranks, at) in found.items() if at < since + (48 if key == "raw" else 132)
    } == dict.fromkeys(series, (1,))


def test_a_bad_batch_at_a_step_that_is_missing_is_no_finding():
    values = NOISES["calm"](np.random.default_rng(0), (240, 4))
    values[100, 1] *= 1000
    means = SMOOTHINGS["mean of 100"](values)
    means[90:110, 1] = math.nan
    assert first_findings({"mean": means}) == {}


@pytest.mark.parametrize("at", [0, 5, 30, 100])
def test_one_bad_batch_is_no_finding_however_long_it_lingers(at):
    values = NOISES["calm"](np.random.default_rng(at), (240, 4))
    values[at, 1] *= 1000
    assert first_findings({name: smooth(values) for name, smooth in SMOOTHINGS.items()}) == {}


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
            "loss_mask_tokens": loss(step, noise) * grown,
            "loss_of_two_jobs": loss(step, noise) * (5 if rank < size / 2 else 1),
            "loss_of_a_teacher": loss(step, noise) * (0.2 if is_last and size > 2 else 1),
            **({"loss": loss(step, noise) * (5 if is_last else 1)} if step % 5 == 0 or not is_last else {}),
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
