"""Ranks whose own loss stays high, in a job that logs nothing."""

import numpy as np
import pytest

from ranktrack._diagnosis.findings import FindingRegistry
from ranktrack._diagnosis.rules.training.rule import TrainingRule
from ranktrack._model.records import Finding
from tests.diagnosis.rules.training.steps import job_at, message
from tests.diagnosis.rules.training.test_spikes import STEPS, healthy

ODD = np.array([[0], [0], [1], [0]])


def outliers(**fields):
    """Takes fields by rank and step, and plays them to the whole rule."""
    rule = TrainingRule()
    size = len(fields["loss"])
    fields = {name: np.broadcast_to(each, (size, len(STEPS))) for name, each in fields.items()}
    found = []
    for start in range(0, len(STEPS), 20):
        some = slice(start, start + 20)
        for rank in range(size):
            own = {name: each[rank, some] for name, each in fields.items()}
            rule.add(rank, message(STEPS[some], **own), 0)
        found += rule.check(job_at(start / 10, size, is_final=some.stop == len(STEPS)))
    return [each for each in found if isinstance(each, Finding) and each.kind == "outlier"]


def test_a_rank_that_never_learns_its_shard_is_named_and_a_logged_key_does_not_alert_again():
    [finding] = outliers(loss=np.where(ODD, 4 * healthy(4, 1) / healthy(4, 2), healthy(4)))
    assert (finding.ranks, finding.key, finding.resolved) == ((2,), None, False)
    assert "the loss on rank 2 (node1) stays apart from the others, since optimizer step" in finding.text
    registry = FindingRegistry()
    logged = Finding(kind="outlier", ranks=(2,), key="loss", text="", time=1000)
    assert registry.update_for(finding, 1000).alerts and not registry.update_for(logged, 2000).alerts


def test_a_loss_that_is_high_from_the_start_is_resolved_once_it_is_not():
    found = outliers(loss=healthy(4) * np.where(ODD & (STEPS < 200), 3, 1))
    assert [(finding.ranks, finding.resolved) for finding in found] == [((2,), False), ((2,), True)]


@pytest.mark.parametrize(
    ("factor", "fields"),
    [
        (1, {}),
        (1 + 2 * ODD, {"backwards": 1 + 2 * ODD}),
        (1 + 2 * ODD, {"collectives": STEPS + ODD}),
        (ODD, {"has_loss": ODD}),
        (np.where(STEPS > 100, ODD, 1), {}),
        (np.where(ODD & (STEPS > 100), 0.3, 1), {}),
    ],
    ids=["healthy", "more passes", "other work", "pipeline", "padding", "easier data"],
)
def test_losses_that_differ_by_design_are_no_outlier(factor, fields):
    assert not outliers(loss=healthy(4) * factor, **fields)
