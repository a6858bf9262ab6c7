import math

import pytest

from ranktrack._diagnosis.rules.training.rule import TrainingRule
from tests.diagnosis.rules.training.steps import job_at, message


def steps_kept(rule):
    rule.curves.take_rows(2, [])
    return rule.curves.watched(2).steps


@pytest.fixture
def rule():
    rule = TrainingRule()
    for rank in range(2):
        rule.add(rank, message(range(1, 11)), 0)
    assert rule.check(job_at(0, 2)) == [] and steps_kept(rule) == 10
    return rule


@pytest.mark.parametrize(
    ("now", "facts", "last", "kept"),
    [
        (1, {}, 20, 10),
        (3, {}, 20, 20),
        (1, {"has_failed": True}, 20, 20),
        (1, {"is_final": True}, 20, 20),
        (1, {}, 1000, 1000),
    ],
)
def test_a_few_finite_steps_of_a_running_job_wait_for_more(rule, now, facts, last, kept):
    for rank in range(2):
        rule.add(rank, message(range(11, last + 1)), now)
    assert rule.check(job_at(now, 2, **facts)) == []
    assert steps_kept(rule) == kept


@pytest.mark.parametrize("field", ["loss", "gradient"])
def test_a_nan_is_found_as_soon_as_the_other_ranks_have_reported_its_step(rule, field):
    rule.add(1, message([11], **{field: math.nan}), 1)
    assert rule.check(job_at(1, 2)) == []
    rule.add(0, message([11]), 2)
    (finding,) = rule.check(job_at(2, 2))
    assert (finding.kind, finding.ranks) == ("nonfinite", (1,))
