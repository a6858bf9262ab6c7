"""A later attempt continues a run: by its id, after a torchrun restart, or after a Slurm requeue."""

import sys

import pytest

from ranktrack import TrackerError, list_runs, make_tracker
from tests.support.jobs import torchrun, until
from tests.support.runs import the_run
from tests.support.slurm import in_slurm


@pytest.mark.slow
def test_the_same_run_id_continues_one_run_on_every_rank(ranks, ledger):
    def attempt(lr):
        def work(rank):
            with make_tracker("ledger", run_id="r", params={"lr": lr, "seed": 0}, tags=[str(lr)]) as tracker:
                tracker.log_metrics({"auto": lr + rank, f"new{lr}": 1})
                tracker.log_metrics({"given": lr}, 5)

        ranks(work)

    attempt(1)
    attempt(2)
    run = the_run()
    assert (run.params, run.tags) == ({"lr": 2, "seed": 0}, ("1", "2"))
    assert run.metrics["auto"] == ledger.points("auto") == [(0, 1.5), (1, 2.5)]
    assert (run.metrics["given"], run.metrics["new2"]) == ([(5, 1), (5, 2)], [(0, 1)])
    assert [record["id"] for record in ledger.records("open")] == ["r", "r"]


@pytest.mark.slow
def test_a_second_live_writer_is_refused():
    with make_tracker(run_id="r") as first:
        with pytest.raises(TrackerError, match="another live tracker is writing the run"):
            make_tracker(run_id="r")
        first.log_metrics({"a": 1})
    assert (the_run().status, the_run().metrics) == ("finished", {"a": [(0, 1)]})


@pytest.mark.slow
def test_an_offline_attempt_that_was_killed_loses_no_point_when_the_run_goes_on(jobs, ledger):
    script = (
        "import ranktrack, time; ranktrack.make_tracker(run_id='r').log_metrics({'a': 1}); time.sleep(999)"
    )
    job = jobs.start(sys.executable, jobs.script(script))
    until(lambda: list_runs() and list_runs()[0].metrics)
    job.process.kill()
    job.wait(check=False)
    with make_tracker("ledger", run_id="r") as tracker:
        tracker.log_metrics({"a": 2})
    assert ledger.points("a") == the_run().metrics["a"] == [(0, 1), (1, 2)]


RESTARTING = """
    import os, torch.distributed as dist, ranktrack
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    with ranktrack.make_tracker("ledger") as tracker:
        # The agent's store keeps the first attempt's keys: gloo's are set apart here, and ours are not.
        dist.init_process_group("gloo", store=store if attempt else dist.PrefixStore("first", store),
                                rank=tracker.rank, world_size=2)
        tracker.log_metrics({"a": 10 * attempt + tracker.rank})
        assert tracker.all_reduce(timeout=60) == {"a": 10 * attempt + 0.5}
        assert attempt or not tracker.rank or "--restart" not in os.sys.argv
        dist.barrier()
    dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_torchrun_restart_continues_the_run_and_a_fresh_launch_does_not(jobs, ledger):
    command = [*torchrun(2, "--max-restarts", 1, "--rdzv-id", "same"), jobs.script(RESTARTING)]
    jobs.run(*command, "--restart")
    assert ledger.points("a") == the_run().metrics["a"] == [(0, 0.5), (1, 10.5)]
    assert (ledger.statuses, the_run().status) == (["failed", "finished"], "finished")
    jobs.run(*command)
    assert len(list_runs()) == 2


@pytest.mark.parametrize(
    ("launches", "runs"),
    [
        ([("1", "0", "a"), ("1", "1", "a")], 1),
        ([("1", "0", "a"), ("1", "0", "a")], 2),
        ([("1", "0", "a"), ("2", "1", "a")], 2),
        ([("1", "0", "a"), ("1", "0", "b"), ("1", "1", "b"), ("1", "1", "c")], 3),
    ],
)
@pytest.mark.slow
def test_only_a_requeue_of_the_same_job_continues_a_run(jobs, launches, runs):
    script = jobs.script("import ranktrack; ranktrack.make_tracker().finish()")
    for job, requeues, argument in launches:
        jobs.run(sys.executable, script, argument, env={"SLURM_JOB_ID": job, "SLURM_RESTART_COUNT": requeues})
    assert len(list_runs()) == runs


@pytest.mark.slow
def test_a_real_slurm_requeue_continues_the_run(jobs, ledger):
    jobs.script("""
        import os, pathlib, time, ranktrack
        with ranktrack.make_tracker("ledger") as tracker:
            tracker.log_metrics({"a": 1})
            if "SLURM_RESTART_COUNT" not in os.environ:
                pathlib.Path("ready").touch()
                time.sleep(999)
        pathlib.Path("done").touch()
    """)
    script = """
        job=$(sbatch --parsable --requeue --wrap 'exec python script.py')
        until [ -e ready ]; do sleep 0.1; done
        scontrol requeue $job
        until [ -e done ]; do scontrol update JobId=$job StartTime=now 2>/dev/null || true; sleep 0.5; done
    """
    in_slurm(jobs, script)
    assert ledger.points("a") == the_run().metrics["a"] == [(0, 1), (1, 1)]
    assert ledger.statuses == ["killed", "finished"]
