from ranktrack._diagnosis.rules.training.tables import StepLineup
from ranktrack._model.training import LOSS
from tests.diagnosis.rules.training.steps import job_at, message


def shapes(tables):
    return [(table.steps.tolist(), table.ranks.tolist(), table.is_late) for table in tables]


def test_a_step_waits_until_every_rank_has_reported_it():
    lineup = StepLineup()
    lineup.add(0, message([1, 2, 3], loss=[1, 2, 3], logged_step=7))
    assert lineup.take(job_at(0, 2)) == []
    lineup.add(1, message([1, 2], loss=[4, 5]))
    (table,) = lineup.take(job_at(1, 2))
    assert table.fields[LOSS].tolist() == [[1, 4], [2, 5]]
    assert str(table.moment(1)) == "optimizer step 2 (after logged step 7)"
    assert shapes(lineup.take(job_at(2, 2, finished={1}))) == [([3], [0], False)]


def test_a_rank_that_falls_behind_is_waited_for_a_while_and_its_steps_then_come_as_late():
    lineup = StepLineup()
    lineup.add(0, message([1, 2, 3]))
    lineup.add(1, message([1]))
    assert shapes(lineup.take(job_at(0, 2))) == [([1], [0, 1], False)]
    assert shapes(lineup.take(job_at(10, 2))) == [([2, 3], [0], False)]
    lineup.add(0, message([4]))
    lineup.add(1, message([2, 3, 4]))
    assert shapes(lineup.take(job_at(11, 2))) == [([2, 3], [1], True), ([4], [0, 1], False)]


def test_a_rank_that_never_steps_holds_up_only_the_beginning():
    lineup = StepLineup()
    lineup.add(0, message([1]))
    assert lineup.take(job_at(0, 2)) == []
    lineup.add(0, message([2]))
    assert shapes(lineup.take(job_at(10, 2))) == [([1, 2], [0], False)]


def test_each_optimizer_has_its_own_tables_and_the_last_check_takes_all():
    lineup = StepLineup()
    lineup.add(0, message([1, 1, 2], optimizer=[0, 1, 0]))
    lineup.add(1, message([1]))
    first, second = lineup.take(job_at(0, 3, is_final=True))
    assert first.is_present.tolist() == [[True, True], [True, False]]
    assert (second.optimizer, second.steps.tolist()) == (1, [1])


def test_ranks_that_are_far_apart_make_no_table_of_all_steps_against_all_ranks():
    lineup = StepLineup()
    for rank in range(2000):
        lineup.add(rank, message([3 * rank + 1], loss=rank))
    tables = lineup.take(job_at(0, 2000, is_final=True))
    assert sum(table.is_present.size for table in tables) < 2000 * 100
    assert [loss for table in tables for loss in table.fields[LOSS][table.is_present]] == list(range(2000))
    assert [step for table in tables for step in table.steps] == list(range(1, 6000, 3))


def test_a_slow_ranks_steps_of_the_last_run_stay_out_of_the_next():
    earlier = StepLineup()
    earlier.add(0, message([1, 2, 3]))
    earlier.take(job_at(0, 2, is_final=True))
    lineup = StepLineup(earlier)
    lineup.add(1, message([2, 3, 4]))
    lineup.add(0, message([4]))
    assert shapes(lineup.take(job_at(1, 2))) == [([4], [0, 1], False)]
