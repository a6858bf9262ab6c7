"""The manual's lines that restart a job after `abort_on` or a crash, under real torchrun and real Slurm."""

import shlex
from pathlib import Path

import pytest

from tests.support.jobs import free_port, torchrun
from tests.support.runs import the_run
from tests.support.slurm import in_slurm

pytestmark = [pytest.mark.slow, pytest.mark.preloaded("torch")]

TRAINING = """
    import math, os, pathlib, signal, time, torch, torch.distributed as dist, ranktrack
    from ranktrack._diagnosis.rules import stalls

    stalls.SHORTEST_STALL = 5
    rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
    dist.init_process_group("gloo", rank=rank, world_size=2)
    starts = pathlib.Path(f"starts-{rank}")
    attempt = len(starts.read_text().split()) if starts.exists() else 0
    with starts.open("a") as file:
        print(time.time(), file=file)
    fault = os.environ["FAULTS"].split()[attempt]
    with ranktrack.make_tracker() as tracker:
        for step in range(5 * attempt, 10_000):
            if step == 5 * attempt + 5 and fault == "none":
                break
            is_due = step >= 5 * attempt + 5 and rank == 1
            if is_due and fault == "hang":
                time.sleep(1000)
            if is_due and fault == "crash":
                tracker.flush()
                os.kill(os.getpid(), signal.SIGKILL)
            dist.all_reduce(torch.ones(1))
            tracker.log_metrics({"loss": math.nan if is_due else step}, step)
            time.sleep(0.1)
"""
LOOP = """\
export RANKTRACK_RUN_ID=my-run
for try in 1 2 3 4 5; do
  {torchrun} -m ranktrack run train.py && break
  ranktrack why my-run --json | jq -e '.cause.restart_helps == false' && break
done
"""
BATCH = """\
#!/bin/bash
#SBATCH --requeue --open-mode=append
export RANKTRACK_RUN_ID=job-$SLURM_JOB_ID
srun --kill-on-bad-exit {command} && exit
ranktrack why $RANKTRACK_RUN_ID --json | jq -e '.cause.restart_helps == false' && exit 65
[ ${{SLURM_RESTART_COUNT:-0}} -lt 5 ] || exit 75
bad=$(ranktrack hosts --exclude)
trap '' TERM
scontrol requeue $SLURM_JOB_ID
[ -z "$bad" ] || scontrol update JobId=$SLURM_JOB_ID ExcNodeList=$bad
"""


def environment(faults):
    return {"RANKTRACK_ABORT_ON": "stall:5,nonfinite:1", "FAULTS": faults}


def attempts():
    return len(Path("starts-0").read_text().split())


def test_torchrun_restarts_a_hung_job_into_the_same_run(jobs):
    jobs.script(TRAINING, "train.py")
    command = [*torchrun(2, "--max-restarts", 3), "-m", "ranktrack", "run", "train.py"]
    jobs.run(*command, env=environment("hang none") | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1})
    assert (the_run().status, the_run().metrics["loss"]) == ("finished", [(step, step) for step in range(10)])


def test_a_loop_restarts_torchrun_after_a_crash_and_not_after_bad_values(jobs):
    jobs.script(TRAINING, "train.py")
    lines = LOOP.format(torchrun=shlex.join(map(str, torchrun(2))))
    jobs.run("bash", "-c", lines, env=environment("crash nan"))
    assert (attempts(), the_run().status) == (2, "failed")


def test_slurm_requeues_a_hung_job_and_not_one_with_bad_values(jobs):
    jobs.script(TRAINING, "train.py")
    jobs.script(BATCH.format(command="ranktrack run train.py"), "job.sh")
    script = """
        job=$(sbatch --parsable --ntasks 2 job.sh)
        until scontrol show job $job | grep -E 'JobState=(FAILED|COMPLETED)'; do
            scontrol update JobId=$job StartTime=now 2>/dev/null || true  # Slurm would wait two minutes.
            sleep 1
        done
        scontrol show job $job
        cat slurm-$job.out
    """
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "TEST_PRELOADED": None}
    output = in_slurm(jobs, script, env=environment("hang nan") | address).output
    assert "ExitCode=65:0" in output and attempts() == 2, output
    assert the_run().metrics["loss"][:10] == [(step, step) for step in range(10)]
