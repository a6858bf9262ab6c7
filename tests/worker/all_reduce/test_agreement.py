"""The agreement by itself: simulated ranks, each with its own connection to a real store."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from ranktrack._transport.store import ProcessGroup
from ranktrack._worker.all_reduce.agreement import (
    Agreement,
    CheckIn,
    Go,
    Missing,
    Round,
    encode_check_in,
    last_attempt,
)
from tests.support.jobs import until

PLAIN = CheckIn(digest=7, size=10, known=())


@pytest.fixture
def store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def another_client(store):
    return dist.TCPStore(store.host, store.port)


def reach(store, rank, size, round, agreement=None):
    return (agreement or Agreement()).reach(store, ProcessGroup(rank, size, None), round, may_block=False)


def decision_of(store, check_ins, number=1):
    """All ranks check in at once and block, except where a check-in is None."""
    rounds = [Round(number, check_in, math.inf if check_in else 0) for check_in in check_ins]

    def take_part(rank):
        group = ProcessGroup(rank, len(rounds), None)
        return Agreement().reach(another_client(store), group, rounds[rank], may_block=True)

    with ThreadPoolExecutor(len(rounds)) as pool:
        first, *others = pool.map(take_part, range(len(rounds)), timeout=60)
    assert others == [first] * len(others)
    return first


def test_the_first_rank_with_each_set_of_keys_sends_it(store):
    other = CheckIn(2**64 - 1, 30, ())
    assert decision_of(store, [other, PLAIN, other, PLAIN]).senders == [(0, 30), (1, 10)]


def test_nobody_sends_keys_that_all_ranks_know(store):
    digest = decision_of(store, [PLAIN] * 3).digest
    knowing = PLAIN._replace(known=(5, digest))
    assert decision_of(store, [knowing] * 3, 2) == Go(digest, [], know_the_same=True)
    assert decision_of(store, [knowing, PLAIN, knowing], 3) == Go(digest, [(0, 10)], know_the_same=False)


def test_ranks_that_swap_their_keys_get_another_digest(store):
    other = CheckIn(8, 10, ())
    assert decision_of(store, [PLAIN, other]).digest != decision_of(store, [other, PLAIN], 2).digest


def test_a_rank_that_gives_up_before_its_check_in_releases_the_others(store):
    assert 1 in decision_of(store, [PLAIN, None, PLAIN]).ranks


def test_a_repeated_check_in_does_not_stand_in_for_a_missing_rank(store):
    with ThreadPoolExecutor(2) as pool:
        rounds = [Round(1, PLAIN, time.monotonic() + 60) for _ in range(2)]
        waiting = [pool.submit(reach, another_client(store), 0, 2, round) for round in rounds]
        until(lambda: all(round.checked_in_to == 0 for round in rounds))
        rounds[0].end = 0
        assert [each.result(60) for each in waiting] == [Missing([1])] * 2
    assert reach(store, 1, 2, Round(1, PLAIN)) == Missing([1])


def test_the_decision_for_16384_ranks_with_the_same_keys_is_small(store):
    size = 16384
    store.append("0/1/here", b"".join(encode_check_in(rank, PLAIN) for rank in range(1, size)))
    store.add("0/1/count", size - 1)
    assert reach(store, 0, size, Round(1, PLAIN)).senders == [(0, 10)]
    assert len(store.get("0/1/decision")) < 100 and len(store.get("0/1/here")) < 1 << 20


def test_rounds_that_failed_are_deleted_too(store):
    agreement, before = Agreement(), store.num_keys()
    for number in range(1, 6):
        assert reach(store, 0, 2, Round(number, PLAIN), agreement) == Missing([1])
    assert isinstance(decision_of(store, [PLAIN] * 2, 6), Go)
    agreement.delete_before(store, Round(6))
    assert store.num_keys() - before == 3


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (["0 0 a", "1 0 b"], (0, ["0 0 a", "1 0 b"])),
        (["0 0 a", "1 0 b", "1 0 c"], (1, ["1 0 c"])),
        (["0 0 a", "1 1 b", "0 0 c"], (1, ["1 1 b", "0 0 c"])),
    ],
)
def test_a_restart_is_told_by_a_repeated_rank_or_a_higher_count(log, expected):
    assert last_attempt(log) == expected
