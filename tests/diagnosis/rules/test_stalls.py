"""The stall rules, with no processes."""

import pytest

from ranktrack._diagnosis.findings import FindingRegistry
from ranktrack._diagnosis.rules.base import JobState
from ranktrack._diagnosis.rules.stalls import StallRule
from ranktrack._model.evidence import CollectiveCall, Heartbeat, Inspection, Location, RankState

ALL_REDUCE = CollectiveCall("all_reduce", 9120, "0", "[[8]]")
BARRIER = CollectiveCall("barrier", 9120, "0", "[]")
LOADER = "data.py:41 in read_shard"
BACKWARD = "train.py:88 in main"


def state(
    rank, where=LOADER, *, idle=12, collective=None, waits=False, gap=0.4, step=4812, pipe=False, **rest
):
    heartbeat = Heartbeat(
        location=Location(where, where, "working"),
        idle=idle,
        usual_gap=gap,
        step=step,
        step_seconds=gap if step else None,
        is_waiting=waits or collective is not None,
        collective=collective,
        is_pipelined=pipe,
    )
    return RankState(rank, f"node{rank // 8 + 1}", heartbeat, **rest)


def job(size, *odd, **waiting):
    given = {some.rank: some for some in odd}
    waiting = {"where": BACKWARD, "collective": ALL_REDUCE} | waiting
    return [given.get(rank) or state(rank, **waiting) for rank in range(size)]


def silent(rank, seen=None, where=None):
    inspection = seen and Inspection(rank, seen, where and Location(where, where, "working"))
    return state(rank, BACKWARD, idle=0, waits=True, silence=12, is_silent=True, inspection=inspection)


def check(rule, states, world_size, now):
    return rule.check(JobState(world_size=world_size, states=states, wall_time=now))


def found(states, size=None):
    updates = check(StallRule(), states, size or len(states), 1000)
    return updates[0].finding if updates else None


def test_the_rank_that_does_not_wait_is_named_with_its_line():
    finding = found(job(64, state(37)))
    assert (finding.kind, finding.ranks, finding.step, finding.where) == ("stall", (37,), 4812, LOADER)
    assert finding.text.splitlines() == [
        "no step for 12 s (the usual step takes 0.4 s), at step 4812",
        "  rank 37 (node5) is in data.py:41 in read_shard, and has not entered all_reduce #9120",
        "  63 ranks wait for it in train.py:88 in main",
    ]


@pytest.mark.parametrize(
    ("idle", "gap", "is_found"), [(9, 0.4, False), (10, 0.4, True), (29, 3, False), (31, 3, True)]
)
def test_a_stall_takes_ten_seconds_or_ten_usual_steps(idle, gap, is_found):
    assert bool(found(job(4, state(1, idle=idle, gap=gap), idle=idle, gap=gap))) == is_found


def test_before_any_progress_only_ranks_that_wait_make_a_stall():
    starting = {"gap": None, "step": None}
    assert found([state(rank, **starting) for rank in range(4)]) is None
    finding = found(job(4, state(2, **starting), **starting))
    assert (finding.ranks, finding.step) == ((2,), None)
    assert "before the first logged step" in finding.text


@pytest.mark.parametrize(("idle", "is_found"), [(119, False), (120, True)])
def test_a_lone_process_gets_time_for_the_ranks_that_it_starts(idle, is_found):
    assert bool(found([state(0, idle=idle, waits=True, gap=None, step=None)])) == is_found


def test_the_wait_for_ranks_that_have_just_joined_is_no_stall():
    stalls = StallRule()
    waiting = [state(0, idle=30, waits=True, gap=None, step=None)]
    assert check(stalls, waiting, 1, 1000) == check(stalls, waiting, 2, 1001) == []
    assert check(stalls, waiting, 2, 1010)


@pytest.mark.parametrize(
    ("seen", "where", "words"),
    [(None, None, "does not answer"), ("blocked", LOADER, "holds the GIL"), ("stopped", None, "is stopped")],
)
def test_a_silent_rank_is_named_but_its_last_known_location_is_not(seen, where, words):
    finding = found(job(4, silent(3, seen, where)))
    assert (finding.ranks, finding.where) == ((3,), where)
    assert words in finding.text


def test_a_rank_that_froze_before_its_first_heartbeat_is_named():
    assert found(job(4, RankState(2, "node1", silence=12, is_silent=True))).ranks == (2,)


def test_a_stray_barrier_in_a_pipeline_is_told_from_the_reductions_of_a_stage():
    its_copy = state(5, collective=CollectiveCall("all_reduce", 7, "3", "[[8]]"), pipe=True)
    states = job(6, state(4, collective=BARRIER, pipe=True), its_copy, collective=None, waits=True, pipe=True)
    assert found(states).ranks == (4,)


def test_when_most_are_silent_the_store_is_the_likelier_cause():
    assert found(job(4, *map(silent, (1, 2, 3)))).ranks == ()
    assert found([state(0, idle=0), *map(silent, (1, 2, 3))]) is None


@pytest.mark.parametrize(
    ("states", "suspects"),
    [
        (job(4, state(2, collective=BARRIER)), (2,)),
        (job(4, state(2, collective=ALL_REDUCE)), (2,)),  # the same operation, from another line
        (job(2, state(1, collective=BARRIER)), ()),
        (job(4), ()),
        (job(4, state(1, waits=True, pipe=True), collective=None, waits=True, pipe=True), ()),
        (job(4, state(1, collective=BARRIER, pipe=True), collective=None, waits=True, pipe=True), (1,)),
        (job(4, state(3, ending="finished")), (3,)),
        ([state(rank) for rank in range(4)], ()),
        ([state(0)], (0,)),
    ],
)
def test_a_rank_is_named_only_if_the_evidence_singles_it_out(states, suspects):
    assert found(states).ranks == suspects


def test_a_rank_with_no_tracker_is_named_unless_most_have_none():
    assert found(job(3), size=4).ranks == (3,)
    assert found(job(1), size=4).ranks == ()


def test_while_others_go_on_a_rank_that_waits_is_early_and_one_that_works_is_stuck():
    assert found(job(4, state(0, idle=0))) is None
    going = [state(rank, idle=0) for rank in range(3)]
    assert found([*going, state(3)]).ranks == (3,)
    assert found([*going, state(3, step=None)]) is None  # it has never logged a step


def test_a_short_timeout_blames_the_rank_that_was_waited_for():
    timed_out = state(0, BACKWARD, idle=4, collective=ALL_REDUCE, ending="failed")
    assert found(job(4, timed_out, state(1, idle=4), idle=4)).ranks == (1,)
    assert found(job(4, state(0, idle=4, ending="failed"), idle=4)) is None


def test_a_report_on_a_huge_job_stays_short():
    lost_node = [state(rank, f"data.py:{rank} in read") for rank in range(4000, 4400, 2)]
    assert len(found(job(16_384, *lost_node)).text) < 600


def pauses(lengths, rank):
    """What is noted, printed and alerted, for each pause of one rank."""
    stalls = StallRule()
    registry = FindingRegistry()
    now = 0
    seen = []
    for number, length in enumerate(lengths):
        updates = []
        for idle in [*range(length + 1), 0]:
            now += 1
            states = job(4, state(rank, f"model.py:{number} in forward", idle=idle), idle=idle)
            updates += check(stalls, states, 4, now)
        entered = [registry.enter(update, now) for update in updates]
        assert not entered or entered[-1][0].resolved
        assert len({entry.id for entry, _ in entered}) <= 1
        seen.append((bool(entered), sum(p for _, p in entered), sum(entry.alerts for entry, _ in entered)))
    return seen


def test_a_pause_on_rank_0_is_printed_once_and_alerts_only_when_far_longer_than_before():
    noted = (True, 0, 0)
    routine = (False, 0, 0)
    assert pauses([30, 30, 31, 30, 100], rank=0) == [(True, 1, 0), noted, noted, routine, (True, 1, 1)]


def test_the_end_of_a_pause_of_all_blames_nobody_for_an_older_heartbeat():
    stalls = StallRule()
    updates = check(stalls, [state(rank, idle=20) for rank in range(4)], 4, 100)
    updates += check(stalls, [state(rank, idle=21 * (rank > 1)) for rank in range(4)], 4, 101)
    updates += check(stalls, [state(rank, idle=0) for rank in range(4)], 4, 102)
    assert [(r.finding.ranks, r.finding.resolved, r.alerts) for r in updates] == [
        ((), False, False),
        ((), True, False),
    ]


@pytest.mark.parametrize(
    ("states", "alerts"),
    [
        (job(4, state(2, gap=None), gap=None), False),  # it compiles
        (job(4, state(2, idle=40)), False),  # its share of an evaluation is longer
        (job(4, silent(0, "stopped")), True),
    ],
)
def test_a_rank_that_is_merely_last_does_not_alert_at_once(states, alerts):
    assert [update.alerts for update in check(StallRule(), states, 4, 1000)] == [alerts]


def test_a_first_stall_of_another_rank_alerts_at_once():
    assert pauses([15, 15], rank=2) == [(True, 1, 1), (True, 0, 0)]
