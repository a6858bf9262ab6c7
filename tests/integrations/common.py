"""What the tests of the trainer, the adapters and the examples share."""

from statistics import mean

from ranktrack import list_runs
from tests.support.jobs import ROOT
from tests.support.runs import the_run

EXAMPLES = ROOT / "examples"


def only_run(status="finished", folder="runs"):
    """Returns the one run, which must have ended with `status`."""
    run = the_run(folder)
    assert run.status == status, run.console
    return run


def values(run, key):
    return [value for _, value in run.metrics[key]]


def surviving(run, key):
    """Returns the key's points that no rewind has abandoned."""
    series = run.series(key)
    return list(zip(series.steps.tolist(), series.values.tolist(), strict=True))


def assert_loss_falls(run, key):
    """Checks that the last quarter of the losses is at least a fifth below the first."""
    losses = values(run, key)
    part = max(1, len(losses) // 4)
    assert mean(losses[-part:]) < 0.8 * mean(losses[:part]), losses


def assert_healthy(run):
    """Checks that there is no finding about values. A crowded machine may really hold up the job."""
    about_pace = "stall", "straggler", "slowdown"
    assert [finding for finding in run.findings if finding.kind not in about_pace] == []


def finished_then_crashed(job):
    """Returns the first of a job's two runs. In the second, rank 1 has raised "rank 1 gave up".

    One job does both because starting a framework takes far longer than these trainings.
    """
    runs = list_runs("runs")
    assert [run.status for run in runs] == ["finished", "failed"], job.output
    finished, crashed = runs
    assert "RuntimeError: rank 1 gave up" in crashed.console
    assert "ranktrack skips" not in finished.console
    return finished


def assert_example_learned(key, artifact, printed):
    run = only_run()
    assert_loss_falls(run, key)
    assert run.params["data"] == "sample"
    assert artifact in run.artifacts
    assert printed in run.console
    assert_healthy(run)
    return run
