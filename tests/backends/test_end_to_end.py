"""From `make_tracker` through the journal and real uploader processes to what each SDK stored."""

import shutil
import signal
import sys
import time

import pytest

from ranktrack import make_tracker
from ranktrack.testing import MemoryBackend
from tests.backends.places import LOCAL, ONLINE
from tests.support.jobs import until

LONG_TIMEOUT = {"RANKTRACK_FINISH_TIMEOUT": 200}


def test_a_memory_backend_shows_a_users_test_what_was_logged(tmp_path):
    (tmp_path / "model.pt").write_bytes(b"weights")
    memory = MemoryBackend()
    with make_tracker(memory, params={"optim": {"lr": 0.1}}) as tracker:
        tracker.log_metrics({"loss": 1.0}, 0, weight=30)
        tracker.log_metrics({"loss": 5.0}, 0, weight=10)
        tracker.log_artifact("model.pt")
    assert (memory.status, memory.params) == ("finished", {"optim.lr": 0.1})
    assert (memory.metrics, memory.artifacts) == ({"loss": [(0, 2.0)]}, {"model.pt": b"weights"})


@pytest.mark.slow
@pytest.mark.parametrize("names", [LOCAL, ONLINE], ids=["local", "online"])
def test_a_failed_run_is_resumed_as_one_run_on_all_backends_at_once(names, places, jobs):
    everywhere = [places(name) for name in names]
    script = jobs.script("""
        import sys
        import numpy
        from ranktrack import make_tracker

        attempt = int(sys.argv[1])
        params = {f"p{n}": n for n in range(298)} | {"prompt": "x" * 20_000, "lr": [0.5, 0.25][attempt]}
        with make_tracker(project="e2e", name="mine", tags=["a"], run_id="job-1", params=params) as tracker:
            print("attempt", attempt)
            for step in (50, 41, 42):
                tracker.log_metrics({"loss": step + attempt, "recall@5": 0.5}, step)
                tracker.flush()
            tracker.log_image("digits", numpy.zeros((4, 4), "uint8"), attempt)
            tracker.log_text("notes", f"note {attempt}")
            assert attempt, "out of memory"
    """)
    env = LONG_TIMEOUT | {"RANKTRACK_BACKEND": ",".join(place.name for place in everywhere)}
    first = jobs.run(sys.executable, script, 0, env=env, check=False)
    assert [place.run.status for place in everywhere] == ["failed"] * len(names), first.output
    assert first.output.count("'recall@5' is stored as") == 1
    jobs.run(sys.executable, script, 1, env=env)
    for place in everywhere:
        run = place.run
        assert (run.status, run.project, run.name, run.tags) == ("finished", "e2e", "mine", ["a"])
        losses = [(step, step + n) for n in (0, 1) for step in (50, 41, 42)]
        if place.name == "mlflow":  # Its list of runs shows the highest step, so the last value goes there.
            losses.append((50, 43))
        assert run.metrics.pop("loss") == losses
        assert [len(series) for key, series in run.metrics.items() if key.startswith("recall")] == [6]
        assert len(run.metrics) == 1
        assert (len(run.params), float(run.params["lr"])) == (300, 0.25)
        assert len(run.params["prompt"]) <= 1000
        assert any(b"x" * 20_000 in content for content in run.artifacts.values())
        assert [run.console.count(text) for text in ("attempt 0\n", "attempt 1\n")] == [1, 1]
        assert "AssertionError: out of memory" in run.console
        (ending,) = [run.texts.pop(name) for name in list(run.texts) if "endings" in name]
        assert "ended with an error, in script.py" in ending and "AssertionError: out of memory" in ending
        assert f"folder: {jobs.folder}/runs/job-1 on " in ending
        assert ([step for step, _ in run.images["digits"]], run.texts) == ([0, 1], {"notes": "note 1"})
        assert any("script.py" in value for value in run.provenance.values())
    until(lambda: not jobs.alive())


@pytest.mark.slow
def test_servers_that_refuse_and_then_fail_get_every_point_once_they_recover(places, jobs):
    everywhere = [places(name) for name in ONLINE]
    for place in everywhere:
        place.server.stop()
    script = jobs.script("""
        import time
        from ranktrack import make_tracker

        with make_tracker("comet,mlflow,wandb") as tracker:
            for step in range(100):
                tracker.log_metrics({"loss": step}, step)
            tracker.flush()
            time.sleep(600)
    """)
    job = jobs.start(sys.executable, script, env={"WANDB_INIT_TIMEOUT": 3})
    until(lambda: job.output.count("Check ") >= 3)
    for place, path in zip(everywhere, ("metric", "log-batch", "file_stream"), strict=True):
        place.server.fail_next(429, 500, path=path)
        place.server.start()
    for place in everywhere:
        until(lambda place=place: time.sleep(0.5) or any(run.metrics for run in place.read()), timeout=180)
    job.process.send_signal(signal.SIGTERM)
    job.wait(check=False)
    for place in everywhere:
        assert place.run.metrics == {"loss": [(step, step) for step in range(100)]}
        assert place.run.status == "killed"
    until(lambda: not jobs.alive())


@pytest.mark.slow
def test_without_keys_the_job_ends_and_a_copy_of_its_run_is_synced_once(places, jobs, tmp_path):
    everywhere = [places("comet-online"), places("wandb-online")]
    script = """
        from ranktrack import make_tracker

        with make_tracker("comet,wandb", run_id="keyless") as tracker:
            tracker.log_metrics({"loss": 1.0}, 0)
    """
    output = jobs.python(script, env=LONG_TIMEOUT | {"COMET_API_KEY": None, "WANDB_API_KEY": None}).output
    assert "set COMET_API_KEY" in output and "set WANDB_API_KEY" in output and "ranktrack sync" in output
    assert not any(place.server.seen for place in everywhere)
    copy = shutil.copytree(tmp_path / "runs" / "keyless", tmp_path / "elsewhere" / "keyless")
    for _ in range(2):
        jobs.run(sys.executable, "-m", "ranktrack", "sync", copy, cwd=copy.parent)
    for place in everywhere:
        assert (place.run.status, place.run.metrics) == ("finished", {"loss": [(0, 1.0)]})


@pytest.mark.slow
def test_sync_waits_as_long_as_comet_says_and_stores_each_point_once(places, jobs):
    place = places("comet-online")
    with make_tracker(mode="offline", run_id="long") as tracker:
        for step in range(30):
            tracker.log_metrics({f"k{number}": step for number in range(100)}, step)
    refusals = [None, (429, {}, {"Retry-After-Custom": "1"})] * 2
    answer = place.server.answer
    place.server.answer = lambda r: ("metric" in r.path and refusals and refusals.pop(0)) or answer(r)
    job = jobs.run(sys.executable, "-m", "ranktrack", "sync", "runs/long", "--to", "comet")
    assert "rate limit" in job.output and not refusals
    assert list(place.run.metrics.values()) == [[(step, step) for step in range(30)]] * 100


@pytest.mark.slow
def test_mlflow_gets_all_else_while_files_fail_and_sync_brings_those_that_the_locale_allows(places, jobs):
    place = places("mlflow-online")
    place.server.fail = lambda request: 403 if request.method == "PUT" else None
    script = """
        from ranktrack import make_tracker

        with make_tracker("mlflow", run_id="job") as tracker:
            print("hello")
            tracker.log_text(chr(233), "accent")
            tracker.log_text("plain", chr(233))
            tracker.flush()
            tracker.log_metrics({"loss": 1.0}, 0)
    """
    output = jobs.python(script, env=LONG_TIMEOUT).output
    assert "artifact store" in output and "ranktrack sync" in output
    assert (place.run.status, place.run.metrics) == ("finished", {"loss": [(0, 1.0)]})
    place.server.fail = lambda request: None
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    job = jobs.run(sys.executable, "-m", "ranktrack", "sync", "runs/job", env=ascii_only, check=False)
    assert "PYTHONUTF8=1" in job.output
    run = place.run
    assert (run.status, run.texts, run.console.count("hello\n")) == ("finished", {"plain": "é"}, 1)


@pytest.mark.slow
def test_tables_media_and_best_values_reach_every_backend_by_a_later_sync(places, jobs, tmp_path):
    everywhere = [places(name) for name in ("tensorboard", *ONLINE)]
    (tmp_path / "page.html").write_text("<p>page</p>")
    script = """
        import numpy
        from ranktrack import make_tracker

        with make_tracker(run_id="a", project="kinds", group="trials", mode="offline") as tracker:
            tracker.define_metric("val/*", x="epoch", best="min")
            for step, loss in enumerate([3.0, 1.0, 2.0]):
                tracker.log_metrics({"val/loss": loss, "epoch": step}, step)
                tracker.log_table("answers", [{"text": f"=answer {step}"}], step)
            tracker.log_histogram("returns", numpy.linspace(-5, 5, 10_000), 2)
            tracker.log_image("pair", [numpy.zeros((2, 2))] * 2, 2, caption=["one", "two"])
            tracker.log_media("page", "page.html", 2)
            tracker.log_artifact("page.html", "kept", copy=False)
            tracker.annotate(tags=["good"], notes="*done*")
    """
    jobs.python(script)
    to = ",".join(place.name for place in everywhere)
    jobs.run(sys.executable, "-m", "ranktrack", "sync", "a", "--to", to, env=LONG_TIMEOUT, timeout=300)
    for place in everywhere:
        run = place.run
        assert (run.group, run.notes, run.tags) == ("trials", "*done*", ["good"]), place.name
        assert run.summary == {"val/loss.best": 1.0} and list(run.axes.values()) == ["epoch"], place.name
        assert [row["text"] for row in run.tables["answers"]] == [f"=answer {n}" for n in range(3)]
        assert run.histograms["returns"][2].count == 10_000
        assert run.captions == {"pair": [(2, "one"), (2, "two")]}
        assert run.media == {"page": [(2, b"<p>page</p>")]}
        assert run.references == {"kept": (tmp_path / "page.html").as_uri()}
