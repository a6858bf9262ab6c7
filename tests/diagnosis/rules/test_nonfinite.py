"""The first NaN of a key, on simulated ranks."""

import csv
import itertools
import math
import time

import pytest

from ranktrack._diagnosis.rules import batches, nonfinite
from ranktrack._model.text import checked_path
from ranktrack._worker.metrics import buffer, encoder
from tests.support.world import World

NAN = math.nan


def spreading(step, rank, culprit=2, at=20, bad=NAN):
    return bad if step > at or (step, rank) == (at, culprit) else 1 + rank / 100


def train(world, steps, values, size=4, heard=None, seconds=0.25, every=1, auto=False, **options):
    """`values(step, rank)` gives the loss, or all metrics."""
    for step in steps:
        for rank in range(size):
            logged = values(step, rank)
            logged = logged if isinstance(logged, dict) else {"loss": logged}
            world.log(rank, logged, None if auto else step, **options)
        if step % every == 0:
            world.tick(heard, seconds)


def said(world):
    return [(f.key, f.step, f.ranks, f.resolved) for f in world.reports]


@pytest.mark.parametrize("tables", [0, 16])
@pytest.mark.parametrize(
    ("reduce", "bad", "auto"),
    [("mean", NAN, False), ("sum", NAN, True), ("min", math.inf, False), ("max", -math.inf, True)],
)
def test_the_first_rank_is_named_though_it_is_heard_last(monkeypatch, tables, reduce, bad, auto):
    monkeypatch.setattr(encoder, "_MAX_TABLES", tables)
    world = World(4)
    options = {"auto": auto, "reduce": reduce}

    def values(step, rank):
        return {"loss": spreading(step, rank, bad=bad), f"other{step % 7 * (not tables)}": 1}

    train(world, range(19), values, every=3, **options)
    train(world, range(19, 25), values, heard=[0, 1, 3], **options)
    assert not world.reports
    train(world, range(25, 40), values, every=3, **options)
    assert set(said(world)) == {("loss", 20, (2,), False)}
    (finding,) = world.findings
    assert "first on rank 2 (node0)" in finding.text and "ranks 0, 1, 3 by step 21" in finding.text
    assert len(finding.text.splitlines()) <= 4 and abs(finding.time - time.time()) < 3600
    ((name, text),) = world.texts.items()
    assert name in finding.text
    assert [tuple(row.values()) for row in csv.DictReader(text.splitlines())] == [
        (str(step), str(rank), str(spreading(step, rank, bad=bad)))
        for step in range(10, 31)
        for rank in range(4)
    ]


def test_while_the_first_rank_is_silent_nobody_is_named():
    world = World(4)
    train(world, range(15), spreading)
    train(world, range(15, 40), spreading, heard=[0, 1, 3])
    assert set(said(world)) == {("loss", 21, (), False)}
    world.tick()
    assert said(world)[-1] == ("loss", 20, (2,), False)


def test_a_silent_bystander_delays_the_name_by_two_seconds():
    world = World(4)
    train(world, range(15), spreading)
    train(world, range(15, 29), spreading, heard=[0, 1, 2])
    assert said(world) == [("loss", 20, (2,), False)]


@pytest.mark.parametrize(("others_finish", "named"), [(True, (2,)), (False, ())])
def test_a_crash_before_the_others_log_the_step(others_finish, named):
    """If they were killed, they may have had it too."""
    world = World(4)
    train(world, range(20), spreading, every=5)
    world.log(2, {"loss": NAN}, 20)
    for rank in range(4) if others_finish else [2]:
        world.finish(rank)
    world.drain()
    assert said(world) == [("loss", 20, named, False)]


@pytest.mark.parametrize(
    ("size", "values", "named"),
    [
        (4, lambda step, rank: NAN if step >= 3 else 1, ()),
        (1, lambda step, rank: NAN if step >= 3 else 1, (0,)),
        (4, lambda step, rank: {"x": 1} if rank else NAN if step >= 3 else 1, ()),
        (4, lambda step, rank: {"x": 1} if rank and step % 5 else NAN if step >= 3 else 1, ()),
        (4, lambda step, rank: NAN if step >= 4 - rank % 2 else 1, (1, 3)),
        (2, lambda step, rank: NAN if step >= 4 - rank else 1, (1,)),
        (4, lambda step, rank: NAN if step >= 3 and rank else 1, ()),
        (4, lambda step, rank: 0 if rank < 3 else NAN if step >= 3 else 1, ()),
        (4, lambda step, rank: {"x": 1} if rank and step % 5 else NAN if step % 5 == 3 else 1, ()),
    ],
    ids=[
        "all at once",
        "alone",
        "only rank 0 logs it",
        "the others log less often",
        "two",
        "one of two",
        "all but an evaluator",
        "the only stage with a loss",
        "it has passed when the others log",
    ],
)
def test_who_is_singled_out(size, values, named):
    world = World(size)
    train(world, range(20), values, size)
    world.drain()
    assert set(said(world)) == {("loss", 3, named, False)}


def test_half_of_the_ranks_that_never_had_another_value_are_described_and_not_named():
    world = World(2)
    train(world, range(20), lambda step, rank: 1 if rank else NAN, size=2)
    (finding,) = world.findings
    assert finding.ranks == () and "on rank 0\n  It was finite on rank 1." in finding.text


def test_ranks_that_ended_long_before_the_step_clear_nobody():
    world = World(4)
    train(world, range(15), lambda step, rank: {"x": 1} if rank and step % 10 else NAN if step > 12 else 1)
    for rank in range(4):
        world.finish(rank)
    world.drain()
    assert set(said(world)) == {("loss", 13, (), False)}


def test_steps_that_start_again_are_later():
    world = World(4)
    train(world, range(21), spreading, every=100)
    train(world, range(1, 5), lambda step, rank: NAN, every=100)
    world.drain()
    assert said(world) == [("loss", 20, (2,), False)]


@pytest.mark.parametrize("val_step", [0, 25], ids=["counted in epochs", "counted in steps"])
def test_the_key_that_turned_first_leads_though_it_is_logged_on_after_another_has_turned(val_step):
    world = World(4)
    train(world, range(1, 26), spreading, every=100)
    train(world, [val_step], lambda step, rank: {"val": NAN}, heard=[])
    train(world, range(26, 40), spreading, every=100)
    world.drain()
    assert said(world) == [("loss", 20, (2,), False), ("val", val_step, (), False)]
    assert world.reports[0].time < world.reports[1].time


def test_keys_that_turn_at_one_step_began_together_and_the_one_with_a_suspect_leads():
    world = World(4)
    for step in range(19, 22):
        train(world, [step], lambda step, rank: {"norm": NAN if step >= 20 else 1}, heard=[])
        train(world, [step], spreading, heard=[])
    world.drain()
    assert said(world) == [("loss", 20, (2,), False), ("norm", 20, (), False)]
    assert world.reports[0].time == world.reports[1].time


def test_an_overflow_is_resolved_and_is_reported_again_only_if_it_lasts():
    world = World(4)
    train(world, range(60), lambda step, rank: math.inf if step in (5, 30) else 1, seconds=1)
    assert [f.step for f in world.reports] == [5] * len(world.reports) and world.findings[0].resolved
    assert "is infinite at step 5 on all ranks at once" in world.findings[0].text
    train(world, range(60, 70), lambda step, rank: spreading(step, rank, 1, at=62), seconds=1)
    assert said(world)[-1] == ("loss", 62, (1,), False) and "step 5 too" in world.findings[0].text


def test_a_short_job_that_starts_with_infinity_ends_resolved():
    world = World(4)
    train(
        world,
        range(15),
        lambda step, rank: {"norm": 1 if step else math.inf, "best_loss": math.inf},
        seconds=0.01,
    )
    world.drain()
    assert [(f.key, f.ranks, f.resolved) for f in world.findings] == [("norm", (), True)]


def test_it_is_not_resolved_by_the_other_ranks_alone():
    world = World(4)
    train(world, range(60), lambda s, rank: 1 if rank or s < 3 else NAN if s == 3 else {"x": 1}, seconds=1)
    world.drain()
    assert set(said(world)) == {("loss", 3, (0,), False)}


def test_a_flood_is_cut_and_led_by_its_earliest_key_and_a_later_key_still_counts():
    def values(step, rank):
        layers = {f"layer{index}": spreading(step, rank, at=20 - 2 * (index == 77)) for index in range(100)}
        return {**layers, "loss": spreading(step, rank), "late": spreading(step, rank, 1, at=90)}

    world = World(4)
    train(world, range(15), values, every=5)
    train(world, range(15, 25), values, heard=[0, 1, 3], every=24)
    train(world, range(25, 60), values, seconds=1, every=5)
    assert said(world)[:2] == [("layer77", 18, (2,), False), ("loss", 20, (2,), False)]
    assert len(world.findings) == len(world.texts) == nonfinite.MAX_AT_ONCE
    assert "81 more keys" in world.findings[0].text
    train(world, range(60, 100), values, seconds=1, every=5)
    assert len(world.findings) == nonfinite.MAX_AT_ONCE + 1
    assert said(world)[-1] == ("late", 90, (1,), False)


def test_a_flood_that_counts_epochs_leaves_room_for_its_cause():
    world = World(4)
    train(world, range(1, 26), spreading, every=100)
    train(world, [0], lambda step, rank: {f"val/loss{index}": NAN for index in range(100)}, heard=[])
    world.drain()
    assert said(world)[0] == ("loss", 20, (2,), False)


def test_a_fast_clock_on_the_first_rank_does_not_put_it_behind(monkeypatch):
    world = World(4)
    for step, rank in itertools.product(range(25), range(4)):
        monkeypatch.setattr(buffer, "time", lambda ahead=60 * (rank == 2): time.time() + ahead)
        world.log(rank, {"norm": NAN if step > 20 else 1, "loss": spreading(step, rank)}, step)
    world.drain()
    assert said(world) == [("loss", 20, (2,), False), ("norm", 21, (), False)]


def test_a_loss_that_follows_a_flood_has_its_finding():
    world = World(1)
    train(world, range(3), lambda s, rank: {**{f"k{i}": NAN for i in range(50)}, "loss": NAN if s else 1}, 1)
    assert said(world)[nonfinite.MAX_AT_ONCE] == ("loss", 1, (0,), False)


def test_keys_that_turn_one_after_another_are_bounded_too(monkeypatch):
    monkeypatch.setattr(nonfinite, "MAX_KEYS", 5)
    world = World(1)
    train(world, range(20), lambda step, rank: {f"key{step}": NAN}, 1, seconds=20)
    assert len(world.findings) == 5


def test_any_key_gives_a_name_of_its_own_and_a_short_text():
    keys = ["../a", "__/a", "train/loss", "two\nlines", "é" * 200]
    world = World(1)
    world.log(0, dict.fromkeys(keys, NAN), 0)
    world.drain()
    assert len({checked_path(name, "name") for name in world.texts}) == len(keys)
    assert all(len(f.text.splitlines()) <= 4 and len(f.text) < 500 for f in world.findings)


def test_the_history_is_bounded(monkeypatch):
    monkeypatch.setattr(batches, "MAX_HISTORY_BYTES", 3000)
    world = World(4)
    train(world, range(25), spreading)
    assert said(world)[0] == ("loss", 20, (2,), False)
    assert (
        "\n19,0," in world.texts["nonfinite/loss.csv"] and "\n15,0," not in world.texts["nonfinite/loss.csv"]
    )


def test_without_diagnosis_nothing_is_found():
    world = World(4, diagnose=False)
    train(world, range(25), spreading)
    world.drain()
    assert not world.reports and not world.reducer.values.distances()
