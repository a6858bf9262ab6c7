"""Real jobs that end badly. The rank at fault leads, however the others' reports race with its own."""

import datetime
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ranktrack import list_runs, make_tracker, read_run
from ranktrack._capture import leaving
from ranktrack._diagnosis.rules import departures
from ranktrack._model.entries import CauseEntry
from ranktrack._model.outcome import judge
from tests.diagnosis.rules import states
from tests.faults.test_early_stops import needs_ranks
from tests.model.test_causes import TIMEOUT
from tests.support import gpu
from tests.support.jobs import torchrun, until
from tests.support.limits import memory_group, small_disk
from tests.support.runs import the_run

pytestmark = [pytest.mark.slow, pytest.mark.preloaded("torch")]

MB = 1 << 20
JOB = """\
import os, signal, sys, time, torch, torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record
import ranktrack
def until(condition):
    while not condition():
        time.sleep(0.05)
def train(rank, tracker):
    for step in range(10**6):
        dist.all_reduce(torch.ones(1))
        tracker.log_metrics({"a": step}, step)
        if step == 3:
            until(lambda: tracker.run_id)
            dist.barrier()
            fault(rank)
def fault(rank):
    if rank == 1:
        raise ValueError("bad batch")
"""


@pytest.fixture
def cause(jobs):
    """Gives the first suspect, the reason and the function of a run's verdict."""

    def read(run_id=None):
        until(lambda: not jobs.alive())
        run = read_run(Path("runs", run_id)) if run_id else the_run()
        contents = run._replay.contents
        died_at = None if contents.end else contents.time
        verdict = judge(contents.causes_of(), run.findings, contents.start.world_size, died_at)
        return verdict.rank, verdict.reason, verdict.where and verdict.where.split()[-1]

    return read


@pytest.mark.parametrize("handler", ["signal.SIG_DFL", "lambda *_: sys.exit(1)"])
def test_an_error_leads_although_the_launcher_ends_its_rank_during_the_cleanup(jobs, cause, handler):
    main = f"""
@record
def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    try:
        train(rank, ranktrack.make_tracker())
    finally:
        signal.signal(signal.SIGTERM, {handler})
        dist.destroy_process_group()
        time.sleep(999 * (rank == 1))
main()
"""
    jobs.run(*torchrun(3), jobs.script(JOB + main), check=False)
    assert cause() == (1, "exception", "fault")


@pytest.mark.parametrize("peers", ["time.sleep(999)", "dist.barrier()"], ids=["unaware", "broken"])
def test_a_signal_to_one_rank_leads_over_those_that_the_launcher_then_sends(jobs, cause, peers):
    main = f"""
import atexit
def fault(rank):
    if rank == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    {peers}
dist.init_process_group("gloo")
tracker = ranktrack.make_tracker()
atexit.register(time.sleep, 999)
train(dist.get_rank(), tracker)
"""
    jobs.run(*torchrun(3), jobs.script(JOB + main), check=False)
    assert cause() == (1, "signal", "fault")


def test_a_spawned_ranks_error_leads_although_the_barrier_of_its_cleanup_breaks(jobs, cause):
    main = """
def main(rank):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    tracker = ranktrack.make_tracker()
    until(lambda: tracker.run_id)
    dist.barrier()
    try:
        fault(rank)
    finally:
        if rank == 1:
            dist.barrier()
    dist.destroy_process_group()
if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""
    jobs.python(JOB + main, check=False)
    assert cause() == (1, "exception", "fault")


@pytest.mark.parametrize("launcher", [[], ["-m", "ranktrack", "run"]], ids=["with", "launched"])
def test_a_traceback_is_printed_before_the_tracker_waits_and_only_once(jobs, cause, launcher):
    main = """
dist.init_process_group("gloo")
def main():
    if "launched" in sys.argv:
        dist.barrier()
        fault(1)
    with ranktrack.make_tracker(before_finish=lambda: print("finishing", file=sys.stderr)):
        dist.barrier()
        fault(1)
main()
"""
    script = [*launcher, jobs.script(JOB + main), "launched" if launcher else "plain"]
    jobs.run(
        *torchrun(2, "--log-dir", "logs", "--redirects", "2", "--monitor-interval", "3"), *script, check=False
    )
    (log,) = Path("logs").glob("**/0/stderr.log")
    printed = log.read_text()
    assert printed.count("[rank0]: ValueError: bad batch") == printed.count("in <module>") == 1
    assert printed.partition("Traceback")[2].splitlines()[1].endswith("in <module>")
    assert "ValueError" in printed.partition("finishing")[0]
    assert cause() == (None, "exception", "fault")


def test_a_cuda_error_is_printed_and_stored_before_anything_waits(ranks, cause):
    def abort_as_the_watchdog_does():
        until(lambda: "ECC" in the_run().console)
        os.abort()

    def work(rank):
        with make_tracker(before_finish=abort_as_the_watchdog_does if rank == 1 else None) as tracker:
            until(lambda: tracker.run_id)
            if rank == 1:
                gpu.fail()
                torch.cuda.synchronize()
            until(Path("over").exists)

    ranks.start(work, backend="nccl")
    until(lambda: not ranks.processes[1].is_alive())
    Path("over").touch()
    assert ranks.exit_codes()[1] == -signal.SIGABRT
    assert "uncorrectable ECC error" in ranks.output(1)
    assert cause() == (1, "cuda_error", "work")


def test_an_uncaught_cuda_error_is_stored_before_the_programs_exit_hooks_run(jobs, cause):
    source = """\
import atexit, os, ranktrack, time
def wait_and_abort():
    while "misaligned" not in ranktrack.list_runs("runs")[0].console.partition("[rank 0]")[2]:
        time.sleep(0.1)
    os.abort()
def step():
    raise RuntimeError("CUDA error: misaligned address")
ranktrack.make_tracker().run_id
atexit.register(wait_and_abort)
step()
"""
    assert jobs.run(sys.executable, jobs.script(source), check=False).returncode == -signal.SIGABRT
    assert cause() == (0, "cuda_error", "step")


@needs_ranks
def test_a_timeout_names_the_rank_that_was_waited_for(ranks, cause):
    def load():
        while not Path("over").exists():
            time.sleep(0.1)

    def work(rank):
        with make_tracker() as tracker:
            for step in range(5):
                dist.all_reduce(torch.ones(1))
                tracker.log_metrics({"a": step}, step)
            if rank == 1:
                return load()
            return dist.all_reduce(torch.ones(1), async_op=True).wait(datetime.timedelta(seconds=12))

    ranks.start(work)
    until(lambda: list_runs("runs") and the_run().status == "failed")
    Path("over").touch()
    assert cause() == (1, "collective_timeout", "load")


def test_after_a_timeout_only_an_idle_rank_that_waits_for_nobody_is_blamed():
    def suspects(*others):
        timed_out = states.rank(0, states.pending(4), ending="failed")
        found = departures.behind_failure(CauseEntry("failed", TIMEOUT, 0), states.job([timed_out, *others]))
        return found and found.ranks

    behind = states.group(4)
    waits_elsewhere = states.rank(2, behind, states.pending([1, 2], name="1"))
    assert suspects(states.rank(1, behind), waits_elsewhere, states.rank(3, states.pending(4))) == (1,)
    assert suspects(states.rank(1, behind, idle=0)) is None


@needs_ranks
@pytest.mark.parametrize("size", [4, 4000])
def test_the_rank_whose_tensor_differs_is_named_whichever_rank_aborts(ranks, cause, size):
    def work(rank):
        with make_tracker() as tracker:
            until(lambda: tracker.run_id)
            dist.barrier()
            dist.all_reduce(torch.ones(size if rank == 2 else 400))

    ranks.start(work, size=4).exit_codes()
    until(lambda: cause()[0] is not None)  # A rank may fail only after rank 0 has gone.
    assert cause()[:2] == (2, "native_crash")


def test_a_full_disk_and_the_faults_of_a_loaders_worker_are_told_apart(jobs, cause, tmp_path):
    source = """\
import ctypes, os, sys, torch, ranktrack
with open(sys.argv[1], "w") as group:
    group.write("0")
def read(batch):
    if case == "memory":
        with open("/proc/self/oom_score_adj", "w") as score:  # The kernel is to choose the worker.
            score.write("1000")
        return bytearray(b"x") * (400 << 20)
    return ctypes.string_at(0) if case == "crash" else {}[case]
def save():
    torch.save(torch.ones(1 << 20), "disk/model.pt")
for case in ("disk", "error", "crash", "memory"):
    try:
        with ranktrack.make_tracker(run_id=case):
            if case == "disk":
                save()
            list(torch.utils.data.DataLoader([1], num_workers=1, collate_fn=read))
    except Exception:
        pass
os._exit(0)  # Python's own exit would copy the pages that this process shares with its fork server.
"""
    with small_disk(tmp_path / "disk", MB), memory_group(200 * MB) as group:
        jobs.run(sys.executable, jobs.script(source), group.entrance)
    assert cause("disk") == (0, "disk_full", "save")
    assert cause("error") == (0, "exception", "read")
    assert cause("crash") == (0, "native_crash", None)
    assert cause("memory") == (0, "host_memory", None)


def test_a_signal_that_follows_the_end_of_a_sibling_blames_nobody(jobs, cause):
    main = """
def main(rank):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    if rank == 0:
        tracker = ranktrack.make_tracker()
        until(lambda: tracker.run_id)
    dist.barrier()
    os._exit(1) if rank == 1 else time.sleep(999)
torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""
    jobs.python(JOB + main, check=False)
    assert cause()[:2] == (None, "signal")


def test_sigterm_at_slurms_time_limit_says_so_and_blames_nobody(ranks, cause):
    def work(rank):
        tracker = make_tracker()
        until(lambda: tracker.run_id)
        dist.barrier()
        os.environ["SLURM_JOB_END_TIME"] = str(int(time.time()) - 1)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(99)

    assert ranks.start(work).exit_codes() == [-signal.SIGTERM] * 2
    assert cause()[:2] == (None, "signal")
    assert "Slurm's time limit" in the_run().console


def test_an_errors_time_is_when_it_was_raised_and_not_when_its_cleanup_ended():
    with pytest.raises(KeyError), make_tracker():
        try:
            raise KeyError
        finally:
            until(lambda: leaving.raised_at(sys.exc_info()[1]) < time.time() - 0.1)
            cleaned_up = time.time()
    (stored,) = the_run()._replay.contents.causes_of()
    assert stored.time < cleaned_up


def test_only_blocks_that_pass_an_error_on_count_as_cleanup(tmp_path):
    source = """\
try:
    with a:  # passes on
        b()
except KeyError:
    with c:
        d()
except OSError:
    e()  # passes on
    raise  # passes on
finally:
    f()  # passes on
"""
    (tmp_path / "t.py").write_text(source)
    for number, line in enumerate(source.splitlines(), 1):
        assert leaving.is_cleanup(str(tmp_path / "t.py"), number) == ("passes on" in line), line
