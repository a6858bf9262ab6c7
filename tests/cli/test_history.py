"""Rewinds and forks, as `export`, `ls` and `rm` see them."""

import time
from pathlib import Path

from ranktrack import make_tracker, search_runs


def log(steps, value, rewind=None, **arguments):
    with make_tracker(**arguments) as tracker:
        if rewind is not None:
            tracker.rewind(rewind)
        for step in steps:
            tracker.log_metrics({"loss": value}, step)


def test_export_leaves_out_abandoned_points_unless_asked(cli):
    log(range(3), 1, run_id="a")
    log([1], 7, rewind=0, run_id="a")

    def values(*flags):
        return [float(line.split(",")[2]) for line in cli("export", "a", *flags).stdout.splitlines()[1:]]

    assert (values(), values("--abandoned")) == ([1, 7], [1, 1, 1, 7])


def test_a_search_takes_a_day_and_a_parent_without_its_step():
    log(range(3), 1, run_id="base")
    log([2], 1, run_id="child", fork="base@1")
    day = time.strftime("%Y-%m-%d", time.localtime(Path("runs/base/run.json").stat().st_mtime))
    assert [row["id"] for row in search_runs(where=["parent=base"])] == ["child"]
    assert "base" in [row["id"] for row in search_runs(where=[f"started<={day}"])]


def test_rm_without_a_question_takes_no_beginning_of_an_id(cli):
    log([0], 1, run_id="trial-10")
    assert "there is no run 'trial-1'" in cli("rm", "--yes", "trial-1", status=1).stderr
    assert Path("runs/trial-10").exists()
