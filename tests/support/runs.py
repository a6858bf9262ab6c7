"""The one run that a test has made."""

from ranktrack import list_runs


def the_run(folder="runs"):
    """Reads the run in `folder` afresh. It fails unless there is exactly one."""
    (run,) = list_runs(folder)
    return run
