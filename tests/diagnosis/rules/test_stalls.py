"""When a stall is found, printed, alerted and resolved, with no processes."""

import pytest

from ranktrack._diagnosis.findings import FindingRegistry
from ranktrack._diagnosis.rules.stalls import StallRule
from tests.diagnosis.rules.states import around, group, job, pending, rank, silent


def stuck(number, idle=12, **rest):
    return around(4, rank(number, group(4), idle=idle, **rest), idle=idle, **rest)


def outline(updates):
    return [(each.finding.ranks, each.finding.resolved, each.alerts) for each in updates]


@pytest.mark.parametrize(
    ("idle", "gap", "is_found"), [(9, 0.4, False), (10, 0.4, True), (29, 3, False), (31, 3, True)]
)
def test_a_stall_takes_ten_seconds_or_ten_usual_steps(idle, gap, is_found):
    assert bool(StallRule().check(job(stuck(1, idle, gap=gap)))) == is_found


def test_before_any_progress_only_ranks_that_wait_make_a_stall():
    starting = {"gap": None, "step": None}
    assert StallRule().check(job([rank(number, **starting) for number in range(4)])) == []
    [update] = StallRule().check(job(stuck(2, **starting)))
    assert (update.finding.ranks, update.finding.step) == ((2,), None)
    assert "before the first logged step" in update.finding.text


@pytest.mark.parametrize(("idle", "is_found"), [(119, False), (120, True)])
def test_a_lone_process_gets_time_for_the_ranks_that_it_starts(idle, is_found):
    assert bool(StallRule().check(job([rank(0, idle=idle, waits=True, gap=None, step=None)]))) == is_found


def test_the_wait_for_ranks_that_have_just_joined_is_no_stall():
    stalls = StallRule()
    waiting = [rank(0, idle=30, waits=True, gap=None, step=None)]
    assert stalls.check(job(waiting, 1, 1000)) == stalls.check(job(waiting, 2, 1001)) == []
    assert stalls.check(job(waiting, 2, 1010))


def pauses(lengths, number):
    """What is noted, printed and alerted, for each pause of one rank."""
    stalls = StallRule()
    registry = FindingRegistry()
    now = 0
    seen = []
    for length in lengths:
        updates = []
        for idle in [*range(length + 1), 0]:
            now += 1
            updates += stalls.check(job(stuck(number, idle), now=now))
        entered = [registry.enter(update, now) for update in updates]
        assert not entered or entered[-1][0].resolved
        assert len({entry.id for entry, _ in entered}) <= 1
        seen.append((bool(entered), sum(p for _, p in entered), sum(entry.alerts for entry, _ in entered)))
    return seen


@pytest.mark.parametrize("number", [0, 2])
def test_a_pause_is_printed_once_and_alerts_only_when_far_longer_than_before(number):
    noted = (True, 0, 0)
    routine = (False, 0, 0)
    assert pauses([30, 30, 31, 30, 100], number) == [(True, 1, 0), noted, noted, routine, (True, 1, 1)]


def test_a_first_stall_alerts_after_a_minute():
    assert pauses([59], 2) == [(True, 1, 0)]
    assert pauses([60], 2) == [(True, 2, 1)]


@pytest.mark.parametrize(
    ("ranks", "alerts"),
    [
        (around(4, rank(2, group(4), idle=110), idle=70), False),  # The others took 40 s for their share.
        (around(4, rank(2, group(4), idle=170), idle=130), True),
        (around(4, silent(0, "stopped")), True),
        (around(4, rank(2, pending(4, operation="barrier"))), True),
    ],
)
def test_only_a_stall_that_cannot_end_or_is_far_longer_than_the_others_pause_alerts(ranks, alerts):
    assert [update.alerts for update in StallRule().check(job(ranks))] == [alerts]


def test_the_end_of_a_pause_of_all_blames_nobody_for_an_older_heartbeat():
    stalls = StallRule()
    updates = stalls.check(job([rank(number, idle=20) for number in range(4)], now=100))
    updates += stalls.check(job([rank(number, idle=21 * (number > 1)) for number in range(4)], now=101))
    updates += stalls.check(job([rank(number, idle=0) for number in range(4)], now=102))
    assert outline(updates) == [((), False, False), ((), True, False)]


@pytest.mark.parametrize("moving", [0, 2])
def test_a_stall_stays_open_until_the_suspect_and_a_waiting_rank_have_both_moved(moving):
    stalls = StallRule()
    assert outline(stalls.check(job(stuck(2), now=100))) == [((2,), False, False)]
    later = [rank(moving, idle=0) if each[0].rank == moving else each for each in stuck(2, 15)]
    assert stalls.check(job(later, now=103)) == []
    assert outline(stalls.check(job(stuck(2, 0), now=105))) == [((2,), True, False)]


@pytest.mark.parametrize("suspect", [rank(2, group(4), idle=70), silent(2, "blocked", silence=70)])
@pytest.mark.parametrize("dead", [(1,), (0, 1, 3)])
def test_the_suspect_stays_when_the_waiting_ranks_die(suspect, dead):
    stalls = StallRule()
    stalls.check(job(stuck(2), now=100))
    ranks = around(4, suspect, *(silent(number, "dead") for number in dead), idle=70)
    assert outline(stalls.check(job(ranks, now=158))) == [((2,), False, True)]
    assert stalls.check(job(ranks, now=159)) == []


def test_a_second_suspect_joins_the_finding():
    stalls = StallRule()
    [first] = stalls.check(job(stuck(2), now=100))
    [second] = stalls.check(job(around(4, rank(1, group(4)), rank(2, group(4), idle=14), idle=14), now=102))
    assert (second.identity, second.finding.ranks) == (first.identity, (1, 2))


def test_when_the_suspect_goes_on_and_another_holds_the_job_up_each_has_its_own_finding():
    stalls = StallRule()
    stalls.check(job(stuck(2), now=100))
    ranks = around(4, rank(1, group(4), idle=17), rank(2, pending(4), idle=2), idle=17)
    assert outline(stalls.check(job(ranks, now=105))) == [((2,), True, False), ((1,), False, False)]


def test_a_job_that_logs_no_steps_is_not_said_to_be_before_its_first():
    [update] = StallRule().check(job(stuck(2, step=None)))
    assert update.finding.text.startswith("no progress for 12 s\n")


def test_the_wall_clock_does_not_matter():
    stalls = StallRule()
    [update] = stalls.check(job(stuck(2), now=100, wall_time=5000))
    [resolved] = stalls.check(job(stuck(2, 0), now=106, wall_time=1406))
    assert update.began == 4988 and resolved.finding.text.endswith("it was over after 18 s")
