"""Which ranks had each point's lowest and highest value, from the call to the journal and back."""

import math
import random
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ranktrack import read_run
from ranktrack._coordinator.reducer import cells, points
from ranktrack._journal import lines, packing
from ranktrack._journal.layout import JOURNAL
from ranktrack._journal.read import series
from ranktrack._model.entries import PointBatch
from ranktrack._worker.metrics import encoder
from tests.journal.storages import Journal, block
from tests.support.world import World

REDUCE_OF = {"a": "mean", "b": "mean", "s": "sum", "lo": "min"}
ranks = st.integers(0, 2)
logs = st.tuples(
    ranks,
    st.dictionaries(st.sampled_from(list(REDUCE_OF)), st.floats(width=32), min_size=1),
    st.sampled_from([0, 1, 1, 2]),
    st.sampled_from([1, 0.5]),
)
ticks = st.tuples(st.sets(ranks), st.sampled_from([0, 6, 31]))


def check(size, calls, folder):
    """A call is (rank, values, how far its step advances, weight), or (ranks that are heard, seconds)."""
    world = World(size)
    steps = [0] * size
    logged = defaultdict(list)
    for call in calls:
        if len(call) == 2:
            world.tick(*call)
            continue
        rank, values, advance, weight = call
        steps[rank] += advance
        for reduce in sorted({REDUCE_OF[key] for key in values}):
            part = {key: value for key, value in values.items() if REDUCE_OF[key] == reduce}
            world.log(rank, part, steps[rank], weight=weight, reduce=reduce)
        for key, value in values.items():
            logged[key, steps[rank]].append((rank, value))
    world.drain()
    Journal(folder).commit(*world.blocks)
    for key in REDUCE_OF:
        found = series.read_extremes(folder, key)
        assert found.steps.tolist() == sorted(step for name, step in logged if name == key)
        np.testing.assert_array_equal(found.values, [world.points[key, 0, 0, 0, s] for s in found.steps])
        for step, _, *both in zip(*found, strict=True):
            pairs = logged[key, step]
            for rank, pick in zip(both, (min, max), strict=True):
                best = pick(value for _, value in pairs)
                assert rank in ([r for r, v in pairs if math.isnan(v)] or [r for r, v in pairs if v == best])


@pytest.mark.slow
@settings(max_examples=100)
@given(st.lists(st.one_of(logs, logs, ticks), max_size=30), st.sampled_from([0, 16]), st.booleans())
def test_any_schedule_gives_the_ranks_of_the_definition(calls, max_tables, in_layers):
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setattr(encoder, "_MAX_TABLES", max_tables)
        patch.setattr(points, "_LONG_MESSAGE", 0 if in_layers else 1000)
        check(3, calls, Path(folder))


@pytest.mark.parametrize("stride", [1, 2])
def test_long_messages_of_many_ranks_and_split_lines(monkeypatch, stride):
    monkeypatch.setattr(packing, "VALUES_PER_LINE", 50)
    monkeypatch.setattr(cells, "_VALUES_AT_ONCE", 1000)
    draw = random.Random(0)
    calls = [
        (rank, {"a": draw.gauss(0, 1), "b": draw.gauss(0, 1)}, stride if rank == 7 else 1, 1)
        for rank in range(20)
        for _ in range(100 + rank % 2)
    ]
    check(20, calls, Path("run"))


@pytest.mark.parametrize(("rank", "size"), [(14, 1), (15, 2), (254, 2), (16_383, 4), (100_000, 8)])
def test_the_bytes_of_a_point_grow_with_the_highest_rank(rank, size):
    some = block({"a": [1, 2]})._replace(ranks=np.array([[[0], [rank]], [[rank], [3]]]))
    folder = Journal(Path("run")).commit(some, block({"system/cpu": [5]}))
    (stored,) = [entry for entry, *_ in lines.read(folder) if isinstance(entry, PointBatch)]
    assert len(stored.ranks) == 3 * size
    assert np.array(series.read_extremes(folder, "a")).tolist() == [[0, 1], [1, 2], [0, rank], [rank, 3]]
    assert np.array(series.read_extremes(folder, "system/cpu")).tolist() == [[0], [5], [-1], [-1]]


def test_the_later_point_wins_even_if_only_its_ranks_changed_and_attempts_stay_apart():
    journal = Journal(Path("run"))
    for complete, rank in [(False, 1), (True, 2)]:
        journal.commit(block({"a": [1]}, complete=complete)._replace(ranks=np.array([[[0]], [[rank]]])))
    journal.start()
    for complete in (False, True):
        journal.commit(block({"a": [7]}, complete=complete)._replace(ranks=np.array([[[3]], [[1]]])))
    assert read_run("run").metrics == {"a": [(0, 1), (0, 7)]}
    assert np.array(series.read_extremes(journal.folder, "a")).tolist() == [[0, 0], [1, 7], [0, 3], [2, 1]]
    assert not len(series.read_extremes(journal.folder, "unknown").steps)


@pytest.mark.parametrize(("size", "diagnose"), [(1, True), (2, False)])
def test_nothing_is_stored_for_a_world_of_one_or_without_diagnosis(size, diagnose):
    world = World(size, diagnose)
    for rank in range(size):
        world.log(rank, {"a": rank, "b": 1}, 0)
        world.log(rank, {"a": rank}, 1)
    world.drain()
    assert b'"ranks"' not in (Journal(Path("run")).commit(*world.blocks) / JOURNAL).read_bytes()
