"""Exceptions, signals and sudden deaths, with real processes."""

import ctypes
import multiprocessing
import os
import re
import signal
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from ranktrack import list_runs, make_tracker
from ranktrack._capture import liveness
from ranktrack._capture.exits import caller_variable
from tests.support.jobs import free_port, torchrun, until
from tests.support.runs import the_run
from tests.support.slurm import in_slurm

pytestmark = pytest.mark.slow

POINTS = [(step, step) for step in range(3)]
START = """\
import os, signal, sys, time, ranktrack
from pathlib import Path
def begin():
    tracker = ranktrack.make_tracker("ledger")
    for step in range(3):
        tracker.log_metrics({"a": step}, step)
    return tracker
"""


@pytest.fixture
def ended(jobs, ledger):
    """Checks that the run and the backend agree on the status and have every point; gives the console."""

    def check(status, points=POINTS):
        until(lambda: ledger.statuses and not jobs.alive())
        assert (the_run().status, ledger.statuses) == (status, [status])
        assert the_run().metrics["a"] == ledger.points("a") == points
        return ledger.console

    return check


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        ("begin()", "finished", 0),
        ("with begin(): raise KeyError('boom')", "failed", 1),
        ("begin(); raise KeyError('boom')", "failed", 1),
        ("t = begin()\ntry: raise KeyError('boom')\nfinally: t.finish()", "failed", 1),
        ("import atexit; atexit.register(begin().finish); raise KeyError('boom')", "failed", 1),
        ("with begin(): sys.exit(3)", "failed", 3),
        ("with begin(): sys.exit(0)", "finished", 0),
        ("begin().finish('killed')", "killed", 0),
        ("begin(); os.kill(os.getpid(), signal.SIGTERM); time.sleep(99)", "killed", -signal.SIGTERM),
        ("begin(); os.kill(os.getpid(), signal.SIGINT); time.sleep(99)", "killed", -signal.SIGINT),
        ("begin().flush(); os.kill(os.getpid(), signal.SIGKILL)", "failed", -signal.SIGKILL),
        ("begin().flush(); import ctypes; ctypes.string_at(0)", "failed", -signal.SIGSEGV),
    ],
)
def test_the_status_follows_the_ending_and_the_exit_code_is_untouched(jobs, ended, body, status, code):
    source = f"{START}signal.signal(signal.SIGINT, signal.default_int_handler)\n{body}"
    assert jobs.python(source, check=False).returncode == code
    console = ended(status)
    assert ("KeyError: 'boom'" in console) == ("boom" in body)


@pytest.mark.parametrize(
    ("when", "reaction", "status", "code"),
    [
        *((when, "pass", "finished", 0) for when in ("before", "after")),
        *((when, "sys.exit(7)", "killed", 7) for when in ("before", "after")),
        *((when, "tracker.finish()", "killed", 0) for when in ("before", "after")),
        ("before", "signal.signal(15, signal.SIG_DFL); os.kill(os.getpid(), 15)", "killed", -15),
        ("after", "callable(previous) and previous(*args)", "finished", 0),
    ],
)
def test_the_users_handler_still_runs_and_decides(jobs, ended, when, reaction, status, code):
    install = "previous = signal.signal(signal.SIGTERM, handler)"
    source = START + textwrap.dedent(f"""
        def handler(*args):
            print("handled")
            {reaction}
        {install if when == "before" else ""}
        tracker = begin()
        {install if when == "after" else ""}
        os.kill(os.getpid(), signal.SIGTERM)
        while "SIGTERM received" not in ranktrack.read_run(tracker.run_dir).console:
            time.sleep(0.01)
        tracker.log_metrics({{"b": 1}})
    """)
    job = jobs.python(source, check=False)
    assert (job.returncode, "handled" in job.output) == (code, True)
    ended(status)


@pytest.mark.parametrize("busy", ["tracker.log_metrics({'b': 1}, 0)", "print('x' * 100)", "tracker.flush()"])
def test_a_handler_may_finish_whatever_it_interrupts(jobs, ended, busy):
    source = START + textwrap.dedent(f"""
        tracker = begin()
        signal.signal(signal.SIGALRM, lambda *_: (tracker.finish(), os._exit(0)))
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        while True:
            {busy}
    """)
    jobs.python(source)
    ended("finished")


def test_a_point_that_is_not_complete_survives_sigkill_without_a_flush(jobs, ended):
    job = jobs.start(sys.executable, jobs.script(START + "begin(); time.sleep(999)"))
    until(lambda: list_runs() and list_runs()[0].metrics.get("a") == POINTS)
    assert the_run().status == "running"
    job.process.kill()
    ended("failed")


def test_finish_puts_the_signal_handlers_back():
    before = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    make_tracker().finish()
    assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == before
    assert signal.set_wakeup_fd(-1) == -1


def stuck_in_a_collective(rank):
    """Rank 0 waits at a barrier that rank 1 never reaches."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with make_tracker("ledger") as tracker:
        tracker.all_reduce()
        tracker.flush()
        for step in range(3):
            tracker.log_metrics({"a": step}, step)
        Path(f"ready{rank}").touch()
        time.sleep(999) if rank else dist.barrier()


def start_stuck(ranks):
    ranks.start(stuck_in_a_collective)
    until(lambda: Path("ready0").exists() and Path("ready1").exists())
    return [process.pid for process in ranks.processes]


@pytest.mark.parametrize(
    ("number", "targets"),
    [(signal.SIGTERM, [0, 1]), (signal.SIGTERM, [0]), (signal.SIGTERM, [1]), (signal.SIGINT, [0, 1])],
)
def test_a_signal_during_a_collective_gives_killed_and_every_ranks_stack(ranks, ended, number, targets):
    pids = start_stuck(ranks)
    for rank in targets:
        os.kill(pids[rank], number)
    until(lambda: not any(ranks.processes[rank].is_alive() for rank in targets))
    console = ended("killed")
    for rank in (0, 1):
        assert any(
            f"[rank {rank}]" in line and "stuck_in_a_collective" in line for line in console.splitlines()
        )
    if number == signal.SIGTERM:
        assert ranks.processes[targets[0]].exitcode == -signal.SIGTERM


@pytest.mark.parametrize("is_far", [False, True])
def test_a_rank_that_vanishes_fails_the_run_though_rank_zero_is_then_terminated(ranks, ended, is_far):
    def work(rank):
        if is_far:
            liveness._space = lambda: f"node {rank}"
        with make_tracker("ledger") as tracker:
            for step in range(3):
                tracker.log_metrics({"a": step}, step)
            until(lambda: tracker.run_id)
            Path(f"ready{rank}").touch()
            time.sleep(999)

    first, second = ranks.start(work).processes
    until(lambda: Path("ready0").exists() and Path("ready1").exists())
    second.kill()
    second.join()
    first.terminate()
    # Rank 0 may close the run before the other's sentinel has said more.
    assert re.search(r"\[rank 1\] (vanished|killed by SIGKILL|died without)", ended("failed"))


def test_a_rank_that_is_too_busy_to_answer_has_not_vanished(ranks):
    def work(rank):
        with make_tracker() as tracker:
            tracker.flush()
            until(lambda: tracker.run_id)
            dist.barrier()
            if rank:
                ctypes.PyDLL(None).sleep(7)  # This call holds the GIL.

    ranks(work)
    assert the_run().status == "finished"


CRASH = (
    START
    + """
import torch.distributed as dist, torch.multiprocessing as mp

def work(rank, init):
    tracker = begin()
    if init != "never" or rank == 0:
        dist.init_process_group("gloo", None if init == "never" else init, rank=rank, world_size=2)
    if rank == 1:
        raise KeyError("boom")
    dist.barrier()

if __name__ == "__main__":
    if "RANK" in os.environ:
        work(int(os.environ["RANK"]), sys.argv[1])
    else:
        mp.start_processes(work, sys.argv[1:2], nprocs=2, start_method=sys.argv[2])
"""
)


@pytest.mark.parametrize("launcher", ["torchrun", "torchrun before the group", "spawn", "fork"])
def test_a_crash_of_rank_one_fails_the_run_with_its_traceback(jobs, ended, launcher):
    script = jobs.script(CRASH)
    command = {
        "torchrun": [*torchrun(), script, "env://"],
        "torchrun before the group": [*torchrun(), script, "never"],
    }.get(launcher, [sys.executable, script, f"tcp://127.0.0.1:{free_port()}", launcher])
    assert jobs.run(*command, check=False).returncode
    assert "[rank 1] KeyError: 'boom'" in ended("failed")


def test_rank_zeros_crash_keeps_the_other_ranks_values(ranks, ended):
    def work(rank):
        with make_tracker("ledger") as tracker:
            tracker.log_metrics({"a": rank}, 0)
            dist.barrier()
            assert rank, "boom"
            dist.barrier()

    assert ranks.start(work).exit_codes() == [1, 1]
    assert "[rank 0] AssertionError: boom" in ended("failed", [(0, 0.5)])


def test_scancel_signals_the_uploader_too_and_the_run_arrives_killed(jobs, ended):
    jobs.script(START + "begin(); Path('ready').touch(); time.sleep(999)")
    script = """
        srun -n 1 python script.py &
        until [ -e ready ] && [ -e ledger/pid ]; do sleep 0.1; done
        scancel --me
        wait $! || true
    """
    in_slurm(jobs, script)
    ended("killed")


def test_the_private_frames_of_mp_spawn_are_where_they_are_looked_for(ranks):
    def child(_):
        found = caller_variable("torch.multiprocessing.spawn", "_wrap", "error_file")
        started = caller_variable("multiprocessing.process", "_bootstrap", "self")
        Path("found").write_text(f"{type(found).__name__} {started.pid == os.getpid()}")

    def work(rank):
        import torch.multiprocessing

        torch.multiprocessing.start_processes(child, start_method="fork")

    ranks(work, 1, None)
    assert Path("found").read_text() == "str True"
    assert "exitcode" in multiprocessing.process.BaseProcess._bootstrap.__code__.co_varnames
    assert callable(threading._register_atexit)
