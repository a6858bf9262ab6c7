"""What the tests of the trainer, the adapters and the examples share."""

from statistics import mean

from ranktrack import list_runs
from tests.support.jobs import ROOT

EXAMPLES = ROOT / "examples"


def only_run(status="finished", folder="runs"):
    (run,) = list_runs(folder)
    assert run.status == status, run.console
    return run


def values(run, key):
    return [value for _, value in run.metrics[key]]


def assert_loss_falls(run, key):
    losses = values(run, key)
    part = max(1, len(losses) // 4)
    assert mean(losses[-part:]) < 0.8 * mean(losses[:part]), losses


def assert_rank_1_crashed():
    run = only_run("failed")
    assert "rank 1 gave up" in run.console
    return run
