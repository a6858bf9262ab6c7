"""The path from a call to a point, without processes or a clock."""

import itertools
import random
from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ranktrack._coordinator.reducer import archive, points
from ranktrack._model.entries import RewindEntry
from ranktrack._model.sources import writer_id
from ranktrack._transport import outbox
from ranktrack._worker.metrics import buffer, encoder
from ranktrack._worker.metrics import calls as keys
from ranktrack._worker.metrics.counters import StepCounters
from ranktrack._worker.metrics.visits import AscendingSteps, KeyVisits
from tests.support.world import World

REDUCE_OF = {"a": "mean", "b": "mean", "c": "mean", "s": "sum", "lo": "min", "hi": "max"}


def by_reduction(values):
    """The calls that log these values."""
    for reduce in sorted(set(map(REDUCE_OF.get, values))):
        yield reduce, {key: value for key, value in values.items() if REDUCE_OF[key] == reduce}


def follow(counters, values, step):
    """The visit and the epoch of each key, without the shortcut. The Nones are a call of their own."""
    if step is None:
        return dict.fromkeys(values, (0, 0))
    counters.make_room(len(REDUCE_OF))
    found = {}
    for _, part in by_reduction(values):
        for is_none in (False, True):
            some = [key for key, value in part.items() if (value is None) == is_none]
            if some:
                numbers = np.array([list(REDUCE_OF).index(key) for key in some])
                found |= zip(some, counters.follow_call(step, numbers).T.astype(int).tolist(), strict=True)
    return found


def reference(calls):
    """The definition, value by value: {(key, round, visit, step): value}. Visits have their own tests."""
    found = defaultdict(list)
    last = {}
    histories = {}
    round = 0
    ended = set()
    counters = defaultdict(StepCounters)
    call_visits = {}
    for call in calls:
        if call[0] == "all_reduce":
            round += 1
            for one in counters.values():
                one.start_round()
        elif call[0] == "end_points":
            ended |= {name for name in last if name[0] == call[1]}
        elif call[0] == "log":
            _, rank, values, given_step, weight = call
            for key, (visit, epoch) in follow(counters[rank], values, given_step).items():
                before = last.get((rank, key), -1)
                step = last[rank, key] = before + 1 if given_step is None else given_step
                history = histories.get((rank, key, round))
                if history is None:
                    history = histories[rank, key, round] = KeyVisits(AscendingSteps.at(step), visit)
                elif step != before or (rank, key) in ended or visit > call_visits[rank, key]:
                    history.move(step, visit, is_rollback=visit > epoch)
                call_visits[rank, key] = visit
                ended.discard((rank, key))
                if values[key] is not None and weight:
                    found[key, round, history.visit, step].append((values[key], weight))
    plain = {"sum": sum, "min": min, "max": max}
    return {
        name: sum(v * w for v, w in pairs) / sum(w for _, w in pairs)
        if REDUCE_OF[name[0]] == "mean"
        else plain[REDUCE_OF[name[0]]](v for v, _ in pairs)
        for name, pairs in found.items()
    }


ranks = st.integers(0, 2)
values = st.one_of(st.integers(-50, 50), st.floats(-1e3, 1e3), st.none())
logs = st.tuples(
    st.just("log"),
    ranks,
    st.dictionaries(st.sampled_from(list(REDUCE_OF)), values, min_size=1),
    st.one_of(st.none(), st.integers(0, 4), st.just(10**12)),
    st.sampled_from([1, 1, 0, 0.5, 64]),
)
arrivals = st.tuples(
    st.just("tick"), st.sets(ranks), st.sampled_from([0, 6, 31]), st.sampled_from([1, 1 << 20])
)
others = st.one_of(
    st.tuples(st.just("all_reduce")), st.tuples(st.sampled_from(["flush", "end_points"]), ranks)
)


@settings(max_examples=300)
@given(
    st.lists(st.one_of(logs, logs, logs, arrivals, others), min_size=5, max_size=50),
    st.sampled_from([0, 1, 16]),
)
def test_any_schedule_gives_the_points_of_the_definition(calls, max_tables):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoder, "_MAX_TABLES", max_tables)
        check_schedule(calls)


@pytest.mark.slow
def test_long_random_schedules_give_the_points_of_the_definition():
    for seed in range(10):
        draw = random.Random(seed)
        steps = [0, 0, 0]
        calls = []
        for _ in range(1500):
            rank = draw.randrange(3)
            steps[rank] = draw.choices([steps[rank] + 1, steps[rank], 0, steps[rank] - 7], [90, 8, 1, 1])[0]
            values = {key: draw.random() for key in draw.sample(list(REDUCE_OF), draw.randint(1, 6))}
            calls.append(("log", rank, values, steps[rank], draw.choice([1, 2])))
            calls += draw.choices([[], [("tick", {rank}, 1, 1 << 20)], [("all_reduce",)]], [900, 99, 1])[0]
        check_schedule(calls)


def check_schedule(calls):
    world = World(3)
    for kind, *rest in calls:
        if kind == "log":
            rank, logged, step, weight = rest
            for reduce, part in by_reduction(logged):
                world.log(rank, part, step, weight=weight, reduce=reduce)
        elif kind == "tick":
            world.tick(*rest)
        elif kind == "all_reduce":
            world.all_reduce()
        else:
            world.flush(*rest, end_points=kind == "end_points")
    world.drain()
    stored = {
        (key, round, visit, step): value for (key, round, _, visit, step), value in world.points.items()
    }
    assert len(stored) == len(world.points)
    assert stored == pytest.approx(reference(calls), abs=1e-9)
    assert {(key, step, value) for (key, *_, step), value in world.points.items()} <= set(world.delivered)
    assert not world.warnings


def test_an_epochs_loss_logged_for_two_minutes_is_one_point():
    world = World(2)
    for second in range(120):
        world.log(0, {"loss": second}, 3)
        world.log(1, {"loss": second + 1}, 3)
        world.tick(seconds=1)
    assert world.delivered == []
    world.tick(seconds=30)
    assert world.delivered == [("loss", 3, 60)]


def test_a_point_waits_for_the_ranks_that_log_its_key_and_delays_no_other():
    world = World(2)
    world.log(1, {"shared": 3}, 0)
    for step in range(3):
        world.log(0, {"shared": 1, "own": 7}, step)
    world.tick()
    assert world.delivered == []  # rank 1 may yet log "own"
    world.tick(seconds=6)
    assert world.delivered == [("own", 0, 7), ("own", 1, 7)]
    world.flush(1)
    world.tick()
    assert world.delivered[2:] == [("shared", 0, 2)]
    world.finish(1)
    world.tick()
    assert world.delivered[3:] == [("shared", 1, 1)]


def test_memory_is_bounded_while_a_rank_is_silent_and_what_comes_too_late_is_counted(monkeypatch):
    monkeypatch.setattr(points, "MAX_OPEN_BYTES", 200_000)
    monkeypatch.setattr(archive, "MAX_BYTES", 100_000)
    world = World(2)
    world.log(1, {"a": 3}, 0)
    for step in range(50_000):
        world.log(0, {"a": 1}, step)
        if step % 500 == 0:
            world.tick()
    means = world.reducer.points["mean"]
    assert means.open_bytes <= 200_000 and means.archive.nbytes <= 100_000
    world.log(1, {"a": 3}, 1)
    world.log(1, {"a": 3}, 49_000)
    world.drain()
    assert (world.points["a", 0, 0, 0, 1], world.points["a", 0, 0, 0, 49_000]) == (1, 2)
    assert (len(world.points), world.reducer.dropped) == (50_000, 1)
    assert "'a' from rank 1 came too late" in world.warnings[0]


def test_keys_past_the_limit_are_dropped_with_a_warning(monkeypatch):
    monkeypatch.setattr(keys, "MAX_KEYS", 2)
    world = World(1)
    world.log(0, {"a": 1, "b": 2, "c": 3}, 0)
    world.drain()
    assert world.delivered == [("a", 0, 1), ("b", 0, 2)]
    assert "'c' and all further new keys are dropped" in world.warnings[0]


def test_the_slowest_rank_is_the_one_that_logs_a_step_last_or_not_at_all(monkeypatch):
    world = World(3)
    for rank, step, moment in [(0, 0, 100), (1, 0, 100.25), (2, 0, 100.5)]:
        monkeypatch.setattr(buffer, "time", lambda moment=moment: moment)
        world.log(rank, {"a": 1}, step)
    world.tick()
    assert world.reducer.lag.slowest_rank_metrics(101) == {"lag_seconds": 0.5, "slowest_rank": 2}
    world.log(0, {"a": 1}, 1)
    world.log(2, {"a": 1}, 1)
    world.tick()
    assert world.reducer.lag.slowest_rank_metrics(160.5) == {"lag_seconds": 60, "slowest_rank": 1}


def test_steps_that_go_back_past_forgotten_points_are_not_taken_for_late(monkeypatch):
    monkeypatch.setattr(archive, "MAX_BYTES", 10_000)
    world = World(1)
    steps = [*range(0, 4000, 2), *range(1, 4000, 2), *range(-1, -100, -1)]
    for index, step in enumerate(steps):
        world.log(0, {"a": index}, step)
        if index % 50 == 0:
            world.tick()
    world.drain()
    assert sorted(world.delivered, key=lambda point: point[2]) == [("a", s, i) for i, s in enumerate(steps)]


def test_hundreds_of_ranks_that_arrive_in_any_order_give_each_point_once():
    world = World(300)
    draw = random.Random(0)
    for step in range(6):
        for rank in range(300):
            world.log(rank, {"a": rank + step, f"own{rank % 3}": step}, step, weight=1 + rank % 2)
        world.tick(draw.sample(range(300), 200))
    world.drain()
    mean = sum(rank * (1 + rank % 2) for rank in range(300)) / 450
    assert [(s, v) for key, s, v in world.delivered if key == "a"] == [
        (s, pytest.approx(mean + s)) for s in range(6)
    ]
    assert Counter(key for key, *_ in world.delivered) == {"a": 6, "own0": 6, "own1": 6, "own2": 6}


def test_keys_that_are_no_longer_logged_are_no_longer_open():
    world = World(1)
    world.log(0, {f"once{index}": 1 for index in range(3000)}, 0)
    world.tick()
    world.log(0, {"loss": 1}, 1)
    world.tick(seconds=31)
    assert len(world.delivered) == 3000 and world.reducer.points["mean"].open_bytes < 200


def test_points_whose_values_a_rank_had_to_drop_are_kept_but_never_delivered(monkeypatch):
    monkeypatch.setattr(outbox, "MAX_BYTES", 2000)
    world = World(2)
    for step in range(40):
        for rank in (0, 1):
            world.log(rank, {"a": 1}, step, reduce="sum")
        world.log(0, {"own": 1}, step)
        world.tick([0, 1] if step < 5 or step > 20 else [0])
        world.flush(1)
    world.drain()
    lacking = {step for (key, *_, step), value in world.points.items() if (key, value) == ("a", 1)}
    assert 0 < len(lacking) < 20 and len(world.points) == 80
    assert sorted(world.delivered) == [("a", s, 2) for s in range(40) if s not in lacking] + [
        ("own", step, 1) for step in range(40)
    ]


@pytest.mark.parametrize("before", [[*range(100), *range(90, 100)], [10, "end", 10]], ids=["rollback", "end"])
def test_after_a_detour_points_wait_for_a_slower_rank_and_no_longer(before):
    world = World(2)
    for rank, step in itertools.product((0, 1), before):
        world.flush(rank, end_points=True) if step == "end" else world.log(rank, {"a": rank}, step)
    for rank in (1, 0):
        for step in range(100, 104):
            world.log(rank, {"a": rank}, step)
        world.tick()
    steps = [step for step in before if step != "end"] + [100, 101, 102]
    assert sorted(world.delivered) == [("a", step, 0.5) for step in sorted(steps)]


@pytest.mark.parametrize("stride", [1, 2])
def test_long_messages_of_many_ranks_give_the_points_of_the_definition(stride):
    draw = random.Random(0)
    calls = []
    for rank, step in itertools.product(range(3), range(4000)):
        if rank < 2 or step % stride == 0:
            values = {key: draw.random() for key in REDUCE_OF}
            calls.append(("log", rank, values, 3 * step, draw.choice([1, 2.5])))
        calls += [("tick", {0, 1, 2}, 1, 1 << 30)] * (rank == 0 and step == 500)
    check_schedule(calls)


def test_points_on_either_side_of_a_purge_never_share_a_time(monkeypatch):
    """A purge abandons what is older than it, so the later point must not get the earlier one's time."""
    monkeypatch.setattr(buffer, "time", iter([100.01, 100.03, 100.04]).__next__)
    world = World(1)
    world.log(0, {"before": 1.0}, 3)
    world.reducer.observe(RewindEntry(2, 100.02, source=writer_id(10), before=100.02))
    world.log(0, {"after": 2.0}, 3)
    world.log(0, {"before": 3.0, "after": 4.0}, 4)  # Keys in changing combinations become sparse points.
    world.drain()
    times = {
        key: time
        for block in world.blocks
        for key in block.keys
        for step, time in zip(block.steps, block.times, strict=True)
        if step == 3
    }
    assert times == {"before": 100.01, "after": 100.03}
