"""What rank 0 makes of the ranks' reports of shortages. There are two ranks on each host."""

import pytest

from ranktrack._diagnosis.rules.base import JobState
from ranktrack._diagnosis.rules.resources import ResourceRule
from ranktrack._model.resources import Gauge, Rise, Shortage, Usage

GB = 1 << 30


def report(rule, now, shares, key="host_memory", left=100, size=4):
    """Has each rank report its share of the growth, or no shortage for None, and returns the updates."""
    for rank, share in shares.items():
        shortage = None if share is None else Shortage(Rise(30 * GB, 600), left, share)
        rule.add(rank, Usage(gauges=(Gauge(key, 60 * GB, 64 * GB, 31 * GB, shortage=shortage),)), now)
    hosts = {rank: f"node{rank // 2}" for rank in range(size)}
    return list(rule.check(JobState(world_size=size, hosts=hosts, now=now, wall_time=now)))


@pytest.mark.parametrize(
    ("key", "shares", "suspects", "words"),
    [
        ("host_memory", {2: 0.05, 3: 0.95}, (3,), "rank 3 (node1) grows"),
        ("host_memory", dict.fromkeys(range(4), 0.5), (0, 1, 2, 3), "all ranks grow"),
        ("host_memory", {0: 0.2, 1: 0}, (), "another program"),
        ("disk:/scratch", {0: 0, 2: 0}, (), "2 hosts report this"),
        ("disk:/scratch", {0: 1, 2: 1}, (), "do not account for it"),
    ],
)
def test_only_ranks_that_account_for_the_growth_are_named(key, shares, suspects, words):
    (update,) = report(ResourceRule(), 0, shares, key)
    assert (update.finding.ranks, update.finding.key, update.alerts) == (suspects, key, True)
    assert words in update.finding.text


def test_a_shortage_alerts_once_is_updated_rarely_and_is_resolved():
    rule = ResourceRule()
    (first,) = report(rule, 0, {1: 1})
    assert report(rule, 10, {1: 1}, left=90) == []
    (closer,) = report(rule, 60, {1: 1}, left=40)
    (over,) = report(rule, 70, {1: None})
    (back,) = report(rule, 90, {1: 1})
    later = [closer, over, back]
    assert [(each.identity, each.alerts) for each in later] == [(first.identity, False)] * 3
    assert [each.finding.resolved for each in later] == [False, True, False]

    report(rule, 100, {1: None})
    report(rule, 1000, {})
    (another,) = report(rule, 2000, {1: 1})
    assert another.alerts
    assert another.identity != first.identity
