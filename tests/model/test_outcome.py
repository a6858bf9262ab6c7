"""Which rank's cause leads, and who is blamed."""

import itertools

import pytest

from ranktrack._model.entries import CauseEntry
from ranktrack._model.launchers import is_at_slurms_time_limit
from ranktrack._model.outcome import Outcome, judge
from ranktrack._model.records import Finding
from tests.model.test_causes import BROKEN, SIZES, TIMEOUT, traceback


def error(rank, time, text="ValueError: bad batch", **fields):
    return CauseEntry("failed", traceback(text), time, rank, **fields)


def broken(rank, time, sizes=None):
    return error(rank, time, BROKEN, where="t.py:3 in f", collective=sizes and ("all_reduce #9", sizes))


def term(rank, time, name="SIGTERM", **fields):
    return CauseEntry("killed", f"{name} received at:\n", time, rank, **fields)


def killed(rank, time):
    return CauseEntry("failed", "killed by SIGKILL", time, rank, reason="lost")


def crash(rank, time, words=""):
    return CauseEntry("failed", f"SIGABRT at:\n{words}", time, rank)


vanished = Outcome().vanished

CASES = {
    "an error, whatever the clocks say": ([broken(0, 1), term(1, 2), error(2, 90)], "exception", (2,)),
    "the earlier of two errors": ([error(1, 2), error(2, 1, "KeyError: 1")], "exception", (2,)),
    "an error, and a survivor that is killed": ([vanished(0, 1), error(2, 2)], "exception", (2,)),
    "one error on few ranks": ([error(3, 1, "OSError: 31"), error(1, 2, "OSError: 7")], "exception", (3, 1)),
    "one error on all ranks": ([error(rank, rank) for rank in range(4)], "exception", ()),
    "a kill, then the launcher's": ([killed(2, 1.1), term(0, 1), broken(1, 1), killed(3, 2)], "lost", (2,)),
    "a kill, then a handled SIGTERM": ([killed(2, 1), term(0, 1.1, handled=True)], "lost", (2,)),
    "a lost node": ([vanished(2, 1), vanished(3, 1.5), broken(0, 5)], "lost", (2, 3)),
    "a kill that is seen, and a silence": ([vanished(3, 1), killed(2, 3), broken(0, 3)], "lost", (2,)),
    "a better cause for a lost rank": ([vanished(2, 1), crash(2, 3), broken(0, 2)], "native_crash", (2,)),
    "a survivor that crashes at its exit": ([killed(2, 1), broken(0, 1), crash(0, 2)], "lost", (2,)),
    "a signal to one rank": ([term(1, 1), broken(0, 1.2), term(2, 1.3), term(3, 1.3)], "signal", (1,)),
    "a signal to one rank, unnoticed": ([term(1, 1), term(0, 1.6), term(2, 1.6)], "signal", (1,)),
    "a signal, and a node's clock": ([term(0, 1), term(1, 1), term(2, 5), term(3, 5)], "signal", ()),
    "a signal to all ranks": ([term(rank, rank / 10) for rank in range(4)], "signal", ()),
    "a signal, then SIGKILL for a slow rank": ([term(0, 1), term(1, 1), killed(2, 31)], "signal", ()),
    "a signal, then SIGKILL at once": ([term(0, 1), term(1, 1), killed(2, 2)], "lost", ()),
    "SIGKILL for all": ([killed(rank, 1) for rank in range(4)], "lost", ()),
    "Slurm's time limit": ([term(1, 1, "SIGTERM (Slurm's time limit)"), vanished(2, 0)], "signal", ()),
    "only consequences": ([broken(0, 1), term(1, 2)], "exception", ()),
    "a timeout": ([broken(1, 1), error(0, 2, TIMEOUT), term(3, 3), killed(2, 5)], "collective_timeout", ()),
    "sizes that differ on a sender": (
        [crash(1, 1, SIZES), broken(0, 1, "[8]"), broken(2, 1, "[9]"), broken(3, 1, "[8]")],
        "native_crash",
        (2,),
    ),
    "sizes that differ on the receiver": (
        [crash(1, 1, SIZES), broken(0, 1, "[8]"), broken(2, 1, "[8]"), broken(3, 1, "[8]")],
        "native_crash",
        (1,),
    ),
    "sizes, of which too few are known": ([crash(1, 1, SIZES), broken(0, 1, "[8]")], "native_crash", ()),
    "a crash, then an abort": ([crash(1, 1), error(1, 9, reason="aborted")], "native_crash", (1,)),
    "an abort": ([error(0, 2, reason="aborted", suspects=(3,)), vanished(1, 1)], "aborted", (3,)),
}


@pytest.mark.parametrize(("causes", "reason", "suspects"), CASES.values(), ids=CASES)
def test_the_verdict_does_not_depend_on_the_order_of_arrival(causes, reason, suspects):
    for order in itertools.permutations(causes):
        verdict = judge(order, [], 4)
        assert (verdict.reason, verdict.suspects) == (reason, suspects)
        assert verdict.note or suspects


def test_a_failed_collective_blames_a_rank_that_had_skipped_a_step_and_no_other_mismatch():
    def mismatch(key):
        return [Finding(kind="mismatch", key=key, ranks=(1,), text="", time=1)]

    assert judge([error(0, 9, TIMEOUT)], mismatch(None), 2).rank == 1
    assert judge([error(0, 9, TIMEOUT)], mismatch("lr"), 2).rank is None


def test_a_failed_collective_blames_the_suspect_of_an_open_stall_and_gives_its_line():
    def stall(rank, resolved):
        return Finding(kind="stall", ranks=(rank,), where="data.py:9", text="", time=rank, resolved=resolved)

    verdict = judge([error(0, 9, TIMEOUT, where="t.py:3")], [stall(2, False), stall(3, True)], 4)
    assert (verdict.rank, verdict.where, verdict.may_be_machine) == (2, "data.py:9", True)
    assert verdict.note == "Rank 0 failed in waiting for rank 2."


@pytest.mark.parametrize(
    ("causes", "reason", "suspects"),
    [
        ([], "lost", ()),
        ([broken(1, 9)], "lost", ()),
        ([broken(1, 9), term(2, 9)], "lost", (0,)),
        ([error(2, 9)], "exception", (2,)),
        ([term(0, 4, handled=True)], "signal", ()),
    ],
)
def test_a_dead_writer_is_blamed_only_if_all_others_have_outlived_it(causes, reason, suspects):
    verdict = judge(causes, [], 3, died_at=5)
    assert (verdict.reason, verdict.suspects) == (reason, suspects)


def test_a_signal_blames_nobody_while_it_may_be_the_launchers():
    assert judge([term(1, 1)], [], 4).suspects == (1,)
    assert judge([term(1, 1)], [], 4, is_live=True).suspects == ()
    assert judge([term(1, 1, suspects=()), broken(0, 2)], [], 4).suspects == ()


def test_a_handled_signal_ends_nothing():
    assert judge([term(0, 1, handled=True)], [], 1) is None


def test_slurms_time_limit_is_recognised_only_around_it():
    environ = {"SLURM_JOB_END_TIME": "1000"}
    assert [is_at_slurms_time_limit(environ, now) for now in (900, 1030, 9000)] == [False, True, False]
    assert not is_at_slurms_time_limit({}, 1030)
