"""The signals by which schedulers and terminals end a job, other than SIGTERM and SIGINT."""

import itertools
import os
import signal
import sys
import time

import pytest
import torch.distributed as dist

from ranktrack import make_tracker
from tests.support.runs import the_run

pytestmark = pytest.mark.slow

SIGNALS = ["SIGUSR1", "SIGUSR2", "SIGHUP", "SIGXCPU"]
EXIT_CODES = {"sys.exit(144)": 144, "sys.exit(0)": 0, "raise KeyError('preempted')": 1, "tracker.finish()": 0}
SCRIPT = """
    import contextlib, os, signal, sys, time
    from ranktrack import make_tracker

    def handler(*args):
        {reaction}

    def install(when):
        if when == {when!r}:
            signal.signal(signal.{name}, {handler})

    install("before")
    tracker = make_tracker()
    install("after")
    with {context}:
        tracker.log_metrics({{"a": 0}}, 0)
        os.kill(os.getpid(), signal.{name})
        for step in range(1, 4):
            time.sleep({pause})
            tracker.log_metrics({{"a": step}}, step)
"""
SETUPS = list(itertools.product(["before", "after"], ["tracker", "contextlib.nullcontext()"]))


def send(jobs, name, when, context, reaction="pass", handler="handler", pause=0.05):
    source = SCRIPT.format(
        name=name, when=when, context=context, reaction=reaction, handler=handler, pause=pause
    )
    return jobs.python(source, check=False).returncode, the_run().status, len(the_run().metrics["a"])


@pytest.mark.parametrize(
    ("name", "reaction", "when", "context"),
    [  # Every pair of a signal, a reaction and a set-up occurs.
        (name, reaction, *SETUPS[(row + column) % len(SETUPS)])
        for row, name in enumerate(SIGNALS)
        for column, reaction in enumerate(EXIT_CODES)
    ],
)
def test_a_handler_that_ends_the_program_or_the_run_gives_killed(jobs, name, reaction, when, context):
    assert send(jobs, name, when, context, reaction) == (EXIT_CODES[reaction], "killed", 1)


@pytest.mark.parametrize(("name", "setup"), list(zip(SIGNALS, SETUPS, strict=True)))
def test_a_handler_that_returns_leaves_the_run_to_finish(jobs, name, setup):
    assert send(jobs, name, *setup) == (0, "finished", 4)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("with tracker: tracker.log_metrics({'a': 1}); sys.exit(0)", "finished"),
        ("pass", "finished"),
        ("raise ValueError", "failed"),
        ("with tracker: sys.exit(144)", "killed"),
    ],
)
def test_after_a_handler_that_returned_the_run_ends_as_the_program_does(jobs, ending, status):
    source = f"""
        import os, signal, sys, ranktrack
        tracker = ranktrack.make_tracker()
        signal.signal(signal.SIGUSR1, lambda *_: None)
        os.kill(os.getpid(), signal.SIGUSR1)
        while "SIGUSR1" not in ranktrack.read_run(tracker.run_dir).console:
            pass
        {ending}
    """
    jobs.python(source, check=False)
    assert the_run().status == status


def test_a_hangup_without_a_handler_gives_killed(jobs):
    ending = send(jobs, "SIGHUP", "before", "tracker", handler="signal.SIG_DFL", pause=99)
    assert ending == (-signal.SIGHUP, "killed", 1)


def test_a_hangup_under_nohup_changes_nothing(jobs):
    assert send(jobs, "SIGHUP", "before", "tracker", handler="signal.SIG_IGN") == (0, "finished", 4)


def test_a_handler_that_exits_on_rank_one_gives_killed_though_rank_zero_then_raises(ranks):
    def work(rank):
        with make_tracker() as tracker:
            signal.signal(signal.SIGUSR2, lambda *_: sys.exit(144))
            tracker.log_metrics({"a": rank}, 0)
            tracker.all_reduce()
            if rank:
                os.kill(os.getpid(), signal.SIGUSR2)
                time.sleep(99)
            dist.barrier()

    assert ranks.start(work).exit_codes() == [1, 144]
    assert (the_run().status, the_run().metrics) == ("killed", {"a": [(0, 0.5)]})


def test_the_user_signals_look_untouched_so_that_lightning_installs_its_handler():
    with make_tracker():
        assert signal.getsignal(signal.SIGUSR1) == signal.getsignal(signal.SIGUSR2) == signal.SIG_DFL
