import numpy as np
import pytest

from ranktrack._diagnosis.rules.training.counts import CountCheck
from ranktrack._diagnosis.rules.training.tables import StepLineup
from tests.diagnosis.rules.training.steps import job_at, message

STEPS = np.arange(1, 61)


def play(*ranks, at_once=7, until=60):
    """Each rank is its count of passes at each step, and by how many steps it is behind at each."""
    lineup = StepLineup()
    check = CountCheck()
    jitter = np.random.default_rng(0).uniform(0, 0.3, (len(ranks), len(STEPS)))
    found = []
    for start in range(0, until, at_once):
        part = slice(start, min(start + at_once, until))
        for rank, (passes, behind) in enumerate(ranks):
            times = 1000 + (STEPS + behind + jitter[rank]) / 10
            passes = np.broadcast_to(passes, STEPS.shape)
            lineup.add(rank, message(STEPS[part], backwards=passes[part], time=times[part], logged_step=3))
        job = job_at(start / 10, len(ranks), is_final=part.stop == until)
        found += check.check(lineup.take(job), job)
    return found


def odd(passes, shift, usual=1, step=30):
    return np.where(step == STEPS, passes, usual), shift * (step <= STEPS)


@pytest.mark.parametrize("at_once", [1, 7, 60])
def test_a_skipped_backward_pass_is_named_once(at_once):
    (finding,) = play((1, 0), odd(0, -1), (1, 0), at_once=at_once)
    assert (finding.kind, finding.ranks, finding.step) == ("mismatch", (1,), 3)
    assert finding.text.splitlines()[:2] == [
        "rank 1 (node0) skipped a backward pass of optimizer step 30 (after logged step 3)",
        "  that step had 0 backward passes there, where all ranks had been making 1",
    ]


def test_a_skipped_step_is_named_with_accumulation_and_among_two_ranks():
    (finding,) = play(odd(8, 1, usual=4), (4, 0))
    assert finding.ranks == (0,)
    assert "skipped a step before optimizer step 30" in finding.text


def test_a_skip_just_before_the_end_is_named():
    assert [each.ranks for each in play((1, 0), (1, 0), odd(2, 1), until=31)] == [(2,)]


@pytest.mark.parametrize(("passes", "named"), [(0, [(1,)]), (1, []), (2, [])])
def test_a_step_that_the_others_never_end_is_named_only_if_it_had_no_pass(passes, named):
    lineup = StepLineup()
    check = CountCheck()
    for rank in range(3):
        lineup.add(rank, message(range(1, 30)))
    lineup.add(1, message([30], backwards=passes))
    assert check.check(lineup.take(job_at(0, 3)), job_at(0, 3)) == []
    assert [each.ranks for each in check.check(lineup.take(job_at(10, 3)), job_at(10, 3))] == named


def test_a_rank_that_skips_again_and_again_is_named():
    skips = (STEPS >= 30) & (STEPS % 3 == 0)
    assert [each.ranks for each in play((1, 0), (1 + skips, skips.cumsum()), (1, 0))] == [(1,)]


@pytest.mark.parametrize(
    "ranks",
    [
        pytest.param([(1, 0), odd(2, 0), (1, 0)], id="one more microbatch"),
        pytest.param([(2, 0), (2 + STEPS % 3, 0), (2, 0)], id="dynamic microbatches"),
        pytest.param([(4, 0), (4, 0), odd(8, 1, usual=1)], id="stages"),
        pytest.param([(1, 0), odd(1, 3), (1, 0)], id="join"),
        pytest.param([(4, 0), odd(2, -1, usual=4), (4, 0)], id="join with a short last step"),
        pytest.param([(4, 0), odd(6, 1, usual=4), (4, 0)], id="join with passes left over"),
        pytest.param([(1, 0), (odd(2, 1)[0], STEPS / 10), (1, 0)], id="independent ranks"),
        pytest.param([odd(2, 1), odd(2, 1), odd(2, 1)], id="all skip"),
        pytest.param([odd(2, 1), (1, 0), odd(2, 1)], id="most skip"),
    ],
)
def test_counts_that_differ_by_design_are_no_finding(ranks):
    assert play(*ranks) == []


def test_one_skipped_pass_among_several_is_noted_as_passed():
    (finding,) = play((2, 0), odd(1, 0, usual=2), (2, 0))
    assert (finding.ranks, finding.resolved) == ((1,), True)
    assert "skipped a backward pass of optimizer step 30" in finding.text


def test_a_rank_that_leaves_out_a_pass_at_every_step_from_some_step_on_is_named():
    (finding,) = play((2, 0), (2 - (STEPS >= 30), 0), (2, 0))
    assert (finding.ranks, finding.resolved) == ((1,), False)
