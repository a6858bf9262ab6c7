"""Which of a script's runs an error fails, when it ends the process after the last `wandb.finish`."""

import signal
import sys

import pytest

from ranktrack import list_runs
from tests.run.common import LOCAL, RUN, launch
from tests.support.jobs import free_port, torchrun, until
from tests.support.runs import the_run

pytestmark = pytest.mark.slow

ERROR_TEXT = "error-after-finish.log"


def statuses():
    return {run.name: run.status for run in list_runs("runs")}


def run_named(name):
    (run,) = [run for run in list_runs("runs") if run.name == name]
    return run


def why(jobs, run):
    return jobs.run("ranktrack", "why", run.id, check=False).output


LOOP = """
import wandb

for trial in range(2):
    wandb.init(name=f"trial-{trial}")
    wandb.log({"loss": trial})
    wandb.finish()
raise ValueError("the report broke")
"""


def test_a_finished_trial_keeps_its_status_and_the_later_error_is_stored(jobs):
    job = launch(jobs, LOOP, check=False)

    last = run_named("trial-1")
    assert job.returncode == 1
    assert statuses() == {"trial-0": "finished", "trial-1": "finished"}
    assert last.metrics == {"loss": [(0, 1)]}
    assert 'script.py", line 8' in last.texts[ERROR_TEXT] and "_run/" not in last.texts[ERROR_TEXT]
    assert "ValueError: the report broke" in last.console
    assert "ValueError: the report broke" in why(jobs, last)


MULTIRUN = """
import hydra
import wandb

@hydra.main(version_base=None)
def main(config):
    wandb.init(name=f"trial-{config.trial}", config={"trial": config.trial}, reinit="finish_previous")
    try:
        wandb.log({"loss": config.trial})
        if config.trial == 1:
            raise ValueError("the trial broke")
    %s:
        wandb.finish()

main()
"""


def test_a_multirun_fails_the_trial_that_was_finished_while_its_error_was_on_the_way(jobs):
    job = launch(jobs, MULTIRUN % "finally", "--multirun", "+trial=0,1,2", check=False)

    failed = run_named("trial-1")
    assert job.returncode == 1
    assert statuses() == {"trial-0": "finished", "trial-1": "failed", "trial-2": "finished"}
    assert (failed.params, failed.metrics) == ({"trial": 1}, {"loss": [(0, 1)]})
    assert "ValueError: the trial broke" in jobs.run("ranktrack", "show", failed.id).output


def test_a_multirun_whose_error_points_to_no_trial_fails_none(jobs):
    script = MULTIRUN % "except KeyError:\n        pass\n    else"

    launch(jobs, script, "--multirun", "+trial=0,1,2", check=False)

    assert set(statuses().values()) == {"finished"}
    assert "ValueError: the trial broke" in run_named("trial-2").texts[ERROR_TEXT]


ONE_RUN = """
import atexit, os, sys
import wandb

wandb.init()
"""
ENDINGS = {
    "exit after finish": ("wandb.finish(); sys.exit(3)", "finished", "SystemExit: 3"),
    "os._exit after finish": ("wandb.finish(); os._exit(3)", "finished", "os._exit(3)"),
    "error after a failed finish": ("wandb.finish(1); 1 / 0", "failed", "ZeroDivisionError"),
    "finish in finally": ("try: 1 / 0\nfinally: wandb.finish()", "failed", "ZeroDivisionError"),
    "finish in an exit hook": ("atexit.register(wandb.finish); 1 / 0", "failed", "ZeroDivisionError"),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_error_fails_a_scripts_only_run_unless_it_came_after_finish(jobs, ending):
    source, status, error = ENDINGS[ending]

    launch(jobs, ONE_RUN + source, check=False)

    assert the_run().status == status
    assert error in why(jobs, the_run())


def test_an_error_in_the_next_trial_fails_only_that_one(jobs):
    launch(jobs, "import wandb; wandb.init(name='a').finish(); wandb.init(name='b'); 1 / 0", check=False)

    assert statuses() == {"a": "finished", "b": "failed"}


def test_an_error_from_before_a_trial_does_not_fail_it(jobs):
    source = "import wandb\ntry: 1 / 0\nfinally: wandb.init().finish()"

    launch(jobs, source, check=False)

    assert the_run().status == "finished"
    assert "ZeroDivisionError" in the_run().texts[ERROR_TEXT]


SIGNALLED = """
import signal, sys, time
import wandb

wandb.init()
if sys.argv[1] == "before":
    signal.signal(signal.SIGTERM, lambda *_: (wandb.finish(), sys.exit(1)))
else:
    wandb.finish()
print("waiting", flush=True)
time.sleep(200)
"""


@pytest.mark.parametrize(("when", "status"), [("before", "killed"), ("after", "finished")])
def test_a_signal_counts_only_if_it_came_before_finish(jobs, when, status):
    job = jobs.start(sys.executable, *RUN, jobs.script(SIGNALLED), when, env=LOCAL)
    until(lambda: "waiting" in job.output)

    job.process.send_signal(signal.SIGTERM)

    job.wait(check=False)
    assert the_run().status == status


RANKS = """
import torch.distributed as dist
import wandb

dist.init_process_group("gloo")
if dist.get_rank() == 0:
    wandb.init().finish()
dist.barrier()
if dist.get_rank() == 1:
    raise ValueError("rank 1 broke")
"""


def test_a_rank_that_has_not_finished_the_run_still_fails_it(jobs):
    launch(jobs, RANKS, start=torchrun(2), check=False)

    assert the_run().status == "failed"
    assert "rank 1 broke" in why(jobs, the_run())


SPAWNED = """
import sys
import torch.distributed as dist
import torch.multiprocessing as mp
import wandb

def work(rank, port):
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    wandb.init().finish()
    dist.barrier()
    dist.destroy_process_group()

mp.start_processes(work, sys.argv[1:], nprocs=2, start_method="fork")
raise ValueError("the parent broke")
"""


def test_a_parents_error_does_not_fail_the_run_that_its_ranks_have_finished(jobs):
    launch(jobs, SPAWNED, free_port(), check=False)

    assert the_run().status == "finished"
    assert "ValueError: the parent broke" in the_run().texts[ERROR_TEXT]
