import sys
import time

import pytest

from ranktrack._model.backend import KindRefused, Throttled
from ranktrack._model.records import Artifact, Text, TrackerError
from ranktrack.backends import comet
from tests.backends.places import NOW, at, line, points
from tests.support import standin

pytestmark = pytest.mark.slow


@at("comet-online")
def test_an_outage_raises_and_the_repeat_sends_only_what_is_missing(place):
    backend, records = place.open(), points("a", range(2500))
    place.server.fail_next(None, 500, 503, 401, path="metric")
    for _ in range(3):
        with pytest.raises(ConnectionError, match="COMET_API_KEY"):
            backend.write(records)
    place.server.stop()
    with pytest.raises(ConnectionError):
        backend.write(records)
    place.server.start()
    backend.write(records)
    assert backend.flush()
    assert [step for step, _ in place.run.metrics["a"]] == list(range(2500))
    backend.close("finished")


@at("comet-online")
def test_the_rate_limit_says_how_long_to_wait_and_each_point_is_stored_once(place):
    backend, records = place.open(), points("a", range(13_000))
    assert (backend.points_per_minute, backend.points_per_write) == (12_000, 1000)
    place.server.minute = 3600
    with pytest.raises(Throttled, match="rate limit") as told:
        backend.write(records)
    assert 3000 < told.value.seconds <= 3600
    place.server.minute = 0.01
    time.sleep(0.02)
    backend.write(records)
    backend.close("finished")
    assert [step for step, _ in place.run.metrics["a"]] == list(range(13_000))


@at("comet-online")
def test_texts_beyond_the_limit_become_assets_also_after_a_resume(place):
    texts = [Text(name=f"n{number}", text=str(number), time=NOW) for number in range(501)]
    place.deliver(texts[:499])
    place.deliver(texts[499:])
    assert (len(place.run.texts), place.run.artifacts) == (500, {"ranktrack-texts/n500.txt": b"500"})


@at("comet-online")
def test_a_folder_goes_on_where_a_refusal_stopped_it(place, tmp_path):
    (tmp_path / "set").mkdir()
    for name in "abc":
        (tmp_path / "set" / name).write_text(name)
    backend, records = place.open(), [Artifact(name="set", path=tmp_path / "set", time=NOW)]
    place.server.fail_next(None, 429, None, 402, path="asset/upload")
    for refusal in (Throttled, KindRefused):
        with pytest.raises(refusal):
            backend.write(records)
    backend.write(records)
    backend.close("finished")
    assert sum("asset/upload" in request.path for request in place.server.seen) == 5
    assert place.run.artifacts == {"set/a": b"a", "set/b": b"b", "set/c": b"c"}


@at("comet-online")
def test_a_file_that_is_too_large_is_refused_for_good(place, tmp_path):
    (tmp_path / "big").touch()
    backend = place.open()
    place.server.fail_next(413, path="asset/upload")
    with pytest.raises(TrackerError, match="Comet refused"):
        backend.write([Artifact(name="big", path=tmp_path / "big", time=NOW)])
    backend.close("finished")


@at("comet-online")
def test_opening_and_closing_fail_aloud_without_a_server(place):
    place.server.stop()
    backend = place.make()
    with pytest.raises(ConnectionError, match="Check the network"):
        backend.open(place.info())
    place.server.start()
    backend.open(place.info())
    place.server.fail_next(500, path="update-status")
    with pytest.raises(ConnectionError):
        backend.close("failed")
    backend.close("failed")
    assert place.run.status == "failed"


@at("comet-online")
def test_comets_variables_apply_unless_an_argument_is_given(place, monkeypatch):
    monkeypatch.setenv("COMET_PROJECT_NAME", "from-variable")
    monkeypatch.setenv("COMET_START_EXPERIMENT_NAME", "variable")
    monkeypatch.setenv("COMET_START_EXPERIMENT_TAGS", "x")
    place.deliver(project="given", name="given", tags=("y",))
    monkeypatch.setenv("COMET_EXPERIMENT_KEY", "k" * 32)
    assert place.deliver(project=None).url.endswith("k" * 32)
    assert [(run.project, run.name, run.tags) for run in place.read()] == [
        ("given", "given", ["x", "y"]),
        ("from-variable", "variable", ["x"]),
    ]


@at("comet-offline")
def test_comets_own_off_switch_stores_nothing(place, monkeypatch, tmp_path):
    monkeypatch.setenv("COMET_AUTO_LOG_DISABLE", "1")
    place.deliver(points("a", [0]))
    assert list(tmp_path.iterdir()) == [] and "disabled" in place.warnings[0]


@at("comet-offline")
def test_offline_data_is_confirmed_only_once_its_archive_is_whole(place, monkeypatch, tmp_path):
    monkeypatch.setattr(comet, "_ARCHIVE_ARTIFACTS", 1)
    (tmp_path / "model").write_text("weights")
    backend = place.open()
    backend.write([line("hello\n")])
    assert backend.flush() is False
    backend.write([Artifact(name="model", path=tmp_path / "model", time=NOW)])
    assert backend.flush() is True
    assert (place.run.console, place.run.artifacts) == ("hello\n", {"model": b"weights"})
    backend.close("failed")
    assert place.run.status == "failed"


@at("comet-offline")
def test_comet_upload_samples_no_point_away(place, jobs, tmp_path):
    place.deliver(points("a", range(8000)), points("a", range(8000, 16_000)))
    archives = sorted(tmp_path.glob(".cometml-runs/*.zip"))
    with standin.Comet() as server:
        server.minute = 0  # no rate limit: Comet's own uploader drops what it is refused
        jobs.run(sys.executable, "-m", "comet_ml.scripts.comet", "upload", *archives, env=server.env)
        (run,) = server.runs()
    assert sorted(step for step, _ in run.metrics["a"]) == list(range(16_000))
