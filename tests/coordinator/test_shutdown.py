"""The time limit of rank 0's shutdown, with a simulated clock."""

import math
from types import SimpleNamespace

import pytest

from ranktrack._coordinator import shutdown
from ranktrack._coordinator.shutdown import ShutdownLimit


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(shutdown, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_there_is_no_limit_until_the_worker_gives_one_and_later_ones_only_shorten_it(clock):
    limit = ShutdownLimit()
    limit.extend_to_now()
    limit.restart_at(clock.now - 100)
    assert limit.seconds_left == math.inf
    limit.shorten(15, 60)
    limit.shorten(20, 20)
    assert limit.seconds_left == 15
    limit.shorten(0, 0)
    clock.now += 2
    assert limit.seconds_left == -2


def test_a_large_transfer_restarts_the_limit_and_a_signal_still_cuts_it_short(clock):
    limit = ShutdownLimit()
    limit.shorten(5, 60)
    clock.now += 4
    limit.restart_at(clock.now)
    clock.now += 30
    assert limit.seconds_left == 30
    limit.shorten(20, 20)
    assert limit.seconds_left == 20


def test_no_overtime_is_used_while_rank_zeros_own_messages_are_stored(clock):
    limit = ShutdownLimit()
    limit.shorten(1, 1)
    clock.now += 10
    limit.extend_to_now()
    assert limit.seconds_left == 0
