"""`abort_on` in real jobs. A stall is made to count sooner than it does for users."""

import ctypes
import json
import math
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from ranktrack import make_tracker, read_run
from ranktrack._diagnosis.rules import stalls
from ranktrack._journal.diagnosis_files import read_ranks
from ranktrack._runtime import timeouts
from tests.support import gpu
from tests.support.jobs import until

pytestmark = pytest.mark.slow
RUN = Path("runs/run")
KILLED = -signal.SIGKILL
GOOD_STEPS = 8


def polls():
    while not Path("never").exists():
        print("waiting")
        time.sleep(0.1)


def holds_the_gil():
    ctypes.PyDLL(None).sleep(1000)


def stops():
    os.kill(os.getpid(), signal.SIGSTOP)


def training(faulty, fault, abort_on="stall:6", device="cpu", backend=None):
    """One rank calls `fault` after some good steps. A number that it returns multiplies the loss."""

    def work(rank):
        stalls.SHORTEST_STALL = 5
        timeouts.ABORT_GRACE = 5  # On a crowded machine, the ranks hear of the end further apart.
        signal.signal(signal.SIGTERM, lambda *_: Path("saved").touch())
        Path(f"child-{rank}").write_text(str(subprocess.Popen(["sleep", "200"]).pid))
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        values = torch.zeros(4, device=device)
        with make_tracker(backend, run_id="run", abort_on=abort_on) as tracker:
            until(lambda: (snapshot := read_ranks(RUN)) and len(snapshot.states) == dist.get_world_size())
            for step in range(10_000):
                loss = model(torch.ones(4)).square().sum()
                if (rank, step) == (faulty, GOOD_STEPS):
                    until(lambda: len(read_run(RUN).metrics.get("loss", ())) == GOOD_STEPS)
                    loss = loss * (fault() or 1)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                dist.all_reduce(values)
                tracker.log_metrics({"loss": loss + values[0].item()}, step)
                time.sleep(0.1)

    return work


def the_cause(jobs):
    return json.loads(jobs.run("ranktrack", "why", RUN, "--json").output)["cause"]


def has_children():
    pids = [int(path.read_text()) for path in Path().glob("child-*")]
    return any(psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie" for pid in pids)


@pytest.mark.parametrize(
    ("faulty", "fault", "statuses"),
    [
        (1, polls, [75, 75, 75]),
        (0, polls, [75]),
        (2, stops, [75, 75, KILLED]),
        (0, holds_the_gil, [KILLED, 75, 75]),
        (0, stops, [KILLED, 75, 75]),
    ],
)
def test_a_hang_ends_every_rank_and_its_children(ranks, jobs, faulty, fault, statuses):
    ranks.start(training(faulty, fault), size=len(statuses))
    assert ranks.exit_codes() == statuses, ranks.output()
    until(lambda: not has_children())
    run = read_run(RUN)
    assert (run.status, len(run.metrics["loss"])) == ("failed", GOOD_STEPS)
    assert run.findings[-1].ranks == (faulty,)
    cause = the_cause(jobs)
    assert (cause["reason"], cause["rank"], cause["restart_helps"]) == ("aborted", faulty, True)
    assert fault is stops or cause["where"].endswith(f" in {fault.__name__}")
    assert ranks.output().count("Every rank exits with status 75") == 1
    assert "internal error" not in ranks.output()


def test_a_hung_gpu_ends_the_ranks_that_wait_in_nccl_although_a_backend_hangs_too(ranks, ledger):
    ledger.switch("hang")
    ranks.start(training(1, gpu.hang, device="cuda", backend="ledger"), size=3, backend="nccl")
    assert ranks.exit_codes() == [75] * 3, ranks.output()
    assert read_run(RUN).findings[-1].ranks == (1,)
    ledger.switch("hang", on=False)
    assert until(lambda: ledger.statuses) == ["failed"]


def test_a_lasting_nan_ends_the_job_and_no_handler_saves_it(ranks):
    ranks.start(training(1, lambda: math.nan, "nonfinite:1"))
    until(lambda: "Every rank exits with status 65" in ranks.output())
    ranks.processes[0].terminate()
    assert ranks.exit_codes() == [65, 65], ranks.output()
    assert not Path("saved").exists()
    assert "was here when abort_on ended the job" in read_run(RUN).console


@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_never_joins_ends_the_others(ranks, absent):
    def work(rank):
        stalls.SHORTEST_STALL = 5
        if rank == absent:
            polls()
        make_tracker(abort_on="stall:5")
        dist.barrier()

    ranks.start(work)
    assert until(lambda: ranks.processes[1 - absent].exitcode) == 75


def test_a_checkpoint_a_suspension_and_the_last_work_end_nothing(ranks):
    def work(rank):
        stalls.SHORTEST_STALL = 5
        with make_tracker(run_id="run", abort_on="stall:8,nonfinite:0") as tracker:
            dist.barrier()
            step = 0
            is_over = torch.zeros(1)
            while not is_over:
                step += 1
                if (rank, step) == (0, 10):
                    for _ in range(60):
                        Path("checkpoint").write_bytes(bytes(100_000))
                        time.sleep(0.2)
                    Path("saved").touch()
                is_over += Path("resumed").exists()
                dist.all_reduce(is_over)
                tracker.log_metrics({"loss": math.nan if step == 3 else 1.0}, step)
                time.sleep(0.1)
            dist.destroy_process_group()
            time.sleep(12 if rank == 0 else 0)

    ranks.start(work)
    until(Path("saved").exists)
    for number, seconds in [(signal.SIGSTOP, 10), (signal.SIGCONT, 1)]:
        for process in ranks.processes:
            os.kill(process.pid, number)
        time.sleep(seconds)
    Path("resumed").touch()
    assert ranks.exit_codes() == [0, 0], ranks.output()
