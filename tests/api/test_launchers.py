"""One run with reduced values under each real launcher."""

import os
import sys

import pytest

from ranktrack import list_runs
from tests.support.jobs import free_port, require_program, torchrun, until
from tests.support.runs import the_run
from tests.support.slurm import in_slurm

pytestmark = pytest.mark.slow

SCRIPT = """
    import os, time
    import torch.distributed as dist
    from ranktrack import make_tracker, read_run

    with make_tracker(params={"lr": 0.1}) as tracker:
        rank, size = tracker.rank, tracker.world_size
        if size > 1:
            dist.init_process_group("gloo", init_method=os.environ.get("INIT"), rank=rank, world_size=size)
        tracker.log_metrics({"a": 1 + 4 * rank}, 0, weight=30 - 20 * rank)
        print("reduced", tracker.all_reduce()["a"])
        if os.environ["RANKTRACK_SYSTEM_METRICS"] == "1":  # Rank 0 waits for both nodes' samples.
            samples = lambda: read_run(tracker.run_dir).metrics.get("system/nodes", [])
            while rank == 0 and sum(count for _, count in samples()) < 2:
                time.sleep(0.1)
            dist.barrier()
        if size > 1:
            dist.destroy_process_group()
"""
INIT = {"INIT": "tcp://127.0.0.1:29511"}  # Slurm runs in a namespace, where this port is free.


def check(run, ranks=2):
    value = 2.0 if ranks == 2 else 1.0
    assert (run.status, run.params, run.metrics["a"]) == ("finished", {"lr": 0.1}, [(0, value)])
    assert run.provenance["world_size"] == str(ranks)
    assert (f"[rank 1] reduced {value}\n" in run.console) == (ranks == 2)


def test_no_launcher(jobs):
    jobs.python(SCRIPT)
    check(the_run(), ranks=1)


def test_torchrun(jobs):
    assert "ranktrack:" not in jobs.run(*torchrun(), jobs.script(SCRIPT)).output
    check(the_run())


def test_two_nodes_that_share_no_folder_and_both_have_local_rank_zero(jobs, two_nodes, tmp_path):
    script = jobs.script(SCRIPT)
    started = []
    env = {"GLOO_SOCKET_IFNAME": "eth0", "RANKTRACK_SYSTEM_METRICS": "1"}
    for node, prefix in enumerate(two_nodes):
        (tmp_path / f"node{node}").mkdir()
        flags = (
            f"--nnodes 2 --node-rank {node} --nproc-per-node 1 --master-addr 10.77.0.1 --master-port 29500"
        )
        started.append(
            jobs.start(*prefix, "torchrun", *flags.split(), script, env=env, cwd=tmp_path / f"node{node}")
        )
    for job in started:
        job.wait()
    run = the_run("node0/runs")
    check(run)
    assert os.listdir("node1") == []  # noqa: PTH208
    assert sum(count for _, count in run.metrics["system/nodes"]) >= 2


SPAWN = """
    import sys
    import torch.distributed as dist, torch.multiprocessing as mp
    from ranktrack import make_tracker

    def work(rank, init, given):
        tracker = make_tracker(params={"lr": 0.1}, rank=rank if given else None)
        tracker.log_metrics({"early": rank}, 0)
        dist.init_process_group("gloo", init_method=init, rank=rank, world_size=2)
        tracker.log_metrics({"a": 1 + 4 * rank}, 0, weight=30 - 20 * rank)
        print("reduced", tracker.all_reduce()["a"])
        dist.destroy_process_group()
        tracker.log_metrics({"late": rank}, 0)
        if given:
            tracker.finish()

    if __name__ == "__main__":
        for index, init in enumerate(sys.argv[2:]):
            mp.start_processes(work, (init, index % 2), nprocs=2, start_method=sys.argv[1])
"""


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_mp_spawn_with_a_tracker_that_outlives_the_group_at_both_ends(jobs, tmp_path, method):
    inits = [f"tcp://127.0.0.1:{free_port()}", f"file://{tmp_path}/store"][:: 1 if method == "fork" else -1]
    inherited = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}  # `srun -n 1` sets these.
    output = jobs.run(sys.executable, jobs.script(SPAWN), method, *inits, env=inherited).output
    assert "ranktrack:" not in output
    assert len(list_runs()) == 2
    for run in list_runs():
        check(run)
        assert run.metrics["early"] == run.metrics["late"] == [(0, 0.5)]


def test_mpirun(jobs):
    require_program("mpirun", "openmpi-bin")
    flags = ["--oversubscribe", "--bind-to", "none", "--mca", "oob_tcp_if_include", "lo"]
    env = {"INIT": f"tcp://127.0.0.1:{free_port()}"}
    jobs.run("mpirun", "-n", 2, *flags, sys.executable, jobs.script(SCRIPT), env=env)
    check(the_run())


def test_srun_and_srun_torchrun_and_sbatch_without_srun(jobs):
    jobs.script(SCRIPT)
    script = f"""
        srun -n 2 python script.py
        INIT=env:// srun -n 1 -c 2 {" ".join(map(str, torchrun()))} script.py
        sbatch --wait -n 2 --wrap 'python script.py'
    """
    in_slurm(jobs, script, env=INIT)
    for run, ranks in zip(list_runs(), [2, 2, 1], strict=True):
        check(run, ranks)


FABRIC = """
    import lightning as L
    from ranktrack import make_tracker

    with make_tracker(params={"lr": 0.1}) as tracker:
        fabric = L.Fabric(accelerator="cpu", devices=2)
        fabric.launch()
        rank = fabric.global_rank
        assert (tracker.rank, tracker.world_size) == (rank, 2)
        tracker.log_metrics({"a": 1 + 4 * rank}, 0, weight=30 - 20 * rank)
        print("reduced", tracker.all_reduce()["a"])
"""


def test_fabric_launches_two_ranks_after_the_tracker_inside_sruns_shell(jobs):
    jobs.script(FABRIC)
    in_slurm(jobs, "srun -n 1 -c 2 bash -c 'python script.py'")  # Lightning knows a shell by the job's name
    check(the_run())


@pytest.mark.preloaded("lightning")
def test_fabric_launches_two_ranks_after_the_tracker_where_rank_is_the_node(jobs):
    jobs.python(FABRIC, env={"RANK": 0, "WORLD_SIZE": 1})
    check(the_run())


@pytest.mark.parametrize("run_id", [None, "same"])
def test_a_jupyter_cell_can_be_run_twice(tmp_path, monkeypatch, run_id):
    from jupyter_client import KernelManager

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / ".ipython"))
    kernel = KernelManager(transport="ipc", ip="kernel")
    kernel.start_kernel(cwd=tmp_path)
    client = kernel.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        cell = f"import ranktrack; t = ranktrack.make_tracker(run_id={run_id!r}); t.log_metrics({{'a': 1}})"
        cells = [cell, "print('one'); 1 / 0", cell, "print('two'); t.finish()"]
        replies = [client.execute_interactive(code, timeout=120, output_hook=id) for code in cells]
        assert [reply["content"]["status"] for reply in replies] == ["ok", "error", "ok", "ok"]
        until(lambda: {run.status for run in list_runs()} == {"finished"})
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert [run.metrics["a"] for run in list_runs()] == ([[(0, 1), (1, 1)]] if run_id else [[(0, 1)]] * 2)
    assert list_runs()[0].console.count("one\n") == list_runs()[-1].console.count("two\n") == 1
