import math
import sys
from dataclasses import replace

import PIL.Image
import pytest

from ranktrack._model.records import Image, Params, Point, TrackerError
from ranktrack.backends import _mlflow_files
from ranktrack.backends._mlflow_values import ParamHistory, Timestamps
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
    monkeypatch.setattr(_mlflow_files, "PART", 10)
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
def test_trackers_that_share_a_run_id_variable_keep_their_own_console(place, monkeypatch):
    first = place.deliver([line("one\n")], id="first")
    monkeypatch.setenv("MLFLOW_RUN_ID", first.run_id)
    place.deliver([line("two\n")], id="second")
    assert place.run.console == "one\ntwo\n"
    assert first.url.startswith(place.server.url) and first.url.endswith(f"/runs/{first.run_id}")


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
