"""Keys that are logged together go back together, and keys with other steps leave each other alone.

Each value is the number of its epoch, so a point that mixes epochs or is split in two is easy to see.
"""

import random

import pytest

from ranktrack._model.sources import writer_id
from tests.support.world import World

EPOCHS, BATCHES = 4, 50
CLASSES = [f"class{number}" for number in range(20)]


def check(script, seed=0, ignored=()):
    """`script(rank, draw)` yields each call's values and step. Only equal ones make one point."""
    world = World(2, diagnose=False)
    timing = random.Random(seed)
    expected = set()
    for rank in timing.sample(range(2), 2):
        for values, step in script(rank, random.Random(2 * seed + rank)):
            if values:
                world.log(rank, values, step)
            expected |= {(key, step, value) for key, value in values.items()}
            if timing.random() < 0.01:
                world.tick()
    world.drain()
    found = [(key, step, value) for (key, *_, step), value in world.points.items() if key not in ignored]
    assert sorted(found) == sorted(point for point in expected if point[0] not in ignored)
    return world


def batches(length=BATCHES):
    return ((epoch, batch) for epoch in range(EPOCHS) for batch in range(length))


def some(draw, epoch, share=0.1):
    return {key: epoch for key in CLASSES if draw.random() < share}


def one_by_one(values, step):
    return (({key: value}, step) for key, value in values.items())


def beside_a_common_key(rank, draw):
    for epoch, batch in batches():
        yield {"loss": epoch} | some(draw, epoch), batch


def absent_for_whole_epochs(rank, draw):
    for epoch, batch in batches():
        yield {"loss": epoch} | some(draw, epoch, 0.01), batch


def with_no_common_key(rank, draw):
    for epoch, batch in batches():
        yield some(draw, epoch, 0.2), batch


def in_calls_after_a_common_key(rank, draw):
    for epoch, batch in batches():
        yield from one_by_one({"loss": epoch} | some(draw, epoch), batch)


def in_calls_before_a_common_key(rank, draw):
    for epoch, batch in batches():
        yield from one_by_one(some(draw, epoch, 0.2) | {"loss": epoch}, batch)


def in_calls_of_their_own(rank, draw):
    for epoch, batch in batches():
        yield from one_by_one(some(draw, epoch, 0.2), batch)


def first_in_a_later_epoch_on_one_rank(rank, draw):
    for epoch, batch in batches():
        is_there = rank == 0 or epoch >= 2
        yield {"loss": epoch, "shared": epoch} if is_there else {"loss": epoch}, batch
        yield {"separate": epoch} if is_there else {}, batch


def in_epochs_of_uneven_lengths(rank, draw):
    for epoch in range(EPOCHS):
        for batch in range(draw.randint(35, 50)):
            yield {"loss": epoch} | some(draw, epoch), batch


def after_a_rollback(rank, draw):
    for turn, steps in enumerate([range(100), range(60, 100), range(100, 120)]):
        for step in steps:
            yield {"loss": turn} | some(draw, turn), step


@pytest.mark.parametrize(
    "script",
    [
        beside_a_common_key,
        absent_for_whole_epochs,
        with_no_common_key,
        in_calls_after_a_common_key,
        in_calls_before_a_common_key,
        in_calls_of_their_own,
        first_in_a_later_epoch_on_one_rank,
        in_epochs_of_uneven_lengths,
        after_a_rollback,
    ],
)
def test_rare_keys_never_mix_epochs(script):
    for seed in range(3):
        check(script, seed)


def other_counters(epoch, batch, length):
    """By name, the calls that follow a batch and have another of the script's variables as their step."""
    total = epoch * length + batch
    is_last = batch == length - 1
    return {
        "epoch, first": [({"lr": epoch}, epoch)] if batch == 0 else [],
        "epoch, last": [({"accuracy": epoch}, epoch)] if is_last else [],
        "epoch, always": [({"mean": epoch}, epoch)],
        "all batches": [({"speed": total}, total)],
        "all batches, rarely": [({"norm": total}, total)] if total % 70 == 0 else [],
        "late": [({"probe": total}, total - 2)] if total >= 2 else [],
        "validation": [({"val": epoch}, step) for step in range(7)] if is_last else [],
        "two validations": [({"val2": total}, step) for step in range(4)] if batch in (6, length - 1) else [],
    }


@pytest.mark.parametrize("length", [12, 50])
@pytest.mark.parametrize("name", [*other_counters(0, 0, 1), "all"])
def test_keys_with_other_steps_leave_each_other_alone_whichever_rank_logs_them(name, length):
    for ranks_with_batches, ranks_with_others in [((0, 1), (0,)), ((0,), (0, 1)), ((0, 1), (0, 1))]:

        def script(rank, draw, with_batches=ranks_with_batches, with_others=ranks_with_others):
            for epoch, batch in batches(length):
                if rank in with_batches:
                    yield {"loss": epoch} | some(draw, epoch), batch
                for each, calls in other_counters(epoch, batch, length).items():
                    if rank in with_others and name in (each, "all"):
                        yield from calls

        check(script)


def test_a_key_that_one_rank_also_logs_by_epoch_does_not_take_the_batches_back_twice():
    def script(rank, draw):
        for epoch, batch in batches():
            yield {"loss": epoch, f"epoch{rank}": epoch}, batch
            if rank == 0 and batch == BATCHES - 1:
                yield {"accuracy": epoch, "epoch0": epoch + 0.5}, epoch + 1

    check(script)


def test_a_rare_keys_points_are_in_the_order_of_their_epochs():
    points = check(absent_for_whole_epochs).points
    for key in CLASSES:
        by_place = sorted((lap, step, value) for (of, _, lap, _, step), value in points.items() if of == key)
        epochs = [value for *_, value in by_place]
        assert epochs == sorted(epochs)


def test_each_value_of_a_writer_is_a_point_and_the_ranks_pair_by_iteration():
    key = writer_id(0) + "loss"
    calls = [(epoch, batch) for epoch, batch in batches(8) for _ in range(1 + (epoch + batch) % 3)]
    world = World(2, diagnose=False)
    timing = random.Random(0)
    for number, (_, batch) in enumerate(calls):
        for rank in range(2):
            world.log(rank, {key: number + rank}, batch)
            if timing.random() < 0.2:
                world.tick([rank])
    world.drain()
    expected = [(batch, number + 0.5) for number, (_, batch) in enumerate(calls)]
    by_place = sorted((lap, step, visit, value) for (_, _, lap, visit, step), value in world.points.items())
    assert [(step, value) for _, step, _, value in by_place] == expected
    assert sorted((step, value) for _, step, value in world.delivered) == sorted(expected)


def test_repeated_steps_reach_a_backend_in_the_order_of_logging():
    world = World(1)
    steps = [0, 1, 1, 1, 2, 3, 3, 4, 5]
    for number, step in enumerate(steps):
        world.log(0, {writer_id(0) + "loss": number}, step)
    world.drain()
    assert [(step, value) for _, step, value in world.delivered] == list(zip(steps, range(9), strict=True))


def test_a_key_in_both_training_and_validation_does_not_tie_them_together():
    def script(rank, draw):
        for epoch, batch in batches():
            yield {"loss": epoch, "epoch": epoch} | some(draw, epoch), batch
            if rank == 0 and batch == BATCHES - 1:
                yield from (({"val_loss": epoch, "epoch": epoch}, step) for step in range(7))

    check(script, ignored={"epoch"})


@pytest.mark.parametrize("stride", [1, 10])
def test_a_steady_key_does_not_count_the_passes_that_it_is_not_in(stride):
    def script(rank, draw):
        for epoch, batch in batches():
            yield {"loss": epoch} | ({"lr": epoch} if batch % stride == 0 else {}), batch
            if rank == 0 and batch == BATCHES - 1:
                yield from (({"loss": epoch}, step) for step in range(7))

    check(script, ignored={"loss"})


def random_script(seed):
    """A script, and the keys whose steps go back more often on one rank, so that nothing can pair them."""
    plan = random.Random(seed)
    length = plan.choice([20, 50])
    has_shared_key = plan.random() < 0.8
    is_separate = plan.random() < 0.3
    has_rollback = plan.random() < 0.3
    # A shared key in a call of its own leaves no sign of which variable a rare key has.
    share = 0 if is_separate and has_shared_key else plan.choice([0.02, 0.1, 0.5])
    val_length = plan.choice([2, 7, length, length + 15])
    val_ranks = plan.choice([(0,), (0,), (0, 1)])
    val_epochs = plan.choice([range(EPOCHS), range(1, EPOCHS, 2)])
    val_batch = plan.choice([length - 1, length - 1, length // 2])
    has_test = plan.random() < 0.3  # Only rank 0 has it, before validation.
    others = plan.sample(["epoch, first", "epoch, last", "all batches"], plan.randint(0, 2))

    def calls(values, turn, step):
        if has_shared_key:
            values["shared"] = turn
        return one_by_one(values, step) if is_separate else [(values, step)]

    def script(rank, draw):
        for epoch, batch in batches(length):
            values = {"loss": epoch} | some(draw, epoch, share)
            if draw.random() < 0.95 and length > 20:
                values["mostly"] = epoch
            if batch % 5 == 0 and val_batch == length - 1:
                values["regular"] = epoch
            yield from calls(values, epoch, batch)
            for name in others:
                yield from other_counters(epoch, batch, length)[name]
            if batch == val_batch and has_test and rank == 0:
                for step in range(5):
                    yield from calls({"test": epoch}, epoch + 0.25, step)
            if batch == val_batch and epoch in val_epochs and rank in val_ranks:
                for step in range(val_length):
                    yield from calls({"val": epoch}, epoch + 0.5, step)
        if has_rollback:
            for batch in range(length - 8, length):
                yield from calls({"loss": EPOCHS}, EPOCHS, batch)

    return script, {"shared"} if has_test or val_ranks == (0,) else set()


@pytest.mark.slow
def test_random_scripts_give_the_true_epochs():
    for seed in range(40):
        script, ignored = random_script(seed)
        check(script, seed, ignored)


def test_the_worked_example_of_the_steps_module():
    """Rank 1 logs the rare key only in the second epoch, and pairs with rank 0's second value."""
    world = World(2, diagnose=False)
    for rank in range(2):
        for epoch in range(2):
            for step in range(4):
                has_rare = step == 2 and (rank == 0 or epoch == 1)
                world.log(rank, {"loss": 0} | ({"rare": 10 * epoch + rank} if has_rare else {}), step)
    world.drain()
    by_visit = {visit: value for (key, _, _, visit, _), value in world.points.items() if key == "rare"}
    assert by_visit == {0: 0, 1: 10.5}
