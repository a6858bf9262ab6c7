"""The one run that a test has made."""

from ranktrack import list_runs


def the_run(folder="runs"):
    (run,) = list_runs(folder)
    return run
