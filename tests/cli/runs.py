"""Runs for the commands to look at."""

import sys
import textwrap

from ranktrack import make_tracker, read_run
from ranktrack._model.sources import sent_key
from tests.support.jobs import until

LOSSES = [(0, 3.0), (1, 1.0), (2, 2.0)]
TERMINAL = {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80", "LINES": "40"}


def own(key):
    """Logged under this key, a metric is stored as ranktrack's own system metrics and phases are."""
    return sent_key(key)


def record(run_id, metrics=None, status=None, **settings):
    with make_tracker(run_id=run_id, console="off", **settings) as tracker:
        for key, points in ({"loss": LOSSES} if metrics is None else metrics).items():
            for step, value in points:
                tracker.log_metrics({key: value}, step)
        tracker.finish(status)
    return tracker.run_dir


def start_live(jobs, backend=None, mode=None):
    """The run "live", which has logged step 0, and logs step 1 and ends once the file `go` exists."""
    source = f"""
        import os, time, ranktrack
        with ranktrack.make_tracker({backend!r}, run_id="live", mode={mode!r}) as tracker:
            tracker.log_metrics({{"loss": 7.25}}, 0)
            print("early words")
            tracker.flush()
            while not os.path.exists("go"):
                time.sleep(0.05)
            tracker.log_metrics({{"loss": 3.125}}, 1)
            print("late words")
    """
    job = jobs.start(sys.executable, "-c", textwrap.dedent(source))
    folder = jobs.folder / "runs/live"
    until(lambda: (folder / "run.json").exists() and (run := read_run(folder)).metrics and run.console)
    return job


def has_curve(output):
    return any("⠁" <= character <= "⣿" for character in output)


def row(output, first):
    """The words of the first line that begins with `first`."""
    return next(words for words in map(str.split, output.splitlines()) if words[:1] == [first])
