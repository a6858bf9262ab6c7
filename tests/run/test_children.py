"""Ranks that the script starts itself share one run, and its other children disturb nothing."""

import sys

import pytest

from ranktrack import list_runs
from tests.run.common import launch
from tests.support.jobs import free_port, torchrun
from tests.support.runs import the_run

pytestmark = pytest.mark.slow

SPAWN = """
import sys
import torch.distributed as dist
import torch.multiprocessing as mp

def work(rank, port, crash):
    print("worker", rank)
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    dist.barrier()
    if rank == 1 and crash == "child":
        raise ValueError("the child broke")
    dist.destroy_process_group()

if __name__ == "__main__":
    print("preparing")
    mp.start_processes(work, sys.argv[2:], nprocs=2, start_method=sys.argv[1])
    if sys.argv[3] == "parent":
        raise ValueError("the parent broke")
"""


@pytest.mark.parametrize(("method", "crash"), [("spawn", "child"), ("fork", "parent"), ("forkserver", "")])
def test_spawned_ranks_share_one_run(jobs, method, crash):
    launch(jobs, SPAWN, method, free_port(), crash, check=not crash)

    run = the_run()
    assert "worker 0" in run.console and "worker 1" in run.console
    assert run.texts == {"launcher.log": "preparing\n"}
    assert run.status == ("failed" if crash else "finished")
    assert not crash or f"ValueError: the {crash} broke" in jobs.run("ranktrack", "show", "latest").output


SHARED = """
import sys
import torch.distributed as dist
import torch.multiprocessing as mp
import wandb

def work(rank, port, run):
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    print("worker", rank)
    for step in range(2):
        run.log({"loss": step + rank})
    dist.barrier()
    dist.destroy_process_group()

if __name__ == "__main__":
    run = wandb.init(name="shared", config={"lr": 1})
    run.log({"before": 1})
    mp.start_processes(work, (sys.argv[2], run), nprocs=2, start_method=sys.argv[1])
    run.log({"after": 1})
    run.finish()
"""


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_spawned_ranks_continue_their_parents_wandb_run(jobs, method):
    launch(jobs, SHARED, method, free_port())

    run = the_run()
    assert (run.name, run.status, run.params) == ("shared", "finished", {"lr": 1})
    assert run.metrics == {"before": [(0, 1)], "loss": [(1, 0.5), (2, 1.5)], "after": [(3, 1)]}
    assert "worker 0" in run.console and "worker 1" in run.console


POOL = """
import multiprocessing
import wandb

def trial(lr):
    with wandb.init(name=f"lr-{lr}") as run:
        run.log({"score": lr})

def helper(value):
    wandb.log({"from_helper": value})
    wandb.summary["helped"] = True

if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(trial, [1, 2, 3])
    wandb.init(name="main")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(helper, [5, 6])
    wandb.log({"score": 4})
"""


def test_a_pools_workers_start_their_own_runs_or_log_into_their_parents(jobs):
    launch(jobs, POOL)

    runs = {run.name: run for run in list_runs("runs")}
    assert {name: (run.status, run.metrics) for name, run in runs.items()} == {
        **{f"lr-{lr}": ("finished", {"score": [(0, lr)]}) for lr in (1, 2, 3)},
        "main": ("finished", {"from_helper": [(0, 5), (1, 6)], "score": [(2, 4)]}),
    }
    assert runs["main"].summary["helped"] is True


RANK = """
import torch, torch.distributed as dist

dist.init_process_group("gloo")
print("rank", dist.get_rank(), sum(torch.utils.data.DataLoader(range(4), num_workers=1)).item())
dist.barrier()
dist.destroy_process_group()
"""


def test_a_launcher_that_is_run_as_the_script_hands_the_run_to_its_ranks(jobs):
    jobs.run("ranktrack", "run", *torchrun(2)[1:], jobs.script(RANK))

    assert "rank 0 6" in the_run().console and "rank 1 6" in the_run().console


BY_HAND = """
import sys
import torch.distributed as dist
import wandb

rank, *ports = map(int, sys.argv[1:])
for trial in range(2):
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{ports[trial]}", rank=rank, world_size=2)
    wandb.init(name=f"trial-{trial}")
    wandb.log({"value": 10 * trial + rank})
    wandb.finish()
    dist.barrier()
    dist.destroy_process_group()
"""


def test_ranks_that_only_their_groups_reveal_share_each_run(jobs):
    script = jobs.script(BY_HAND)
    ports = free_port(), free_port()
    command = [sys.executable, "-m", "ranktrack", "run", "--backend", "local", script]

    for job in [jobs.start(*command, rank, *ports) for rank in range(2)]:
        job.wait()

    assert [(run.name, run.status, run.metrics) for run in list_runs("runs")] == [
        ("trial-0", "finished", {"value": [(0, 0.5)]}),
        ("trial-1", "finished", {"value": [(0, 10.5)]}),
    ]


LOKY = """
import joblib
import wandb

def trial(lr):
    with wandb.init(name=f"lr-{lr}") as run:
        run.log({"score": lr})

joblib.Parallel(2)(joblib.delayed(trial)(lr) for lr in (1, 2))
"""


def test_joblibs_workers_start_their_own_runs(jobs):
    launch(jobs, LOKY)

    found = {run.name: (run.status, run.metrics) for run in list_runs("runs")}
    assert found == {f"lr-{lr}": ("finished", {"score": [(0, lr)]}) for lr in (1, 2)}


UNJOINED = """
import atexit, multiprocessing, os, sys, time
from ranktrack_integrations._run.tracking import tracking

def log(key, step):
    tracking.use().log_metrics({key: step}, step)

def work(key):
    while not os.path.exists("exit-hooks-have-run"):
        time.sleep(0.05)
    for step in range(3000):
        tracking.tell_parent(log, key, step)

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    for key in "ab":
        context.Process(target=work, args=[key]).start()
    atexit.register(os.mkdir, "exit-hooks-have-run")
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_that_are_never_joined_lose_nothing(jobs, method):
    launch(jobs, UNJOINED, method)

    assert the_run().metrics == {key: [(step, step) for step in range(3000)] for key in "ab"}


STOPPED_PARENT = """
import multiprocessing, os, signal
from torch.utils.tensorboard import SummaryWriter

def work():
    writer = SummaryWriter("tb")
    os.kill(os.getppid(), signal.SIGSTOP)
    for step in range(3000):
        writer.add_scalar("return", step, step)
    os.kill(os.getppid(), signal.SIGCONT)

(child := multiprocessing.get_context("fork").Process(target=work)).start()
child.join()
"""


def test_a_child_does_not_wait_for_its_parent(jobs):
    launch(jobs, STOPPED_PARENT, timeout=100)

    assert the_run().metrics == {"return": [(step, step) for step in range(3000)]}


TASK = """
import os, time, wandb
from torch.utils.tensorboard import SummaryWriter

seed = int(os.environ["SLURM_PROCID"])
SummaryWriter(f"tb/{seed}").add_scalar("size", 1000, 0)
time.sleep(3)
wandb.init(name=f"seed-{seed}")
wandb.log({"loss": seed})
"""


def test_each_task_of_an_srun_has_one_run_however_late_its_wandb_init(jobs):
    command = [
        sys.executable,
        "-m",
        "ranktrack",
        "run",
        "--backend",
        "local",
        "--run-id",
        "a",
        jobs.script(TASK),
    ]
    env = {"SLURM_JOB_ID": 1, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2}

    for _ in range(2):
        for job in [jobs.start(*command, env=env | {"SLURM_PROCID": task}) for task in range(2)]:
            job.wait()

    assert {run.id: (run.name, run.metrics["loss"]) for run in list_runs("runs")} == {
        "a": ("seed-0", [(0, 0), (1, 0)]),
        "a-rank1": ("seed-1", [(0, 1), (1, 1)]),
    }
