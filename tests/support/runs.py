"""The one run that a test has made."""

from ranktrack import list_runs


def the_run(folder="runs", status=None):
    (run,) = list_runs(folder)
    assert status in (None, run.status), run.console
    return run
