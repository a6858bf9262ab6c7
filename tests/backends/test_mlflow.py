import contextlib
import itertools
import math
import sys
from dataclasses import replace
from pathlib import Path

import PIL.Image
import pytest

from ranktrack import make_tracker
from ranktrack._model.backend import KindRefused, Throttled
from ranktrack._model.records import Artifact, Image, Params, Point, Text, TrackerError
from ranktrack.backends.mlflow import _artifacts
from ranktrack.backends.mlflow._values import ParamHistory, Timestamps
from tests.backends.places import NOW, at, line, points
from tests.support.readback import read_mlflow


def test_a_param_that_changes_and_changes_back_has_its_whole_history_even_if_repeated():
    history, stored = ParamHistory({}), {}
    changes = [("0.1", 0), ("0.2", 60), ("0.2", 90), ("0.1", 120)]
    for value, time in changes * 2:
        stored |= history.entries({"lr": value}, time)
        history = ParamHistory(stored)
    assert stored == {
        "lr": "0.1",
        "lr from 1970-01-01 00:01:00.000000": "0.2",
        "lr from 1970-01-01 00:02:00.000000": "0.1",
    }


@pytest.mark.parametrize("value", [1.0, math.nan])
def test_equal_points_of_one_millisecond_get_timestamps_that_a_repeat_gets_too(value):
    first = Point(key="a", step=0, value=value, time=1.0001)
    batches = [[first, first], [replace(first, time=1.0002)]]
    timestamps = Timestamps()
    assert [timestamps.of(batch) for batch in batches for _ in range(2)] == [[1000, 1001]] * 2 + [[1002]] * 2


@pytest.mark.slow
@at("mlflow-online")
def test_delivering_everything_again_shows_nothing_twice(place, tmp_path, monkeypatch):
    monkeypatch.setattr(_artifacts, "LARGE_LOG", 10)
    PIL.Image.new("RGB", (2, 2)).save(tmp_path / "a.png")
    batches = [
        points("a", [0, 1, 1]),
        [line("é" * 7 + "\n"), line("second\n", 15)],
        [Image(key="a", step=1, path=tmp_path / "a.png", time=NOW)],
    ]
    place.deliver(*batches)
    place.deliver(*batches, [line("third\n", 22)])
    run = place.run
    assert run.metrics == {"a": [(0, 0), (1, 1), (1, 1)]}
    assert run.console == "é" * 7 + "\nsecond\nthird\n"
    assert len(run.images["a"]) == 1


@pytest.mark.slow
@at("mlflow-online", "mlflow-hosted")
@pytest.mark.parametrize("wait", [0, 3600], ids=["slow", "fast"])
def test_console_traffic_is_in_proportion_to_the_text(place, monkeypatch, wait):
    monkeypatch.setattr(_artifacts, "LONGEST_CONSOLE_WAIT", wait)
    monkeypatch.setattr(_artifacts, "SMALL_LOG", 300)
    lines = [line(f"{number:99}\n", 100 * number) for number in range(60)]
    backend = place.open()
    for record in lines:
        backend.write([record])
        is_stored = backend.flush()
    assert is_stored == (place.run.console == "".join(record.text for record in lines))
    assert is_stored or wait
    backend.close("finished")
    assert place.run.console == "".join(record.text for record in lines)
    assert place.server.uploaded_bytes <= 6 * 6000


@pytest.mark.slow
@at("mlflow-online")
def test_a_console_that_was_cut_within_a_line_goes_on_and_new_text_is_never_taken_for_a_repeat(place):
    earlier = place.deliver()
    for name, text in {"console.log": "one\ntw", "console.2.log": "o\n"}.items():  # as older releases cut it
        earlier.client.log_text(earlier.run_id, text, name)
    place.deliver([line("two\n", 4), line("three\n", 8)])
    place.deliver([line("after a power loss\n", 4)])
    assert place.run.console == "one\ntwo\nthree\nafter a power loss\n"


@pytest.mark.slow
@at("mlflow-online")
def test_records_of_many_requests_get_through_a_rate_limit_with_nothing_stored_twice(place, tmp_path):
    def retried(call, *arguments):
        for _ in range(10):
            with contextlib.suppress(Throttled):
                return call(*arguments)
        pytest.fail("it makes no progress")

    (tmp_path / "set").mkdir()
    for number in range(12):
        (tmp_path / "set" / str(number)).write_text(str(number))
    answers, passed = itertools.cycle([None] * 5 + [429] * 2), []
    place.server.fail, place.server.lose = lambda request: next(answers), passed.append
    backend = place.make()
    retried(backend.open, place.info())
    assert backend.is_new_run
    retried(backend.write, [Params(values={f"p{n}": n for n in range(700)}, time=NOW)])
    retried(backend.write, [Artifact(name="set", path=tmp_path / "set", time=NOW)])
    retried(backend.close, "finished")
    run = place.run
    assert (run.status, len(run.params), len(run.artifacts)) == ("finished", 700, 12)
    writes = [(request.target, request.body) for request in passed if request.method != "GET"]
    writes = [write for write in writes if "search" not in write[0]]
    assert len(writes) == len(set(writes))


@pytest.mark.slow
@at("mlflow-online")
def test_a_429_gives_the_pause_that_the_server_names(place):
    backend = place.open()
    place.server.answer = lambda request: (429, {}, {"Retry-After": "1"})
    with pytest.raises(Throttled) as told:
        backend.write(points("a", [0]))
    assert told.value.seconds == 1


@pytest.mark.slow
@at("mlflow-online")
def test_a_failing_artifact_store_refuses_only_files_and_an_outage_is_still_one(place, tmp_path):
    (tmp_path / "model").touch()
    files = [
        line("hello\n"),
        Text(name="a", text="b", time=NOW),
        Artifact(name="m", path=tmp_path / "model", time=NOW),
    ]
    backend = place.open()
    place.server.fail = lambda request: 500 if request.method == "PUT" else None
    for record in files:
        with pytest.raises(KindRefused, match="artifact store"):
            backend.write([record])
    backend.write(points("a", [0]))
    assert backend.flush()
    place.server.stop()
    with pytest.raises(ConnectionError):
        backend.write(files[1:2])
    place.server.start()
    backend.close("finished")
    assert (place.run.status, place.run.metrics) == ("finished", {"a": [(0, 0)]})


@pytest.mark.slow
@at("mlflow-online")
def test_a_quota_refuses_only_its_own_kind(place):
    place.server.quotas = {"metrics": 1, "tags": 0}
    backend = place.open(tags=("a",))
    backend.write(points("a", [0]))
    with pytest.raises(KindRefused, match="too many metrics"):
        backend.write(points("a", [1]))
    backend.write([Params(values={"lr": 1}, time=NOW)])
    backend.close("finished")
    assert (place.run.status, place.run.params) == ("finished", {"lr": "1"})
    assert "too many tags" in place.warnings[0]


@pytest.mark.slow
@at("mlflow-online")
def test_a_write_whose_answer_was_lost_can_be_repeated(place):
    backend = place.open()
    place.server.lose = lambda request: 500
    with pytest.raises(ConnectionError, match="MLFLOW_TRACKING_URI"):
        backend.write(points("a", range(1500)))
    place.server.lose = lambda request: None
    backend.write(points("a", range(1500)))
    assert [step for step, _ in place.run.metrics["a"]] == list(range(1500))


@pytest.mark.slow
@at("mlflow-online")
def test_only_the_data_that_is_refused_is_given_up(place):
    backend = place.open()
    with pytest.raises(TrackerError):
        backend.write([Point(key="a", step=0, value=0, time=-5)])
    refusal = {"error_code": "INVALID_PARAMETER_VALUE", "message": "too long"}
    answer = place.server.answer
    place.server.answer = lambda request: (400, refusal) if b"xxx" in request.body else answer(request)
    backend.write([Params(values={"long": "x" * 600, "short": 1}, time=NOW)])
    assert place.run.params == {"short": "1"}
    assert "skipped the param 'long'" in place.warnings[0]
    backend.client.delete_run(backend.run_id)
    with pytest.raises(RuntimeError, match="Restore it"):
        backend.write(points("a", [0]))


@pytest.mark.slow
@at("mlflow-online")
def test_images_are_named_as_the_sdk_names_them_for_its_ui(place, tmp_path):
    PIL.Image.new("RGB", (2, 2)).save(tmp_path / "a.png")
    backend = place.deliver([Image(key="val/a", step=3, path=tmp_path / "a.png", time=NOW)])
    client, ours = backend.client, backend.run_id
    theirs = client.create_run("0").info.run_id
    picture = PIL.Image.new("RGB", (2, 2))
    client.log_image(theirs, picture, key="val/a", step=3, timestamp=int(NOW * 1000), synchronous=True)

    def shape(run_id):
        paths = [file.path.split("+") for file in client.list_artifacts(run_id, "images")]
        tag = client.get_run(run_id).data.tags["mlflow.loggedImages"]
        return tag, sorted([*path[:5], len(path[5]), *path[6:]] for path in paths)

    assert shape(ours) == shape(theirs)


@pytest.mark.slow
@at("mlflow-online")
def test_the_experiment_variables_apply_unless_a_project_is_given(place, monkeypatch):
    by_id = place.deliver(id="a", project=None).client.create_experiment("by id")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", by_id)
    place.deliver(id="b", project=None, time=NOW + 1)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "by name")
    place.deliver(id="c", project=None, time=NOW + 2)
    place.deliver(id="d", project="given", time=NOW + 3)
    assert [run.project for run in place.read()] == ["Default", "by id", "by name", "given"]


@pytest.mark.slow
@at("mlflow-online")
def test_trackers_that_are_given_one_run_keep_their_own_console(place):
    first = place.deliver([line("one\n")], id="first")
    place.deliver([line("two\n")], id="second", options={"run_id": first.run_id})
    assert place.run.console == "one\ntwo\n"
    assert first.url.startswith(place.server.url) and first.url.endswith(f"/runs/{first.run_id}")


@pytest.mark.slow
@at("mlflow-online")
def test_the_users_files_in_a_run_that_was_given_are_left_alone(place, tmp_path):
    from mlflow import MlflowClient

    client = MlflowClient()
    run_id = client.create_run("0").info.run_id
    for name in ("console.log", "model/theirs.txt"):
        client.log_text(run_id, "theirs\n", name)
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "ours.txt").write_text("ours")
    model = Artifact(name="model", path=tmp_path / "model", time=NOW)
    place.deliver([line("one\n")], [model], options={"run_id": run_id})
    place.deliver([line("two\n", 4)], [model], options={"run_id": run_id})
    assert place.run.artifacts == {"model/theirs.txt": b"theirs\n", "model/ours.txt": b"ours"}
    sizes = [file.file_size for file in client.list_artifacts(run_id) if file.path.startswith("console")]
    assert (sorted(sizes), place.run.console) == ([7, 8], "theirs\none\ntwo\n")


@pytest.mark.slow
def test_a_restart_that_finishes_below_the_highest_step_shows_its_own_last_value():
    from mlflow import MlflowClient

    for steps, offset in [(range(10), 0), (range(5, 7), 100)]:
        with make_tracker("mlflow", run_id="a") as tracker:
            for step in steps:
                tracker.log_metrics({"loss": step + offset}, step)
    (run,) = MlflowClient(f"sqlite:///{Path.cwd()}/mlflow.db").search_runs(["0"])
    assert run.data.metrics["loss"] == 106


@pytest.mark.slow
def test_a_script_that_creates_the_database_meanwhile_keeps_it(jobs):
    jobs.python("""
        import time
        from pathlib import Path
        import mlflow
        from ranktrack import make_tracker

        with make_tracker("mlflow", name="ours") as tracker:
            while not Path("mlflow.db.lock").exists():
                time.sleep(0.01)
            with mlflow.start_run(run_name="theirs"):
                while not tracker.urls:
                    mlflow.log_metric("loss", 1)
                    time.sleep(0.2)
                mlflow.log_metric("loss", 2)
    """)
    assert {run.name: run.status for run in read_mlflow(f"sqlite:///{Path.cwd()}/mlflow.db")} == {
        "ours": "finished",
        "theirs": "finished",
    }


@pytest.mark.slow
def test_two_jobs_can_create_the_database_at_the_same_moment(jobs, tmp_path):
    script = jobs.script("""
        import sys, time
        from pathlib import Path
        import mlflow
        from ranktrack._model.records import RunInfo
        from ranktrack.backends.mlflow import MlflowBackend

        Path(f"ready-{sys.argv[1]}").touch()
        while len(list(Path().glob("ready-*"))) < 2:
            time.sleep(0.001)
        backend = MlflowBackend()
        about = dict(id=sys.argv[1], name=None, project="p", tags=(), time=0, options={})
        backend.open(RunInfo(**about, dir=Path("."), warn=print))
        backend.close("finished")
        print(backend.url)
    """)
    started = [jobs.start(sys.executable, script, name) for name in "ab"]
    for job in started:
        assert f"mlflow ui --backend-store-uri sqlite:///{tmp_path}/mlflow.db" in job.wait().output
    assert [run.status for run in read_mlflow(f"sqlite:///{tmp_path}/mlflow.db")] == ["finished"] * 2
