import numpy as np
import pytest

from ranktrack._diagnosis.rules.base import FindingUpdate
from ranktrack._diagnosis.rules.training.nonfinite import NonfiniteCheck
from ranktrack._diagnosis.rules.training.tables import StepLineup
from tests.diagnosis.rules.training.steps import job_at, message

NAN = float("nan")


class Job:
    """Holds one optimizer's values by step and rank, for a test to spoil before it plays them."""

    def __init__(self, size=3, steps=40, **fields):
        self.size = size
        self.now = 0
        self.lineup = StepLineup()
        self.check = NonfiniteCheck()
        shape = steps + 1, size
        self.fields = {name: np.full(shape, value, float) for name, value in fields.items()}
        self.fields |= {
            "loss": 1 + np.random.default_rng(0).random(shape),
            "gradient": np.ones(shape),
            "time": 1000 + np.indices(shape)[0] / 10,
            "logged_step": np.indices(shape)[0] // 10,
        }

    def __getitem__(self, name):
        return self.fields[name]

    def spoil(self, step, ranks, *names, spreads=True):
        for name in names or ("loss", "gradient"):
            self[name][step, ranks] = NAN
        if spreads:
            self["loss"][step + 1 :] = NAN
            self["gradient"][step + 1 :] = NAN
        return self

    def send(self, steps, ranks=None, to=None):
        for rank in range(self.size) if ranks is None else ranks:
            fields = {name: values[steps, rank] for name, values in self.fields.items()}
            (to or self).lineup.add(rank, message(steps, **fields))

    def take(self, after=1, **facts):
        self.now += after
        job = job_at(self.now, self.size, **facts)
        return self.check.check(self.lineup.take(job), job)

    def play(self, at_once=1):
        found = []
        steps = range(1, len(self["loss"]))
        for start in range(0, len(steps), at_once):
            self.send(steps[start : start + at_once])
            found += self.take()
        return found + self.take(is_final=True)


def suspects(found):
    return [finding.ranks for finding in found]


@pytest.mark.parametrize("at_once", [1, 7, 40])
def test_the_first_rank_its_step_and_the_last_good_step_are_reported_once(at_once):
    (finding,) = Job().spoil(20, 1).play(at_once)
    assert (finding.kind, finding.ranks, finding.step, finding.resolved) == ("nonfinite", (1,), 2, False)
    assert finding.text.splitlines()[:2] == [
        "the loss is NaN at optimizer step 20 (after logged step 2), first on rank 1 (node0)",
        "  It was finite on ranks 0, 2. The last good step was optimizer step 19 (after logged step 1).",
    ]


def test_it_is_reported_at_the_step_itself():
    job = Job().spoil(1, 2)
    job.send([1])
    (finding,) = job.take()
    assert finding.ranks == (2,)
    assert "last good" not in finding.text


def test_a_gradient_alone_is_traced_too():
    job = Job().spoil(20, [])
    job["gradient"][20, 2] = np.inf
    (finding,) = job.play()
    assert finding.ranks == (2,)
    assert finding.text.startswith("the gradient is infinite at optimizer step 20")
    assert "The loss was still finite." in finding.text


def test_the_loss_decides_if_the_gradients_have_met_already():
    assert suspects(Job().spoil(20, 1, "loss").spoil(20, [0, 1, 2], "gradient").play()) == [(1,)]


@pytest.mark.parametrize(
    ("size", "bad", "named"),
    [(1, [0], ()), (2, [1], (1,)), (3, [0, 1], ()), (3, [0, 1, 2], ()), (4, [0, 1], ()), (8, [2, 5], (2, 5))],
)
def test_only_few_ranks_are_named(size, bad, named):
    assert suspects(Job(size).spoil(20, bad).play()) == [named]


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        ({"loss": [2], "incoming": [0, 1], "gradient": [0, 1, 2]}, (2,)),
        ({"output": [1], "loss": [2], "incoming": [0, 1], "gradient": [0, 1, 2]}, (1,)),
        ({"output": [0, 1], "loss": [2], "incoming": [0, 1], "gradient": [0, 1, 2]}, ()),
        ({"incoming": [0], "gradient": [0, 1]}, (1,)),
        ({"incoming": [0, 1], "gradient": [0, 1, 2]}, (2,)),
        ({"incoming": [0], "gradient": [0]}, ()),
    ],
)
def test_a_pipeline_names_the_stage_that_was_given_finite_values(bad, named):
    job = Job(3, has_loss=0, is_stage=1, output=1, incoming=1)
    job["has_loss"][:, 2] = 1
    job["is_stage"][:, 2] = 0
    for name, ranks in bad.items():
        job[name][20:, ranks] = NAN
    assert suspects(job.play()) == [named]


@pytest.mark.parametrize(("collectives", "named"), [(0, (1,)), (-3, ())])
def test_collectives_and_not_a_host_that_runs_ahead_say_whether_a_rank_is_in_step(collectives, named):
    job = Job(collectives=0).spoil(20, 1)
    job["collectives"][:] = 3 * np.arange(41)[:, None]
    job["collectives"][:, [0, 2]] += collectives
    job["time"][:, 1] += 5
    assert suspects(job.play()) == [named]


def test_a_pipeline_names_nobody_if_what_its_stages_pass_on_is_not_seen():
    job = Job(8, has_loss=1).spoil(20, 1, "loss").spoil(20, [0, 1], "gradient")
    job["has_loss"][:, ::2] = 0
    (finding,) = job.play()
    assert finding.ranks == ()
    assert "on rank 1 (node0)" in finding.text
    assert "another stage" in finding.text


def test_ranks_that_share_one_loss_are_listed_and_not_named():
    job = Job(8)
    job["loss"][:, 1::2] = job["loss"][:, ::2]
    (finding,) = job.spoil(20, [2, 3]).play()
    assert finding.ranks == ()
    assert "on ranks 2, 3 (node1)" in finding.text


def test_the_rank_that_overflows_first_in_a_divergence_is_not_named():
    job = Job(steps=200)
    job["loss"][:] *= 1.5 ** np.arange(201)[:, None]
    assert suspects(job.spoil(190, 1).play(10)) == [()]


def test_a_rank_whose_count_of_steps_is_behind_is_not_taken_for_the_first():
    job = Job().spoil(20, 2)
    job["time"][10:, 1] += 0.3
    assert suspects(job.spoil(slice(18, None), 1, spreads=False).play()) == [()]


@pytest.mark.parametrize("cause", [0, 1])
def test_the_optimizer_that_spoils_the_other_shows_the_cause(cause):
    jobs = [Job(optimizer=0), Job(optimizer=1)]
    jobs[1]["time"][:] += 0.05
    jobs[cause].spoil(20, 1)
    jobs[1 - cause].spoil(20 + cause, 2)
    for job in jobs:
        job.send(range(1, 41), to=jobs[0])
    assert suspects(jobs[0].take()) == [(1,)]


def test_a_late_rank_is_named_once_it_is_heard():
    job = Job().spoil(20, 1)
    job.send(range(1, 10))
    job.send(range(10, 30), [0, 2])
    assert job.take() == []
    assert suspects(job.take(after=10)) == [()]
    job.send(range(10, 30), [1])
    assert suspects(job.take()) == [(1,)]


def test_the_others_steps_do_not_resolve_the_nan_of_a_rank_that_has_died():
    job = Job().spoil(20, 1, spreads=False)
    job.send(range(1, 21))
    job.send(range(21, 41), [0, 2])
    assert [(each.ranks, each.resolved) for each in job.take(is_final=True)] == [((1,), False)]


def test_survived_nans_are_one_resolved_finding_and_a_later_one_that_lasts_alerts():
    job = Job(steps=200).spoil(slice(10, 150, 3), 2, spreads=False).spoil(180, 1)
    first, resolved, lasting = job.play()
    assert [(each.ranks, each.resolved) for each in (first, resolved)] == [((2,), False), ((2,), True)]
    assert isinstance(lasting, FindingUpdate)
    assert (lasting.finding.ranks, lasting.finding.resolved, lasting.alerts) == ((1,), False, True)


def test_a_repeat_that_ends_the_job_is_reported():
    job = Job().spoil(10, 2, spreads=False).spoil(40, 1)
    assert suspects(job.play()) == [(2,), (2,)]
    assert [update.finding.ranks for update in job.take(has_failed=True)] == [(1,)]


def test_what_a_scaler_skips_now_and_then_is_no_finding():
    job = Job(steps=200, is_scaled=1)
    job["gradient"][:20] = np.inf
    job["gradient"][30::10, 2] = np.inf
    assert job.play(7) == []


def test_a_nan_loss_that_a_scaler_skips_is_noted_with_its_rank_as_resolved():
    (finding,) = Job(steps=100, is_scaled=1).spoil(55, 1, spreads=False).play(7)
    assert (finding.ranks, finding.resolved) == ((1,), True)


def test_a_nan_loss_that_lasts_under_a_scaler_is_traced_past_a_routine_overflow():
    job = Job(steps=100, is_scaled=1).spoil(slice(20, None), 1, spreads=False)
    job["gradient"][19, 2] = np.inf
    assert suspects(job.play()) == [(1,)]


@pytest.mark.parametrize(("routine", "named"), [([], (1,)), ([2], ())])
def test_a_scaler_that_skips_every_step_is_a_finding(routine, named):
    job = Job(steps=100, is_scaled=1).spoil(slice(20, None), 1, "gradient", spreads=False)
    job["gradient"][19, routine] = np.inf
    (finding,) = job.play(7)
    assert finding.ranks == named
    assert "50 steps in a row have overflowed" in finding.text


def test_a_loss_that_turns_on_all_ranks_does_not_call_the_update_before_it_good():
    (finding,) = Job().spoil(20, [0, 1, 2]).play()
    assert "optimizer step 19 (after logged step 1), whose update may be to blame" in finding.text
