"""Which visit a step is, when a rank comes back to earlier steps."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.world import World


def visits(*passes):
    """The visit of each step, pass by pass."""
    world = World(1, diagnose=False)
    steps = [step for some in passes for step in some]
    for number, step in enumerate(steps):
        if number and step == steps[number - 1]:
            world.flush(0, end_points=True)
        world.log(0, {"a": number}, step)
    world.drain()
    by_number = {value: visit for (*_, visit, _), value in world.points.items()}
    found = map(by_number.pop, range(len(steps)))
    return [[next(found) for _ in some] for some in passes]


@pytest.mark.parametrize(
    "epochs",
    [
        pytest.param([range(6)] * 3, id="all steps"),
        pytest.param([[0, 1, 2, 4, 5], range(6), range(6)], id="without a middle step"),
        pytest.param([range(1, 6), range(6), range(1, 6)], id="without the first step"),
        pytest.param([range(3), range(9), range(2), range(12)], id="of uneven lengths"),
        pytest.param([[1, 5, 9, 13], [3, 7, 11], [0, 8]], id="only some steps"),
        pytest.param([range(0, 1000, 10), range(5, 1500, 10), range(500)], id="long"),
        pytest.param([range(2)] * 600, id="many"),
    ],
)
def test_each_epoch_is_one_visit(epochs):
    assert visits(*epochs) == [[number] * len(epoch) for number, epoch in enumerate(epochs)]


def test_epochs_that_lack_random_steps_are_one_visit_each():
    draw = random.Random(0)
    epochs = [[step for step in range(40) if draw.random() < 0.7] for _ in range(50)]
    assert visits(*epochs) == [[number] * len(epoch) for number, epoch in enumerate(epochs)]


@pytest.mark.parametrize(
    "steps", [[5, 3], range(50, 0, -1), [0, 1, 2, 4, 3, 5, 7, 6], [9, 2, 7, 8, 0, 4, 5, 6, 1]]
)
def test_steps_that_are_only_out_of_order_are_first_visits(steps):
    assert visits(steps) == [[0] * len(steps)]


@pytest.mark.parametrize("again", [[0], [7], [0, 1, 2], [17, 18, 19]])
def test_after_a_few_old_steps_the_new_ones_are_first_visits(again):
    assert visits(range(20), again, range(20, 50)) == [[0] * 20, [1] * len(again), [0] * 30]


def test_a_rollback_is_one_visit_even_where_the_rank_had_no_value():
    assert visits([*range(45), *range(46, 50)], range(41, 50))[1] == [1] * 9


def is_each_a_new_point(steps):
    (found,) = visits(steps)
    return len(set(zip(steps, found, strict=True))) == len(steps)


@given(st.lists(st.builds(range, st.integers(0, 30), st.integers(31, 60), st.integers(1, 40)), min_size=1))
def test_coming_back_to_a_step_always_starts_a_new_point(passes):
    assert is_each_a_new_point([step for some in passes for step in some])


def test_points_stay_apart_after_early_steps_are_no_longer_known_exactly():
    assert is_each_a_new_point(random.Random(0).choices(range(400), k=3000))


def test_shuffled_steps_are_first_visits():
    for seed in range(200):
        assert visits(random.Random(seed).sample(range(40), 40)) == [[0] * 40]
    assert visits([1, 2, 3, 0]) == [[0] * 4]


@pytest.mark.parametrize("stride", [1, 5])
@pytest.mark.parametrize("back_to", [25, 50, 90])
def test_after_rollbacks_new_steps_are_first_visits_however_often_a_rank_logs(back_to, stride):
    *_, last = visits(range(1, 101, stride), range(back_to, 111, stride), range(100, 300, stride))
    assert last[11 // stride + 1 :] == [0] * len(last[11 // stride + 1 :])


def test_steps_far_beyond_a_restart_are_first_visits_in_case_other_ranks_saw_none():
    assert visits(range(50), range(300), range(300))[1:] == [[1] * 99 + [0] * 201, [2] * 300]
