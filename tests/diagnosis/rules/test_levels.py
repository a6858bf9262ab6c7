"""Which rises of one curve are faults, and which are by design."""

import math
import random

import numpy as np
import pytest

from benchmarks import curves as benchmark
from ranktrack._diagnosis.rules.levels import Curve
from tests.diagnosis.rules.series import NOISES, SMOOTHINGS

STEPS = np.arange(1500)
SPIKE = [1.2, 1.0, 1.1, 2.3, 1.6, 1.45, 1.3, 1.2, 1.1]


def pretraining(seed=0):
    """Returns a loss that falls from 10 to 3, and has a hard batch now and then."""
    draw = np.random.default_rng(seed)
    hard = np.where(draw.random(len(STEPS)) < 0.005, 1.35, 1)
    return (3 + 7 * np.exp(-STEPS / 40)) * draw.lognormal(0, 0.025, len(STEPS)) * hard


def rises(values, stride=1, **options):
    curve = Curve(**{"is_loss": True} | options)
    found = (curve.add(value, (step * stride, math.nan, 0)) for step, value in enumerate(map(float, values)))
    return list({id(rise): rise for rise in found if rise}.values())


def faults(values, **options):
    return [rise for rise in rises(values, **options) if rise.is_fault]


def trained(batch=32, rate=lambda step: 0.5, data=lambda step, inputs, labels: (inputs, labels)):
    """Returns the losses of a softmax classifier that is really trained."""
    draw = np.random.default_rng(batch)
    centers = draw.normal(size=(5, 12))
    weights = np.zeros((12, 5))
    losses = []
    for step in range(1200):
        labels = draw.integers(5, size=batch)
        inputs, labels = data(step, centers[labels] + 0.8 * draw.normal(size=(batch, 12)), labels)
        logits = inputs @ weights
        logits -= np.logaddexp.reduce(logits, axis=1, keepdims=True)
        losses.append(1e-9 - logits[range(len(labels)), labels].mean())
        weights -= 0.1 * rate(step) * inputs.T @ (np.exp(logits) - np.eye(5)[labels]) / len(labels)
    return losses


def test_a_spike_is_found_at_its_peak_and_is_a_fault_once_it_has_fallen():
    losses = pretraining()
    losses[700:709] *= SPIKE
    [at_peak] = rises(losses[:704])
    assert not at_peak.is_fault and not at_peak.ended
    [rise] = rises(losses)
    assert (rise.last_good[0], rise.began[0]) == (702, 703)
    assert rise.is_fault and rise.has_returned and not rise.has_diverged


def test_a_single_value_is_a_fault_only_if_it_is_far_worse_than_the_start():
    assert [rise.is_fault for rise in rises(pretraining() * np.where(STEPS == 700, 3, 1))] == [False]
    assert [rise.is_fault for rise in rises(pretraining() * np.where(STEPS == 700, 15, 1))] == [True]


@pytest.mark.parametrize(
    ("factors", "leeway"),
    [
        (1.1 ** (STEPS - 700).clip(0, 200), 8),
        (1.002 ** (STEPS - 700).clip(0), 40),
        (np.where(STEPS >= 700, 2.5, 1), 1),
        (np.select([STEPS == 700, STEPS > 700], [100, 2.5], 1), 1),
    ],
    ids=["explosion", "creep", "collapse", "spike that stays"],
)
def test_a_divergence_is_one_rise_that_says_when_it_began(factors, leeway):
    [rise] = rises(pretraining() * factors)
    assert rise.has_diverged and rise.is_fault and not rise.ended
    assert abs(rise.began[0] - 700) <= leeway and rise.last_good[0] == rise.began[0] - 1


def test_a_resumed_run_diverges_without_having_fallen_and_may_come_back():
    [rise] = rises((pretraining() * np.interp(STEPS, [600, 900, 1100, 1200], [1, 2, 2, 1]))[400:])
    assert rise.has_diverged and rise.has_returned


@pytest.mark.parametrize(
    "factors",
    [
        1 + 1.5 * np.exp(-(STEPS % 500) / 60) * (STEPS >= 500),
        np.where(STEPS >= 700, 1.8, 1),
        1.2 ** (STEPS // 300),
        1 + 0.9 * (1 - np.exp(-(STEPS - 400).clip(0) / 150)),
        1 + 0.3 * np.cos(np.pi * (STEPS % 400) / 800),
    ],
    ids=["new tasks", "harder data", "stairs", "KL weight", "warm restarts"],
)
def test_a_loss_that_rises_by_design_has_no_fault(factors):
    for seed in range(3):
        assert not faults(pretraining(seed) * factors)
    for name, smooth in SMOOTHINGS.items():
        assert not faults(smooth((pretraining() * factors)[:, None])[:, 0], may_be_smoothed=True), name


def test_a_running_mean_that_creeps_up_to_an_untrained_models_loss_diverges():
    losses = SMOOTHINGS["ema 0.99"]((pretraining() * 1.002 ** (STEPS - 700).clip(0))[:, None])[:, 0]
    assert [rise.has_diverged for rise in faults(losses, may_be_smoothed=True)] == [True]


def test_a_task_that_is_learned_between_a_few_rare_values_is_no_spike():
    losses = pretraining()
    losses[700:709] *= SPIKE
    assert not faults(losses, stride=50)


@pytest.mark.parametrize(
    "options",
    [
        {"batch": 1},
        {"batch": 8},
        {"data": lambda step, inputs, labels: (inputs, (labels + step // 400) % 5)},
        {
            "data": lambda step, inputs, labels: (
                (inputs[:2], labels[:2]) if step % 50 == 49 else (inputs, labels)
            )
        },
        {"rate": lambda step: 5 * (1 + math.cos(math.pi * (step % 300) / 300))},
    ],
    ids=["batch of 1", "batch of 8", "new labels", "short last batch", "warm restarts"],
)
def test_a_healthy_model_that_is_really_trained_has_no_fault(options):
    assert not faults(trained(**options))


def test_a_model_that_is_trained_uphill_diverges():
    [rise] = faults(trained(rate=lambda step: 0.5 if step < 600 else -1))
    assert rise.has_diverged and rise.began[0] >= 600


@pytest.mark.parametrize("noise", ["constant", "calm", "noisy", "very noisy"])
def test_running_means_have_no_fault(noise):
    losses = NOISES[noise](np.random.default_rng(0), (1500, 1))
    for smooth in SMOOTHINGS.values():
        assert not faults(smooth(losses)[:, 0], may_be_smoothed=True)


def test_an_erratic_loss_diverges_slowly_only_far_above_its_start():
    losses = np.random.default_rng(0).lognormal(0, 0.7, len(STEPS))
    assert not faults(losses * 1.003 ** (STEPS - 300).clip(0))
    assert [rise.has_diverged for rise in faults(losses * 1.01 ** (STEPS - 300).clip(0))] == [True]


def test_a_curve_that_has_been_negative_is_not_judged():
    assert not rises([1, -0.1, *[1] * 100, 1e6])


def test_a_gradient_must_jump_further_than_a_loss_and_never_diverges():
    assert not rises(pretraining() * np.where(STEPS == 700, 10, 1), is_loss=False)
    [rise] = rises(pretraining()[:900] * np.where(STEPS[:900] >= 700, 1000, 1), is_loss=False)
    assert rise.is_fault and rise.ended and not rise.has_diverged


def test_spikes_that_keep_coming_become_the_noise():
    assert len(rises(pretraining() * np.where((STEPS > 300) & (STEPS % 50 == 0), 20, 1))) == 4


def test_extreme_values_raise_no_error():
    draw = random.Random(0)
    for is_loss in (True, False):
        values = [10 ** draw.uniform(-320, 308) for _ in range(300)]
        assert rises([*[1] * 40, 1e308, *[1] * 10, *values], is_loss=is_loss)[0].is_fault


def test_the_benchmark_tells_the_rules_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(benchmark, "_TRIALS", 10)
    path = tmp_path / "spike.csv"
    path.write_text("step,loss\n1,2\n2,2.2\n3,5\n4,3.4\n5,2.9\n20,2\n")
    arguments = [pretraining()], benchmark.read_shape(path), 0
    assert benchmark.measure(benchmark.ranktrack, *arguments) == (0, 10, 10)
    assert benchmark.measure(benchmark.five_fold, *arguments)[2] < 5
    assert benchmark.measure(benchmark.seven_sigma, *arguments)[0] > 0
