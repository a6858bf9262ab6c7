"""The path from a call to a point, without processes or a clock."""

import math
import random
from collections import Counter, defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ranktrack._coordinator import reducer as module
from ranktrack._coordinator.reducer import Reducer
from ranktrack._coordinator.system import lag
from ranktrack._transport import wire
from ranktrack._worker import buffer
from ranktrack._worker.outbox import Outbox
from ranktrack._worker.pump import Pump
from ranktrack._worker.steps import Cursor

REDUCE_OF = {"a": "mean", "b": "mean", "c": "mean", "s": "sum", "lo": "min", "hi": "max"}


class World:
    """Real buffers, outboxes, encoding and reducer; the test decides what arrives when."""

    def __init__(self, size):
        self.warnings, self.delivered, self.points, self.now = [], [], {}, 0.0
        self.reducer = Reducer(lambda text, *_: self.warnings.append(text))
        self.reducer.world_size = size
        self.pumps = [Pump(lambda text, *_: self.warnings.append(text)) for _ in range(size)]
        for pump in self.pumps:
            pump.outbox = Outbox(lambda text, *_: self.warnings.append(text))
            pump.outbox.start({})

    def log(self, rank, *args, **kwargs):
        self.pumps[rank].buffer.log(*args, **kwargs)

    def mark(self, rank, kind):
        self.pumps[rank].turn()
        self.pumps[rank].outbox.put_mark({"kind": kind})

    def tick(self, ranks=None, seconds=0.0, limit=1 << 20, final=False):
        self.now += seconds
        batches = []
        for rank in range(len(self.pumps)) if ranks is None else ranks:
            self.pumps[rank].turn()
            batches.append(wire.decode(rank, wire.encode(1, *self.pumps[rank].outbox.take(limit))))
        self.reducer.add(batches, self.now)
        for block in self.reducer.collect(self.now, hold=0.1, final=final):
            for step, row in zip(block.steps, block.values, strict=True):
                for key, value in zip(block.keys, row, strict=True):
                    self.points[(key, *block.where, step)] = value
                    if block.whole:
                        self.delivered.append((key, step, value))

    def drain(self):
        while any(pump.turn() or pump.outbox.taken_bytes < pump.outbox.put_bytes for pump in self.pumps):
            self.tick()
        self.tick(final=True)


def reference(calls):
    """The definition, value by value: {(key, epoch, visit, step): value}."""
    found, last, visits, epoch = defaultdict(list), {}, Counter(), 0
    for call in calls:
        if call[0] == "all_reduce":
            epoch += 1
        elif call[0] == "log":
            _, rank, values, given_step, weight = call
            for key, value in values.items():
                before, its_epoch = last.get((rank, key), (-1, None))
                step = before + 1 if given_step is None else given_step
                visits[rank, key, epoch, step] += (step, epoch) != (before, its_epoch)
                last[rank, key] = step, epoch
                if value is not None and weight:
                    found[key, epoch, visits[rank, key, epoch, step] - 1, step].append((value, weight))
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
others = st.one_of(st.tuples(st.just("all_reduce")), st.tuples(st.just("flush"), ranks))


@settings(max_examples=300)
@given(st.lists(st.one_of(logs, logs, logs, arrivals, others), min_size=5, max_size=50))
def test_any_schedule_gives_the_points_of_the_definition(calls):
    world = World(3)
    for kind, *rest in calls:
        if kind == "log":
            rank, logged, step, weight = rest
            for reduce in set(map(REDUCE_OF.get, logged)):
                part = {key: value for key, value in logged.items() if REDUCE_OF[key] == reduce}
                world.log(rank, part, step, weight=weight, reduce=reduce)
        elif kind == "tick":
            world.tick(*rest)
        elif kind == "flush":
            world.mark(*rest, "flush")
        else:
            for pump in world.pumps:
                pump.call(pump.next_epoch)
    world.drain()
    stored = {
        (key, epoch, visit, step): value for (key, epoch, _, visit, step), value in world.points.items()
    }
    assert len(stored) == len(world.points)
    assert stored == pytest.approx(reference(calls), abs=1e-9)
    assert {(key, step, value) for (key, *_, step), value in world.points.items()} <= set(world.delivered)
    assert not world.warnings


def test_visits_stay_apart_after_the_cursor_has_forgotten_early_steps():
    cursor, seen, last = Cursor(), set(), None
    for step in random.Random(0).choices(range(400), k=3000):
        ((_, _, visit),) = cursor.stamp([step])
        assert step == last or (step, visit) not in seen
        seen.add((step, visit))
        last = step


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
    world.mark(1, "flush")
    world.tick()
    assert world.delivered[2:] == [("shared", 0, 2)]
    world.mark(1, "done")
    world.tick()
    assert world.delivered[3:] == [("shared", 1, 1)]


def test_memory_is_bounded_while_a_rank_is_silent_and_what_comes_too_late_is_counted(monkeypatch):
    monkeypatch.setattr(module, "MAX_OPEN_CELLS", 10_000)
    monkeypatch.setattr(module, "MAX_SETTLED_CELLS", 20_000)
    world = World(2)
    world.log(1, {"a": 3}, 0)
    for step in range(50_000):
        world.log(0, {"a": 1}, step)
        if step % 500 == 0:
            world.tick()
    ((_, group),) = world.reducer.groups
    assert (
        sum(chunk.size for series in group.series.values() for chunk in (series.open, *series.settled))
        < 40_000
    )
    world.log(1, {"a": 3}, 1)
    world.log(1, {"a": 3}, 49_000)
    world.drain()
    assert (world.points["a", 0, 0, 0, 1], world.points["a", 0, 0, 0, 49_000]) == (1, 2)
    assert (len(world.points), world.reducer.dropped) == (50_000, 1)
    assert "came too late" in world.warnings[0]


def test_keys_past_the_limit_are_dropped_with_a_warning(monkeypatch):
    monkeypatch.setattr(buffer, "MAX_KEYS", 2)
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
    assert lag(world.reducer, 101) == {"lag_seconds": 0.5, "slowest_rank": 2}
    world.log(0, {"a": 1}, 1)
    world.log(2, {"a": 1}, 1)
    world.tick()
    assert lag(world.reducer, 160.5) == {"lag_seconds": 60, "slowest_rank": 1}


events = st.lists(st.fixed_dictionaries({"kind": st.just("console"), "text": st.text()}))


@given(st.lists(st.dictionaries(st.text(min_size=1), st.floats(), min_size=1)), events, st.integers(0, 2**62))
def test_the_mailbox_encoding_keeps_every_bit(calls, events, serial):
    pump = World(1).pumps[0]
    for values in calls:
        pump.buffer.log(values, weight=math.pi)
    pump.turn()
    tables, _ = pump.outbox.take(1 << 30)
    message = wire.encode(serial, tables, events)
    batch = wire.decode(7, message)
    assert (wire.serial_of(message), batch.rank, list(batch.events)) == (serial, 7, events)
    assert [(header, bytes(data)) for header, data in batch.tables] == tables
