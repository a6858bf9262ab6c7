"""Spikes and divergence in the ranks' own losses and gradients, and the ranks that had them first."""

import numpy as np
import pytest

from ranktrack._diagnosis.findings import FindingRegistry
from ranktrack._diagnosis.rules.training.spikes import SpikeCheck
from ranktrack._diagnosis.rules.training.tables import StepLineup
from tests.diagnosis.rules.training.steps import job_at, message

STEPS = np.arange(1, 401)


def healthy(size, seed=0):
    """Returns values by rank and step. The item 199 is that of step 200."""
    return (1 + 3 * np.exp(-STEPS / 20)) * np.random.default_rng(seed).lognormal(0, 0.05, (size, len(STEPS)))


def play(*optimizers, every=20):
    """Takes each optimizer's fields by rank and step. Returns the findings, and the count of alerts."""
    lineup = StepLineup()
    check = SpikeCheck()
    registry = FindingRegistry()
    size = len(optimizers[0]["loss"])
    entries = []
    for start in range(0, len(STEPS), every):
        some = slice(start, start + every)
        for optimizer, fields in enumerate(optimizers):
            for rank in range(size):
                own = {
                    name: np.broadcast_to(each, (size, len(STEPS)))[rank, some]
                    for name, each in fields.items()
                }
                lineup.add(rank, message(STEPS[some], optimizer=optimizer, **own))
        job = job_at(start / 10, size)
        entries += [registry.enter(update, job.wall_time)[0] for update in check.check(lineup.take(job), job)]
    return list({entry.id: entry for entry in entries}.values()), sum(entry.alerts for entry in entries)


def said(*optimizers, **options):
    findings, alerts = play(*optimizers, **options)
    return [(finding.what, finding.ranks) for finding in findings], alerts


@pytest.mark.parametrize(("size", "every"), [(2, 1), (3, 20), (128, 100)])
def test_a_bad_batch_names_its_rank_and_the_last_good_step(size, every):
    losses = healthy(size)
    losses[1, 199] *= 4
    [finding], alerts = play({"loss": losses, "logged_step": STEPS // 10 - 1}, every=every)
    assert (finding.what, finding.ranks, finding.step, finding.resolved, alerts) == (
        "spike",
        (1,),
        19,
        True,
        1,
    )
    assert "jumped at optimizer step 200 (after logged step 19), first on rank 1 (node0)" in finding.text
    assert "The last good step was optimizer step 199" in finding.text
    assert "It lasted one step." in finding.text


@pytest.mark.parametrize("level", [1.2, 1.45])
def test_a_loss_that_settles_above_its_old_level_is_not_said_to_be_back(level):
    losses = healthy(2) ** 0.2
    losses[:, 199] *= 100
    losses[:, 200:] *= level
    [finding], _ = play({"loss": losses})
    assert "It lasted" not in finding.text and "load a checkpoint" in finding.text
    assert float(finding.text.split("still about ")[1].split()[0]) == pytest.approx(level, rel=0.03)


@pytest.mark.parametrize("size", [2, 8])
def test_a_divergence_of_the_whole_job_is_one_finding_with_one_alert_and_no_suspect(size):
    for seed in range(10):
        growth = (1.05 + seed / 10) ** (STEPS - 200).clip(0)
        fields = {"loss": healthy(size, seed) * growth, "gradient": healthy(size, seed + 1) * growth**0.5}
        assert said(fields, every=5) == ([("divergence", ())], 1)


def test_a_gradient_that_jumps_on_one_rank_begins_the_story_of_the_divergence_after_it():
    gradients = healthy(4)
    gradients[2, 199] *= 1000
    losses = healthy(4, 1) * 2.0 ** (STEPS - 200).clip(0)
    losses[:, 230:] = np.nan
    [finding], alerts = play({"loss": losses, "gradient": gradients}, every=2)
    assert (finding.what, finding.ranks, finding.resolved, alerts) == ("divergence", (2,), False, 1)
    assert "since optimizer step 200" in finding.text and "The gradient jumped before it" in finding.text


def test_the_last_stage_of_a_pipeline_is_no_suspect():
    losses = healthy(4)
    losses[3, 199] *= 100
    gradients = healthy(4) * [[100], [100], [1], [1]]
    gradients[[1, 3], 199] *= 100
    assert said({"loss": losses, "has_loss": [[0], [0], [1], [1]], "gradient": gradients}) == (
        [("spike", ())],
        1,
    )


def test_a_rank_with_a_lower_loss_that_jumps_too_clears_the_other():
    losses = healthy(2) * [[1], [0.01]]
    losses[:, 199] *= 50
    assert said({"loss": losses}) == ([("spike", ())], 1)


def test_overflows_and_further_backward_passes_are_nothing():
    passes = np.where((STEPS % 150 == 0) | (STEPS > 320), 8, 1)
    gradients = np.where(STEPS % 70 == 0, np.inf, healthy(2))
    assert said(
        {"loss": healthy(2) * passes, "backwards": passes, "gradient": gradients, "is_scaled": 1}
    ) == ([], 0)


def test_of_two_optimizers_with_their_own_losses_only_an_explosion_counts():
    rising = {"loss": healthy(2) * 1.01 ** (STEPS - 100).clip(0)}
    assert said(rising, {"loss": healthy(2), "has_loss": 0}) == ([("divergence", ())], 1)
    assert said(rising, {"loss": healthy(2)}) == ([], 0)
    assert said({"loss": healthy(2) * 3.0 ** (STEPS - 200).clip(0)}, rising) == ([("divergence", ())], 1)


def test_a_short_last_batch_that_scatters_the_losses_has_no_suspect_and_no_alert():
    losses = healthy(2)
    losses[:, 199] *= [4, 0.1]
    assert said({"loss": losses}) == ([("spike", ())], 0)


def test_a_noisy_loss_must_be_worse_than_untrained_on_one_rank_to_alert():
    losses = healthy(2) * np.exp(-STEPS / 100).clip(0.2) * np.where(STEPS % 2, 1, 1.7)
    for value, alerts in (2.5, 0), (25, 1):
        losses[1, 199] = value
        assert said({"loss": losses}) == ([("spike", (1,))], alerts)


def test_an_explosion_that_leaves_the_model_untrained_is_a_divergence_also_in_a_short_job():
    losses = healthy(3)
    losses[:, 319:323] = 100
    losses[:, 323:] *= 4
    assert said({"loss": losses}) == ([("divergence", ())], 1)


def test_a_rank_whose_steps_have_shifted_is_not_named_for_seeing_a_spike_first():
    losses = healthy(3)
    losses[1, 199] *= 30
    losses[[0, 2], 200] *= 30
    [finding], _ = play({"loss": losses, "collectives": STEPS + np.array([[0], [1], [0]])})
    assert finding.ranks == ()
    assert "It showed first on rank 1 (node0), but may have come from another rank." in finding.text


@pytest.mark.parametrize(("rate", "alerts"), [(0.1, 0), (30, 1)])
def test_a_rise_that_is_learned_down_alerts_only_after_a_leap_of_the_learning_rate(rate, alerts):
    losses = healthy(3)
    losses[:, 200:] *= 1 + 7 * np.exp(-np.arange(200) / 15)
    [finding], count = play({"loss": losses, "learning_rate": np.where(STEPS < 200, 0.1, rate)})
    assert (count, "learning rate went from at most 0.1 to 30" in finding.text) == (alerts, bool(alerts))
