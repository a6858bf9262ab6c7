import contextlib
import json
import math
import runpy
import shutil
import sqlite3
import sys

import pytest

from ranktrack.testing import Stored, check_backend
from tests.support.jobs import ROOT

PLUGIN = ROOT / "examples" / "plugin"


def read(info=None):
    with contextlib.closing(sqlite3.connect("runs.sqlite")) as db:
        ((name, status),) = db.execute("select name, status from runs")
        params = {key: json.loads(value) for key, value in db.execute("select key, value from params")}
        stored = Stored(name=name, status=status, params=params)
        for key, step, value, time in db.execute("select key, step, value, time from points order by time"):
            stored.metrics.setdefault(key, []).append((step, math.nan if value is None else value))
            stored.times.setdefault(key, []).append(time)
    return stored


def test_the_example_passes_the_contract_for_what_it_stores():
    backend = runpy.run_path(str(PLUGIN / "ranktrack_sqlite.py"))["SqliteBackend"]
    lacks = ["project", "tags", "provenance", "console", "artifacts", "images", "texts", "group", "notes"]
    lacks += ["summary", "axes", "tables", "histograms", "media", "captions", "references", "findings"]
    check_backend(backend, read, skip=lacks)


@pytest.mark.slow
def test_an_installed_plugin_is_chosen_by_the_variable_alone(jobs, tmp_path):
    source = shutil.copytree(PLUGIN, tmp_path / "source")
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"]
    jobs.run(sys.executable, "-m", "pip", "install", *offline, "--target", tmp_path / "site", source)
    script = """
        from ranktrack import make_tracker

        with make_tracker(params={"lr": 0.5}) as tracker:
            tracker.log_metrics({"loss": 2.0}, 3)
    """
    job = jobs.python(script, env={"RANKTRACK_BACKEND": "sqlite", "PYTHONPATH": tmp_path / "site"})
    stored = read()
    assert (stored.status, stored.params, stored.metrics) == ("finished", {"lr": 0.5}, {"loss": [(3, 2.0)]})
    assert str(tmp_path / "runs.sqlite") in job.output
