"""The one run that a test has made."""

from ranktrack import list_runs
from ranktrack._journal.read import artifacts


def the_run(folder="runs"):
    """Reads the run in `folder` afresh. It fails unless there is exactly one."""
    (run,) = list_runs(folder)
    return run


def versions(run, name):
    """Returns the step and the aliases that each version of an artifact was given."""
    return [(each.entry.step, *each.entry.aliases) for each in artifacts.versions(run.dir)[name]]
